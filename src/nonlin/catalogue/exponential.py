"""The exponential, and the units whose negative side is exponential."""

import math

from nonlin.catalogue.registry import built_in
from nonlin.graph.derivatives import with_slopes
from nonlin.graph.full_range import amplified
from nonlin.graph.node import Node, Operand, number
from nonlin.graph.ops import at_least, fma, leftover, minus, times, where
from nonlin.primitives.exponential import decay, decay_m1, exp, exp_excess, expm1


def _negative_side(x: Node, gain: Operand) -> Node:
    return with_slopes(gain * decay_m1(x), {x: amplified(gain * decay(x), gain)})


@built_in()
def exponential(x: Node) -> Node:
    """Exponential: exp(x)."""
    return exp(x)


@built_in()
def elu(x: Node, alpha: Operand = 1) -> Node:
    """Exponential linear unit: x if x > 0, else alpha * (exp(x) - 1).

    From Clevert et al. (2015). The slope at 0 is alpha.
    """
    return where(x > 0, x, _negative_side(x, alpha))


@built_in(rounds_input="alpha", requires=("alpha != 0",))
def celu(x: Node, alpha: Operand = 1) -> Node:
    """Continuously differentiable ELU: x if x > 0, else alpha * (exp(x / alpha) - 1).

    From Barron (2017).
    """
    u = at_least(x / alpha, -4000)
    # A negative alpha makes u positive. Some of its growth is then applied last, so that nothing overflows early.
    u, growth = u - where(u > 80, 32, 0), where(u > 80, math.exp(32), 1)
    is_linear = x > -1e-20 * abs(number(alpha))  # which includes every u that has underflowed
    value = where(is_linear, x, alpha * expm1(u) * growth)
    return with_slopes(value, {x: where(x > 0, 1, exp(u) * growth)})


@built_in()
def selu(x: Node, alpha: Operand = 1.6732632423543772, scale: Operand = 1.0507009873554805) -> Node:
    """Scaled ELU: scale * elu(x, alpha).

    From Klambauer et al. (2017). The slope at 0 is scale * alpha.
    """
    return where(x > 0, times(scale, x), _negative_side(x, number(scale) * alpha))


@built_in(rounds_input=True, requires=("eps <= 0",))
def xielu(x: Node, alpha_p: Operand = 0.8, alpha_n: Operand = 0.8, beta: Operand = 0.5, eps: Operand = -1e-6) -> Node:
    """Integrated ELU: alpha_p * x^2 + beta * x if x > 0, else alpha_n * (expm1(min(x, eps)) - x) + beta * x.

    From Huang and Schlag (2024). The parameters are the coefficients themselves, with no softplus applied.
    """
    clamped = where(minus(x, number(eps)) > 0, eps, x)
    linear = minus(number(beta), number(alpha_n)) + leftover(number(beta))
    near = amplified(fma(alpha_n, exp_excess(clamped) + (clamped - x), beta * x), where(eps > -1e-15, alpha_n, 0))
    negative = where(x < -1.5, fma(alpha_n, decay_m1(clamped), times(linear, x)), near)
    return where(x > 0, times(times(alpha_p, x) + beta, x), negative)
