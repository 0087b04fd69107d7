"""The normal distribution Φ, its density, and erf.

With a = |x|, Φ(−a) = exp(−a²/2)·P(t) / (a + c), where t = a / (a + c). Φ is the primitive, not erfc: rounding x/√2
would cost over 100 ULP in the tail. For the same reason a² is never rounded before it is reduced.

A machine that holds tables in registers reads x·Φ(x) and its slope from a polynomial for each of 31 intervals instead.
In float64 it reads only P, from one for each of 16 intervals of t.
"""

import math

from nonlin.graph.exponents import power_of_two, round_product, scaled, small_power
from nonlin.graph.node import Node, const
from nonlin.graph.ops import at_least, at_most, bits, copysign, fma, lookup, rarely, where
from nonlin.graph.primitive import HALF, Machine, Primitive
from nonlin.primitives.arithmetic import (
    avoid_subnormal,
    exact_fma,
    finite,
    fitted_coefficients,
    linear_near_zero,
    polynomial,
    sum_error,
)
from nonlin.primitives.coefficients import NORMAL_TAIL_FORM
from nonlin.primitives.exponential import (
    LN2,
    exp_floor,
    exp_series,
    exp_steps,
    far_exp_floor,
    finish_exp,
    headroom,
    ln2_parts,
    tabulated,
)
from nonlin.primitives.tables import BEND, BEYOND_HEADROOM, REACH, TABLES

PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)
_SCALE_EXPONENT = 100  # powers of two, by which a tiny value is kept normal
_FARTHEST = 14.74  # where float32's density and slope are zero, but the power beyond the table is still normal


@Primitive
def normal_reach(machine: Machine) -> Node:
    """A distance at which the normal density is exactly zero."""
    return const(math.sqrt(-2 * exp_floor.recipe(machine).attr))


def _distance(machine: Machine, x: Node) -> Node:
    return avoid_subnormal(machine, at_most(abs(x), normal_reach())).named("a")


def _bell_terms(machine: Machine, a: Node, extra: int = 0, steps: int = 1) -> tuple[Node, Node, Node]:
    """Return r, n and a float with n + extra in its low bits, where exp(−a²/2) = exp(−r/2)·2^(n / steps)."""
    square, bias = (a * a).named("square"), machine.precision.exponent_bias + extra
    n, shifted = round_product(machine, square, -0.5 * steps / LN2, steps * bias)
    high, low = (2 * part / steps for part in ln2_parts(machine, steps))
    r = fma(n, 2 * LN2, square) if machine.precision is HALF else fma(n, low, exact_fma(a, a, n * high))
    return r.named("r"), n, shifted


@Primitive
def bell(machine: Machine, a: Node) -> Node:
    """exp(-a^2 / 2), for a from 0 to where it underflows."""
    r, _, shifted = _bell_terms(machine, a, headroom(machine), exp_steps(machine))
    return finish_exp(machine, r, shifted, rate=-0.5)


def _is_beyond_table(machine: Machine, x: Node) -> Node:
    return x < -REACH[machine.precision.name]


def _from_table(machine: Machine, x: Node, name: str) -> tuple[Node, Node]:
    """Return |x|, clamped to the range of the named table, and the tabulated function of that.

    Left of the table it gives the series of φ(x) instead. That is the table's last entry, so one polynomial does both.
    """
    anchors, *terms = TABLES[name][machine.precision.name]
    reach, is_beyond = REACH[machine.precision.name], _is_beyond_table(machine, x)
    clamped = at_most(abs(x), reach)
    a = avoid_subnormal(machine, clamped)
    # The index is quadratic in a, so the intervals narrow towards the tail.
    density = (len(anchors) - 1.51) / (reach * (reach + BEND))
    _, index = round_product(machine, a, fma(a, density, density * BEND))
    offset = rarely(is_beyond, _far_terms(machine, x)[1], a - lookup(index, anchors))
    index = rarely(is_beyond, round_product(machine, const(len(anchors) - 1), 1)[1], index)
    return clamped, polynomial(offset, [lookup(index, row) for row in terms])


def _far_terms(machine: Machine, x: Node) -> tuple[Node, Node, Node]:
    """Return |x|, r and a power of two, where exp(−r/2) times that power is proportional to φ(x).

    They serve x left of the table. A machine that stalls on subnormals gets a higher power, for `_scaled_down` to undo.
    """
    a = at_most(abs(x), _FARTHEST)
    a = at_least(a, 1) if machine.stalls else a
    r, _, shifted = _bell_terms(machine, a, BEYOND_HEADROOM + _SCALE_EXPONENT * machine.stalls)
    return a, r, power_of_two(machine, shifted)


def _far_factor(machine: Machine, x: Node, fit: str, *, of_slope: bool = False) -> Node:
    """The factor that turns the table's last entry, a series for φ(x), into |x·Φ(x)| or the size of its slope.

    Left of the table, x·Φ(x) is near −φ(x), and its slope is near |x| times that.
    """
    a, _, power = _far_terms(machine, x)
    z, factor = 1 / (a * a), a * power if of_slope else power
    return fma(polynomial(z, fitted_coefficients(machine, fit)), factor, factor)


def _from_tail(machine: Machine, x: Node, tail: Node, factor: Node, base: Node, far_factor: Node) -> Node:
    """base − factor·tail. Left of the table, `far_factor` takes the place of `factor`."""
    is_beyond = _is_beyond_table(machine, x)
    factor = -rarely(is_beyond, far_factor, factor)
    y = fma(factor, tail, base)
    return rarely(is_beyond, _scaled_down(machine, y, factor, tail), y) if machine.stalls else y


def _scaled_down(machine: Machine, product: Node, a: Node, b: Node) -> Node:
    """A negative a·b times 2^−_SCALE_EXPONENT, rounded once, given that product as a float.

    An addition rounds a subnormal result, and an integer addition scales it.
    """
    fraction, smallest = machine.precision.fraction_bits, 2.0 ** (_SCALE_EXPONENT + 1 - machine.precision.exponent_bias)
    return bits(at_most(product + product, fma(a, b, -smallest)), ("+", -(_SCALE_EXPONENT + 1 << fraction)))


def _tail_terms(machine: Machine, a: Node, fit: str = "gate_tail") -> tuple[Node, Node, Node]:
    """Return P(t), t and a + c, as in the formula at the top of this file."""
    shift, centre = NORMAL_TAIL_FORM[machine.precision.name]
    denominator = (a + shift).named("denominator")
    t = (a / denominator).named("t")
    if fit != "far_tail" and (rows := tabulated(machine, "normal_tail")):  # the far tail reaches beyond the table
        n, index = round_product(machine, t, len(rows[0]))
        return polynomial(fma(n, -1 / len(rows[0]), t), [lookup(index, row) for row in rows]), t, denominator
    return polynomial((t - centre).named("centred"), fitted_coefficients(machine, fit)).named("ratio"), t, denominator


@Primitive
def normal_pdf(machine: Machine, x: Node) -> Node:
    """The standard normal density."""
    return PEAK_DENSITY * bell(_distance(machine, x))


@Primitive
def corrected_normal_cdf(machine: Machine, x: Node, correction: Node) -> Node:
    """Phi(x + correction), for a correction that is too small to add to x."""
    a = _distance(machine, x)
    ratio, _, denominator = _tail_terms(machine, a, "normal_tail")
    quotient, shift = (ratio / denominator).named("quotient"), const(NORMAL_TAIL_FORM[machine.precision.name][0])
    lost = fma(-quotient, sum_error(a, shift), exact_fma(-quotient, denominator, ratio)) / denominator
    small = fma(PEAK_DENSITY, where(x < 0, correction, -correction), lost).named("small")
    tail = fma(quotient, bell(a), small * bell(a)).named("tail")
    return where(x < 0, tail, where(x == 0, fma(PEAK_DENSITY, correction, 0.5), 1 - tail))


def normal_cdf(x: Node) -> Node:
    return corrected_normal_cdf(x, 0)


@Primitive
def normal_gate(machine: Machine, x: Node) -> Node:
    """x * Phi(x), as max(x, 0) - |x| * Phi(-|x|)."""
    if tabulated(machine, "lower_tail"):
        a, tail = _from_table(machine, x, "lower_tail")
        return _from_tail(machine, x, tail, a, at_least(x, 0), _far_factor(machine, x, "gate_beyond"))
    ratio, t, _ = _tail_terms(machine, at_most(abs(x), normal_reach()).named("a"))
    return fma(-(ratio * t), bell(_distance(machine, x)), at_least(x, 0))


@Primitive
def normal_gate_slope(machine: Machine, x: Node) -> Node:
    """Phi(x) + x * phi(x), the slope of x * Phi(x)."""
    if tabulated(machine, "gate_slope"):
        _, tail = _from_table(machine, x, "gate_slope")
        far = _far_factor(machine, x, "gate_slope_beyond", of_slope=True)
        return _from_tail(machine, x, tail, where(x < 0, -1, 1), where(x < 0, 0, 1), far)
    a = _distance(machine, x)
    ratio, _, denominator = _tail_terms(machine, a)
    tail = (fma(a, -PEAK_DENSITY, ratio / denominator) * bell(a)).named("tail")
    return where(x < 0, tail, 1 - tail)


@Primitive
def erf(machine: Machine, x: Node) -> Node:
    """The error function: x + x * P(x^2) below 1, else 1 - 2 * Phi(-sqrt(2) * |x|)."""
    near = fma(x, polynomial(x * x, fitted_coefficients(machine, "erf")), x).named("near")
    return where(abs(x) < 1, near, copysign(fma(-2, normal_cdf(-math.sqrt(2) * abs(x)), 1), x))


@Primitive
def far_distance(machine: Machine, x: Node) -> Node:
    """|x|, clamped where the normal density is zero even after two huge factors."""
    return at_most(abs(x), math.sqrt(-2 * far_exp_floor.recipe(machine).attr))


@Primitive
def bell_mantissa(machine: Machine, a: Node) -> Node:
    """The m near 1 in exp(-a^2 / 2) = m * 2^n."""
    return exp_series(machine, _bell_terms(machine, a)[0], rate=-0.5)


@Primitive
def bell_exponent(machine: Machine, a: Node) -> Node:
    """The integer n in exp(-a^2 / 2) = m * 2^n."""
    return _bell_terms(machine, a)[1]


@Primitive
def tail_ratio(machine: Machine, a: Node) -> Node:
    """Phi(-a) * exp(a^2 / 2)."""
    ratio, _, denominator = _tail_terms(machine, a, "far_tail")
    return ratio / denominator


def _unfolded_cdf(x: Node, *, of_gate_slope: bool = False) -> Node:
    """Φ(x), or the slope of x·Φ(x), as a mantissa and an exponent, for `graph.full_range`."""
    a = far_distance(x)
    ratio = fma(a, -PEAK_DENSITY, tail_ratio(a)) if of_gate_slope else tail_ratio(a)
    m, n = ratio * bell_mantissa(a), bell_exponent(a)
    return scaled(where(x < 0, m, fma(-m, small_power(n), 1)), 1, where(x < 0, n, 0))


@normal_gate_slope.slopes
def _gate_curvature(x: Node) -> Node:
    a = at_most(abs(x), normal_reach())
    return fma(-a, a, 2) * normal_pdf(x)


normal_pdf.slopes(lambda x: -finite(x) * normal_pdf(x))
corrected_normal_cdf.slopes(lambda x, correction: (normal_pdf(x), 0))
normal_gate.slopes(normal_gate_slope)
erf.slopes(lambda x: 2 / math.sqrt(math.pi) * normal_pdf(math.sqrt(2) * x) / PEAK_DENSITY)
normal_pdf.unfolded = lambda x: scaled(PEAK_DENSITY, bell_mantissa(far_distance(x)), bell_exponent(far_distance(x)))
corrected_normal_cdf.unfolded = lambda x, correction: where(
    x < -9, _unfolded_cdf(x) * fma(far_distance(x), correction, 1), corrected_normal_cdf(x, correction)
)
normal_gate.unfolded = lambda x: at_least(x, -100) * _unfolded_cdf(x)
normal_gate_slope.unfolded = lambda x: _unfolded_cdf(x, of_gate_slope=True)
linear_near_zero(erf, 2 / math.sqrt(math.pi))
