"""What a backward pass keeps, and which program it runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.frontends.pytorch.operands import Form, Operand
from nonlin.graph.node import walk
from nonlin.graph.ops import where
from nonlin.graph.program import Program


def is_rectifier(program: Program) -> bool:
    """Whether this is ReLU, whose slope at its result is its slope at its input.

    The next layer keeps that result anyway. Every other function keeps its input, which its tails need.
    """
    x = program.inputs[0]
    return program.cached(
        "is_rectifier", lambda: len(program.inputs) == 1 and program.outputs[0] is where(x <= 0, 0, x)
    )


def _reads(program: Program) -> list[bool]:
    nodes = set(walk(program.outputs))
    return [node in nodes or node.is_logical for node in program.inputs]


def _was_broadcast(shape: tuple[int, ...], shapes: Sequence[tuple[int, ...] | None]) -> bool:
    return any(
        len(other) > len(shape)
        or any(own == 1 and size != 1 for own, size in zip(shape[::-1], other[::-1], strict=False))
        for other in shapes
        if other is not None
    )


class Pullback:
    """The gradients by the operands in `by`. `shapes` has an entry for each operand, which is None for a number."""

    def __init__(
        self, program: Program, form: Form, shapes: Sequence[tuple[int, ...] | None], by: tuple[int, ...]
    ) -> None:
        self.by, self.program = by, program.vjp(by)
        # The shape to sum each gradient to, if its operand was broadcast. Sums and parameters need float32 at least.
        self.sums = [shape if _was_broadcast(shape, shapes) else None for shape in (shapes[i] or () for i in by)]
        is_plain = [shape is None and program.roles[i] == "data" for i, shape in zip(by, self.sums, strict=True)]
        wide = torch.promote_types(form.widest, torch.float32)
        self.form = Form(form.axes, tuple(form.widest if plain else wide for plain in is_plain))
        self.keeps_result = is_rectifier(program)
        is_read = self.program.cached("is_read", lambda: _reads(self.program)[len(program.outputs) :])
        self.kept = [index for index, shape in enumerate(shapes) if shape is not None and is_read[index]]
        # The usual case, which needs no bookkeeping.
        self.keeps_all = len(self.kept) == len(shapes)
        self.gives_all = len(by) == len(shapes) and all(shape is None for shape in self.sums)

    def remember(self, ctx: Any, operands: Sequence[Operand], outputs: Sequence[Tensor]) -> None:
        ctx.pullback = self
        if self.keeps_all:
            ctx.save_for_backward(*(outputs if self.keeps_result else operands))
        else:
            ctx.numbers = [x if type(x) is float else 0.0 for x in operands]
            ctx.save_for_backward(*[operands[index] for index in self.kept])

    def recall(self, ctx: Any) -> tuple[Operand, ...]:
        """The operands, with zeros for those that the gradients do not read."""
        if self.keeps_all:
            return ctx.saved_tensors  # type: ignore[no-any-return]
        operands = ctx.numbers.copy()
        for index, tensor in zip(self.kept, ctx.saved_tensors, strict=True):
            operands[index] = tensor
        return tuple(operands)
