"""Analyses of `rarely`, the selection whose slow side a target may skip when no lane needs it."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from nonlin.graph.node import Node, number, rewrite, walk
from nonlin.graph.ops import where
from nonlin.graph.primitive import Machine


def is_rare(node: Node) -> bool:
    return node.op == "where" and node.attr == "rarely"


def usual_args(node: Node) -> Sequence[Node]:
    """The arguments that ordinary values need."""
    return node.args[::2] if is_rare(node) else node.args


def usual_work(roots: Sequence[Node], is_given: Callable[[Node], bool]) -> list[list[Node]]:
    """The nodes that ordinary values need, in steps. A step is one node, or rare ones that can share a branch."""
    depth: dict[Node, int] = {}
    steps: dict[tuple[int, Node], list[Node]] = {}
    for node in walk(roots, lambda node: () if is_given(node) else usual_args(node)):
        if not is_given(node):
            under = max((depth.get(arg, 0) for arg in usual_args(node)), default=0)
            depth[node] = under + 2 * is_rare(node)
            steps.setdefault((under + 1, node.args[0]) if is_rare(node) else (under, node), []).append(node)
    return [steps[key] for key in sorted(steps, key=lambda key: key[0])]


def _rewritten(root: Node, machine: Machine, rule: Callable[[Node, Node, Node], Node]) -> Node:
    """`root`, with `rule(test, slow, fast)` for each rare node. Only the primitives that hold one are expanded."""

    def replacement(node: Node, args: list[Node]) -> Node | None:
        if node.op == "call" and any(map(is_rare, walk([recipe := node.attr.recipe(machine, *args)]))):
            return _rewritten(recipe, machine, rule)
        return rule(*args) if is_rare(node) else None

    return rewrite([root], replacement)[0]


def without_branches(root: Node, machine: Machine) -> tuple[Node, Node, Node] | None:
    """Whether an element is rare, its result in any case, and its result if it is not. None if nothing is rare."""
    tests: list[Node] = []

    def fast_side(test: Node, slow: Node, fast: Node) -> Node:
        tests.append(test)
        return fast

    usual = _rewritten(root, machine, fast_side)
    if not tests:
        return None
    return number(reduce(operator.or_, dict.fromkeys(tests))), _rewritten(root, machine, where), usual
