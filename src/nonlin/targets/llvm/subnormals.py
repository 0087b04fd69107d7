"""Keep subnormals from slowing products and quotients, without changing a bit of their results.

On Intel's processors each one stalls for 150 cycles. Their conversions have no such stall, so a guarded operation
tests a sample of its operands, and computes in float64 if one is tiny. On AMD's Zen 5, a multiplication whose result
underflows takes three times as long, but a fused multiply-add does not, so that is printed in its place.
"""

from collections.abc import Sequence
from functools import partial

from nonlin.graph.node import Node, walk
from nonlin.graph.rare import usual_args
from nonlin.targets.llvm.builder import Slot, assign
from nonlin.targets.llvm.vectors import Registers, Vectors, for_each_copy

_TINY, _TINY_BITS = 2.0**-80, (127 - 80) << 23
_MOST_GUARDED = 16  # a longer formula would pay more for the tests than it is likely to gain
_KEEPS_TINY = ("mul", "div", "neg", "abs", "min", "max", "copysign", "where")  # one tiny operand is enough


def _is_power_of_two(node: Node) -> bool:
    """Whether the node makes or moves an exponent field."""
    return node.op == "bits" and [operator for operator, _ in node.attr] in (["<<"], ["<<", "&"], ["+"])


def underflowing_products(roots: Sequence[Node]) -> set[Node]:
    """The products that may underflow on inputs of an ordinary size: those with an exponential among their factors."""
    small: set[Node] = set()
    for node in walk(roots):
        factors = node.args[:2] if node.op == "fma" else node.args if node.op in _KEEPS_TINY else ()
        if _is_power_of_two(node) or not small.isdisjoint(factors):
            small.add(node)
    return {node for node in small if node.op == "mul"}


def _may_be_tiny(node: Node, tiny_operands: list[bool]) -> bool:
    if node.op in ("add", "sub"):
        return all(tiny_operands)
    if node.op == "max" and node.args[1].op == "const" and node.args[1].attr >= _TINY:
        return False
    if node.op == "fma":
        return any(tiny_operands[:2]) and tiny_operands[2]
    is_number_input = node.op == "input" and not node.is_logical
    return is_number_input or _is_power_of_two(node) or (node.op in _KEEPS_TINY and any(tiny_operands))


def guarded_products(roots: Sequence[Node], work: Sequence[Node]) -> dict[Node, list[Node]]:
    """The products, quotients and multiply-adds in `work` that have factors which may be tiny, with those factors."""
    tiny: set[Node] = set()
    for node in walk(roots):
        if _may_be_tiny(node, [arg in tiny for arg in usual_args(node)]):
            tiny.add(node)
    products = [node for node in work if node.op in ("mul", "div", "fma") and not tiny.isdisjoint(node.args[:2])]
    if len(products) > _MOST_GUARDED:
        return {}
    return {node: [arg for arg in node.args[:2] if arg in tiny] for node in products}


def _sum_rounded_to_odd(vectors: Vectors, a: str, b: str) -> str:
    """a + b in float64, with its last bit set if it is inexact. Rounding that to float32 then rounds only once."""
    doubles, words, emit = vectors.of("double"), vectors.of("i64"), vectors.emit

    def subtract(x: str, y: str) -> str:
        return emit(f"fsub {doubles} {x}, {y}")

    total = emit(f"fadd {doubles} {a}, {b}")
    b_part = subtract(total, a)
    lost = emit(f"fadd {doubles} {subtract(a, subtract(total, b_part))}, {subtract(b, b_part)}")  # Knuth's two-sum
    pattern, lost_pattern = (vectors.cast("bitcast", x, "double", "i64") for x in (total, lost))
    rounded_up = emit(f"ashr {words} {emit(f'xor {words} {pattern}, {lost_pattern}')}, splat (i64 63)")  # −1 or 0
    odd = vectors.integer_steps(pattern, "i64", ("+", rounded_up), ("|", 1))
    is_inexact = emit(f"fcmp one {doubles} {lost}, zeroinitializer")
    return vectors.cast("bitcast", vectors.select(is_inexact, odd, pattern, "i64"), "i64", "double")


def _in_float64(vectors: Vectors, op: str, *args: str) -> str:
    """The float32 result of an operation. Float64 holds a product exactly, and twice the digits of a quotient."""
    a, b, *addend = (vectors.cast("fpext", arg, "float", "double") for arg in args)
    wide = vectors.emit(f"{'fdiv' if op == 'div' else 'fmul'} {vectors.of('double')} {a}, {b}")
    return vectors.cast("fptrunc", _sum_rounded_to_odd(vectors, wide, *addend) if addend else wide, "double", "float")


def print_guarded_product(vectors: Vectors, node: Node, tested: Sequence[Node], known: Registers) -> list[str]:
    """Print such an operation, in float64 if the first vector of a tested factor holds a tiny value."""
    sizes = [vectors.integer_steps(vectors.to_bits(known[arg][0]), "i32", ("<<", 1)) for arg in tested]
    nonzero = vectors.integer_steps(vectors.unsigned_minimum(sizes), "i32", ("+", -1))  # a harmless zero wraps round
    is_tiny = vectors.emit(f"icmp ult {vectors.integers} {nonzero}, splat (i32 {_TINY_BITS << 1})")
    operands = [known[arg] for arg in node.args]
    results = [Slot(vectors.function, vectors.floats) for _ in max(operands, key=len)]

    def print_wide() -> None:
        vectors.function.mark_cold()
        assign(results, for_each_copy(partial(_in_float64, vectors, node.op), *operands))

    def print_plain() -> None:
        assign(results, for_each_copy(partial(vectors.apply, node.op), *operands))

    vectors.function.either(vectors.in_any_lane([is_tiny]), print_wide, print_plain)
    return [result.get() for result in results]
