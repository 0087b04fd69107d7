"""The logistic function σ and tanh. No derivative is formed from the value, since σ(1 − σ) cancels in the tail.

Both need a division anyway, so they write eˣ as the fraction 2ⁿ·(c + r) / (c − r), with x = n·ln 2 + r and
c = r·coth(r/2). c is even, so its polynomial has half the terms of exp's. Both are within 3 ULP.
"""

from functools import partial

from nonlin.graph.exponents import power_of_two, round_product, scaled, small_power
from nonlin.graph.node import Node
from nonlin.graph.ops import at_least, at_most, clip, copysign, fma, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.arithmetic import (
    avoid_subnormal,
    fitted_coefficients,
    linear_near_zero,
    polynomial,
    without_subnormals,
)
from nonlin.primitives.exponential import (
    DECAY_LIMIT,
    LN2,
    bounded_exp,
    decay,
    exp_exponent,
    exp_floor,
    exp_mantissa,
    headroom,
    remainder,
    scaled_exp,
)


def _logistic_factors(machine: Machine, x: Node) -> tuple[Node, Node, Node]:
    """Return s, p and 1 − σ(x), where σ(x) = s·p, and only that product can underflow.

    With A = (c + r) / 2, σ = 2ⁿ·A / ((2ⁿ + 1)·A − r). The rounding error of A mostly cancels in this form.
    """
    clamped = avoid_subnormal(machine, clip(x, exp_floor(), DECAY_LIMIT)).named("clamped")
    if bounded_exp.name in machine.native:  # the hardware has an exponential
        share = 1 / (1 + bounded_exp(clamped))
        return share, bounded_exp(clamped), share
    unit = 2.0 ** -headroom(machine)
    n, shifted = round_product(machine, clamped, 1 / LN2, machine.precision.exponent_bias + headroom(machine))
    r, power = remainder(machine, clamped, n), power_of_two(machine, shifted)
    curve = polynomial(r * r, [term * unit / 2 for term in fitted_coefficients(machine, "coth")])
    rise = fma(fma(curve, r, unit / 2), r, unit).named("rise")
    total = fma(rise, power + 1 / unit, -r).named("total")
    return rise / total, power, fma(rise, 1 / unit, -r) / total


@Primitive
def logistic(machine: Machine, x: Node) -> Node:
    """1 / (1 + exp(-x))."""
    share, power, _ = _logistic_factors(machine, x)
    return share * power


@Primitive
def logistic_slope(machine: Machine, x: Node) -> Node:
    """The slope of the logistic function: e / (1 + e)^2 with e = exp(-|x|)."""
    e = decay(-abs(x)).named("e")
    return e / fma(avoid_subnormal(machine, e), e + 2, 1)


@Primitive
def logistic_gate_slope(machine: Machine, u: Node, stretch: Node) -> Node:
    """The slope of x * logistic(u), given stretch = x * du/dx, which must be under 1e9."""
    share, power, complement = _logistic_factors(machine, u)
    return share * fma(avoid_subnormal(machine, stretch), complement.named("complement"), 1) * power


def _positive_tanh(machine: Machine, a: Node) -> Node:
    n, shifted = round_product(machine, a, 2 / LN2, machine.precision.exponent_bias - 1)
    h = fma(n, -LN2 / 2, a).named("h")  # one step is enough: where n is large, tanh is flat
    terms = [term * 4**power / 2 for power, term in enumerate((2, *fitted_coefficients(machine, "coth")))]
    even, growth = polynomial(h * h, terms).named("even"), (power_of_two(machine, shifted) - 0.5).named("growth")
    return fma(growth, even + h, h) / fma(growth, even + h, even)


@Primitive
def tanh(machine: Machine, x: Node) -> Node:
    """tanh(x), as (e - 1) / (e + 1) with e = exp(2|x|)."""
    return copysign(without_subnormals(machine, partial(_positive_tanh, machine), at_most(abs(x), 20).named("a")), x)


@Primitive
def tanh_deficit(machine: Machine, x: Node) -> Node:
    """x - tanh(x). Below 2, where that cancels, it is x^3 / (3 + x^2 * P(x^2))."""
    square = (x * x).named("square")
    denominator = polynomial(square, (3, *fitted_coefficients(machine, "tanh_deficit"))).named("denominator")
    return where(abs(x) < 2, x * (square / denominator), x - tanh(x))


@Primitive
def tanh_slope(machine: Machine, x: Node) -> Node:
    """The slope of tanh: 4 * logistic_slope(2 * x)."""
    if not machine.divides_subnormals_slowly:
        return 4 * logistic_slope(2 * x)
    # With both factors folded into the exponential, keeping subnormals out of the division costs no time.
    e = scaled_exp(machine, at_most(abs(x), -0.5 * exp_floor.recipe(machine).attr), scale=4, rate=-2)
    raised = at_least(e, 2.0**-60)  # below this the denominator is 1, so e itself is the result
    return at_most(e, raised / fma(raised, fma(raised, 1 / 16, 0.5), 1))


def logistic_curvature(x: Node) -> Node:
    return -logistic_slope(x) * tanh(0.5 * x)


def _unfolded_gate_slope(u: Node, stretch: Node | None = None) -> Node:
    """`logistic_gate_slope` as a mantissa and an exponent. Without a stretch, it is the logistic function itself."""
    m, n = exp_mantissa(-abs(u)), exp_exponent(-abs(u))
    e = m * small_power(n)
    value = where(u < 0, m, 1) / (1 + e)
    factor = 1 if stretch is None else fma(stretch, where(u < 0, 1, e) / (1 + e), 1)
    return scaled(value, factor, where(u < 0, n, 0))


logistic.unfolded = logistic_gate_slope.unfolded = _unfolded_gate_slope
logistic_slope.unfolded = lambda x: where(abs(x) > 50, decay(-abs(x)), logistic_slope(x))
tanh_slope.unfolded = lambda x: 4 * logistic_slope(2 * x)
tanh_deficit.unfolded = lambda x: where(abs(x) < 2.0**-30, x * x * x / 3, tanh_deficit(x))
linear_near_zero(tanh)
logistic.slopes(logistic_slope)
logistic_slope.slopes(logistic_curvature)
logistic_gate_slope.slopes(
    lambda u, stretch: (fma(stretch, logistic_curvature(u), logistic_slope(u)), logistic_slope(u))
)
tanh.slopes(tanh_slope)
tanh_slope.slopes(lambda x: 8 * logistic_curvature(2 * x))
tanh_deficit.slopes(lambda x: tanh(x) * tanh(x))
