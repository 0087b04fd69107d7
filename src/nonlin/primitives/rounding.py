"""Rounding to an integer. The slope is zero everywhere, as in PyTorch."""

from nonlin.graph.node import Node
from nonlin.graph.ops import copysign, nearest_integer, where
from nonlin.graph.primitive import Machine, Primitive


@Primitive
def rint(machine: Machine, x: Node) -> Node:
    """The nearest integer, with ties to even. Adding a large power of two pushes the fraction out."""
    if machine.reorders or machine.has("round"):
        return nearest_integer(x)
    shifter = 2.0**machine.precision.fraction_bits
    return where(abs(x) < shifter, copysign((abs(x) + shifter) - shifter, x), x)


def floor(x: Node) -> Node:
    return where(rint(x) > x, rint(x) - 1, rint(x))


def ceil(x: Node) -> Node:
    return -floor(-x)


rint.slopes(lambda x: 0)
