"""Activations that level off, and their close relatives."""

from nonlin.api.base import Activation
from nonlin.api.definition import Definition
from nonlin.catalogue.registry import PACKAGE, built_in
from nonlin.graph.derivatives import with_slopes
from nonlin.graph.full_range import amplified
from nonlin.graph.node import Node, Operand, number
from nonlin.graph.ops import clip, fma, frozen, leftover, where
from nonlin.primitives import logistic, normal
from nonlin.primitives.arithmetic import exact_fma, finite, sum_error


@built_in()
def sigmoid(x: Node) -> Node:
    """Logistic function: 1 / (1 + exp(-x)).

    Both tails of the derivative keep their digits: the slope at 20 is 2.06e-9, not 0.
    """
    return logistic.logistic(x)


@built_in()
def tanh(x: Node) -> Node:
    """Hyperbolic tangent: tanh(x)."""
    return logistic.tanh(x)


@built_in()
def tanh_shrink(x: Node) -> Node:
    """What tanh leaves of its input: x - tanh(x).

    Near zero it is x^3 / 3, to full precision.
    """
    return logistic.tanh_deficit(x)


@built_in()
def softsign(x: Node) -> Node:
    """A sigmoid with polynomial tails: x / (1 + |x|)."""
    reciprocal = 1 / (1 + abs(x))
    return with_slopes(finite(x) / (1 + abs(finite(x))), {x: reciprocal * reciprocal})


@built_in(rounds_input=True, requires=("cap > 0",))
def softcap(x: Node, cap: Operand = 30) -> Node:
    """Smooth clip of logits: cap * tanh(x / cap).

    From Gemma 2 (Gemma Team, 2024).
    """
    u = x / cap  # may underflow, but then the result is x
    t, slope = logistic.tanh(u), logistic.tanh_slope(u)
    by_cap = where(abs(u) < 1, u * t * t - logistic.tanh_deficit(u), t - finite(u) * slope)
    return with_slopes(where(abs(u) < 1e-9, x, cap * t), {x: slope, number(cap): by_cap})


@built_in(rounds_input=True, requires=("sigma > 0",))
def laplace(x: Node, mu: Operand = 0.707107, sigma: Operand = 0.282095) -> Node:
    """A normal distribution function that stands in for squared ReLU: Phi((x - mu) / sigma).

    From Mega (Ma et al., 2022).
    """
    mu, sigma = number(mu), number(sigma)
    z = clip((x - mu) / sigma, -80, 80)
    # The tail magnifies the rounding of z, so that is measured and put back to first order.
    lost = exact_fma(-z, sigma, x - mu) + (sum_error(x, -mu) - leftover(mu)) - z * leftover(sigma)
    correction = frozen(where(abs(z) < 80, lost * (1 / sigma), 0))
    density = normal.normal_pdf(z)
    value = normal.corrected_normal_cdf(z, correction)
    return with_slopes(value, {x: amplified(fma(-z * correction, density, density) / sigma, 1 / sigma)})


def _erf(x: Node) -> Node:
    """The error function: erf(x)."""
    return normal.erf(x)


def _normal_cdf(x: Node) -> Node:
    """The standard normal distribution function: Phi(x)."""
    return normal.normal_cdf(x)


# Building blocks for users' formulas. They work on arrays too, but are not listed as activations.
erf = Activation(Definition.of(_erf, "erf", ulp=4, module=PACKAGE))
normal_cdf = Activation(Definition.of(_normal_cdf, "normal_cdf", ulp=6, module=PACKAGE))
