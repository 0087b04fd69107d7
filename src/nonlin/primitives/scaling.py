"""Powers of two that keep the sums of a row in range. They change no digit, and have no derivative."""

from nonlin.graph.node import Node
from nonlin.graph.ops import bits, clip, frozen, length
from nonlin.graph.primitive import Machine, Primitive


@Primitive
def inverse_binade(machine: Machine, x: Node) -> Node:
    """The power of two that brings a positive x into [1, 2), or as near as a normal number can."""
    bias, fraction = machine.precision.exponent_bias, machine.precision.fraction_bits
    return 1 / bits(clip(x, 2.0 ** (1 - bias), 2.0 ** (bias - 1)), ("&", (2 * bias + 1) << fraction))


def summand_scale() -> Node:
    """Finite terms times this have a sum under half the largest number."""
    return frozen(inverse_binade(4 * length() + 1)).named("scale")
