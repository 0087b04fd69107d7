"""entmax of a row of logits: p = (1 + a·(x − τ))^(1/a), where a = α − 1, and τ makes the sum 1.

The base, 1 + a·(x − τ), is needed in two ways. Near α = 1 it is close to 1, and only its excess over 1 holds the
digits. At the edge of the support it is close to 0, and many entries may tie there, so that one ULP of the threshold
would move the sum by far more. So the search keeps the base of the largest entry in two floats, which serve both.
"""

import math
from typing import NamedTuple

from nonlin.graph.loops import iterate
from nonlin.graph.node import Node, const
from nonlin.graph.ops import at_least, at_most, frozen, leftover, rarely, row_sum, twin, where
from nonlin.graph.primitive import Machine, Primitive, RowReduction
from nonlin.primitives.arithmetic import epsilon, polynomial
from nonlin.primitives.exponential import decay, exp, expm1
from nonlin.primitives.logarithm import log, positive_log
from nonlin.primitives.thresholds import MOST_STEPS, less_peak, nan_if_any

_LEAST_EXCESS = 2.0**-70  # stands for an `a` of zero: entmax is then softmax to every digit of float64


class SplitThreshold(NamedTuple):
    """The base of the largest entry, 1 − a·τ, as high + low."""

    high: Node
    low: Node

    def tau(self, a: Node) -> Node:
        return (at_least(1 - self.high, 0) - self.low) / a  # the bound keeps a compiler from adding the 1 last

    def base(self, gaps: Node, a: Node) -> Node:
        return ((self.high + a * gaps) + self.low).named("base")


@Primitive
def entmax_log(machine: Machine, shifted: Node, a: Node, base: Node) -> Node:
    """log(1 + a * shifted) / a. `base` is 1 + a * shifted, with the digits that it keeps near zero."""
    return positive_log(a * shifted, base) * (1 / a)


@Primitive
def entmax_power(machine: Machine, shifted: Node, a: Node, base: Node, order: Node) -> Node:
    """p^(1 - order * a), where log(p) is entmax_log, and zero outside the support. Its slope is the next order."""
    exponent, positive = 1 / a - order, at_least(base, 0)
    exponential = decay if order.equals(0) or order.equals(1) else exp  # the first two orders are at most 1
    general = rarely(~(base <= 0), exponential(entmax_log(shifted, a, base) * (1 - order * a)), 0)
    return rarely((exponent != 1) & (exponent != 2), general, positive * where(exponent == 2, positive, 1))


def _log_slope_by_a(shifted: Node, a: Node, base: Node) -> Node:
    """−log(p)²·(eʷ − 1 − w) / w², with w = −log(base). The usual form cancels near α = 1."""
    logarithm = entmax_log(shifted, a, base)
    w = -a * logarithm
    series = polynomial(w, [1 / math.factorial(k + 2) for k in range(12)])
    return -logarithm * logarithm * where(w < 0.25, series, (expm1(w) - w) / (w * w))


@entmax_log.slopes
def _log_slopes(shifted: Node, a: Node, base: Node) -> tuple[Node, Node, float]:
    return exp(-a * entmax_log(shifted, a, base)), _log_slope_by_a(shifted, a, base), 0


@entmax_power.slopes
def _power_slopes(shifted: Node, a: Node, base: Node, order: Node) -> tuple[Node, Node, float, float]:
    factor = 1 if order.equals(0) else 1 - order * a
    log_slope = factor * _log_slope_by_a(shifted, a, base)
    if not order.equals(0):
        log_slope -= order * entmax_log(shifted, a, base)
    by_shifted = factor * entmax_power(shifted, a, base, order + 1)
    power = entmax_power(shifted, a, base, order)
    return where(base <= 0, 0, by_shifted), where(power == 0, 0, power * log_slope), 0, 0


def find_threshold(logits: Node, a: Node) -> SplitThreshold:
    """Newton's method on the sum to the power a, which is convex and nearly straight.

    Each step stops a little short, so that rounding never carries it past the root. Every entry is then too large, and
    so is right to within the excess of the sum, which is the test for stopping.
    """
    gaps = less_peak(logits)

    def step(high: Node, low: Node, _: Node) -> tuple[Node, Node, Node]:
        now = SplitThreshold(high, low)
        base, may_be_in = now.base(gaps, a), a * gaps >= -high
        slope = entmax_power(gaps - now.tau(a), a, base, 1).named("slope")
        mass = row_sum(where(may_be_in, slope * base, 0)).named("mass")
        steepness = row_sum(where(may_be_in, slope, 0)).named("steepness")
        fall = where(mass > 1, mass * expm1(-a * log(mass)) / steepness, 0) * (1 - 8 * epsilon())
        change = (low + fall).named("change")
        lowered = at_most(high + change, 1).named("lowered")  # the bound keeps a compiler from cancelling `high`
        return lowered, change - (lowered - high), mass

    enough = 1 + 4 * epsilon() / at_least(a, 0.25)  # half the bound on an entry's error
    first = (1 + nan_if_any(logits), 0, 2)
    high, low, _ = iterate(first, lambda high, low, mass: mass > enough, step, MOST_STEPS)
    return SplitThreshold(frozen(high).named("threshold"), frozen(low).named("threshold_low"))


@RowReduction
def entmax_threshold(machine: Machine, logits: Node, a: Node) -> Node:
    """The t for which (1 + a * (x - max(x) - t))^(1 / a) sums to 1. In its slopes, max(x) counts as a constant."""
    return find_threshold(logits, a).tau(a)


def _arguments(logits: Node, a: Node) -> tuple[Node, Node, Node, Node]:
    """Those of `entmax_power` that give the probabilities."""
    gaps = less_peak(logits)
    return gaps - entmax_threshold(logits, a), a, frozen(find_threshold(logits, a).base(gaps, a)), const(0)


@entmax_threshold.slopes
def _threshold_slopes(logits: Node, a: Node) -> tuple[Node, Node]:
    """The sum of the probabilities stays 1."""
    shifted, a, base, order = _arguments(logits, a)
    by_logit, by_a, _, _ = _power_slopes(shifted, a, base, order)
    reciprocal = 1 / row_sum(by_logit)
    return where(base <= 0, 0, by_logit * reciprocal), where(base <= 0, 0, by_a * reciprocal)


def entmax(logits: Node, alpha: Node) -> Node:
    excess = (alpha - 1) + leftover(alpha)
    a = twin(where(excess < _LEAST_EXCESS, _LEAST_EXCESS, excess), alpha)
    return entmax_power(*_arguments(logits, a))
