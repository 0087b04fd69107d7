"""Steer products and quotients round subnormals, each of which stalls Intel's processors for 150 cycles.

Their conversions have no such stall, and a float32 result that is rounded from float64 has the very same bits. So it
is enough to look at a sample of the operands, and to take that detour if one is tiny.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from nonlin.graph.node import Node, walk
from nonlin.graph.rare import usual_args
from nonlin.targets.llvm.branches import COLD, assign, each, in_any_lane, least
from nonlin.targets.llvm.builder import Slot

if TYPE_CHECKING:
    from nonlin.targets.llvm.vectors import Known, Vectors

_TINY = 127 - 80 << 23  # the bits of 2⁻⁸⁰
_MOST_WATCHED = 8  # a longer formula would pay more for the looking than it is likely to gain
_KEEPING = ("mul", "div", "neg", "abs", "min", "max", "copysign", "where")


def _may_be_tiny(node: Node, operands: list[bool]) -> bool:
    if node.op in ("add", "sub"):
        return all(operands)
    if node.op == "bits":
        return len(node.attr) == 1 and node.attr[0][0] == "<<"  # a power of two
    return (node.op == "input" and not node.is_logical) or (node.op in _KEEPING and any(operands))


def watched(roots: Sequence[Node], work: Sequence[Node]) -> dict[Node, list[Node]]:
    """The products and quotients in `work` that have operands which may be tiny, with those operands."""
    tiny: set[Node] = set()
    for node in walk(roots):
        if _may_be_tiny(node, [arg in tiny for arg in usual_args(node)]):
            tiny.add(node)
    products = [node for node in work if node.op in ("mul", "div") and node in tiny]
    return {node: [arg for arg in node.args if arg in tiny] for node in products if len(products) <= _MOST_WATCHED}


def print_watched(vectors: Vectors, node: Node, suspects: Sequence[Node], known: Known) -> list[str]:
    sizes = [vectors.integer_steps(vectors.to_bits(known[arg][0]), "i32", ("<<", 1)) for arg in suspects]
    nonzero = vectors.integer_steps(least(vectors, sizes), "i32", ("+", -1))  # a zero wraps round, and is harmless
    is_tiny = vectors.emit(f"icmp ult {vectors.integers} {nonzero}, splat (i32 {_TINY << 1})")
    operands = [known[arg] for arg in node.args]
    results = [Slot(vectors.function, vectors.floats) for _ in max(operands, key=len)]

    def widened(*args: str) -> str:
        a, b = (vectors.cast("fpext", arg, "float", "double") for arg in args)
        return vectors.cast("fptrunc", vectors.emit(f"f{node.op} {vectors.of('double')} {a}, {b}"), "double", "float")

    def detour() -> None:
        vectors.function.do(COLD)
        assign(results, each(widened, *operands))

    usual = partial(vectors.apply, node.op)
    vectors.function.either(in_any_lane(vectors, [is_tiny]), detour, lambda: assign(results, each(usual, *operands)))
    return [result.get() for result in results]
