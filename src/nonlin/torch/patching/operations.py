"""What PyTorch's operations mean in a formula. Each entry takes the arguments of the operation that it is named for."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nonlin.api.base import Activation
from nonlin.catalogue import along_axis, exponential, rectifiers, saturating, smooth
from nonlin.primitives.normal import erf
from nonlin.torch.modules import softplus_with_threshold


def _fixed(activation: Activation) -> Callable[..., Activation]:
    return lambda inplace=False: activation


# These take the arguments after the tensor, and give the activation.
CURVED: dict[str, Callable[..., Activation]] = {
    "celu": lambda alpha=1.0, inplace=False: exponential.celu.bind(alpha=alpha),
    "elu": lambda alpha=1.0, inplace=False: exponential.elu.bind(alpha=alpha),
    "gelu": lambda approximate="none": {"none": smooth.gelu, "tanh": smooth.gelu_tanh}[approximate],
    "log_sigmoid": _fixed(smooth.log_sigmoid),
    "mish": _fixed(smooth.mish),
    "selu": _fixed(exponential.selu),
    "sigmoid": _fixed(saturating.sigmoid),
    "silu": _fixed(smooth.silu),
    "softplus": lambda beta=1.0, threshold=20.0: softplus_with_threshold.bind(beta=beta, threshold=threshold),
    "softsign": _fixed(saturating.softsign),
    "tanh": _fixed(saturating.tanh),
    "tanhshrink": _fixed(saturating.tanh_shrink),
}
# These are worth fusing with something else, but not on their own.
PIECEWISE: dict[str, Callable[..., Activation]] = {
    "hardshrink": lambda lambd=0.5: rectifiers.hard_shrink.bind(lambd=lambd),
    "hardsigmoid": _fixed(rectifiers.hard_sigmoid),
    "hardswish": _fixed(rectifiers.hard_swish),
    "hardtanh": lambda min_val=-1.0, max_val=1.0, inplace=False: rectifiers.hard_tanh.bind(low=min_val, high=max_val),
    "leaky_relu": lambda negative_slope=0.01, inplace=False: rectifiers.leaky_relu.bind(slope=negative_slope),
    "relu": _fixed(rectifiers.relu),
    "relu6": _fixed(rectifiers.relu6),
    "softshrink": lambda lambd=0.5: rectifiers.soft_shrink.bind(lambd=lambd),
    "threshold": lambda threshold, value, inplace=False: rectifiers.threshold.bind(limit=threshold, value=value),
}
ACTIVATIONS = CURVED | PIECEWISE
NO_GAIN = "PyTorch's own kernel is as fast and as exact"
LEFT = {"prelu": NO_GAIN, "rrelu": "its slopes are random"}


def _along(activation: Activation) -> Callable[..., Activation]:
    return lambda dim, dtype=None, _stacklevel=None: activation.bind(axis=operator.index(dim))


ROWS = {
    "log_softmax": _along(along_axis.log_softmax),
    "softmax": _along(along_axis.softmax),
    "softmin": _along(along_axis.softmax.bind(scale=-1.0)),
}

# These take the tensor too, as a node.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda x, other: other - x,
    "mul": operator.mul,
    "div": operator.truediv,
    "rdiv": lambda x, other: other / x,
    "neg": operator.neg,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "erf": lambda x: erf(x),
    "pow": operator.pow,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "sqrt", "square")},
}
KINKS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["clamp", "clip"], lambda x, min=None, max=None: np.clip(x, min, max)),
    **dict.fromkeys(["min", "minimum"], np.minimum),
    **dict.fromkeys(["max", "maximum"], np.maximum),
    **{name: getattr(operator, name) for name in ("abs", "gt", "ge", "lt", "le")},
    "where": np.where,
}
ELEMENTWISE = {*ACTIVATIONS, *ARITHMETIC, *FUNCTIONS, *KINKS, "to", "nonlin"}
CASTS = ("to", "float", "double", "half", "bfloat16", "type_as")
TRACED = {*ELEMENTWISE, *ROWS, *CASTS, "mean", "chunk", "glu", "rms_norm", "dropout"}
