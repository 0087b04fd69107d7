"""Functions that build the graph's operations for which Python has no operator."""

from collections.abc import Sequence

from nonlin.graph.node import Node, Operand, condition, make, number

# Operations that only a recipe may use, and only on a machine that has them.
OPTIONAL = frozenset({"round", "lookup", "inverse_root", "exp2"})


def where(test: Operand, then: Operand, otherwise: Operand) -> Node:
    return make("where", condition(test), number(then), number(otherwise))


def rarely(test: Operand, slow: Operand, fast: Operand) -> Node:
    """`where`, with the hint that a target may skip `slow` when no lane needs it."""
    return make("where", condition(test), number(slow), number(fast), attr="rarely")


def fma(a: Operand, b: Operand, c: Operand) -> Node:
    return make("fma", number(a), number(b), number(c))


def sqrt(x: Operand) -> Node:
    return make("sqrt", number(x))


def inverse_root(x: Node) -> Node:
    """1/√x, to 14 bits."""
    return make("inverse_root", x)


def hardware_exp2(x: Node) -> Node:
    """2ˣ within 2 ULP, or zero where that is subnormal."""
    return make("exp2", x)


def copysign(magnitude: Operand, sign: Operand) -> Node:
    return make("copysign", number(magnitude), number(sign))


def nearest_integer(x: Node) -> Node:
    """Round to the nearest integer, with ties to even. Every machine that reorders has this."""
    return make("round", x)


def lookup(index: Node, table: Sequence[float]) -> Node:
    """The entry that the low bits of `index` select. A table has 32 entries in float32, and 16 in float64."""
    return make("lookup", index, attr=tuple(table))


def at_least(x: Operand, low: Operand) -> Node:
    """max(x, low). A NaN `x` stays NaN, and the slope at the bound is that of `x`."""
    return make("max", number(x), number(low))


def at_most(x: Operand, high: Operand) -> Node:
    """min(x, high). A NaN `x` stays NaN, and the slope at the bound is that of `x`."""
    return make("min", number(x), number(high))


def clip(x: Operand, low: Operand, high: Operand) -> Node:
    return at_most(at_least(x, low), high)


def is_nan(x: Node) -> Node:
    return make("ne", x, x)


def times(factor: Operand, x: Operand) -> Node:
    """factor·x, where a factor of zero wins over an infinite `x`."""
    return factor * where((number(factor) == 0) & (abs(number(x)) == float("inf")), 0, x)


def bits(x: Node, *steps: tuple[str, int]) -> Node:
    """Edit the bit pattern of `x` by steps such as ("<<", 23). The operators are << >> & | and +."""
    return make("bits", x, attr=steps)


def leftover(x: Node) -> Node:
    """What was lost when the Python number `x` was rounded to the working precision."""
    return make("leftover", x)


def minus(x: Node, parameter: Node) -> Node:
    """x − parameter, right even where it cancels the digits that the parameter lost to rounding."""
    return (x - parameter) - leftover(parameter)


def frozen(x: Node) -> Node:
    """`x`, as a constant for differentiation."""
    return make("frozen", number(x))


def twin(value: Node, model: Node) -> Node:
    """Compute `value`, but differentiate `model`: the same function in a form with better derivatives."""
    return make("twin", number(value), number(model))


def alternative(general: Node, cheaper: Node) -> Node:
    """A value of the row in two forms. `cheaper` puts passes under `rarely`, so only a machine that skips them uses it.

    Derivatives are those of `general`.
    """
    return make("alternative", general, cheaper)


def row_sum(x: Node) -> Node:
    return make("row_sum", number(x))


def row_max(x: Node) -> Node:
    return make("row_max", number(x))


def row_min(x: Node) -> Node:
    return -row_max(-number(x))


def count(test: Node) -> Node:
    """The number of entries in the row for which `test` holds."""
    return row_sum(test)


def position() -> Node:
    """The index of each entry in its row, from 0."""
    return make("position")


def length() -> Node:
    """The number of entries in the row."""
    return make("length")


def pick(values: Node, index: Node) -> Node:
    """The entry of the row at a position, or 0 if the row has none there."""
    return row_sum(where(position() == index, values, 0))


def kept(x: Node) -> Node:
    """A value of the row that a forward pass may save for its backward pass, in place of the reductions under it."""
    return make("kept", x)


def depending_on(value: Node, other: Node) -> Node:
    """`value` with its own derivatives, but with the shape that it would have if it were computed from `other` too."""
    return make("stated", value, value, number(1), number(other), number(0))


def integer(x: Node) -> Node:
    """Mark a whole number, so that it is an int64 result if a formula returns it. It has no derivative."""
    return make("integer", frozen(x))


def widened(x: Operand) -> Node:
    """Mark a value, so that the results that are computed from it are float32 where the inputs have a half type."""
    return make("cast", number(x), attr="float32")


def in_row(index: Operand, ignored: Node | float | None = None) -> Node:
    """Mark the position of one entry in the row. A call checks an argument that is used so, unless it is `ignored`."""
    if ignored is None:
        return make("in_row", number(index))
    return make("in_row", number(index), number(ignored))
