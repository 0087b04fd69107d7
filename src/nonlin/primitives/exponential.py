"""exp and expm1.

With n = round(x / ln 2) and r = x − n·ln 2, eˣ = 2ⁿ·eʳ, and eʳ is a polynomial on |r| ≤ ln 2 / 2. Both functions are
within 1.5 ULP. Where registers hold a table of 2^(j/16), `scaled_exp` takes steps of ln 2 / 16, with half the terms.
"""

import math

from nonlin.graph.exponents import power_of_two, round_product, scaled, times_power
from nonlin.graph.node import Node, const
from nonlin.graph.ops import at_least, bits, clip, fma, hardware_exp2, lookup, where
from nonlin.graph.primitive import HALF, SINGLE, Machine, Primitive
from nonlin.primitives.arithmetic import (
    avoid_subnormal,
    fitted_coefficients,
    linear_near_zero,
    polynomial,
    split_constant,
    without_subnormals,
)
from nonlin.primitives.coefficients import LN2_TAIL
from nonlin.primitives.rounding import rint
from nonlin.primitives.tables import TABLES

LN2 = math.log(2)
DECAY_LIMIT = 64.0  # the largest argument of `decay` and `decay_m1`
# 2ⁿ is applied in two factors, and the series takes this share of n. The other factor is then tiny wherever the result
# is, so a target can tell from it alone that a product will be subnormal.
_SERIES_SHARE = 0.2


def ln2_parts(machine: Machine, steps: int = 1) -> tuple[float, float]:
    """ln 2 as high + low, where high times any exponent of a float, counted in these steps, is exact."""
    return split_constant(machine, LN2, LN2_TAIL, (8 if machine.precision.width == 32 else 11) + steps.bit_length())


def headroom(machine: Machine) -> int:
    """The bits by which 2ⁿ is scaled up and the polynomial down, so that both are normal when their product is not."""
    return machine.precision.fraction_bits + 8


@Primitive
def exp_floor(machine: Machine) -> Node:
    """An argument at which exp is exactly zero."""
    return const(-(machine.precision.exponent_bias + headroom(machine)) * LN2)


@Primitive
def far_exp_floor(machine: Machine) -> Node:
    """An argument at which exp is zero even after two huge factors."""
    return const(3 * exp_floor.recipe(machine).attr)


def remainder(machine: Machine, x: Node, n: Node, rate: float = 1) -> Node:
    """x − n·ln 2 / rate."""
    if machine.precision is HALF:
        return fma(n, -LN2 / rate, x).named("r")
    high, low = ln2_parts(machine)
    return fma(n, -low / rate, fma(n, -high / rate, x)).named("r")


@Primitive
def beyond_ln2(machine: Machine, x: Node) -> Node:
    """x - log(2), with all its digits where the two cancel."""
    high = machine.precision.round(LN2)
    return (x - high) - ((LN2 - high) + LN2_TAIL)


def exp_series(machine: Machine, r: Node, *, scale: float = 1, rate: float = 1, fit: str = "exp") -> Node:
    """scale·exp(rate·r) on the reduced range. Both are powers of two, so they fold into the coefficients."""
    coefficients = (1, *fitted_coefficients(machine, fit))
    return polynomial(r, [scale * rate**power * term for power, term in enumerate(coefficients)]).named("series")


def tabulated(machine: Machine, name: str) -> tuple[tuple[float, ...], ...]:
    """The rows of the named table, or none if it does not suit the machine."""
    return TABLES[name].get(machine.precision.name, ()) if machine.has("lookup") else ()


def exp_steps(machine: Machine) -> int:
    """The steps in which an argument is reduced, for each factor of two. A table has the power for each step."""
    return len(rows[0]) if (rows := tabulated(machine, "powers_of_two")) else 1


def finish_exp(machine: Machine, r: Node, shifted: Node, *, scale: float = 1, rate: float = 1) -> Node:
    """scale·exp(rate·r) times the power of two whose steps, with their bias and headroom, are in `shifted`."""
    scale *= 2.0 ** -headroom(machine)
    if (steps := exp_steps(machine)) == 1:
        return exp_series(machine, r, scale=scale, rate=rate) * power_of_two(machine, shifted)
    fraction, width = machine.precision.fraction_bits, machine.precision.width
    power = bits(shifted, ("<<", fraction - steps.bit_length() + 1), ("&", (1 << width) - (1 << fraction)))
    powers, lost = tabulated(machine, "powers_of_two")
    step = lookup(shifted, [scale * each for each in powers])
    terms = [rate**order * term for order, term in enumerate(fitted_coefficients(machine, "exp_between_powers"), 1)]
    return fma(step, polynomial(r, [lookup(shifted, lost), *terms]), step) * power


def scaled_exp(machine: Machine, x: Node, *, scale: float = 1, rate: float = 1) -> Node:
    """scale·exp(rate·x), for rate·x from where exp underflows to 64. Both are powers of two, and cost nothing."""
    x = avoid_subnormal(machine, x)
    steps, bias = exp_steps(machine), machine.precision.exponent_bias + headroom(machine)
    n, shifted = round_product(machine, x, steps * rate / LN2, steps * bias)
    return finish_exp(machine, remainder(machine, x, n, steps * rate), shifted, scale=scale, rate=rate)


@Primitive
def bounded_exp(machine: Machine, x: Node) -> Node:
    """exp(x) for x from where it underflows to 64."""
    return scaled_exp(machine, x)


@Primitive
def decay(machine: Machine, x: Node) -> Node:
    """exp(x) for x up to 64. It is cheaper than the general exp, since it cannot overflow."""
    return bounded_exp(at_least(x, exp_floor()))


def _has_short_exp(machine: Machine) -> bool:
    """Whether `summed_decay` has a cheaper form than `decay` on this machine."""
    return machine.precision is SINGLE and machine.fused and decay.name not in machine.native


@Primitive
def sum_unit(machine: Machine) -> Node:
    """The unit in which small exponentials are summed. It keeps them from being subnormal, which is slow.

    A backward kernel may have another unit than its forward kernel. So multiply such a sum by the unit, and mark the
    product with `kept`, or the sum itself would be saved.
    """
    return const(2.0 ** -headroom(machine) if _has_short_exp(machine) else 1)


@Primitive
def summed_decay(machine: Machine, x: Node) -> Node:
    """exp(x) / sum_unit() for x up to 0, within 3 + |x| / 20 ULP: enough for a sum whose logarithm is taken."""
    if not _has_short_exp(machine):
        return decay(x)
    clamped = avoid_subnormal(machine, at_least(x, exp_floor()))
    if machine.has("exp2"):  # what rounding its argument loses is put back
        exponent = fma(clamped, 1 / LN2, headroom(machine)) - headroom(machine)  # so adding the headroom again is exact
        power = hardware_exp2(exponent + headroom(machine))
        return fma(power, fma(exponent, -LN2, clamped), power)
    n, shifted = round_product(machine, clamped, 1 / LN2, machine.precision.exponent_bias + headroom(machine))
    series = exp_series(machine, fma(n, -LN2, clamped), fit="summed_exp")
    return series * power_of_two(machine, shifted)


@Primitive
def exp(machine: Machine, x: Node) -> Node:
    """exp(x)."""
    x = avoid_subnormal(machine, clip(x, exp_floor(), (machine.precision.exponent_bias + 2) * LN2)).named("clipped")
    n, _ = round_product(machine, x, 1 / LN2)
    return times_power(machine, exp_series(machine, remainder(machine, x, n)), const(1), n, _SERIES_SHARE)


@Primitive
def exp2(machine: Machine, x: Node) -> Node:
    """2^x."""
    bias = machine.precision.exponent_bias
    x = clip(x, -(bias + headroom(machine)), bias + 2).named("clipped")
    n, _ = round_product(machine, x, 1)
    return times_power(machine, exp_series(machine, ((x - n) * LN2).named("r")), const(1), n, _SERIES_SHARE)


def _clamp_far(x: Node) -> Node:
    return clip(x, far_exp_floor(), -far_exp_floor()).named("clamped")


@Primitive
def exp_exponent(machine: Machine, x: Node) -> Node:
    """The integer n in exp(x) = m * 2^n."""
    return round_product(machine, _clamp_far(x), 1 / LN2)[0]


@Primitive
def exp_mantissa(machine: Machine, x: Node) -> Node:
    """The m near 1 in exp(x) = m * 2^n."""
    return exp_series(machine, remainder(machine, _clamp_far(x), exp_exponent(x)))


def _expm1_terms(machine: Machine, x: Node, exponent: int = 0) -> tuple[Node, Node, Node]:
    """Return 2^(n + exponent), r and P, where x = n·ln 2 + r and eʳ = 1 + r + r²·P."""
    n, shifted = round_product(machine, x, 1 / LN2, machine.precision.exponent_bias + exponent)
    r = remainder(machine, x, n)
    return power_of_two(machine, shifted), r, polynomial(r, fitted_coefficients(machine, "expm1"))


def scaled_expm1(machine: Machine, x: Node, exponent: int) -> Node:
    """2^exponent·(eˣ − 1), from 2ⁿ·(eʳ − 1) + (2ⁿ − 1)."""
    power, r, curve = _expm1_terms(machine, x, exponent)
    return fma(fma(r * r, curve, r).named("series"), power, power - 2.0**exponent)


@Primitive
def decay_m1(machine: Machine, x: Node) -> Node:
    """exp(x) - 1 for x up to 64."""
    return without_subnormals(
        machine, lambda x: scaled_expm1(machine, x, 0), at_least(x, -DECAY_LIMIT).named("clamped"), above=True
    )


@Primitive
def exp_excess(machine: Machine, x: Node) -> Node:
    """exp(x) - 1 - x for |x| up to 64. The terms that cancel do so exactly."""
    power, r, curve = _expm1_terms(machine, x)
    return fma(r * r * curve, power, fma(r, power, (power - 1) - x))


@Primitive
def expm1(machine: Machine, x: Node) -> Node:
    """exp(x) - 1. Half of it is computed, so that the power of two stays finite."""
    clipped = clip(x, -DECAY_LIMIT, (machine.precision.exponent_bias + 1.25) * LN2).named("clipped")
    return 2 * without_subnormals(machine, lambda x: scaled_expm1(machine, x, -1), clipped, above=True, slope=0.5)


exp.slopes(exp)
exp2.slopes(lambda x: LN2 * exp2(x))
expm1.slopes(exp)
exp_excess.slopes(decay_m1)
decay.slopes(decay)
decay_m1.slopes(decay)
exp.unfolded = decay.unfolded = lambda x: scaled(exp_mantissa(x), 1, exp_exponent(x))
exp2.unfolded = lambda x: where(abs(x) < 4000, scaled(exp2(x - rint(x)), 1, rint(x)), exp2(x))
expm1.unfolded = lambda x: where(x > 50, exp(x), decay_m1(x))
exp_excess.unfolded = lambda x: where(abs(x) < 2.0**-60, 0.5 * x * x, exp_excess(x))
linear_near_zero(decay_m1)
exp_floor.unclamped, bounded_exp.unclamped = far_exp_floor, decay
