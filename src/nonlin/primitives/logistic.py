"""The logistic function σ and tanh. No derivative is formed from the value, since σ(1 − σ) cancels in the tail.

Both need a division anyway, so they write eˣ as the fraction 2ⁿ·(c + r) / (c − r), with x = n·ln 2 + r and
c = r·coth(r/2). c is even, so its polynomial has half the terms of exp's. Both are within 3 ULP.
"""

from nonlin.graph.node import Node, const
from nonlin.graph.ops import at_least, at_most, copysign, fma, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.arithmetic import fitted, polynomial, power_of_two, round_product
from nonlin.primitives.exponential import DECAY_LIMIT, LN2, bounded_exp, decay, exp_floor, headroom, remainder


def _odds(machine: Machine, x: Node) -> tuple[Node, Node, Node]:
    """u, v and u + v·2ʰ, where eˣ = u / (v·2ʰ) and h is the headroom."""
    held = at_most(at_least(x, exp_floor()), DECAY_LIMIT).named("held")
    if bounded_exp.name in machine.native:  # the hardware has an exponential
        return bounded_exp(held), const(2.0 ** -headroom(machine)), 1 + bounded_exp(held)
    n, shifted = round_product(machine, held, 1 / LN2, machine.precision.exponent_bias + headroom(machine))
    r = remainder(machine, held, n)
    even = polynomial(r * r, (2, *fitted(machine, "coth"))).named("even")
    success, failure = ((even + r) * power_of_two(machine, shifted)).named("success"), (even - r).named("failure")
    return success, failure, fma(failure, 2.0 ** headroom(machine), success).named("total")


@Primitive
def logistic(machine: Machine, x: Node) -> Node:
    """1 / (1 + exp(-x))."""
    success, _, total = _odds(machine, x)
    return success / total


@Primitive
def logistic_slope(machine: Machine, x: Node) -> Node:
    """The slope of the logistic function: e / (1 + e)^2 with e = exp(-|x|)."""
    e = decay(-abs(x)).named("e")
    return e / fma(e, e + 2, 1)


@Primitive
def logistic_gate_slope(machine: Machine, u: Node, stretch: Node) -> Node:
    """The slope of x * logistic(u), given stretch = x * du/dx, which must be under 1e9."""
    success, failure, total = _odds(machine, u)
    complement = (failure * 2.0 ** headroom(machine) / total).named("complement")
    return success / total * fma(stretch, complement, 1)


@Primitive
def tanh(machine: Machine, x: Node) -> Node:
    """tanh(x), as (e - 1) / (e + 1) with e = exp(2|x|)."""
    a = at_most(abs(x), 20).named("a")
    n, shifted = round_product(machine, a, 2 / LN2, machine.precision.exponent_bias - 1)
    h = fma(n, -LN2 / 2, a).named("h")  # one step is enough: where n is large, tanh is flat
    terms = [term * 4**power / 2 for power, term in enumerate((2, *fitted(machine, "coth")))]
    even, growth = polynomial(h * h, terms).named("even"), (power_of_two(machine, shifted) - 0.5).named("growth")
    return copysign(fma(growth, even + h, h) / fma(growth, even + h, even), x)


@Primitive
def tanh_deficit(machine: Machine, x: Node) -> Node:
    """x - tanh(x). Below 2, where that cancels, it is x^3 / (3 + x^2 * P(x^2))."""
    square = (x * x).named("square")
    denominator = polynomial(square, (3, *fitted(machine, "tanh_deficit"))).named("denominator")
    return where(abs(x) < 2, x * (square / denominator), x - tanh(x))


def tanh_slope(x: Node) -> Node:
    return 4 * logistic_slope(2 * x)


def logistic_curvature(x: Node) -> Node:
    return -logistic_slope(x) * tanh(0.5 * x)


logistic.slopes(logistic_slope)
logistic_slope.slopes(logistic_curvature)
logistic_gate_slope.slopes(
    lambda u, stretch: (fma(stretch, logistic_curvature(u), logistic_slope(u)), logistic_slope(u))
)
tanh.slopes(tanh_slope)
tanh_deficit.slopes(lambda x: tanh(x) * tanh(x))
