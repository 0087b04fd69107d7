"""The libraries that nonlin is timed against. Each prepares a case on its own array type, outside the timed call."""

import importlib.util
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nonlin.api.base import Activation
from nonlin.bench import textbook
from nonlin.bench.arguments import required_inputs
from nonlin.frontends.numpy.operands import NDArray
from nonlin.runtime.cpu.threads import get_num_threads

TimedCall: TypeAlias = Callable[[], Any]  # gives y, or (y, gradients)
_SYNONYMS = {"swish": "silu"}


class Case(NamedTuple):
    activation: Activation
    inputs: Sequence[NDArray]
    dy: Any = None  # if given, a call is forward plus backward. A tuple of results takes a tuple.
    options: Mapping[str, Any] = {}  # only `axis`

    @property
    def name(self) -> str:
        """The name under which peers know the function. They know no binding, and no user's formula."""
        is_plain = self.activation.definition.ulp is not None and self.activation.bound in ({}, {"reduction": "none"})
        return _SYNONYMS.get(self.activation.__name__, self.activation.__name__) if is_plain else ""

    @property
    def inner(self) -> str | None:
        """The elementwise function of a gated one."""
        inner = self.activation.definition.inner
        return _SYNONYMS.get(inner.name, inner.name) if inner and self.name else None


def _closure(function: Callable[..., Any], inputs: Sequence[Any]) -> TimedCall:
    """Bind the inputs. One input is passed directly, since unpacking would add to the time of a small call."""
    if len(inputs) == 1:
        (x,) = inputs
        return lambda: function(x)
    return lambda: function(*inputs)


def nonlin_call(case: Case) -> TimedCall:
    f, inputs, dy, options = case
    if options:
        return lambda: f(*inputs, **options) if dy is None else (f(*inputs, **options), f.vjp(dy, *inputs, **options))
    if dy is None:
        return _closure(f, inputs)
    if len(inputs) == 1:
        (x,) = inputs
        return lambda: (f(x), f.vjp(dy, x))
    return lambda: (f(*inputs), f.vjp(dy, *inputs))


def _with_options(function: Callable[..., Any], case: Case) -> Callable[..., Any]:
    return partial(function, **case.options) if case.options else function


def numpy_call(case: Case) -> TimedCall | None:
    forward = textbook.FORWARD.get(case.name) or getattr(case.activation, "__wrapped__", None)
    needs_scipy = (case.inner or case.name) == "gelu"
    if forward is None or (needs_scipy and not importlib.util.find_spec("scipy")):
        return None
    if case.dy is None:
        return _closure(_with_options(forward, case), case.inputs)
    backward, dy, inputs = textbook.BACKWARD.get(case.name), case.dy, case.inputs
    return None if backward is None or case.options else lambda: (y := forward(*inputs), backward(dy, y, *inputs))


def scipy_call(case: Case) -> TimedCall | None:
    from scipy import special

    functions = {"sigmoid": special.expit, "log_sigmoid": special.log_expit, "softplus": special.softplus}
    rows = {name: partial(getattr(special, name), axis=-1) for name in ("softmax", "log_softmax", "logsumexp")}
    forward = {**functions, **rows}.get(case.name)
    if forward is None or case.dy is not None or case.inputs[0].dtype.itemsize < 4:
        return None
    return _closure(_with_options(forward, case), case.inputs)


@cache
def _torch_functions() -> dict[str, Callable[..., Any]]:
    import torch
    from torch.nn import functional

    def divergence(log_p: Any, log_q: Any) -> Any:
        return (log_p.exp() * (log_p - log_q)).sum(-1)

    def jensen_shannon(p: Any, q: Any) -> Any:
        log_p, log_q = p.log_softmax(-1), q.log_softmax(-1)
        log_mixture = torch.logaddexp(log_p, log_q) - math.log(2)
        return (divergence(log_p, log_mixture) + divergence(log_q, log_mixture)) / 2

    same = "relu relu6 silu gelu softplus mish elu celu selu leaky_relu softsign".split()  # noqa: SIM905
    joined = "hard_sigmoid hard_tanh hard_swish hard_shrink soft_shrink tanh_shrink log_sigmoid".split()  # noqa: SIM905
    return {
        **{name: getattr(functional, name) for name in same},
        **{name: getattr(functional, name.replace("_", "")) for name in joined},
        "relu": torch.relu,
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "exponential": torch.exp,
        "identity": torch.clone,
        "step": lambda x: (x > 0).to(x.dtype),
        "relu2": lambda x: torch.relu(x).square(),
        "threshold": lambda x: functional.threshold(x, 1, 0),
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
        "gelu_10": lambda x: functional.gelu(x).clip(-10, 10),
        "sqrt_softplus": lambda x: functional.softplus(x).sqrt(),
        "softcap": lambda x: 30 * torch.tanh(x / 30),
        "laplace": lambda x: 0.5 * (1 + torch.erf((x - 0.707107) / (0.282095 * 2**0.5))),
        "xielu": lambda x: torch.where(x > 0, 0.8 * x * x, 0.8 * (torch.expm1(x.clamp(max=-1e-6)) - x)) + 0.5 * x,
        "softmax": lambda x, axis=-1: torch.softmax(x, axis),
        "log_softmax": lambda x, axis=-1: torch.log_softmax(x, axis),
        "logsumexp": lambda x, axis=-1: torch.logsumexp(x, axis),
        "entropy": lambda x: -((log_p := x.log_softmax(-1)).exp() * log_p).sum(-1),
        "kl_divergence": lambda p, q: divergence(p.log_softmax(-1), q.log_softmax(-1)),
        "js_divergence": jensen_shannon,
        "cross_entropy": partial(functional.cross_entropy, reduction="none"),
        "binary_cross_entropy": partial(functional.binary_cross_entropy_with_logits, reduction="none"),
    }


def _lookup(functions: Mapping[str, Callable[..., Any]], case: Case) -> Callable[..., Any] | None:
    function = functions.get(case.inner or case.name)
    if function is None or case.inner is None:
        return function and _with_options(function, case)
    return lambda gate, up: function(gate) * up


def to_tensor(x: NDArray) -> Any:
    import torch

    if x.dtype.name == "bfloat16":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16).clone()
    with warnings.catch_warnings(action="ignore"):  # about read-only arrays
        return torch.from_numpy(x).clone() if x.flags.c_contiguous else torch.from_numpy(x)


_compiled: dict[Any, Callable[..., Any]] = {}  # it holds only the latest case


def torch_call(case: Case, *, compiled: bool = False) -> TimedCall | None:
    """A compiled function has dynamic shapes, and is tuned to the first size that it meets."""
    import torch

    torch.set_num_threads(get_num_threads())
    if (function := _lookup(_torch_functions(), case)) is None or (case.name == "step" and case.dy is not None):
        return None
    if compiled:
        key = (
            case.name,
            case.inputs[0].dtype,
            case.dy is None,
            case.inputs[0].flags.c_contiguous,
            *case.options.values(),
        )
        if key not in _compiled:
            torch.compiler.reset()  # else each call would try the guards of every earlier case
            _compiled.clear()
            eager = function
            _compiled[key] = torch.compile(lambda *tensors: eager(*tensors), dynamic=True)
        function = _compiled[key]
    tensors = list(map(to_tensor, case.inputs))
    if case.dy is None:
        return _closure(function, tensors)
    pairs = zip(tensors, required_inputs(case.activation), strict=True)
    leaves = [x.requires_grad_() for x, argument in pairs if argument.role == "data"]  # as for nonlin's vjp
    forward, dy, grad = function, to_tensor(case.dy), torch.autograd.grad
    return lambda: (y := forward(*tensors), grad(y, leaves, dy))


def jax_call(case: Case) -> TimedCall | None:
    """Forward plus backward is one jitted function, so XLA may share work between them."""
    import jax

    jax.config.update("jax_enable_x64", True)  # type: ignore[no-untyped-call]
    functions = {
        **{name: getattr(jax.nn, name) for name in dir(jax.nn) if name not in ("glu", "identity")},
        "gelu": partial(jax.nn.gelu, approximate=False),
        "gelu_tanh": jax.nn.gelu,
        "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
        "softsign": jax.nn.soft_sign,
        "exponential": jax.numpy.exp,
        "logsumexp": partial(jax.nn.logsumexp, axis=-1),
    }
    if (function := _lookup(functions, case)) is None:
        return None

    def both(dy: Any, *inputs: Any) -> Any:
        y, pullback = jax.vjp(function, *inputs)
        return y, pullback(dy)

    arrays = [jax.numpy.array(x) for x in (case.inputs if case.dy is None else (case.dy, *case.inputs))]
    jitted = jax.jit(function if case.dy is None else both)
    if case.dy is None:
        return lambda: jitted(*arrays).block_until_ready()

    def call() -> Any:
        results = jitted(*arrays)
        results[0].block_until_ready()  # one executable makes them all
        return results

    return call


_ONNX_OPERATORS: dict[str, tuple[str, dict[str, Any]]] = {
    **{
        name: (name.title().replace("_", ""), {})
        for name in ["relu", "sigmoid", "tanh", "gelu", "softplus", "mish", "elu", "celu", "selu"]
    },
    **{
        name: (name.title().replace("_", ""), {})
        for name in ["leaky_relu", "softsign", "hard_swish", "softmax", "log_softmax"]
    },
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "hard_sigmoid": ("HardSigmoid", {"alpha": 1 / 6}),
    "exponential": ("Exp", {}),
    "threshold": ("ThresholdedRelu", {}),
    "hard_shrink": ("Shrink", {}),
}


def _onnx_model(case: Case) -> tuple[bytes, dict[str, NDArray]] | None:
    """Return the case as a serialised ONNX model, and its inputs by name."""
    from onnx import helper

    name, x = case.inner or case.name, case.inputs[0]
    if case.dy is not None or x.dtype.name == "bfloat16" or name not in (*_ONNX_OPERATORS, "silu"):
        return None
    if name == "silu":
        nodes = [helper.make_node("Sigmoid", ["x"], ["s"]), helper.make_node("Mul", ["x", "s"], ["y"])]
    else:
        operator, attributes = _ONNX_OPERATORS[name]
        nodes = [helper.make_node(operator, ["x"], ["y"], **attributes, **case.options)]
    if case.inner:
        nodes.append(helper.make_node("Mul", ["y", "up"], ["product"]))
    feed = dict(zip(("x", "up"), case.inputs, strict=False))
    describe = partial(helper.make_tensor_value_info, elem_type=helper.np_dtype_to_tensor_dtype(x.dtype), shape=x.shape)
    graph = helper.make_graph(nodes, name, [describe(key) for key in feed], [describe(nodes[-1].output[0])])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    return model.SerializeToString(), feed


def onnx_call(case: Case) -> TimedCall | None:
    import onnxruntime

    if (found := _onnx_model(case)) is None:
        return None
    model, feed = found
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = get_num_threads(), 4
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except (errors.NotImplemented, errors.InvalidGraph):  # no kernel for this dtype
        return None
    return lambda: session.run(None, feed)[0]


def openvino_call(case: Case) -> TimedCall | None:
    """OpenVINO computes in float32 at most. It is spared the copy of its result, so each call overwrites the last."""
    import openvino

    if case.inputs[0].dtype != np.float32 or (found := _onnx_model(case)) is None:
        return None
    (model, feed), core = found, openvino.Core()
    options = {
        "INFERENCE_NUM_THREADS": get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]


class Peer(NamedTuple):
    prepare: Callable[[Case], TimedCall | None]  # it returns None for a case that the library cannot do
    packages: tuple[str, ...] = ()


PEERS = {
    "numpy": Peer(numpy_call),
    "scipy": Peer(scipy_call, ("scipy",)),
    "torch": Peer(torch_call, ("torch",)),
    "torch.compile": Peer(partial(torch_call, compiled=True), ("torch",)),
    "jax.jit": Peer(jax_call, ("jax",)),
    "onnxruntime": Peer(onnx_call, ("onnx", "onnxruntime")),
    "openvino": Peer(openvino_call, ("onnx", "openvino")),
}


def installed_peers() -> list[str]:
    return [name for name, peer in PEERS.items() if all(map(importlib.util.find_spec, peer.packages))]


def to_numpy(result: Any) -> NDArray:
    """Convert any peer's array to a NumPy array of float64."""
    return np.asarray(result.detach().double() if hasattr(result, "detach") else result).astype(np.float64)
