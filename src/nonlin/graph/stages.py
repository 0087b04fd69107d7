"""A row program as programs on chunks of the row, for rows that span threads, Dask's blocks or a GPU's workgroups."""

from collections.abc import Sequence
from typing import NamedTuple

from nonlin.graph.chunks import divide
from nonlin.graph.lowering import expand_rows
from nonlin.graph.node import REDUCTIONS, Node, placeholder, substitute, walk
from nonlin.graph.ops import length
from nonlin.graph.primitive import SINGLE, Machine, Precision
from nonlin.graph.program import Program

_MOST_REDUCTIONS = 64  # each stage starts from the inputs again, so many stages take quadratic time


class Stage(NamedTuple):
    """One reading of the row."""

    reduce: Program  # gives the partial results of one chunk, from all the values so far
    merge: Program  # gives further values, from the partial results of a row's chunks


class StageEpilogue(NamedTuple):
    """An elementwise program that runs after the stages, for some of the outputs."""

    program: Program
    reads: list[int]  # indices into the values so far
    outputs: list[int]


class Stages(NamedTuple):
    """The stages work on a list of values. It begins as the inputs and the row's length, and each stage appends."""

    stages: list[Stage]
    epilogues: list[StageEpilogue]


def needs_whole_rows(program: Program) -> bool:
    """Whether the program searches a row, counts positions in one, or has too many reductions to run in stages."""

    def find() -> bool:
        ops = [node.op for node in walk(expand_rows(program.outputs, Machine(SINGLE)))]
        return "position" in ops or "iterate" in ops or len([op for op in ops if op in REDUCTIONS]) > _MOST_REDUCTIONS

    return program.spans_rows and program.cached("needs whole rows", find)


def stages_of(program: Program, precision: Precision) -> Stages:
    return program.cached(("stages", precision), lambda: _build(program, precision))


def _build(program: Program, precision: Precision) -> Stages:
    # Only the row primitives are expanded. The rest are left to each worker, which knows its own processor.
    divided = divide(expand_rows(program.outputs, Machine(precision)), precision)
    known = {length(): placeholder("length", "parameter", "row")}
    inputs = [*program.inputs, *known.values()]

    def part(inputs: Sequence[Node], roots: Sequence[Node], *, per_row: bool) -> Program:
        flags = [per_row] * len(roots)
        return Program(program.name, inputs, substitute(roots, known), short=program.short, per_row=flags)

    stages = []
    for partials in divided.stages:
        chunks, slots, merged = zip(*partials, strict=True)
        stages.append(Stage(part(inputs, chunks, per_row=True), part(slots, merged, per_row=True)))
        known |= {node: placeholder(node.op, "parameter", "row") for node in chunks}
        inputs += [known[node] for node in chunks]
    epilogues = []
    for per_row in sorted(set(program.per_row)):
        outputs = [index for index, flag in enumerate(program.per_row) if flag == per_row]
        reads = [index for index, node in enumerate(inputs) if not (per_row and node.per_element)]
        epilogue = part([inputs[index] for index in reads], [divided.outputs[i] for i in outputs], per_row=False)
        epilogues.append(StageEpilogue(epilogue, reads, outputs))
    return Stages(stages, epilogues)
