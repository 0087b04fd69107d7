"""sinh, cosh, arcsinh and arctanh, each within 3 ULP."""

from nonlin.graph.node import Node
from nonlin.graph.ops import at_most, copysign, fma, sqrt, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.arithmetic import linear_near_zero
from nonlin.primitives.exponential import LN2, exp, scaled_expm1
from nonlin.primitives.logarithm import log1p, log_either

_HUGE = 2.0**60  # its square is finite, and 1 is lost beside that


def _half_expm1(machine: Machine, x: Node) -> Node:
    """(e^|x| − 1) / 2, which is finite wherever sinh and cosh are."""
    clamped = at_most(abs(x), (machine.precision.exponent_bias + 2.25) * LN2).named("clamped")
    return (2 * scaled_expm1(machine, clamped, -2)).named("growth")


@Primitive
def sinh(machine: Machine, x: Node) -> Node:
    """sinh(x), as g + g / (2 * g + 1) with g = (exp(|x|) - 1) / 2."""
    growth = _half_expm1(machine, x)
    clamped = at_most(growth, _HUGE)
    return copysign(growth + clamped / fma(2, clamped, 1), x)


@Primitive
def cosh(machine: Machine, x: Node) -> Node:
    """cosh(x), as 1 + g * g / (g + 1/2) with g = (exp(|x|) - 1) / 2."""
    growth = _half_expm1(machine, x)
    clamped = at_most(growth, _HUGE)
    return fma(growth, clamped / (clamped + 0.5), 1)


@Primitive
def arcsinh(machine: Machine, x: Node) -> Node:
    """arcsinh(x), as log(1 + a + a^2 / (1 + sqrt(1 + a^2))) with a = |x|, or log(2 * a) where a is huge."""
    a = abs(x)
    rise = fma(a, a / (1 + sqrt(fma(a, a, 1))), a).named("rise")
    return copysign(log_either(rise, where(a > _HUGE, a, 1 + rise)) + where(a > _HUGE, LN2, 0), x)


@Primitive
def arctanh(machine: Machine, x: Node) -> Node:
    """arctanh(x), as log(1 + 2 * a / (1 - a)) / 2 with a = |x|."""
    a = abs(x)
    ratio = (a / (1 - a)).named("ratio")
    return copysign(0.5 * log1p(2 * where(a < 0.5, fma(a, ratio, a), ratio)), x)


sinh.slopes(cosh)
cosh.slopes(sinh)
arcsinh.slopes(lambda x: 1 / where(abs(x) > _HUGE, abs(x), sqrt(fma(x, x, 1))))
arctanh.slopes(lambda x: 1 / ((1 - x) * (1 + x)))
sinh.unfolded = lambda x: where(abs(x) > 50, copysign(0.5, x) * exp(abs(x)), where(abs(x) < 1 / _HUGE, x, sinh(x)))
cosh.unfolded = lambda x: where(abs(x) > 50, 0.5 * exp(abs(x)), cosh(x))
linear_near_zero(arcsinh)
linear_near_zero(arctanh)
