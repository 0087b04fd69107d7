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
from nonlin.targets.triton.values import Values

Stage: TypeAlias = list[Partial]


class Search(NamedTuple):
    parts: Iteration
    stages: list[Stage]


class Steps(NamedTuple):
    steps: list[Stage | Search]
    outputs: list[Node]

    @property
    def searches(self) -> bool:
        return any(isinstance(step, Search) for step in self.steps)

    @property
    def stages(self) -> list[Stage]:
        return [stage for step in self.steps for stage in (step.stages if isinstance(step, Search) else [step])]


def steps_of(program: Program, machine: Machine, *, chunked: bool) -> Steps:
    """Chunks take the online method, which saves a reading or a meeting; but not those of a search."""

    def stage(each: Pass) -> Stage:
        return list(map(plain, each.reductions))

    def build() -> Steps:
        outputs = lowered(program, machine)
        steps = [
            Search(step.parts, list(map(stage, step.passes))) if isinstance(step, Loop) else stage(step)
            for step in schedule_of(outputs, program.per_row).steps
        ]
        scheduled = Steps([step for step in steps if step], outputs)
        if not chunked or scheduled.searches or not scheduled.steps:
            return scheduled
        stages, outputs = divide(expand_rows(program.outputs, machine), machine.precision)
        return Steps([[Partial(*lower(each, machine)) for each in stage] for stage in stages], lower(outputs, machine))

    return program.cached(("steps", machine, chunked), build)


def chunks_of(stage: Stage) -> list[Node]:
    return [partial.chunk for partial in stage]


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


def follow(
    steps: Sequence[Stage | Search],
    values: Values,
    sweep: Callable[[Stage, Values], list[str]],
    *conditions: str | None,
    has_entries: bool = True,
) -> None:
    """Give `values` the results of the steps. `sweep` reduces whole rows. A search needs the conditions to go on."""
    block = values.block
    for step in steps:
        if not isinstance(step, Search):
            values.learn(zip(chunks_of(step), sweep(step, values), strict=True))
            continue
        states, first, following, test, results = step.parts
        values.compute([node for node in invariants(results[0].args[0]) if has_entries or not node.per_element])
        variables = [block.let(block.for_each_row(value), "state") for value in values.compute_rows(first)]
        turning = values.copy()
        turning.learn(zip(states, variables, strict=True))
        goes_on = block.let(block.anywhere(*turning.copy().compute_rows([test]), *conditions), "goes_on")
        with block.source.block(f"while {goes_on}"):
            inside = turning.copy()
            usual, block.sums_in_double = block.sums_in_double, False  # a threshold's bound has room to spare
            follow(step.stages, inside, sweep)
            block.sums_in_double = usual
            for variable, value in zip(
                variables, list(map(block.for_each_row, inside.compute_rows(following))), strict=True
            ):
                block.source.do(f"{variable} = {value}")
            block.source.do(f"{goes_on} = {block.anywhere(*turning.compute_rows([test]), *conditions)}")
        values.learn(zip(results, variables, strict=True))
