"""Prepare a graph for printing: constants are folded in the working precision, and polynomials become one node.

The result has one operation of its own, `polynomial`, whose `attr` holds the coefficients, highest power first.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nonlin.graph.lowering import expand_rows
from nonlin.graph.node import Node, const, make, walk
from nonlin.graph.primitive import Machine
from nonlin.targets.emitter import BIT_STEPS, array_operations

_SHORTEST_POLYNOMIAL = 3  # multiply-adds; fewer read well as they are
_ON_CONSTANTS = array_operations(np) | {"fma": lambda a, b, c: np.float64(a) * b + c}


class NamedGraph(NamedTuple):
    roots: list[Node]
    names: dict[Node, str]  # what the recipes call their values


def simplify(roots: Sequence[Node], machine: Machine) -> NamedGraph:
    """Expand the row primitives. Elementwise ones stay as calls, unless all their arguments are constants."""
    lowered = expand_rows(roots, machine, keep=("named",))
    new: dict[Node, Node] = {}
    names: dict[Node, str] = {}
    for node in walk(lowered):
        args = [new[arg] for arg in node.args]
        new[node] = args[0] if node.op == "named" else _folded(node, args, machine)
        if node.op == "named" and args[0].args:
            names.setdefault(args[0], node.attr)
    return _gather_polynomials(NamedGraph([new[root] for root in lowered], names))


def _folded(node: Node, args: list[Node], machine: Machine) -> Node:
    if node.op == "const":
        return const(machine.precision.round(node.attr))
    if node.op == "lt" and (args[0].equals(math.inf) or args[1].equals(-math.inf)):  # a limit that is turned off
        return make("truth", attr=False)
    if any(arg.op != "const" for arg in args) or node.op not in (*_ON_CONSTANTS, "call", "bits"):
        return make(node.op, *args, attr=node.attr)
    if node.op == "call":
        return simplify([node.attr.recipe(machine, *args)], machine).roots[0]
    width = machine.precision.width
    real = np.dtype(f"float{width}").type
    values = [real(arg.attr) for arg in args]
    if node.op == "bits":
        pattern = int(values[0].view(f"uint{width}"))
        for symbol, operand in node.attr:
            pattern = BIT_STEPS[symbol](pattern, operand) % (1 << width)
        return const(np.array(pattern, f"uint{width}").view(real).item())
    with np.errstate(all="ignore"):
        result = _ON_CONSTANTS[node.op](*values)
        return make("truth", attr=bool(result)) if node.is_logical else const(real(result))


def count_uses(roots: Sequence[Node], nodes: Sequence[Node]) -> Counter[Node]:
    return Counter([*roots, *(arg for node in nodes for arg in node.args)])


def _gather_polynomials(graph: NamedGraph) -> NamedGraph:
    nodes = walk(graph.roots)
    uses = count_uses(graph.roots, nodes)
    chains: dict[Node, tuple[float, ...]] = {}  # the coefficients of each step of Horner's rule
    new: dict[Node, Node] = {}
    for node in nodes:
        if node.op == "fma" and node.args[2].op == "const":
            inner, variable, term = node.args
            if inner.op == "const":
                chains[node] = (inner.attr, term.attr)
            elif inner in chains and inner.args[1] is variable and uses[inner] == 1:
                chains[node] = (*chains[inner], term.attr)
        if len(chains.get(node, ())) > _SHORTEST_POLYNOMIAL:
            new[node] = Node("polynomial", (new[node.args[1]],), chains[node])
        else:
            new[node] = make(node.op, *(new[arg] for arg in node.args), attr=node.attr)
    names = {new[node]: name for node, name in graph.names.items() if node in new}
    return NamedGraph([new[root] for root in graph.roots], names)
