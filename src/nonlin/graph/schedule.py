"""The order of work on a row: its passes and loops, and what one pass stashes for a later one. Targets supply loops."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from nonlin.graph.loops import Iteration, changing, parts_of
from nonlin.graph.node import REDUCTIONS, Node, walk
from nonlin.graph.rare import usual_args

_WORTH_STASHING = 8  # operations; a primitive that is not expanded counts as this many
_MOST_WORK = 200_000  # operations in all passes together. With no buffers, each pass repeats those before it.


@dataclass(eq=False)
class Pass:
    """One visit to each entry of the row."""

    reductions: list[Node]
    writes: list[Node] = field(default_factory=list)  # the outputs with a value for each entry
    stashed: list[Node] = field(default_factory=list)
    recalled: list[Node] = field(default_factory=list)  # what earlier passes have stashed for this one

    @property
    def roots(self) -> list[Node]:
        return [*(node.args[0] for node in self.reductions), *self.writes]

    @property
    def work(self) -> list[Node]:
        """What it computes or reads for each entry."""
        return entry_work(self.roots, self.recalled)

    @property
    def _necessary_tests(self) -> list[Node]:
        """The tests that an entry must pass to make any difference."""
        if self.writes or self.stashed:
            return []
        first, *others = [_conditions(node.args[0], REDUCTIONS[node.op].identity) for node in self.reductions]
        return [test for test in first if all(test in set(tests) for tests in others)]

    @property
    def filter(self) -> Node | None:
        """A test that an entry must pass to make any difference. A target may skip the vectors in which none does."""
        return next(iter(self._necessary_tests), None)

    @property
    def window(self) -> tuple[Node, Node] | None:
        """Values of the row, start and stop, if only the entries with start <= position < stop make any difference."""
        tests = self._necessary_tests
        starts = [test.args[0] for test in tests if test.op == "le" and test.args[1].op == "position"]
        stops = [test.args[1] for test in tests if test.op == "lt" and test.args[0].op == "position"]
        if starts and stops and not (starts[0].per_element or stops[0].per_element):
            return starts[0], stops[0]
        return None


def _conditions(node: Node, identity: float) -> list[Node]:
    """Tests that hold wherever `node` is not `identity`."""
    if node.op == "neg":
        return _conditions(node.args[0], -identity)
    if node.op == "where" and node.args[2].equals(identity):
        return _conditions(node.args[0], 0)
    if node.op == "and":
        return [test for arg in node.args for test in _conditions(arg, 0)]
    if node.op == "le" and node.args[0].op == "max":
        return [node, *_conditions(node.args[0].args[0] <= node.args[1], 0)]
    return [node] if node.is_logical and node.per_element else []


class Loop(NamedTuple):
    parts: Iteration
    passes: list[Pass]


class Schedule(NamedTuple):
    """Only the last pass writes entries, so an output may be an input. The values of each row are written after it."""

    steps: list[Pass | Loop]
    stash: list[Node]

    @property
    def passes(self) -> list[Pass]:
        return [each for step in self.steps for each in (step.passes if isinstance(step, Loop) else [step])]

    @property
    def can_stash_in_output(self) -> bool:
        """Whether one value is stashed, after which no input is read: the output may be one of them."""
        if len(self.stash) != 1 or not self.passes[-1].writes:
            return False
        later = self.passes[[bool(each.stashed) for each in self.passes].index(True) + 1 :]
        return not any(node.op == "input" for each in later for node in each.work)


def entry_work(roots: Sequence[Node], given: Collection[Node] = ()) -> list[Node]:
    """The nodes under `roots` that vary along the row, as far down as those that are given."""
    known = set(given)
    nodes = walk(roots, lambda node: node.args if node.per_element and node not in known else ())
    return [node for node in nodes if node.per_element and node not in known]


def levels(roots: Sequence[Node], counted: Collection[Node]) -> list[list[Node]]:
    """The counted nodes, grouped so that each group needs only the results of earlier ones."""
    depth: dict[Node, int] = {}
    groups: dict[int, list[Node]] = {}
    for node in walk(roots):
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node in counted)
        if node in counted:
            groups.setdefault(depth[node], []).append(node)
    return [groups[level] for level in sorted(groups)]


def _loop(node: Node) -> Loop:
    parts = parts_of(node)
    body = walk(parts.following, lambda node: () if node.op == "iterate" else node.args)
    inside = changing(parts.following).intersection(body)
    return Loop(parts, list(map(Pass, levels(parts.following, {node for node in inside if node.op in REDUCTIONS}))))


def schedule_of(outputs: Sequence[Node], per_row: Sequence[bool], stash_room: int = 0) -> Schedule:
    """For a graph with no row primitives left. At most `stash_room` values are stashed for each entry."""
    joints = {node for node in walk(outputs) if node.op in REDUCTIONS or node.op == "iterate"} - changing(outputs)
    steps: list[Pass | Loop] = []
    for group in levels(outputs, joints):
        if reductions := [node for node in group if node.op in REDUCTIONS]:
            steps.append(Pass(reductions))
        steps += [_loop(node) for node in group if node.op == "iterate"]
    if writes := [y for y, flag in zip(outputs, per_row, strict=True) if not flag]:
        if steps and isinstance(last := steps[-1], Pass) and set(walk(writes)).isdisjoint(last.reductions):
            last.writes = writes
        else:
            steps.append(Pass([], writes))
    schedule = Schedule(steps, [])
    _choose_stash(schedule, stash_room)
    if any(work > _MOST_WORK for work in accumulate(len(each.work) for each in schedule.passes)):
        raise ValueError(
            f"the passes of this formula over a row hold more than {_MOST_WORK:,} operations, the limit for a GPU "
            "kernel or exported code: split the formula into several activations"
        )
    return schedule


def _cost(node: Node, given: Collection[Node]) -> int:
    work = walk([node], lambda each: usual_args(each) if each.per_element and each not in given else ())
    usual = (each for each in work if each.per_element and each not in given)
    return sum(_WORTH_STASHING if each.op == "call" else bool(each.args) for each in usual)


def _choose_stash(schedule: Schedule, room: int) -> None:
    """Each pass recalls the latest costly values that it shares with an earlier one."""
    maker: dict[Node, Pass] = {}
    stashed: set[Node] = set()

    def needs(node: Node) -> Sequence[Node]:
        if node in maker and len(stashed) < room and _cost(node, stashed) >= _WORTH_STASHING:
            stashed.add(node)
            schedule.stash.append(node)
            maker[node].stashed.append(node)
        return usual_args(node) if node.per_element and node not in stashed else ()

    for step in schedule.steps if room else ():
        for each in step.passes if isinstance(step, Loop) else [step]:
            each.recalled = [node for node in walk(each.roots, needs) if node in stashed]
        if isinstance(step, Pass):  # a loop may never turn
            usual = set(walk(step.roots, usual_args)).intersection(step.work)
            maker.update({node: step for node in usual if not node.is_logical and node not in maker})
