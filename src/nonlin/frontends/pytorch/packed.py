"""Gate and up as halves of one tensor, whose gradient is written straight into one tensor too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.frontends.base import PackedLayout, halves
from nonlin.frontends.pytorch.autograd import apply, attach_node, requiring_grad
from nonlin.frontends.pytorch.backward import Apply
from nonlin.frontends.pytorch.fast_path.table import run_kernel
from nonlin.frontends.pytorch.fast_path.task import Operands
from nonlin.frontends.pytorch.operands import NAMES
from nonlin.frontends.pytorch.outputs import ask_for_huge_pages
from nonlin.frontends.pytorch.state import can_run_directly
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec


def join(parts: Sequence[Tensor], *, interleave: bool) -> Tensor:
    if not interleave:
        return torch.cat(list(parts), -1)
    return torch.stack(list(parts), -1).reshape(*parts[0].shape[:-1], 2 * parts[0].shape[-1])


class PackedCall(NamedTuple):
    """An elementwise gated program whose parameters are numbers. It is the plan of its own autograd node."""

    program: Program
    numbers: Sequence[float]
    layout: PackedLayout

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = halves(x.shape, self.layout)
        return x[..., gate], x[..., up]

    def value(self, x: Tensor) -> Tensor:
        """The result, for a tensor that a kernel can read directly."""
        dtype, needs_grad = NAMES[x.dtype], requiring_grad([x])
        operands: Operands = (*self._split(x.detach() if needs_grad else x), *self.numbers)
        outputs = run_kernel(self.program, OutputSpec((), (dtype,), dtype), operands)
        return (attach_node(self, outputs, x) if needs_grad else outputs)[0]

    def gradient(self, dy: Tensor, x: Tensor) -> Tensor:
        """The gradient by `x`, for a `dy` of the result's shape."""
        dtype = NAMES[x.dtype]
        vjp, spec = self.program.vjp((0, 1)), OutputSpec((), (dtype, dtype), dtype)
        operands: Operands = (dy, *self._split(x), *self.numbers)
        if requiring_grad((dy, x)) or not can_run_directly((dy, x)):
            parts = apply(vjp, spec, operands)
            return join(parts[::-1] if self.layout == "gate_last" else parts, interleave=self.layout == "interleaved")
        dx = ask_for_huge_pages(torch.empty_like(x))
        run_kernel(vjp, spec, operands, self._split(dx))
        return dx

    def save(self, ctx: Any, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        ctx.save_for_backward(*operands)
        return outputs

    def gradients(self, ctx: Any, cotangents: Sequence[Tensor], apply: Apply) -> Sequence[Tensor]:
        return (self.gradient(*cotangents, *ctx.saved_tensors),)
