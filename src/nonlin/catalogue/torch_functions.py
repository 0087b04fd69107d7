"""What PyTorch's functions and tensor methods mean inside a formula, where NumPy has no such name."""

import operator
from collections.abc import Callable
from typing import Any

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
# These take their parameters in PyTorch's order. Each is listed with PyTorch's names for them.
_ACTIVATIONS = {
    "sigmoid": (saturating.sigmoid, ()),
    "expit": (saturating.sigmoid, ()),
    "ndtr": (saturating.normal_cdf, ()),
    "softsign": (saturating.softsign, ()),
    "tanhshrink": (saturating.tanh_shrink, ()),
    "relu": (rectifiers.relu, ()),
    "relu6": (rectifiers.relu6, ()),
    "leaky_relu": (rectifiers.leaky_relu, ("negative_slope",)),
    "hardtanh": (rectifiers.hard_tanh, ("min_val", "max_val")),
    "hardsigmoid": (rectifiers.hard_sigmoid, ()),
    "hardswish": (rectifiers.hard_swish, ()),
    "hardshrink": (rectifiers.hard_shrink, ("lambd",)),
    "softshrink": (rectifiers.soft_shrink, ("lambd",)),
    "elu": (exponential.elu, ("alpha",)),
    "celu": (exponential.celu, ("alpha",)),
    "selu": (exponential.selu, ()),
    "silu": (smooth.silu, ()),
    "mish": (smooth.mish, ()),
    "log_sigmoid": (smooth.log_sigmoid, ()),
}


def _spelled(activation: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    def call(input: Any, *args: Any, inplace: bool = False, **options: Any) -> Any:
        if inplace:
            raise FormulaError("a formula changes nothing in place: leave inplace=True out, and use the result")
        own = dict(zip(names, list(activation.definition.defaults), strict=False))  # type: ignore[attr-defined]
        return activation(number(input), *args, **{own.get(name, name): value for name, value in options.items()})

    return call


def _along(activation: Callable[..., Any]) -> Callable[..., Any]:
    """A formula computes in float32 at least, so there is nothing for `dtype` to do."""
    return lambda input, dim=None, _stacklevel=0, dtype=None: activation(input, dim)


def _softplus(input: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    return where(beta * input > threshold, input, smooth.softplus(input, beta))


def _gelu(input: Node, approximate: str = "none") -> Any:
    return {"none": smooth.gelu, "tanh": smooth.gelu_tanh}[approximate](input)


TORCH_FUNCTIONS.update(
    {name: NUMPY_FUNCTIONS[meant] for name, meant in _NUMPY_NAMES.items()},
    **{name: _spelled(*entry) for name, entry in _ACTIVATIONS.items()},
    softplus=_softplus,
    gelu=_gelu,
    softmax=_along(along_axis.softmax),
    log_softmax=_along(along_axis.log_softmax),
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
