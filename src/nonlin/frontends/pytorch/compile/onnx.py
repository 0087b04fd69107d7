"""A call on its way to ONNX. A built-in that ONNX has becomes that operator, and any other its own formula."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin.frontends.base import BUILT_IN_DEFINITIONS
from nonlin.frontends.pytorch.compile.aten import copy_in_order, decomposed
from nonlin.frontends.pytorch.operands import TensorOrFloat
from nonlin.frontends.pytorch.outputs import OutputLayout
from nonlin.frontends.pytorch.state import is_jit_tracing
from nonlin.graph.node import substitute
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec
from nonlin.targets.onnx import OnnxEmitter


class _Unfit(Exception):
    """ONNX's operator does not take these arguments."""


def _need(condition: object) -> None:
    if not condition:
        raise _Unfit


def _numbers(*values: Any) -> Sequence[float]:
    _need(all(type(value) is float for value in values))
    return values


def _operator(name: str, x: Tensor, *others: Tensor, shape: Any = None, **attributes: Any) -> Tensor:
    """One for which torch has no function. The older exporter cannot be told of it."""
    _need(not is_jit_tracing())
    return torch.onnx.ops.symbolic(name, [x, *others], attributes, dtype=x.dtype, shape=shape or x.shape)


def _times(x: Tensor, factor: TensorOrFloat) -> Tensor:
    return x if type(factor) is float and factor == 1 else x * factor


def _swish(x: Tensor, beta: TensorOrFloat = 1.0) -> Tensor:
    return x * torch.sigmoid(_times(x, beta))


def _leaky_relu(x: Tensor, slope: TensorOrFloat) -> Tensor:
    if isinstance(slope, Tensor):
        return _operator("PRelu", x, slope)
    return functional.leaky_relu(x, slope)


def _softplus(x: Tensor, beta: TensorOrFloat) -> Tensor:
    return (
        functional.softplus(x, *_numbers(beta))
        if is_jit_tracing()
        else _times(_operator("Softplus", _times(x, beta)), 1 / beta)
    )


def _threshold(x: Tensor, limit: TensorOrFloat, value: TensorOrFloat) -> Tensor:
    _need(_numbers(limit, value)[1] == 0)
    return _operator("ThresholdedRelu", x, alpha=limit)


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(functional, name) for name in ("relu", "relu6", "gelu", "mish")},
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exponential": torch.exp,
    "erf": torch.erf,
    "silu": _swish,
    "swish": _swish,
    "quick_gelu": lambda x: _swish(x, 1.702),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "leaky_relu": _leaky_relu,
    "prelu": _leaky_relu,
    "softplus": _softplus,
    "threshold": _threshold,
    "softsign": lambda x: _operator("Softsign", x),
    "elu": lambda x, alpha: functional.elu(x, _numbers(alpha)[0]),
    "celu": lambda x, alpha: _operator("Celu", x, alpha=_numbers(alpha)[0]),
    "selu": lambda x, alpha, scale: _operator("Selu", x, alpha=_numbers(alpha)[0], gamma=_numbers(scale)[0]),
    "hard_swish": functional.hardswish,
    "hard_tanh": lambda x, low, high: functional.hardtanh(x, _numbers(low, high)[0], high),
    "hard_sigmoid": lambda x, slope, offset: _operator("HardSigmoid", x, alpha=_numbers(slope, offset)[0], beta=offset),
    "hard_shrink": lambda x, lambd: _operator("Shrink", x, lambd=_numbers(lambd)[0], bias=0.0),
    "soft_shrink": lambda x, lambd: _operator("Shrink", x, lambd=_numbers(lambd)[0], bias=lambd),
}


def _on_logits(function: Callable[[Tensor, int], Tensor], masked: float | None) -> Callable[..., Tensor]:
    def translated(axis: int, x: Tensor, scale: TensorOrFloat, bias: TensorOrFloat, where: Any) -> Tensor:
        logits = _times(x, scale)
        logits = logits if type(bias) is float and bias == 0 else logits + bias
        if not isinstance(where, Tensor):
            return function(logits, axis)
        _need(masked is not None)
        return torch.where(where, function(torch.where(where, logits, -math.inf), axis), masked)  # type: ignore[arg-type]

    return translated


def _norm(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def translated(axis: int, x: Tensor, eps: TensorOrFloat, **affine: TensorOrFloat) -> Tensor:
        given = {name: each for name, each in affine.items() if isinstance(each, Tensor)}
        _need(axis == -1 and all(each.ndim == 1 and each.shape[0] == x.shape[-1] for each in given.values()))
        _need(all(affine[name] == (name == "weight") for name in affine.keys() - given.keys()))
        _need("weight" in given or type(x.shape[-1]) is int)
        return function(x, [int(x.shape[-1])], **given, eps=_numbers(eps)[0])

    return translated


def _cross_entropy(axis: int, logits: Tensor, labels: Any = None, ignore_index: Any = None, **options: Any) -> Tensor:
    plain = {"scale": 1, "softcap": math.inf, "weight": 1, "label_smoothing": 0, "z_loss": 0}
    _need(isinstance(labels, Tensor) and not labels.is_floating_point() and "classes" in options)
    _need(list(_numbers(*map(options.get, plain))) == list(plain.values()))
    rows, (ignored,) = logits.movedim(axis, -1), _numbers(ignore_index)
    rows, settings = rows.reshape(-1, rows.shape[-1]), {"ignore_index": int(ignored), "reduction": "none"}
    losses = _operator("SoftmaxCrossEntropyLoss", rows, labels.reshape(-1).long(), shape=rows.shape[:1], **settings)
    return losses.reshape(labels.shape)


_ALONG_AN_AXIS: dict[str, Callable[..., Tensor]] = {
    "softmax": _on_logits(torch.softmax, 0),
    "log_softmax": _on_logits(torch.log_softmax, -math.inf),
    "logsumexp": _on_logits(lambda x, axis: torch.logsumexp(x, axis, keepdim=True), None),
    "hardmax": _on_logits(lambda x, axis: _operator("Hardmax", x, axis=axis), 0),
    "layer_norm": _norm(functional.layer_norm),
    "rms_norm": _norm(functional.rms_norm),
    "cross_entropy": _cross_entropy,
}


def _is_defined_by(program: Program, definition: Any) -> bool:
    """By its graph, since a user's formula may have a built-in's name."""
    if definition.name != program.name or (own := definition.specialised(program.names)).names != program.names:
        return False
    outputs = substitute(own.outputs, dict(zip(own.inputs, program.inputs, strict=True)))
    return list(map(id, outputs)) == list(map(id, program.outputs))


def _as_operator(
    program: Program, spec: OutputSpec, operands: Sequence[TensorOrFloat], results: OutputLayout
) -> Tensor:
    definition: Any = next((each for each in list(BUILT_IN_DEFINITIONS) if _is_defined_by(program, each)), None)
    # ONNX Runtime has few of these operators in float64, and ONNX few in bfloat16.
    x, dtype = operands[0], torch.float16 if spec.widest == "float16" else torch.float32
    _need(definition and spec.widest != "float64" and results.template == 0)
    cast = [
        x.to(dtype) if isinstance(x, Tensor) and role in ("data", "parameter") else x
        for x, role in zip(operands, program.roles, strict=True)
    ]
    given = definition.defaults | dict(zip(program.names, cast, strict=True))
    x = given.pop(program.names[0])
    if program.spans_rows:
        _need(program.name in _ALONG_AN_AXIS and len(spec.axes) == 1)
        return _ALONG_AN_AXIS[program.name](*spec.axes, x, **given)
    inner = definition.inner or definition
    _need(inner.name in _ELEMENTWISE)
    up = 1.0 if inner is definition else given.pop("up")
    return _times(_ELEMENTWISE[inner.name](x, **given), up)


def translated(program: Program, spec: OutputSpec, operands: Sequence[TensorOrFloat]) -> list[Tensor]:
    results = OutputLayout(program, spec, operands)
    try:
        y = _as_operator(program, spec, operands, results)
    except _Unfit:
        return decomposed(program, spec, operands, OnnxEmitter)
    return [copy_in_order(y.to(results.dtypes[0]), results.axis_order(0, operands))]
