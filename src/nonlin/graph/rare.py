"""Analyses of `rarely`, the selection whose slow side a target may skip when no lane needs it."""

from collections.abc import Callable, Sequence

from nonlin.graph.node import Node, walk


def is_rare(node: Node) -> bool:
    return node.op == "where" and node.attr == "rarely"


def usual_args(node: Node) -> Sequence[Node]:
    """The arguments that ordinary values need."""
    if not is_rare(node):
        return node.args
    test, _slow, fast = node.args
    return test, fast


def usual_work(roots: Sequence[Node], is_given: Callable[[Node], bool]) -> list[list[Node]]:
    """The nodes that ordinary values need, in steps. A step is one node, or rare ones that can share a branch."""
    depth: dict[Node, int] = {}
    steps: dict[tuple[int, Node], list[Node]] = {}
    for node in walk(roots, lambda node: () if is_given(node) else usual_args(node)):
        if not is_given(node):
            under = max((depth.get(arg, 0) for arg in usual_args(node)), default=0)
            if is_rare(node):  # it shares a step by its test, between what it reads and what reads it
                key, depth[node] = (under + 1, node.args[0]), under + 2
            else:
                key, depth[node] = (under, node), under
            steps.setdefault(key, []).append(node)
    return [steps[key] for key in sorted(steps, key=lambda key: key[0])]
