"""The logistic function σ and tanh. No derivative is formed from the value, since σ(1 − σ) cancels in the tail."""

from nonlin.graph.node import Node
from nonlin.graph.ops import at_least, at_most, copysign, fma, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.arithmetic import fitted, polynomial
from nonlin.primitives.exponential import DECAY_LIMIT, bounded_exp, bounded_expm1, decay, exp_floor


@Primitive
def odds(machine: Machine, x: Node) -> Node:
    """exp(x), held at a value so large that adding 1 changes nothing."""
    return bounded_exp(at_most(at_least(x, exp_floor()), DECAY_LIMIT))


@Primitive
def logistic(machine: Machine, x: Node) -> Node:
    """1 / (1 + exp(-x)), as e / (1 + e) with e = exp(x)."""
    e = odds(x).named("e")
    return e / (1 + e)


@Primitive
def logistic_slope(machine: Machine, x: Node) -> Node:
    """The slope of the logistic function: e / (1 + e)^2 with e = exp(-|x|)."""
    e = decay(-abs(x)).named("e")
    return e / fma(e, e + 2, 1)


@Primitive
def logistic_gate_slope(machine: Machine, u: Node, stretch: Node) -> Node:
    """The slope of x * logistic(u), given stretch = x * du/dx, which must be under 1e9."""
    e = odds(u).named("e")
    complement = (1 / (1 + e)).named("complement")
    return e * complement * fma(stretch, complement, 1)


@Primitive
def tanh(machine: Machine, x: Node) -> Node:
    """tanh(x), as e / (e + 2) with e = expm1(2|x|)."""
    e = bounded_expm1(at_most(2 * abs(x), DECAY_LIMIT)).named("e")
    return copysign(e / (e + 2), x)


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
