"""The normal distribution Φ, its density, and erf.

With a = |x|, Φ(−a) = exp(−a²/2)·P(t) / (a + c), where t = a / (a + c). Φ is the primitive, not erfc: rounding x/√2
would cost over 100 ULP in the tail. For the same reason a² is never rounded before it is reduced.
"""

import math

from nonlin.graph.node import Node, const
from nonlin.graph.ops import at_least, at_most, copysign, fma, where
from nonlin.graph.primitive import HALF, Machine, Primitive
from nonlin.primitives.arithmetic import exact_fma, finite, fitted, polynomial, power_of_two, round_product, sum_error
from nonlin.primitives.coefficients import NORMAL_TAIL_FORM
from nonlin.primitives.exponential import LN2, exp_floor, exp_series, headroom, ln2_parts

PEAK = 1 / math.sqrt(2 * math.pi)


@Primitive
def normal_reach(machine: Machine) -> Node:
    """A distance at which the normal density is exactly zero."""
    return const(math.sqrt(-2 * exp_floor.recipe(machine).attr))


def _distance(x: Node) -> Node:
    return at_most(abs(x), normal_reach()).named("a")


@Primitive
def bell(machine: Machine, a: Node) -> Node:
    """exp(-a^2 / 2), for a from 0 to where it underflows."""
    square = (a * a).named("square")
    n, shifted = round_product(machine, square, -0.5 / LN2, machine.precision.exponent_bias + headroom(machine))
    high, low = ln2_parts(machine)
    r = fma(n, 2 * LN2, square) if machine.precision is HALF else fma(n, 2 * low, exact_fma(a, a, n * (2 * high)))
    series = exp_series(machine, r.named("r"), scale=2.0 ** -headroom(machine), rate=-0.5)
    return series * power_of_two(machine, shifted)


def _tail_terms(machine: Machine, a: Node, fit: str = "gate_tail") -> tuple[Node, Node, Node]:
    """P(t), t and a + c."""
    shift, centre = NORMAL_TAIL_FORM[machine.precision.name]
    denominator = (a + shift).named("denominator")
    t = (a / denominator).named("t")
    return polynomial((t - centre).named("centred"), fitted(machine, fit)).named("ratio"), t, denominator


@Primitive
def normal_pdf(machine: Machine, x: Node) -> Node:
    """The standard normal density."""
    return PEAK * bell(_distance(x))


@Primitive
def corrected_normal_cdf(machine: Machine, x: Node, correction: Node) -> Node:
    """Phi(x + correction), for a correction that is too small to add to x."""
    a = _distance(x)
    ratio, _, denominator = _tail_terms(machine, a, "normal_tail")
    quotient, shift = (ratio / denominator).named("quotient"), const(NORMAL_TAIL_FORM[machine.precision.name][0])
    lost = fma(-quotient, sum_error(a, shift), exact_fma(-quotient, denominator, ratio)) / denominator
    small = fma(PEAK, where(x < 0, correction, -correction), lost).named("small")
    tail = fma(quotient, bell(a), small * bell(a)).named("tail")
    return where(x < 0, tail, where(x == 0, fma(PEAK, correction, 0.5), 1 - tail))


def normal_cdf(x: Node) -> Node:
    return corrected_normal_cdf(x, 0)


@Primitive
def normal_gate(machine: Machine, x: Node) -> Node:
    """x * Phi(x), as max(x, 0) - |x| * Phi(-|x|)."""
    a = _distance(x)
    ratio, t, _ = _tail_terms(machine, a)
    return fma(-(ratio * t), bell(a), at_least(x, 0))


@Primitive
def normal_gate_slope(machine: Machine, x: Node) -> Node:
    """Phi(x) + x * phi(x), the slope of x * Phi(x)."""
    a = _distance(x)
    ratio, _, denominator = _tail_terms(machine, a)
    tail = (fma(a, -PEAK, ratio / denominator) * bell(a)).named("tail")
    return where(x < 0, tail, 1 - tail)


@Primitive
def erf(machine: Machine, x: Node) -> Node:
    """The error function: x + x * P(x^2) below 1, else 1 - 2 * Phi(-sqrt(2) * |x|)."""
    near = fma(x, polynomial(x * x, fitted(machine, "erf")), x).named("near")
    return where(abs(x) < 1, near, copysign(fma(-2, normal_cdf(-math.sqrt(2) * abs(x)), 1), x))


@normal_gate_slope.slopes
def _gate_curvature(x: Node) -> Node:
    a = _distance(x)
    return fma(-a, a, 2) * normal_pdf(x)


normal_pdf.slopes(lambda x: -finite(x) * normal_pdf(x))
corrected_normal_cdf.slopes(lambda x, correction: (normal_pdf(x), 0))
normal_gate.slopes(normal_gate_slope)
erf.slopes(lambda x: 2 / math.sqrt(math.pi) * normal_pdf(math.sqrt(2) * x) / PEAK)
