"""Expand primitives by their recipes, leaving only operations that a target prints."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from nonlin.graph.float_mode import default_float_mode
from nonlin.graph.node import Node, const, make, walk
from nonlin.graph.primitive import Machine, Primitive, RowPrimitive

_ANNOTATIONS = frozenset({"stated", "twin", "frozen", "named", "kept", "alternative"})


@default_float_mode()
def expand_rows(roots: Sequence[Node], machine: Machine, *, keep: Collection[str] = ()) -> list[Node]:
    """Expand only the row primitives under the roots."""
    elementwise = frozenset(name for name, entry in Primitive.by_name.items() if not isinstance(entry, RowPrimitive))
    return lower(roots, replace(machine, native=elementwise), keep=keep)


def lower(roots: Sequence[Node], machine: Machine, *, keep: Collection[str] = ()) -> list[Node]:
    """Expand every primitive under the roots, except those in `machine.native`, and drop annotations not in `keep`."""
    dropped = _ANNOTATIONS.difference(keep)
    lowered: dict[Node, Node] = {}

    def needed(node: Node) -> Sequence[Node]:
        if node in lowered:
            return ()
        if node.op not in dropped:
            return node.args
        return node.args[1:] if node.op == "alternative" and machine.skips_passes else node.args[:1]

    def visit(root: Node) -> Node:
        for node in walk([root], needed):
            if node not in lowered:
                result = rebuild(node, [lowered[arg] for arg in needed(node)])
                lowered[node] = lowered[result] = result
        return lowered[root]

    def rebuild(node: Node, args: list[Node]) -> Node:
        if node.op in dropped:
            return args[0]
        if node.op == "call" and node.attr.name not in machine.native:
            return visit(node.attr.recipe(machine, *args))
        if node.op == "leftover":
            return _leftover(args[0], machine)
        return make(node.op, *args, attr=node.attr)

    return [visit(root) for root in roots]


def _leftover(x: Node, machine: Machine) -> Node:
    if x.op == "const" and math.isfinite(rounded := machine.precision.round(x.attr)):
        return const(x.attr - rounded)
    if x.op == "input" and machine.wide_scalars and machine.precision.width < 64:
        return make("leftover", x)
    return const(0)
