"""A call as ATen operators in a graph, with the shapes, dtypes and strides that our operator gives its outputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nonlin.frontends.pytorch.devices import compute_by_operations
from nonlin.frontends.pytorch.operands import TensorOrFloat
from nonlin.frontends.pytorch.outputs import OutputLayout
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec
from nonlin.targets.aten import Emitter, TracedEmitter


def decomposed(
    program: Program,
    spec: OutputSpec,
    operands: Sequence[TensorOrFloat],
    emitter: Callable[..., Emitter] = TracedEmitter,
) -> list[Tensor]:
    layout = OutputLayout(program, spec, operands)
    outputs = compute_by_operations(program, spec, operands, layout.device, emitter)
    return [copy_in_order(y, layout.axis_order(index, operands)) for index, y in enumerate(outputs)]


def copy_in_order(y: Tensor, order: list[int]) -> Tensor:
    """A copy whose axes lie in this order, since the operator's outputs alias nothing. A compiler drops the copy."""
    if order == sorted(order):
        return y.clone(memory_format=torch.contiguous_format)
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return y.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse)
