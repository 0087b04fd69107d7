"""Logarithms that undo an activation. Outside its domain each is NaN, and so is its derivative."""

import math

from nonlin.catalogue.registry import built_in
from nonlin.graph.derivatives import with_slopes
from nonlin.graph.node import Node
from nonlin.graph.ops import at_least, at_most, copysign, fma, where
from nonlin.primitives.exponential import beyond_ln2, decay, decay_m1
from nonlin.primitives.logarithm import log_either


def _nan_outside(domain: Node, value: Node) -> Node:
    return value * where(domain, 1, math.nan)  # a product, so that higher derivatives are NaN there too


@built_in()
def logit(x: Node) -> Node:
    """Inverse of the sigmoid: log(x / (1 - x)).

    It keeps its digits near 0.5, where it is zero.
    """
    smaller, gap = at_most(x, 1 - x), fma(2, x, -1)
    is_near = smaller > 0.34
    ratio = where(is_near, abs(gap), smaller) / where(is_near, smaller, at_least(x, 1 - x))
    value = copysign(log_either(where(is_near, ratio, -1), ratio), gap)
    return with_slopes(value, {x: 1 / _nan_outside(smaller >= 0, abs(x) * (1 - x))})


@built_in()
def softplus_inverse(x: Node) -> Node:
    """Inverse of softplus: log(exp(x) - 1).

    It keeps its digits near log(2), where it is zero.
    """
    is_near = (x > 0.41) & (x < 1.09)
    growth = decay_m1(where(is_near, beyond_ln2(x), at_most(x, 40)))
    value = where(x > 40, x, log_either(where(is_near, 2 * growth, -1), growth))
    return with_slopes(value, {x: _nan_outside(x >= 0, 1 / abs(decay_m1(-abs(x))))})


@built_in()
def log1mexp(x: Node) -> Node:
    """Logarithm of a complementary probability: log(1 - exp(-x)).

    From Maechler (2012). x is positive: it is minus the log-probability.
    """
    probability, complement = decay(-abs(x)), abs(decay_m1(-abs(x)))
    value = _nan_outside(x >= 0, log_either(-probability, complement))
    return with_slopes(value, {x: _nan_outside(x >= 0, probability / complement)})
