"""Guard products and quotients against subnormals, each of which stalls Intel's processors for 150 cycles.

Their conversions have no such stall, and a float32 result that is rounded from float64 has the very same bits. So it
is enough to test a sample of the operands, and to compute in float64 if one is tiny.
"""

from collections.abc import Sequence
from functools import partial

from nonlin.graph.node import Node, walk
from nonlin.graph.rare import usual_args
from nonlin.targets.llvm.builder import Slot, assign
from nonlin.targets.llvm.vectors import Registers, Vectors, for_each_copy

_TINY = (127 - 80) << 23  # the bits of 2⁻⁸⁰
_MOST_GUARDED = 8  # a longer formula would pay more for the tests than it is likely to gain
_KEEPS_TINY = ("mul", "div", "neg", "abs", "min", "max", "copysign", "where")  # one tiny operand is enough


def _may_be_tiny(node: Node, tiny_operands: list[bool]) -> bool:
    if node.op in ("add", "sub"):
        return all(tiny_operands)
    if node.op == "bits":
        return [operator for operator, _ in node.attr] == ["<<"]  # a power of two
    return (node.op == "input" and not node.is_logical) or (node.op in _KEEPS_TINY and any(tiny_operands))


def guarded_products(roots: Sequence[Node], work: Sequence[Node]) -> dict[Node, list[Node]]:
    """The products and quotients in `work` that have operands which may be tiny, with those operands."""
    tiny: set[Node] = set()
    for node in walk(roots):
        if _may_be_tiny(node, [arg in tiny for arg in usual_args(node)]):
            tiny.add(node)
    products = [node for node in work if node.op in ("mul", "div") and node in tiny]
    if len(products) > _MOST_GUARDED:
        return {}
    return {node: [arg for arg in node.args if arg in tiny] for node in products}


def print_guarded_product(vectors: Vectors, node: Node, tested: Sequence[Node], known: Registers) -> list[str]:
    """Print a product or a quotient, in float64 if the first vector of a tested operand holds a tiny value."""
    sizes = [vectors.integer_steps(vectors.to_bits(known[arg][0]), "i32", ("<<", 1)) for arg in tested]
    nonzero = vectors.integer_steps(vectors.unsigned_minimum(sizes), "i32", ("+", -1))  # a harmless zero wraps round
    is_tiny = vectors.emit(f"icmp ult {vectors.integers} {nonzero}, splat (i32 {_TINY << 1})")
    operands = [known[arg] for arg in node.args]
    results = [Slot(vectors.function, vectors.floats) for _ in max(operands, key=len)]

    def in_float64(*args: str) -> str:
        a, b = (vectors.cast("fpext", arg, "float", "double") for arg in args)
        return vectors.cast("fptrunc", vectors.emit(f"f{node.op} {vectors.of('double')} {a}, {b}"), "double", "float")

    def print_wide() -> None:
        vectors.function.mark_cold()
        assign(results, for_each_copy(in_float64, *operands))

    def print_plain() -> None:
        assign(results, for_each_copy(partial(vectors.apply, node.op), *operands))

    vectors.function.either(vectors.in_any_lane([is_tiny]), print_wide, print_plain)
    return [result.get() for result in results]
