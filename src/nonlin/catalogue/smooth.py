"""Smooth rectifiers."""

import math

from nonlin.catalogue.registry import built_in
from nonlin.graph.derivatives import derivative, with_slopes
from nonlin.graph.full_range import amplified
from nonlin.graph.node import Node, Operand, number
from nonlin.graph.ops import at_least, at_most, clip, fma, sqrt, times, twin, where
from nonlin.primitives.arithmetic import finite, plain_sqrt, squared_plus
from nonlin.primitives.exponential import DECAY_LIMIT, bounded_exp, decay, exp_floor
from nonlin.primitives.logarithm import bounded_log1p, log1p_exp
from nonlin.primitives.logistic import logistic, logistic_gate_slope, logistic_slope, tanh
from nonlin.primitives.mish import mish_factor, mish_slope
from nonlin.primitives.normal import normal_gate

QUICK_GELU_BETA = 1.702


@built_in(rounds_input="beta")
def swish(x: Node, beta: Operand = 1) -> Node:
    """SiLU with a steepness: x * sigmoid(beta * x).

    From Ramachandran et al. (2017).
    """
    beta = number(beta)
    edge = exp_floor() / beta  # x is clamped where the sigmoid is exactly zero, so that no infinity meets it
    clamped = clip(x, where(beta > 0, edge, -math.inf), where(beta < 0, edge, math.inf))
    u = times(beta, clamped)
    slope = twin(logistic_gate_slope(u, at_most(u, DECAY_LIMIT)), logistic_gate_slope(u, finite(u)))
    value = amplified(clamped * logistic(u), 4 / beta)
    return with_slopes(value, {x: slope, beta: finite(x) * (finite(x) * logistic_slope(u))})


@built_in()
def silu(x: Node) -> Node:
    """Sigmoid linear unit: x * sigmoid(x).

    From Hendrycks and Gimpel (2016) and Elfwing et al. (2017).
    """
    return number(swish(x))


@built_in(ulp=6)
def gelu(x: Node) -> Node:
    """Gaussian error linear unit, exact: x * Phi(x), where Phi is the normal distribution function.

    From Hendrycks and Gimpel (2016). The negative tail keeps its digits: gelu(-6) is -5.92e-9, not 0.
    """
    return normal_gate(x)


@built_in(rounds_input=True)
def gelu_tanh(x: Node) -> Node:
    """The tanh approximation of GELU: x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2.

    It is computed as x * sigmoid(2 * ...), which does not cancel for negative x.
    """
    linear = 2 * math.sqrt(2 / math.pi)
    cubic, clamped = 0.044715 * linear, at_least(x, -30)
    square = clamped * clamped
    u, stretch = clamped * fma(square, cubic, linear), at_most(clamped * fma(square, 3 * cubic, linear), 1e4)
    slope = logistic_gate_slope(u, stretch)
    return with_slopes(clamped * logistic(u), {x: twin(slope, where(x > 30, 1, slope))})


@built_in(rounds_input=True)
def quick_gelu(x: Node) -> Node:
    """The sigmoid approximation of GELU, used by CLIP: x * sigmoid(1.702 * x)."""
    return number(swish(x, QUICK_GELU_BETA))


@built_in(ulp=6)
def gelu_10(x: Node) -> Node:
    """GELU clipped for quantisation: clip(gelu(x), -10, 10)."""
    return where(x > 10, 10, normal_gate(x))


@built_in(rounds_input="beta", requires=("beta != 0",))
def softplus(x: Node, beta: Operand = 1) -> Node:
    """Smooth ReLU: log(1 + exp(beta * x)) / beta.

    There is no cut-off at which it turns into x.
    """
    beta = number(beta)
    u = beta * x
    distance = finite(abs(u))
    by_beta = -fma(distance, logistic(-distance), log1p_exp(-distance)) / (beta * beta)
    value = where(u <= 0, 0, x) + amplified(bounded_log1p(decay(-abs(u))) / beta, 1 / beta)
    return with_slopes(value, {x: logistic(u), beta: by_beta})


@built_in()
def log_sigmoid(x: Node) -> Node:
    """Logarithm of the logistic function: -log(1 + exp(-x))."""
    return -log1p_exp(-x)


@built_in()
def sqrt_softplus(x: Node) -> Node:
    """Square root of softplus: sqrt(log(1 + exp(x)))."""
    root = decay(-0.5 * abs(x))  # the result is this, well after softplus itself has underflowed
    value = sqrt(at_least(x, 0) + bounded_log1p(root * root))
    return where(x < -40, root, twin(value, sqrt(log1p_exp(x))))


@built_in()
def mish(x: Node) -> Node:
    """Self-regularised unit: x * tanh(softplus(x)).

    From Misra (2019). With e = exp(x) and n = e * (e + 2), it is x * n / (n + 2).
    """
    clamped = at_least(x, exp_floor())
    near = at_most(clamped, 21)
    e = bounded_exp(near)
    textbook = where(abs(x) > 1000, at_least(x, 0), x * tanh(log1p_exp(x)))
    return with_slopes(clamped * mish_factor(e), {x: twin(mish_slope(near, e), derivative(textbook, x))})


@built_in(requires=("b >= 0",))
def squareplus(x: Node, b: Operand = 4) -> Node:
    """Algebraic softplus: (x + sqrt(x^2 + b)) / 2.

    From Barron (2021). For negative x it uses the conjugate form, which does not cancel.
    """
    b, square = number(b), squared_plus(x, b)
    root = where(b == 0, abs(x), plain_sqrt(square))
    radius = where(square == math.inf, finite(abs(x)), root)
    larger = where(square == math.inf, abs(x), 0.5 * (abs(x) + root))
    value = where(x < 0, (0.25 * b) / larger, larger)
    slope = where(value == 0, 0, at_most(finite(value) / radius, 1))
    curvature = times(b, 0.5 / radius / radius / radius)
    stated = with_slopes(slope, {x: curvature, b: -0.25 * (finite(x) / radius) / radius / radius})
    return with_slopes(value, {x: stated, b: 0.25 / radius})
