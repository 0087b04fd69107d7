"""What a backward pass keeps, and which program it runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.frontends.torch.operands import Form, Operand, common_shape, shape_of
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


class Pullback:
    """The gradients by the operands in `by`, for any operands with the shapes and dtypes of these."""

    def __init__(self, program: Program, form: Form, operands: Sequence[Operand], by: tuple[int, ...]) -> None:
        self.by, self.program = by, program.vjp(by)
        full, working = common_shape(program, operands), form.widest
        shapes = [tuple(shape_of(operands[index])) for index in by]
        # The shape to sum each gradient to, if its operand was broadcast. Sums and parameters need float32 at least.
        self.sums = [None if len(shape) == len(full) and shape == full else shape for shape in shapes]
        is_plain = [
            shape is None and program.roles[index] == "data" for index, shape in zip(by, self.sums, strict=True)
        ]
        wide = torch.promote_types(working, torch.float32)
        self.form = Form(form.axes, tuple(working if plain else wide for plain in is_plain))
        self.keeps_result = is_rectifier(program)
        is_read = self.program.cached("is_read", lambda: _reads(self.program)[len(program.outputs) :])
        self.kept = [index for index, x in enumerate(operands) if isinstance(x, Tensor) and is_read[index]]

    def remember(self, ctx: Any, operands: Sequence[Operand], outputs: Sequence[Tensor]) -> None:
        ctx.pullback = self
        ctx.numbers = [x if type(x) is float else 0.0 for x in operands]
        ctx.save_for_backward(*(outputs if self.keeps_result else [operands[index] for index in self.kept]))

    def recall(self, ctx: Any) -> list[Operand]:
        """The operands, with zeros for those that the gradients do not read."""
        operands: list[Operand] = ctx.numbers.copy()
        for index, tensor in zip(self.kept, ctx.saved_tensors):  # noqa: B905 (this runs in every backward pass)
            operands[index] = tensor
        return operands
