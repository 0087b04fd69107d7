"""What a backward pass keeps, and which program it runs. Every route keeps the same, as checkpointing needs."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nonlin.frontends.pytorch.operands import NAMES, Operand, shape_of
from nonlin.frontends.pytorch.shortcuts import shortcuts_of
from nonlin.graph.node import walk
from nonlin.graph.ops import where
from nonlin.graph.program import Program
from nonlin.graph.saving import Saving, saving
from nonlin.graph.stages import needs_whole_rows
from nonlin.runtime.call import OutputSpec, common_shape, working_dtype

# Below these, finding the values of a row again costs less than allocating them, or than the memory that they take.
_WORTH_SAVING, _ENTRIES_FOR_EACH_SAVED = 8192, 32


def needed(flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple([index for index, flag in enumerate(flags) if flag])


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


def with_saved(program: Program, spec: OutputSpec, by: tuple[int, ...]) -> tuple[Program, OutputSpec]:
    """The forward pass whose outputs are followed by what the gradients by these operands read of each row."""
    found = saving(program, by, spec.precision(program))
    dtypes, sums = (working_dtype(spec.widest),) * found.extra, ((),) * found.extra if spec.sums else ()
    return found.forward, spec._replace(dtypes=spec.dtypes + dtypes, sums=spec.sums + sums)


def _is_worth(program: Program, count: int, shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
    if not all(type(size) is int for size in shape):  # a test of a symbolic size would compile twice
        return True
    # Sizes count to a factor of two, as they do for a shortcut.
    length = math.prod(shape[axis] for axis in axes)
    rows, length = (1 << (size - 1).bit_length() for size in (math.prod(shape) // max(length, 1), length))
    return rows * length >= _WORTH_SAVING and (length >= _ENTRIES_FOR_EACH_SAVED * count or needs_whole_rows(program))


class Pullback:
    """The gradients by the operands in `by`. It serves any operands of the same class of layouts."""

    def __init__(
        self,
        program: Program,
        spec: OutputSpec,
        operands: Sequence[Operand],
        by: tuple[int, ...],
        *,
        may_save: bool = False,
    ) -> None:
        self.by, self.program, self.results = by, program.vjp(by), len(program.outputs)
        full = common_shape(program, list(map(shape_of, operands)))
        shapes = [shape_of(operands[index]) for index in by]
        self.leading = tuple([tuple(range(-len(full), -len(shape))) for shape in shapes])  # axes that a gradient lacks
        self.squeezed: Sequence[tuple[int, ...]] = ()  # axes that the results lack, and so their cotangents
        dtypes = [NAMES[operands[index].dtype] for index in by]  # type: ignore[union-attr]
        self.spec = spec.of_gradients(self.program, shapes, full, dtypes)
        self.saving: Saving | None = None
        if may_save and program.spans_rows:
            found = saving(program, by, spec.precision(program))
            self.saving = found if found.extra and _is_worth(program, found.extra, full, spec.axes) else None
        self.forward = (program, spec) if self.saving is None else with_saved(program, spec, by)
        self.keeps_result = is_rectifier(program) and spec.dtypes == tuple(dtypes)
        is_read = self.program.cached("is_read", lambda: _reads(self.program)[self.results :])
        is_smaller = any(spec.collapsed(program))  # then only the operands tell the whole shape
        self.kept = [i for i, x in enumerate(operands) if isinstance(x, Tensor) and (is_read[i] or is_smaller)]
        self.shortcuts = shortcuts_of(self.program, self.spec, self.leading, len(operands))
        # The usual case, which needs no bookkeeping.
        self.keeps_all = len(self.kept) == len(operands) and self.saving is None
        self.gives_all = len(by) == len(operands)

    def remember(self, ctx: Any, operands: Sequence[Operand], outputs: Sequence[Tensor]) -> None:
        """`outputs` are those of `forward`."""
        ctx.pullback = self
        if self.keeps_all:
            ctx.save_for_backward(*(outputs if self.keeps_result else operands))
        else:
            ctx.numbers = [x if type(x) is float else 0.0 for x in operands]
            ctx.save_for_backward(*[operands[index] for index in self.kept], *outputs[self.results :])

    def recall(self, ctx: Any) -> tuple[Sequence[Operand], Sequence[Tensor]]:
        """The operands, with zeros for those that the gradients do not read; and the saved values of each row."""
        if self.keeps_all:
            return ctx.saved_tensors, ()
        operands, tensors = ctx.numbers.copy(), ctx.saved_tensors
        for index, tensor in zip(self.kept, tensors, strict=False):
            operands[index] = tensor
        return operands, tensors[len(self.kept) :]
