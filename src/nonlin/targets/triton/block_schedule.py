"""The work of a row program, as the stages and searches that a block goes through."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, TypeAlias

from nonlin.graph.chunks import Partial, divide, plain
from nonlin.graph.loops import Iteration, invariants
from nonlin.graph.lowering import expand_rows, lower
from nonlin.graph.node import REDUCTIONS, Node
from nonlin.graph.ops import position
from nonlin.graph.primitive import Machine
from nonlin.graph.program import Program
from nonlin.graph.schedule import Loop, Pass, schedule_of
from nonlin.targets.emitter import lowered, pending
from nonlin.targets.triton.values import ChunkValues

StageReductions: TypeAlias = list[Partial]  # the reductions that take one pass over a row
ReduceRows: TypeAlias = Callable[[StageReductions, ChunkValues], list[str]]


class Search(NamedTuple):
    """A loop over passes, such as the search for a threshold."""

    parts: Iteration
    stages: list[StageReductions]


class BlockSchedule(NamedTuple):
    steps: list[StageReductions | Search]
    outputs: list[Node]

    @property
    def searches(self) -> bool:
        return any(isinstance(step, Search) for step in self.steps)

    @property
    def stages(self) -> list[StageReductions]:
        return [stage for step in self.steps for stage in (step.stages if isinstance(step, Search) else [step])]


def block_schedule(program: Program, machine: Machine, *, chunked: bool) -> BlockSchedule:
    """Schedule a program. Chunks take the online method, which saves a reading or an exchange, unless it searches."""

    def stage(each: Pass) -> StageReductions:
        return list(map(plain, each.reductions))

    def build() -> BlockSchedule:
        outputs = lowered(program, machine)
        steps = [
            Search(step.parts, list(map(stage, step.passes))) if isinstance(step, Loop) else stage(step)
            for step in schedule_of(outputs, program.per_row).steps
        ]
        scheduled = BlockSchedule([step for step in steps if step], outputs)
        if not chunked or scheduled.searches or not scheduled.steps:
            return scheduled
        stages, outputs = divide(expand_rows(program.outputs, machine), machine.precision)
        steps = [[Partial(*lower(each, machine)) for each in stage] for stage in stages]
        return BlockSchedule(steps, lower(outputs, machine))

    return program.cached(("steps", machine, chunked), build)


def reductions_of(stage: StageReductions) -> list[Node]:
    return [partial.chunk for partial in stage]


def reduce_chunk(stage: StageReductions, values: ChunkValues) -> list[str]:
    return values.compute_rows(reductions_of(stage))


def position_comparisons(roots: Sequence[Node], known: Container[Node]) -> dict[Node, Node]:
    """Find each test of whether an entry's position equals a value that needs no further reduction, with that value.

    In a chunk that does not hold that position, the test has the same outcome for every entry.
    """
    found = {}
    for node in pending(roots, known):
        if node.op in ("eq", "ne") and any(arg is position() for arg in node.args):
            value = node.args[1] if node.args[0] is position() else node.args[0]
            if not value.per_element and not any(each.op in REDUCTIONS for each in pending([value], known)):
                found[node] = value
    return found


def print_steps(
    steps: Sequence[StageReductions | Search],
    values: ChunkValues,
    reduce_rows: ReduceRows,
    *conditions: str | None,
    has_entries: bool = True,
) -> None:
    """Print the steps, and define their results in `values`.

    A search continues only where the conditions hold. `has_entries` is false if `values` holds only those of the rows.
    """
    for step in steps:
        if isinstance(step, Search):
            loop = step.parts.results[0].args[0]
            values.compute([node for node in invariants(loop) if has_entries or not node.per_element])
            _print_search(step, values, reduce_rows, conditions)
        else:
            values.define(zip(reductions_of(step), reduce_rows(step, values), strict=True))


def _print_search(
    search: Search, values: ChunkValues, reduce_rows: ReduceRows, conditions: Sequence[str | None]
) -> None:
    block, (states, first, following, test, results) = values.block, search.parts
    variables = [block.let(block.for_each_row(value), "state") for value in values.compute_rows(first)]
    in_loop = values.copy()
    in_loop.define(zip(states, variables, strict=True))
    continues = block.let(block.holds_anywhere(*in_loop.copy().compute_rows([test]), *conditions), "continues")
    with block.writer.block(f"while {continues}"):
        inside = in_loop.copy()
        usual, block.sums_in_double = block.sums_in_double, False  # a threshold's bound has room to spare
        print_steps(search.stages, inside, reduce_rows)
        block.sums_in_double = usual
        next_states = [block.for_each_row(value) for value in inside.compute_rows(following)]
        for variable, value in zip(variables, next_states, strict=True):
            block.writer.do(f"{variable} = {value}")
        block.writer.do(f"{continues} = {block.holds_anywhere(*in_loop.compute_rows([test]), *conditions)}")
    values.define(zip(results, variables, strict=True))
