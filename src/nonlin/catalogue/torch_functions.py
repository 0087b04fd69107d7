"""What PyTorch's functions and tensor methods mean inside a formula, and SciPy's functions that are activations.

Each entry of `TORCH_FUNCTIONS` takes PyTorch's arguments, and means what it does there. The reductions are added by
`primitives.reductions`, and the casts by `primitives.casts`.
"""

import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any

from nonlin.api.base import Activation
from nonlin.api.definition import Definition
from nonlin.catalogue import along_axis, exponential, inverses, norms, rectifiers, saturating, smooth
from nonlin.graph import advice
from nonlin.graph.node import (
    METHODS,
    NUMPY_FUNCTIONS,
    TORCH_FUNCTIONS,
    FormulaError,
    Node,
    condition,
    install_methods,
    is_truth,
    make,
    number,
)
from nonlin.graph.ops import frozen, sqrt, where
from nonlin.primitives.casts import cast

# PyTorch has these under NumPy's or SciPy's names. It lacks the others, or means something else, as by `equal`.
_SAME_NAMES = """
    absolute arcsinh arctan arctanh bitwise_and bitwise_or ceil clip copysign cos cosh divide entr erf exp exp2 expm1
    floor greater greater_equal hypot isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp logical_and
    logical_not logical_or maximum minimum multiply negative not_equal ones_like positive reciprocal round sin sinh sqrt
    square subtract where xlogy zeros_like expit ndtr
"""
_OTHER_NAMES = {
    "abs": "absolute",
    "asinh": "arcsinh",
    "atan": "arctan",
    "atanh": "arctanh",
    "bitwise_not": "invert",
    "clamp": "clip",
    "eq": "equal",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "true_divide": "divide",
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


def _applied_along_dim(name: str) -> Callable[..., Any]:
    def apply(input: Any, dim: Any = None, dtype: Any = None, _stacklevel: Any = None) -> Any:
        return TORCH_ACTIVATIONS[name](dim)(number(input) if dtype is None else cast(input, dtype))

    return apply


def _with_torch_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of NumPy's, whose operands may be passed by PyTorch's names for them."""

    def call(*args: Any, **options: Any) -> Any:
        operands = [options.pop(name) for name in ("condition", "input", "other") if name in options]
        return function(*args, *operands, **options)

    return call


def _scaled(other: Any, alpha: Any) -> Any:
    return other if isinstance(alpha, Integral) and int(alpha) == 1 else number(alpha) * other


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise FormulaError("div takes no rounding_mode= in a formula: write torch.floor(a / b)")
    return number(input) / number(other)


def _logit(input: Any, eps: Any = None) -> Any:
    return inverses.logit(number(input) if eps is None else NUMPY_FUNCTIONS["clip"](input, eps, 1 - eps))


def _with_stated_length(name: str, input: Any, normalized_shape: Any) -> Node:
    """The input of a norm. A call then checks the length of its row, if the formula gives that as a number."""
    sizes = normalized_shape if isinstance(normalized_shape, tuple | list) else [normalized_shape]
    if len(sizes) == 1 and isinstance(sizes[0], Integral):
        return make("has_length", number(input), attr=int(sizes[0]))
    if len(sizes) == 1 and isinstance(sizes[0], Node) and sizes[0].op == "length_of":
        return number(input)
    raise FormulaError(
        f"in a formula, {name} works along the row only: write x.shape[-1:] for its shape, and pass axis= when you "
        "call the activation"
    )


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    x = _with_stated_length("rms_norm", input, normalized_shape)
    return norms.rms_norm(x, 1 if weight is None else weight, eps=eps)


def _layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    x = _with_stated_length("layer_norm", input, normalized_shape)
    return norms.layer_norm(x, 1 if weight is None else weight, 0 if bias is None else bias, eps=eps)


def _normalize(input: Any, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Any:
    return input / NUMPY_FUNCTIONS["clip"](TORCH_FUNCTIONS["norm"](input, p, dim, True), eps)


def _detach(input: Any) -> Node:
    return condition(input) if is_truth(input) else frozen(input)


def _refuse_equal(*_: Any) -> None:
    raise FormulaError(advice.unavailable("equal", ()))


NUMPY_FUNCTIONS.update(
    expit=lambda x: saturating.sigmoid(number(x)),
    log_expit=lambda x: smooth.log_sigmoid(number(x)),
    logit=lambda x: inverses.logit(number(x)),
    ndtr=lambda x: saturating.normal_cdf(number(x)),
)
_NUMPY_NAMES = {name: name for name in _SAME_NAMES.split()} | _OTHER_NAMES
TORCH_FUNCTIONS.update({name: _with_torch_keywords(NUMPY_FUNCTIONS[meant]) for name, meant in _NUMPY_NAMES.items()})
TORCH_FUNCTIONS.update({name: _applied(activation_for) for name, activation_for in TORCH_ACTIVATIONS.items()})
TORCH_FUNCTIONS.update({name: _applied_along_dim(name) for name in ("softmax", "log_softmax", "softmin")})
TORCH_FUNCTIONS.update(
    add=lambda input, other, *, alpha=1: NUMPY_FUNCTIONS["add"](input, _scaled(other, alpha)),
    sub=lambda input, other, *, alpha=1: NUMPY_FUNCTIONS["subtract"](input, _scaled(other, alpha)),
    rsub=lambda input, other, *, alpha=1: NUMPY_FUNCTIONS["subtract"](other, _scaled(input, alpha)),
    div=_div,
    pow=lambda input, exponent: NUMPY_FUNCTIONS["power"](input, exponent),
    rsqrt=lambda input: 1 / sqrt(input),
    sign=lambda input: where(number(input) > 0, 1, where(number(input) < 0, -1, 0)),  # 0 at NaN, unlike NumPy's
    logit=_logit,
    clamp_min=lambda input, min: NUMPY_FUNCTIONS["clip"](input, min=min),
    clamp_max=lambda input, max: NUMPY_FUNCTIONS["clip"](input, max=max),
    masked_fill=lambda input, mask, value: NUMPY_FUNCTIONS["where"](mask, value, input),
    detach=_detach,
    clone=lambda input: input,
    logsumexp=lambda input, dim, keepdim=False: along_axis.logsumexp(number(input), dim, keepdims=keepdim),
    normalize=_normalize,
    rms_norm=_rms_norm,
    layer_norm=_layer_norm,
)
METHODS.update(
    where=lambda x, condition, other: NUMPY_FUNCTIONS["where"](condition, x, other),
    size=lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    equal=_refuse_equal,
    contiguous=lambda x: x,
    copy=lambda x: x,
)
install_methods()
