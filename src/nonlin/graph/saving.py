"""The values of each row that a forward pass saves, so that its backward pass need not find them again."""

from typing import NamedTuple

from nonlin.graph.loops import changing
from nonlin.graph.lowering import expand_rows
from nonlin.graph.node import REDUCTIONS, Node, placeholder, substitute, walk
from nonlin.graph.primitive import Machine, Precision
from nonlin.graph.program import Program

_KEPT = ("kept", "alternative")  # annotations that the saved programs still need
_MOST_SAVED = 64  # each is an operand of both kernels, and a deep formula has thousands


class Saving(NamedTuple):
    """A forward pass that gives `extra` saved values after its outputs, and a vjp that takes them after its inputs.

    Neither can be differentiated again: that is what the programs they came from are for.
    """

    forward: Program
    backward: Program
    extra: int
    precision: Precision

    def reading_saved(self, vjp: Program) -> Program:
        """Like `backward`, for the vjp of only some of the outputs."""
        saved = dict(zip(self.forward.outputs[-self.extra :], self.backward.inputs[-self.extra :], strict=True))
        return vjp.cached(("reading saved", self.forward), lambda: _reading(saved, vjp, self.precision))


def _reading(saved: dict[Node, Node], vjp: Program, precision: Precision) -> Program:
    """The vjp, with a further input in the place of each saved value."""
    gradients = substitute(expand_rows(vjp.outputs, Machine(precision), keep=_KEPT), saved)
    return Program(vjp.name, [*vjp.inputs, *saved.values()], gradients, short=vjp.short, per_row=vjp.per_row)


def saving(program: Program, by: tuple[int, ...], precision: Precision) -> Saving:
    """Pair a program with its gradient by the inputs in `by`, so that they share their common reductions."""

    def build() -> Saving:
        vjp = program.vjp(by)
        outputs, gradients = (expand_rows(each.outputs, Machine(precision), keep=_KEPT) for each in (program, vjp))
        found = {node for node in walk(outputs) if node.op in (*REDUCTIONS, *_KEPT, "result")} - changing(outputs)
        read = [node for node in walk(gradients, lambda node: () if node in found else node.args) if node in found]
        saved = {node: placeholder("saved", "parameter", "row") for node in read[:_MOST_SAVED]}
        per_row = (*program.per_row, *[True] * len(saved))
        forward = Program(program.name, program.inputs, [*outputs, *saved], short=program.short, per_row=per_row)
        backward = vjp.cached(("reading saved", forward), lambda: _reading(saved, vjp, precision))
        return Saving(forward, backward, len(saved), precision)

    return program.cached(("saving", by, precision), build)
