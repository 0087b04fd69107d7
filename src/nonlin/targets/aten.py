"""A program as plain torch operations, for devices that have no kernel of ours."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.graph.node import REDUCTIONS, Node
from nonlin.graph.primitive import Machine, Precision
from nonlin.graph.program import Program
from nonlin.targets.emitter import BIT_STEPS, ArrayEmitter, array_operations, lowered

_REDUCERS = {"add": torch.sum, "max": torch.amax}


class _Emitter(ArrayEmitter):
    def __init__(self, precision: Precision, shape: Sequence[int], axes: tuple[int, ...], device: torch.device) -> None:
        self.precision, self.shape, self.axes, self.device = precision, shape, axes, device
        self.operations, self.working = array_operations(torch), getattr(torch, f"float{precision.width}")
        self.row = [size if axis in axes else 1 for axis, size in enumerate(shape, -len(shape))]

    def constant(self, value: float) -> Tensor:
        return torch.full((), value, dtype=self.working, device=self.device)

    def leaf(self, node: Node) -> Tensor:
        if node.op == "position":
            return torch.arange(math.prod(self.row), dtype=self.working, device=self.device).view(self.row)
        if node.op == "truth":
            return torch.full((), node.attr, device=self.device)
        return self.constant(math.prod(self.row) if node.op == "length" else self.precision.round(node.attr))

    def edit_bits(self, x: Tensor, steps: Sequence[tuple[str, int]]) -> Tensor:
        """torch has only signed integers, so constants wrap around, and a right shift needs a mask."""
        width = self.precision.width
        pattern, half = x.view(getattr(torch, f"int{width}")), 1 << (width - 1)
        for step, amount in steps:
            pattern = BIT_STEPS[step](pattern, (amount + half) % (2 * half) - half)
            pattern = pattern & ((1 << (width - amount)) - 1) if step == ">>" else pattern
        return pattern.view(x.dtype)

    def reduce(self, op: str, terms: Tensor) -> Tensor:
        (identity, combine), whole = REDUCTIONS[op], terms.expand(self.shape)
        if 0 in self.row:
            return self.constant(identity)
        return _REDUCERS[combine](whole, self.axes, keepdim=True) if self.axes else whole  # type: ignore[operator]

    def repeat(self, test: Callable[..., Any], step: Callable[..., list[Any]], states: list[Any]) -> Sequence[Any]:
        while test(*states).any():
            states = step(*states)
        return states


def compute(
    program: Program,
    precision: Precision,
    operands: Sequence[Tensor | float],
    shape: Sequence[int],
    axes: tuple[int, ...],
    device: torch.device,
) -> list[Tensor]:
    """The outputs in the working type, not yet broadcast. `shape` is that of the operands together."""
    emitter = _Emitter(precision, shape, axes, device)
    inputs = [
        x.to(device, torch.bool if role == "mask" else emitter.working)
        if isinstance(x, Tensor)
        else emitter.constant(precision.round(x))
        for x, role in zip(operands, program.roles, strict=True)
    ]
    machine = Machine(precision, fused=False, reorders=True)  # a lazy device hands these operations to a compiler
    return emitter.evaluate(lowered(program, machine), dict(zip(program.inputs, inputs, strict=True)))
