"""sin, cos and arctan. The first two are within 4 ULP + 4ε·|x|, which a two-term reduction by π gives."""

import math

from nonlin.graph.node import Node
from nonlin.graph.ops import bits, clip, copysign, fma, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.arithmetic import fitted, polynomial, round_product, split_constant
from nonlin.primitives.coefficients import PI_TAIL


def _signed_sine(machine: Machine, x: Node, turns: Node, shifted: Node) -> Node:
    """sin(x − turns·π), negated if the integer in the low bits of `shifted` is odd."""
    precision = machine.precision
    high, low = split_constant(machine, math.pi, PI_TAIL, 8)
    r = clip(fma(turns, -low, fma(turns, -high, x)), -1.6, 1.6).named("r")
    square = (r * r).named("square")
    sine = fma(r * square, polynomial(square, fitted(machine, "sin")), r).named("sine")
    sign = bits(shifted, ("<<", precision.width - 1), ("|", precision.exponent_bias << precision.fraction_bits))
    return clip(sine, -1, 1) * sign.named("sign")


@Primitive
def sin(machine: Machine, x: Node) -> Node:
    """sin(x)."""
    return _signed_sine(machine, x, *round_product(machine, x, 1 / math.pi))


@Primitive
def cos(machine: Machine, x: Node) -> Node:
    """cos(x), as a sine a quarter of a turn on."""
    n, shifted = round_product(machine, x + math.pi / 2, 1 / math.pi)
    return _signed_sine(machine, x, n - 0.5, shifted)


@Primitive
def arctan(machine: Machine, x: Node) -> Node:
    """arctan(x): an odd polynomial up to 1, and pi/2 - arctan(1/x) beyond."""
    far = abs(x) > 1
    t = where(far, 1 / abs(x), abs(x)).named("t")
    square = (t * t).named("square")
    angle = fma(t * square, polynomial(square, fitted(machine, "arctan")), t).named("angle")
    return copysign(where(far, math.pi / 2 - angle, angle), x)


sin.slopes(cos)
cos.slopes(lambda x: -sin(x))
arctan.slopes(lambda x: 1 / fma(x, x, 1))
