"""Activations as NumPy users write them, with SciPy's functions where it has one. These are peers, not our formulas."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Formula = Callable[..., Any]
_TANH_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _special() -> Any:
    from scipy import special

    return special


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def softplus(x: Any) -> Any:
    return np.log1p(np.exp(x))


def gelu_tanh(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(_TANH_SCALE * (x + _CUBIC * x * x * x)))


def softmax(x: Any, axis: int = -1) -> Any:
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: int = -1) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _silu_slope(x: Any) -> Any:
    s = sigmoid(x)
    return s * (1 + x * (1 - s))


def _gelu_slope(x: Any) -> Any:
    return _special().ndtr(x) + x * np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


def _gelu_tanh_slope(x: Any) -> Any:
    t = np.tanh(_TANH_SCALE * (x + _CUBIC * x * x * x))
    return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * _TANH_SCALE * (1 + 3 * _CUBIC * x * x)


def _mish_slope(x: Any) -> Any:
    t = np.tanh(softplus(x))
    return t + x * sigmoid(x) * (1 - t * t)


FORWARD: dict[str, Formula] = {
    "identity": np.copy,
    "step": lambda x: (x > 0).astype(x.dtype),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.square(np.maximum(x, 0)),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "exponential": np.exp,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * _special().ndtr(x),
    "gelu_tanh": gelu_tanh,
    "quick_gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
    "softplus": softplus,
    "mish": lambda x: x * np.tanh(softplus(x)),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "swiglu": lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    "geglu": lambda gate, up: gate * _special().ndtr(gate) * up,
    "geglu_tanh": lambda gate, up: gelu_tanh(gate) * up,
    "quick_geglu": lambda gate, up: gate / (1 + np.exp(-1.702 * gate)) * up,
    "softmax": softmax,
    "log_softmax": log_softmax,
}

# From dy, the forward result and the inputs.
BACKWARD: dict[str, Formula] = {
    "relu": lambda dy, y, x: dy * (x > 0),
    "sigmoid": lambda dy, y, x: dy * y * (1 - y),
    "tanh": lambda dy, y, x: dy * (1 - y * y),
    "silu": lambda dy, y, x: dy * _silu_slope(x),
    "gelu": lambda dy, y, x: dy * _gelu_slope(x),
    "gelu_tanh": lambda dy, y, x: dy * _gelu_tanh_slope(x),
    "softplus": lambda dy, y, x: dy * sigmoid(x),
    "mish": lambda dy, y, x: dy * _mish_slope(x),
    "elu": lambda dy, y, x: dy * (np.minimum(y, 0) + 1),
    "swiglu": lambda dy, y, gate, up: (dy * up * _silu_slope(gate), dy * FORWARD["silu"](gate)),
    "geglu": lambda dy, y, gate, up: (dy * up * _gelu_slope(gate), dy * FORWARD["gelu"](gate)),
    "softmax": lambda dy, y, x: y * (dy - (dy * y).sum(-1, keepdims=True)),
    "log_softmax": lambda dy, y, x: dy - np.exp(y) * dy.sum(-1, keepdims=True),
}
