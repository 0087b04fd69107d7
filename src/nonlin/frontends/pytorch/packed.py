"""Gate and up as halves of one tensor, whose gradient is written straight into one tensor too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nonlin.frontends.base import PackedLayout, halves
from nonlin.frontends.pytorch.autograd import apply
from nonlin.frontends.pytorch.operands import NAMES, Operand
from nonlin.frontends.pytorch.results import ask_for_huge_pages
from nonlin.frontends.pytorch.routes import is_ordinary
from nonlin.frontends.pytorch.shortcuts import run_into
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec


def split(x: Tensor, layout: PackedLayout) -> tuple[Tensor, Tensor]:
    gate, up = halves(x.shape, layout)
    return x[..., gate], x[..., up]


def join(parts: Sequence[Tensor], *, interleave: bool) -> Tensor:
    if not interleave:
        return torch.cat(list(parts), -1)
    return torch.stack(list(parts), -1).reshape(*parts[0].shape[:-1], 2 * parts[0].shape[-1])


def gradient(
    program: Program, dtype: torch.dtype, dy: Operand, x: Tensor, numbers: Sequence[float], layout: PackedLayout
) -> Tensor:
    """`dy` has the shape of the result."""
    backward, spec, operands = (
        program.vjp((0, 1)),
        OutputSpec((), (NAMES[dtype],) * 2, NAMES[dtype]),
        (dy, *split(x, layout), *numbers),
    )
    is_tracked = torch.is_grad_enabled() and (x.requires_grad or getattr(dy, "requires_grad", False))
    if is_tracked or not is_ordinary((dy, x)):
        parts = apply(backward, spec, operands)
        return join(parts[::-1] if layout == "gate_last" else parts, interleave=layout == "interleaved")
    dx = ask_for_huge_pages(torch.empty_like(x, dtype=dtype))
    run_into(backward, spec, operands, split(dx, layout))
    return dx


class NonlinPacked(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, program: Program, numbers: Sequence[float], layout: PackedLayout) -> Tensor:
        ctx.save_for_backward(x)
        ctx.call = program, numbers, layout
        return apply(program, OutputSpec((), (NAMES[x.dtype],), NAMES[x.dtype]), (*split(x, layout), *numbers))[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        (x,), (program, numbers, layout) = ctx.saved_tensors, ctx.call
        return gradient(program, x.dtype, dy, x, numbers, layout), None, None, None
