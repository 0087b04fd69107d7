"""The built-ins that ONNX has operators for, each as the torch calls that the exporters turn into that operator."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin.frontends.pytorch.operands import TensorOrFloat
from nonlin.frontends.pytorch.state import is_jit_tracing


class NoOperator(Exception):
    """ONNX's operator does not take these arguments, so the built-in's own formula must serve."""


def _require(condition: object) -> None:
    if not condition:
        raise NoOperator


def _number(value: Any) -> float:
    """The value of an attribute, which cannot be a tensor."""
    _require(type(value) is float)
    return value  # type: ignore[no-any-return]


def _is_number(value: TensorOrFloat, number: float) -> bool:
    return type(value) is float and value == number


def _operator(name: str, x: Tensor, *others: Tensor, shape: Any = None, **attributes: Any) -> Tensor:
    """An operator for which torch has no function. The older exporter cannot be told of one."""
    _require(not is_jit_tracing())
    return torch.onnx.ops.symbolic(name, [x, *others], attributes, dtype=x.dtype, shape=shape or x.shape)


def times(x: Tensor, factor: TensorOrFloat) -> Tensor:
    return x if _is_number(factor, 1) else x * factor


def _swish(x: Tensor, beta: TensorOrFloat = 1.0) -> Tensor:
    return x * torch.sigmoid(times(x, beta))


def _leaky_relu(x: Tensor, slope: TensorOrFloat) -> Tensor:
    return _operator("PRelu", x, slope) if isinstance(slope, Tensor) else functional.leaky_relu(x, slope)


def _softplus(x: Tensor, beta: TensorOrFloat) -> Tensor:
    if is_jit_tracing():
        return functional.softplus(x, _number(beta))
    return times(_operator("Softplus", times(x, beta)), 1 / beta)


def _threshold(x: Tensor, limit: TensorOrFloat, value: TensorOrFloat) -> Tensor:
    _require(_is_number(value, 0))
    return _operator("ThresholdedRelu", x, alpha=_number(limit))


ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(functional, name) for name in ("relu", "relu6", "gelu", "mish")},
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exponential": torch.exp,
    "erf": torch.erf,
    "silu": _swish,
    "swish": _swish,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "leaky_relu": _leaky_relu,
    "prelu": _leaky_relu,
    "softplus": _softplus,
    "threshold": _threshold,
    "softsign": lambda x: _operator("Softsign", x),
    "elu": lambda x, alpha: functional.elu(x, _number(alpha)),
    "celu": lambda x, alpha: _operator("Celu", x.float(), alpha=_number(alpha)).to(x.dtype),  # it has only float32
    "selu": lambda x, alpha, scale: _operator("Selu", x, alpha=_number(alpha), gamma=_number(scale)),
    "hard_swish": functional.hardswish,
    "hard_tanh": lambda x, low, high: functional.hardtanh(x, _number(low), _number(high)),
    "hard_sigmoid": lambda x, slope, offset: _operator("HardSigmoid", x, alpha=_number(slope), beta=_number(offset)),
    "hard_shrink": lambda x, lambd: _operator("Shrink", x, lambd=_number(lambd), bias=0.0),
    "soft_shrink": lambda x, lambd: _operator("Shrink", x, lambd=_number(lambd), bias=lambd),
}


def _logits(x: Tensor, scale: TensorOrFloat, bias: TensorOrFloat, where: Any) -> Tensor:
    """scale·x + bias, and −inf where it is masked. It is float32, since a usual mask of −1e9 overflows float16."""
    if not _is_number(scale, 1):
        x = x.float()
        if isinstance(scale, Tensor):  # at a scale of zero, an infinite entry stays as it is
            x = torch.where((scale == 0) & (x.abs() == math.inf), x, x * scale)
        else:
            x = x * scale if scale else torch.where(x.abs() == math.inf, x, x * scale)
    if not _is_number(bias, 0):
        x = x.float() + bias
    if isinstance(where, Tensor):
        return torch.where(where, x, -math.inf)
    _require(where)
    return x


def _below_peak(logits: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The logits minus the largest of each row, and that largest. No row of the first is all −inf, or holds +inf.

    ONNX's operators give NaN on such rows, where ours are defined.
    """
    peak = logits.amax(axis, keepdim=True)
    return torch.where(logits == peak, 0.0, logits - peak), peak


def _softmax(logits: Tensor, axis: int) -> Tensor:
    shifted, peak = _below_peak(logits, axis)
    return torch.softmax(shifted, axis) * (peak != -math.inf).to(logits.dtype)


def _log_softmax(logits: Tensor, axis: int) -> Tensor:
    shifted, peak = _below_peak(logits, axis)
    return torch.log_softmax(shifted, axis) + torch.where(peak == -math.inf, peak, 0.0)


def _logsumexp(logits: Tensor, axis: int) -> Tensor:
    shifted, peak = _below_peak(logits, axis)
    return shifted.exp().sum(axis, keepdim=True).log() + peak


def _hardmax(logits: Tensor, axis: int) -> Tensor:
    shifted, peak = _below_peak(logits, axis)
    total = shifted.sum(axis, keepdim=True)  # NaN if any entry is
    factor = torch.where(total.isnan(), total, (peak != -math.inf).to(logits.dtype))
    return _operator("Hardmax", shifted, axis=axis) * factor


def _mended_if_special(operator: Callable[..., Tensor], exact: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """ONNX's operator, and then an `If` that redoes the call when any row is special.

    The exact form takes ten times as long as a bare Softmax in ONNX Runtime. The older exporter cannot record an `If`.
    """

    def translated(logits: Tensor, axis: int) -> Tensor:
        if is_jit_tracing():
            return exact(logits, axis)
        has_special_row = (logits.amax(axis, keepdim=True).abs() == math.inf).any()
        (y,) = torch.ops.higher_order.cond(
            has_special_row,
            lambda logits, y: (exact(logits, axis).contiguous(),),
            lambda logits, y: (y.clone(memory_format=torch.contiguous_format),),  # a branch must not return an input
            (logits, operator(logits, axis)),
        )
        return y  # type: ignore[no-any-return]

    return translated


def _on_logits(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    return lambda axis, x, scale, bias, where: function(_logits(x, scale, bias, where), axis)


def _norm(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """ONNX's norms take the last axis, and a weight and bias along it."""

    def translated(axis: int, x: Tensor, eps: TensorOrFloat, **affine: TensorOrFloat) -> Tensor:
        neutral = {"weight": 1, "bias": 0}
        tensors = {name: value for name, value in affine.items() if not _is_number(value, neutral[name])}
        _require(axis == -1 and all(isinstance(value, Tensor) and value.ndim == 1 for value in tensors.values()))
        _require(all(value.shape[0] == x.shape[-1] for value in tensors.values()))  # type: ignore[union-attr]
        _require("weight" in tensors or type(x.shape[-1]) is int)  # a length that may vary cannot be an attribute
        return function(x, [int(x.shape[-1])], **tensors, eps=_number(eps))

    return translated


def _rms_norm(x: Tensor, shape: Sequence[int], **options: Any) -> Tensor:
    _require(not is_jit_tracing())  # the older exporter has no translation of it
    return functional.rms_norm(x.float(), shape, **{name: _in_float32(value) for name, value in options.items()})


def _in_float32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value


def _cross_entropy(axis: int, logits: Tensor, labels: Any = None, ignore_index: Any = None, **options: Any) -> Tensor:
    neutral = {"scale": 1, "softcap": math.inf, "weight": 1, "label_smoothing": 0, "z_loss": 0}
    _require(isinstance(labels, Tensor) and not labels.is_floating_point() and "classes" in options)
    _require(all(_is_number(options[name], value) for name, value in neutral.items()))
    _require(_is_number(options.get("where", 1.0), 1))
    ignored = int(_number(ignore_index))
    shifted, peak = _below_peak(logits.float(), axis)
    rows, labels = shifted.movedim(axis, -1).reshape(-1, logits.shape[axis]), labels.long().expand(peak.shape)
    # A runtime fails on a label out of range. Ours gives that row NaN.
    is_class, is_ignored = (labels >= 0) & (labels < logits.shape[axis]), labels == ignored
    classes = torch.where(is_class, labels, 0).reshape(-1)
    losses = _operator("SoftmaxCrossEntropyLoss", rows, classes, shape=rows.shape[:1], reduction="none")
    losses = torch.where(peak == -math.inf, math.inf, losses.reshape(peak.shape))
    return torch.where(is_ignored, 0.0, torch.where(is_class, losses, math.nan))


# Each takes the axis first, and keeps it in the result.
ALONG_AN_AXIS: dict[str, Callable[..., Tensor]] = {
    "softmax": _on_logits(_mended_if_special(torch.softmax, _softmax)),
    "log_softmax": _on_logits(_mended_if_special(torch.log_softmax, _log_softmax)),
    "logsumexp": _on_logits(_mended_if_special(partial(torch.logsumexp, keepdim=True), _logsumexp)),
    "hardmax": _on_logits(_hardmax),
    "layer_norm": _norm(functional.layer_norm),
    "rms_norm": _norm(_rms_norm),
    "cross_entropy": _cross_entropy,
}
