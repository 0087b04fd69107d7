"""A gated activation and the linear layer after it, as one autograd node that does not keep the value between them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import linear

from nonlin.frontends.pytorch.autograd import apply
from nonlin.frontends.pytorch.containers import is_distributed
from nonlin.frontends.pytorch.operands import FLOATS, Form
from nonlin.frontends.pytorch.routes import is_transformed
from nonlin.graph.program import Program


def _gradients_and_value(program: Program) -> Program:
    """The backward kernel reads gate and up anyway, and has most of the value on hand."""

    def build() -> Program:
        backward = program.vjp((0, 1))
        return Program(backward.name, backward.inputs, backward.outputs + program.outputs, short=backward.short)

    return program.cached("gradients and value", build)


class NonlinGatedLinear(Function):
    """On matrices."""

    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, program: Program, numbers: Any
    ) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.call = program, numbers
        return linear(apply(program, Form((), (gate.dtype,)), (gate, up, *numbers))[0], weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        (gate, up, weight), (program, numbers) = ctx.saved_tensors, ctx.call
        form = Form((), (gate.dtype,) * 3)
        dgate, dup, hidden = apply(_gradients_and_value(program), form, (dy.mm(weight), gate, up, *numbers))
        return dgate, dup, dy.t().mm(hidden), dy.sum(0) if ctx.needs_input_grad[3] else None, None, None


def _as_autocast_would(x: Any) -> Any:
    device = None if x is None or x.dtype == torch.float64 or x.is_meta else x.device.type
    return x.to(torch.get_autocast_dtype(device)) if device and torch.is_autocast_enabled(device) else x


def gated_linear(program: Program, operands: tuple[Any, ...], weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """linear(program(gate, up, ...), weight, bias), or None for a call that this node does not suit."""
    gate, up, *parameters = operands
    if is_transformed() or torch.jit.is_tracing() or not all(type(value) in (float, int) for value in parameters):  # type: ignore[attr-defined,no-untyped-call]
        return None
    if gate.is_nested or is_distributed(gate) or gate.shape != up.shape or not gate.ndim or not gate.numel():
        return None
    weight, bias = _as_autocast_would(weight), _as_autocast_would(bias)
    if not gate.dtype == up.dtype == weight.dtype or gate.dtype not in FLOATS:
        return None
    rows = [x.reshape(-1, x.shape[-1]) for x in (gate, up)]
    y: Tensor = NonlinGatedLinear.apply(*rows, weight, bias, program, tuple(map(float, parameters)))  # type: ignore[no-untyped-call]
    return y.view(*gate.shape[:-1], y.shape[-1])
