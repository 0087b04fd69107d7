"""Primitives that take a float apart into a mantissa and a power of two, and put it together again."""

import math

from nonlin.graph.node import Node, Operand, const
from nonlin.graph.ops import at_most, bits, clip, fma, nearest_integer, where
from nonlin.graph.primitive import Machine, Primitive

NO_EXPONENT = const(-0.0)  # adding this zero is no operation


def round_product(machine: Machine, x: Node, factor: Operand, bias: int = 0) -> tuple[Node, Node]:
    """n = round(x·factor), and a float whose low bits hold the integer n + bias.

    Adding 1.5·2^p, where p is the count of fraction bits, pushes the fraction out of the significand.
    """
    if machine.reorders:
        n = nearest_integer(x * factor).named("n")
        return n, n + _shifter(machine, bias)
    shifted = fma(x, factor, _shifter(machine, bias)).named("shifted")
    return (shifted - _shifter(machine, bias)).named("n"), shifted


def _shifter(machine: Machine, bias: int) -> float:
    return 1.5 * 2.0**machine.precision.fraction_bits + bias


def power_of_two(machine: Machine, shifted: Node) -> Node:
    """The float whose exponent field is the low bits of `shifted`."""
    return bits(shifted, ("<<", machine.precision.fraction_bits)).named("power")


def normal_power(machine: Machine, n: Node) -> Node:
    """2ⁿ, for an integer n at which that is a normal number. One below those it is zero."""
    return power_of_two(machine, n + _shifter(machine, machine.precision.exponent_bias))


def times_power(machine: Machine, a: Node, b: Node, n: Node, share: float = 0.5) -> Node:
    """a·b·2ⁿ. `a` takes a share of the power and `b` the rest, so that each part is a normal number."""
    part, shifted = round_product(machine, n, share, machine.precision.exponent_bias)
    return (a * power_of_two(machine, shifted)) * (b * normal_power(machine, n - part))


@Primitive
def scaled(machine: Machine, a: Node, b: Node, n: Node) -> Node:
    """a * b * 2^n, for any integer n."""
    reach = 2 * machine.precision.exponent_bias
    result = times_power(machine, a, b, clip(n, -reach, reach).named("clipped"))
    # The share of a very small power is zero, and must not meet an infinite factor. Machines that reorder have no
    # mantissas, so there a·b may overflow by itself.
    return result if machine.reorders else where(abs(a * b) == math.inf, a * b, result)


@Primitive
def small_power(machine: Machine, n: Node) -> Node:
    """2^n for an integer n, clamped between 2^-100 and 1: the weight of a term that is added to one near 1."""
    return normal_power(machine, clip(n, -100, 0))


@Primitive
def exponent(machine: Machine, x: Node) -> Node:
    """The power of two that `mantissa` takes out."""
    if machine.reorders:  # such machines flush subnormals, so only exponentials need the wider range
        return NO_EXPONENT
    fraction, bias = machine.precision.fraction_bits, machine.precision.exponent_bias
    field = bits(abs(x), (">>", fraction), ("|", bias + fraction << fraction)).named("field")
    return at_most(field - (2.0**fraction + bias), bias - 1)


@Primitive
def mantissa(machine: Machine, x: Node) -> Node:
    """x times a power of two, which brings it near 1."""
    return x if machine.reorders else x * normal_power(machine, -exponent(x))
