"""What PyTorch's functions and tensor methods mean inside a formula, where NumPy has no such name."""

import operator
from collections.abc import Callable
from typing import Any

from nonlin.api.base import Activation
from nonlin.api.definition import Definition
from nonlin.catalogue import along_axis, exponential, rectifiers, saturating, smooth
from nonlin.graph.node import METHODS, NUMPY_FUNCTIONS, TORCH_FUNCTIONS, FormulaError, Node, number, teach_methods
from nonlin.graph.ops import frozen, sqrt, where

_NUMPY_NAMES = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "true_divide": "divide",
    "neg": "negative",
    "abs": "absolute",
    "pow": "power",
    "clamp": "clip",
    "atan": "arctan",
    "asinh": "arcsinh",
    "atanh": "arctanh",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}


def _softplus_with_threshold(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Node:
    """PyTorch's softplus: x itself where beta * x is above `threshold`, and `nl.softplus` elsewhere."""
    return where(beta * x > threshold, x, smooth.softplus(x, beta))


softplus_with_threshold = Activation(
    Definition.of(_softplus_with_threshold, "softplus_with_threshold", module=__name__, requires=("beta != 0",))
)


def _without_parameters(activation: Activation) -> Callable[..., Activation]:
    return lambda inplace=False: activation


def _gelu(approximate: str = "none") -> Activation:
    if approximate not in ("none", "tanh"):
        raise FormulaError(f'gelu takes approximate="none" or "tanh", not {approximate!r}')
    return smooth.gelu_tanh if approximate == "tanh" else smooth.gelu


def _along_dim(activation: Activation) -> Callable[..., Activation]:
    def bind(dim: Any = None, dtype: Any = None, _stacklevel: Any = None) -> Activation:
        return activation.bind(axis=None if dim is None else operator.index(dim))

    return bind


# Each entry takes the arguments that follow the tensor in PyTorch's function, and gives the equivalent activation.
TORCH_ACTIVATIONS: dict[str, Callable[..., Activation]] = {
    "celu": lambda alpha=1.0, inplace=False: exponential.celu.bind(alpha=alpha),
    "elu": lambda alpha=1.0, inplace=False: exponential.elu.bind(alpha=alpha),
    "gelu": _gelu,
    "hardshrink": lambda lambd=0.5: rectifiers.hard_shrink.bind(lambd=lambd),
    "hardsigmoid": _without_parameters(rectifiers.hard_sigmoid),
    "hardswish": _without_parameters(rectifiers.hard_swish),
    "hardtanh": lambda min_val=-1.0, max_val=1.0, inplace=False: rectifiers.hard_tanh.bind(low=min_val, high=max_val),
    "leaky_relu": lambda negative_slope=0.01, inplace=False: rectifiers.leaky_relu.bind(slope=negative_slope),
    "log_sigmoid": _without_parameters(smooth.log_sigmoid),
    "log_softmax": _along_dim(along_axis.log_softmax),
    "mish": _without_parameters(smooth.mish),
    "relu": _without_parameters(rectifiers.relu),
    "relu6": _without_parameters(rectifiers.relu6),
    "selu": _without_parameters(exponential.selu),
    "sigmoid": _without_parameters(saturating.sigmoid),
    "silu": _without_parameters(smooth.silu),
    "softmax": _along_dim(along_axis.softmax),
    "softmin": _along_dim(along_axis.softmax.bind(scale=-1.0)),
    "softplus": lambda beta=1.0, threshold=20.0: softplus_with_threshold.bind(beta=beta, threshold=threshold),
    "softshrink": lambda lambd=0.5: rectifiers.soft_shrink.bind(lambd=lambd),
    "softsign": _without_parameters(saturating.softsign),
    "tanh": _without_parameters(saturating.tanh),
    "tanhshrink": _without_parameters(saturating.tanh_shrink),
    "threshold": lambda threshold, value, inplace=False: rectifiers.threshold.bind(limit=threshold, value=value),
}


def _applied(activation_for: Callable[..., Activation]) -> Callable[..., Any]:
    """The function of a node and further arguments that applies the activation for those arguments."""

    def apply(input: Any, *args: Any, **options: Any) -> Any:
        if options.get("inplace"):
            raise FormulaError("a formula changes nothing in place: leave inplace=True out, and use the result")
        return activation_for(*args, **options)(number(input))

    return apply


TORCH_FUNCTIONS.update(
    {name: function for name, function in NUMPY_FUNCTIONS.items() if name not in TORCH_FUNCTIONS}
    | {name: NUMPY_FUNCTIONS[meant] for name, meant in _NUMPY_NAMES.items()}
    | {name: _applied(activation_for) for name, activation_for in TORCH_ACTIVATIONS.items()},
    expit=_applied(TORCH_ACTIVATIONS["sigmoid"]),
    ndtr=lambda input: saturating.normal_cdf(number(input)),
    rsub=lambda input, other: other - input,
    logsumexp=along_axis.logsumexp,
    rsqrt=lambda input: 1 / sqrt(input),
    clamp_min=lambda input, min: NUMPY_FUNCTIONS["clip"](input, min=min),
    clamp_max=lambda input, max: NUMPY_FUNCTIONS["clip"](input, max=max),
    masked_fill=lambda input, mask, value: where(mask, value, input),
    detach=lambda input: frozen(number(input)),
)
METHODS.update(
    where=lambda x, condition, other: where(condition, x, other),
    size=lambda x, dim=None: operator.getitem(x.shape, dim),
    float=number,
    type_as=lambda x, other: number(x),
)
teach_methods()
