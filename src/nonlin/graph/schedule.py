"""The order of work on a row: its passes and loops, and what one pass stashes for a later one. Targets supply loops."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from nonlin.graph.loops import Iteration, changing, parts_of
from nonlin.graph.node import REDUCTIONS, Node, walk
from nonlin.graph.rare import is_rare, usual_args

_WORTH_STASHING = 8  # operations; a primitive that is not expanded counts as this many
_MOST_WORK = 200_000  # operations in all passes together. With no buffers, each pass repeats those before it.


@dataclass(eq=False)
class Pass:
    """One visit to each entry of the row."""

    reductions: list[Node]
    writes: list[Node] = field(default_factory=list)  # the outputs with a value for each entry
    stashed: list[Node] = field(default_factory=list)
    recalled: list[Node] = field(default_factory=list)  # what earlier passes have stashed for this one
    # A per-row test. Only the slow side of a `rarely` with this test reads the results, so a target may skip the pass
    # where the test fails. Such a pass writes and stashes nothing.
    guard: Node | None = None

    @property
    def roots(self) -> list[Node]:
        return [*(node.args[0] for node in self.reductions), *self.writes]

    @property
    def work(self) -> list[Node]:
        """The nodes that the pass computes or loads for each entry."""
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
    """A search, which repeats its passes."""

    parts: Iteration
    passes: list[Pass]


class Schedule(NamedTuple):
    """The steps in order. Outputs are written only in the last pass or after it, so an output may be an input."""

    steps: list[Pass | Loop]
    stash: list[Node]

    @property
    def passes(self) -> list[Pass]:
        return [each for step in self.steps for each in (step.passes if isinstance(step, Loop) else [step])]

    @property
    def usual_passes(self) -> list[Pass]:
        return [each for each in self.passes if each.guard is None]

    @property
    def can_stash_in_output(self) -> bool:
        """Whether one value is stashed, after which no input is read: the output may be one of them."""
        if len(self.stash) != 1 or not self.passes[-1].writes:
            return False
        stashing = next(index for index, each in enumerate(self.passes) if each.stashed)
        later = self.passes[stashing + 1 :]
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
        depth[node] = max((depth[arg] for arg in node.args), default=0)
        if node in counted:
            depth[node] += 1
            groups.setdefault(depth[node], []).append(node)
    return [groups[level] for level in sorted(groups)]


def _loop(node: Node) -> Loop:
    parts = parts_of(node)
    body = walk(parts.following, lambda node: () if node.op == "iterate" else node.args)
    inside = changing(parts.following).intersection(body)
    return Loop(parts, list(map(Pass, levels(parts.following, {node for node in inside if node.op in REDUCTIONS}))))


def _guards(outputs: Sequence[Node]) -> dict[Node, Node | None]:
    """For each node, the per-row test without which no output needs it, or None if there is no such test."""
    guards: dict[Node, Node | None] = dict.fromkeys(outputs)
    for node in reversed(walk(outputs)):
        for index, arg in enumerate(node.args):
            is_slow_side = is_rare(node) and not node.per_element and index == 1
            guard = node.args[0] if is_slow_side else guards[node]
            guards[arg] = guard if guards.get(arg, guard) is guard else None
    return guards


def _reducing_steps(outputs: Sequence[Node]) -> list[Pass | Loop]:
    """The reductions and searches in order. Guarded passes fit between the others, and never add to their number."""
    guards, in_loops = _guards(outputs), changing(outputs)
    turns: dict[Node, tuple[int, int]] = {}  # the plain passes that a node waits for, and the guarded ones after those
    groups: dict[tuple[int, int], list[Node]] = {}

    def needs(node: Node) -> Sequence[Node]:
        guard = guards[node] if node.op in REDUCTIONS else None
        return node.args if guard is None else (guard, *node.args)

    for node in walk(outputs, needs):
        plain, guarded = turns[node] = max((turns[arg] for arg in needs(node)), default=(0, 0))
        if (node.op in REDUCTIONS or node.op == "iterate") and node not in in_loops:
            is_guarded = node.op in REDUCTIONS and guards[node] is not None
            turns[node] = (plain, guarded + 1) if is_guarded else (plain + 1, 0)
            groups.setdefault(turns[node], []).append(node)
    steps: list[Pass | Loop] = []
    for turn in sorted(groups):
        reductions = [node for node in groups[turn] if node.op in REDUCTIONS]
        for guard in dict.fromkeys(guards[node] for node in reductions):
            steps.append(Pass([node for node in reductions if guards[node] is guard], guard=guard))
        steps += [_loop(node) for node in groups[turn] if node.op == "iterate"]
    return steps


def schedule_of(outputs: Sequence[Node], per_row: Sequence[bool], stash_room: int = 0) -> Schedule:
    """Schedule a graph that has no row primitives left. At most `stash_room` values are stashed an entry."""
    steps = _reducing_steps(outputs)
    if writes := [y for y, flag in zip(outputs, per_row, strict=True) if not flag]:
        last = steps[-1] if steps else None
        if isinstance(last, Pass) and last.guard is None and set(walk(writes)).isdisjoint(last.reductions):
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
    computed = (each for each in work if each.args and each.per_element and each not in given)
    return sum(_WORTH_STASHING if each.op == "call" else 1 for each in computed)


def _choose_stash(schedule: Schedule, room: int) -> None:
    """Have each pass load the latest costly values that it shares with an earlier one, in place of computing them."""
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
        if isinstance(step, Pass) and step.guard is None:  # a loop or a guarded pass may never run
            usual = set(walk(step.roots, usual_args)).intersection(step.work)
            maker.update({node: step for node in usual if not node.is_logical and node not in maker})
