"""Building blocks of the recipes: polynomials, rounding, and exact sums and products."""

import math
from collections.abc import Callable, Sequence

from nonlin.graph.node import Node, Operand, const, number
from nonlin.graph.ops import at_least, at_most, bits, clip, fma, inverse_root, sqrt, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.coefficients import COEFFICIENTS

_LONGEST_CHAIN = 10


def polynomial(x: Node, coefficients: Sequence[Operand]) -> Node:
    """Evaluate a polynomial, given constant term first, by Horner's rule. A long one uses two chains, for latency."""
    if len(coefficients) <= _LONGEST_CHAIN:
        return _horner(x, coefficients)
    even, odd = (_horner(x * x, coefficients[start::2]) for start in (3, 4))
    return _horner(x, [*coefficients[:3], fma(odd, x, even)])


def _horner(x: Node, coefficients: Sequence[Operand]) -> Node:
    result = number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def fitted_coefficients(machine: Machine, name: str) -> tuple[float, ...]:
    """The polynomial of this name in `coefficients`, for the machine's precision."""
    return COEFFICIENTS[name][machine.precision.name]


def avoid_subnormal(machine: Machine, x: Node, direction: int = 1) -> Node:
    """Move `x` by 2⁻⁵⁵, so that neither it nor its square is subnormal, on a machine where subnormals are slow."""
    return x + direction * 2.0**-55 if machine.stalls else x


def without_subnormals(
    machine: Machine, function: Callable[[Node], Node], x: Node, *, above: bool = False, slope: float = 1
) -> Node:
    """Compute function(x) with no subnormal on the way, for a function that is tangent to slope·x at zero.

    The function must lie below that line elsewhere, or `above` it. The line then gives the result for a tiny x.
    """
    if not machine.stalls:
        return function(x)
    if above:  # the function itself turns −0 into 0, and both ways must give the same bits
        return at_least(function(avoid_subnormal(machine, x, -1)), slope * (x + 0.0))
    return at_most(function(avoid_subnormal(machine, x)), slope * x)


def split_constant(machine: Machine, value: float, tail: float, spare_bits: int) -> tuple[float, float]:
    """Split the constant value + tail into high + low, where high times an integer of `spare_bits` bits is exact."""
    unit = 2.0 ** (math.frexp(value)[1] - machine.precision.fraction_bits - 1 + spare_bits)
    high = round(value / unit) * unit
    return high, (value - high) + tail


def split(machine: Machine, x: Node) -> tuple[Node, Node]:
    """Split x into high + low, where the product of two high parts is exact."""
    width, dropped = machine.precision.width, machine.precision.fraction_bits // 2 + 1
    high = bits(x, ("&", (1 << width) - (1 << dropped))).named("high")
    return high, (x - high).named("low")


@Primitive
def exact_fma(machine: Machine, a: Node, b: Node, c: Node) -> Node:
    """a*b + c where the two nearly cancel, without the rounding error of the product."""
    if machine.fused:
        return fma(a, b, c)
    (a_high, a_low), (b_high, b_low) = split(machine, a), split(machine, b)
    return fma(a_low, b, fma(a_high, b_low, fma(a_high, b_high, c)))


exact_fma.slopes(lambda a, b, c: (b, a, 1))


def sum_error(a: Node, b: Node) -> Node:
    """What rounding a + b loses (Knuth's two-sum)."""
    b_part = (a + b) - a
    return (a - ((a + b) - b_part)) + (b - b_part)


@Primitive
def squared_plus(machine: Machine, x: Node, b: Node) -> Node:
    """x * x + b."""
    x = where(abs(x) < 2.0**-76, 0, x) if machine.stalls else x
    return fma(x, x, b)


squared_plus.slopes(lambda x, b: (2 * x, 1))


@Primitive
def plain_sqrt(machine: Machine, x: Node) -> Node:
    """sqrt(x) for a finite x above zero."""
    if not machine.has("inverse_root"):
        return sqrt(x)
    guess = x * inverse_root(x)  # one step of Newton's method follows, which leaves the divider free
    return fma(fma(-guess, guess, x), 0.5 * inverse_root(x), guess)


plain_sqrt.slopes(lambda x: 0.5 / plain_sqrt(x))


@Primitive
def largest(machine: Machine) -> Node:
    """The largest finite number."""
    return const(machine.precision.largest)


@Primitive
def epsilon(machine: Machine) -> Node:
    """The spacing of floats just above 1."""
    return const(2.0**-machine.precision.fraction_bits)


@Primitive
def has_cheap_branches(machine: Machine) -> Node:
    """1 if `rarely` costs less than a few selections, and otherwise 0."""
    return const(machine.branches == "by vector")


def finite(x: Operand) -> Node:
    """`x` with an infinity replaced by the largest number, so that it can meet a factor that has vanished."""
    return clip(x, -largest(), largest())


def linear_near_zero(function: Primitive, slope: float = 1) -> None:
    """Tell `graph.full_range` that a function is linear near zero, so that a tiny argument keeps its digits."""
    function.unfolded = lambda x: where(abs(x) < 2.0**-60, slope * x, function(x))
