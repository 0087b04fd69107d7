"""Split a graph with reductions into passes over a row: each a map, then some reductions."""

from collections.abc import Sequence

from nonlin.graph.node import REDUCTIONS, Node, walk
from nonlin.graph.primitive import RowPrimitive


def mixes_row(node: Node) -> bool:
    return node.op in REDUCTIONS or isinstance(node.attr, RowPrimitive)


def _reduces(node: Node) -> bool:
    return node.op in REDUCTIONS or (isinstance(node.attr, RowPrimitive) and node.attr.reduces)


def is_per_row(root: Node) -> bool:
    """Whether `root` has one value for each row, because its inputs reach it only through reductions."""
    nodes = walk([root], lambda node: () if _reduces(node) else node.args)
    return any(map(_reduces, nodes)) and not any(node.op == "input" for node in nodes)


def reduction_passes(outputs: Sequence[Node]) -> list[list[Node]]:
    """The reductions of a lowered graph, grouped so that each group needs only the results of earlier ones."""
    depth: dict[Node, int] = {}
    passes: dict[int, list[Node]] = {}
    for node in walk(outputs):
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
        if node.op in REDUCTIONS:
            passes.setdefault(depth[node], []).append(node)
    return [passes[level] for level in sorted(passes)]


def map_of(roots: Sequence[Node]) -> list[Node]:
    """The nodes that one pass computes on the way to `roots`, with earlier reductions as its leaves."""
    return walk(roots, lambda node: () if node.op in REDUCTIONS else node.args)
