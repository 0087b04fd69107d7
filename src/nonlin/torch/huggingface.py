"""What the activation modules of Hugging Face Transformers compute. Nothing here imports that library."""

import math
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from nonlin.api.gated import gated
from nonlin.catalogue import exponential, rectifiers, saturating, smooth

MODULE = "transformers.activations"
FUNCTIONS = {
    "AccurateGELUActivation": smooth.gelu_tanh,
    "ClippedGELUActivation": smooth.gelu_10,
    "FastGELUActivation": smooth.gelu_tanh,
    "GELUActivation": smooth.gelu,
    "GELUTanh": smooth.gelu_tanh,
    "LaplaceActivation": saturating.laplace,
    "MishActivation": smooth.mish,
    "NewGELUActivation": smooth.gelu_tanh,
    "PytorchGELUTanh": smooth.gelu_tanh,
    "QuickGELUActivation": smooth.quick_gelu,
    "ReLUSquaredActivation": rectifiers.relu2,
    "SiLUActivation": smooth.silu,
    "SqrtSoftplusActivation": smooth.sqrt_softplus,
    "XIELUActivation": exponential.xielu,
}
# Some of them call whatever is in their attribute `act`: a method of their own, or one of these.
_BUILT_IN = {
    "GELUActivation": (functional.gelu, (), {}),
    "GELUTanh": (functional.gelu, (), {"approximate": "tanh"}),
    "MishActivation": (functional.mish, (), {}),
}


def objection(module: Any, kind: type) -> str | None:
    """Why this instance of `kind` may not compute the function in the table."""
    name = kind.__name__
    if name == "ClippedGELUActivation" and (module.min, module.max) != (-10, 10):
        return f"it clips to [{module.min}, {module.max}], and gelu_10 clips to [-10, 10]"
    if name == "AccurateGELUActivation" and module.precomputed_constant != math.sqrt(2 / math.pi):
        return "its constant was changed"
    if name in _BUILT_IN:
        act = module.act
        call = (act.func, act.args, act.keywords) if isinstance(act, partial) else (act, (), {})
        if call != _BUILT_IN[name] and getattr(act, "__func__", act) not in vars(kind).values():
            return "its attribute `act` was replaced"
    if name == "XIELUActivation" and type(module)._xielu_python is not vars(kind)["_xielu_python"]:
        return "it has its own _xielu_python"
    return None


def _fixed(self: Any, input: Tensor) -> Any:
    return self.activation(input)


def _laplace(self: Any, input: Tensor, *args: Any, **options: Any) -> Any:
    return saturating.laplace(input, *args, **options)


def _xielu(self: Any, input: Tensor) -> Any:
    alpha_p, alpha_n = functional.softplus(self.alpha_p), self.beta + functional.softplus(self.alpha_n)
    return exponential.xielu(input, alpha_p, alpha_n, self.beta, self.eps)


def attributes(name: str) -> dict[str, Any]:
    """What a patched subclass of that class defines."""
    activation = FUNCTIONS[name]
    if activation is exponential.xielu:
        return {"forward": _xielu}
    forward = _laplace if activation is saturating.laplace else _fixed
    return {"forward": forward, "activation": activation, "gated": gated(activation)}
