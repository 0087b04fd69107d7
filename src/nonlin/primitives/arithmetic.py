"""Building blocks of the recipes: polynomials, rounding, and exact sums and products."""

import math
from collections.abc import Sequence

from nonlin.graph.node import Node, Operand, const, number
from nonlin.graph.ops import bits, clip, fma, nearest_integer
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.coefficients import COEFFICIENTS

_LONGEST_CHAIN = 10


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Horner's rule, with the constant term first. The high terms of a long one run as two chains, to cut latency."""
    if len(coefficients) <= _LONGEST_CHAIN:
        return _horner(x, coefficients)
    even, odd = (_horner(x * x, coefficients[start::2]) for start in (3, 4))
    return _horner(x, [*coefficients[:3], fma(odd, x, even)])


def _horner(x: Node, coefficients: Sequence[Operand]) -> Node:
    result = number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def fitted(machine: Machine, name: str) -> tuple[float, ...]:
    return COEFFICIENTS[name][machine.precision.name]


def round_product(machine: Machine, x: Node, factor: float, bias: int = 0) -> tuple[Node, Node]:
    """n = round(x·factor), and a float whose low bits hold the integer n + bias.

    Adding 1.5·2^p, where p is the count of fraction bits, pushes the fraction out of the significand.
    """
    shifter = 1.5 * 2.0**machine.precision.fraction_bits + bias
    if machine.reorders:
        n = nearest_integer(x * factor).named("n")
        return n, n + shifter
    shifted = fma(x, factor, shifter).named("shifted")
    return (shifted - shifter).named("n"), shifted


def power_of_two(machine: Machine, shifted: Node) -> Node:
    """The float whose exponent field is the low bits of `shifted`."""
    return bits(shifted, ("<<", machine.precision.fraction_bits)).named("power")


def split_constant(machine: Machine, value: float, tail: float, spare_bits: int) -> tuple[float, float]:
    """value + tail as high + low, where high times an integer of `spare_bits` bits is exact."""
    unit = 2.0 ** (math.frexp(value)[1] - machine.precision.fraction_bits - 1 + spare_bits)
    high = round(value / unit) * unit
    return high, (value - high) + tail


def split(machine: Machine, x: Node) -> tuple[Node, Node]:
    """x as high + low, where the product of two high parts is exact."""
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
def largest(machine: Machine) -> Node:
    """The largest finite number."""
    return const(machine.precision.largest)


def finite(x: Operand) -> Node:
    """`x` with an infinity replaced by the largest number, so that it can meet a factor that has vanished."""
    return clip(x, -largest(), largest())
