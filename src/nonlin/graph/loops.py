"""A bounded loop over passes, for formulas that search a row.

An `iterate` node holds the first value of each `state`, the next value of each, and the test. A target repeats the step
for as long as the test holds in any row that it is working on. `result` picks one state afterwards. Loops do not nest,
and have no derivative.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nonlin.graph.node import Node, Operand, make, number, walk
from nonlin.graph.ops import where


class Iteration(NamedTuple):
    """The parts of an `iterate` node: its states, their first and next values, its test and its results."""

    states: list[Node]
    first: Sequence[Node]
    following: Sequence[Node]
    test: Node  # it reads the states, but reduces nothing that depends on them
    results: list[Node]


def _states(count: int) -> list[Node]:
    return [make("state", attr=index) for index in range(count)]


def iterate(
    first: Sequence[Operand], test: Callable[..., Node], step: Callable[..., Sequence[Operand]], limit: int
) -> list[Node]:
    """Apply `step` to some values of the row while they pass `test`, at most `limit` times.

    A row that has finished keeps its values, so its result does not depend on the rows beside it. Generated
    source calls each value as `step` does, or as `test` does where `step` ignores it.
    """
    *states, taken = _states(len(first) + 1)
    goes_on = test(*states) & (taken < limit)
    names = zip(inspect.signature(step).parameters, inspect.signature(test).parameters, strict=False)
    following = [where(goes_on, new, old) for new, old in zip(step(*states), states, strict=True)]
    for index, (in_step, in_test) in enumerate(names):
        following[index] = following[index].named(f"next_{in_test if in_step == '_' else in_step}")
    counted = (taken + 1).named("next_turns")
    return parts_of(make("iterate", *map(number, (*first, 0)), *following, counted, goes_on)).results[:-1]


def parts_of(loop: Node) -> Iteration:
    count = len(loop.args) // 2
    results = [make("result", loop, attr=index) for index in range(count)]
    return Iteration(_states(count), loop.args[:count], loop.args[count:-1], loop.args[-1], results)


def limit_of(loop: Node) -> int:
    """The most iterations that a loop can take."""
    return int(parts_of(loop).test.args[1].args[1].attr)


def invariants(loop: Node) -> list[Node]:
    """The values that a loop reads, but does not change."""
    inside = changing(loop.args)
    return [node for node in walk(loop.args, lambda node: node.args if node in inside else ()) if node not in inside]


def changing(roots: Sequence[Node]) -> set[Node]:
    """The nodes whose values differ from one iteration of their loop to the next."""
    found: set[Node] = set()
    for node in walk(roots):
        if node.op == "state" or (node.op != "iterate" and not found.isdisjoint(node.args)):
            found.add(node)
    return found
