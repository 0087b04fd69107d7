"""Searches for the one threshold that cuts a row. None sorts, and each ends within a fixed number of passes."""

import math

from nonlin.graph.loops import iterate
from nonlin.graph.node import Node, Operand
from nonlin.graph.ops import (
    at_least,
    at_most,
    copysign,
    count,
    frozen,
    is_nan,
    rarely,
    row_max,
    row_min,
    row_sum,
    sqrt,
    twin,
    where,
)
from nonlin.graph.primitive import Machine, Primitive, RowReduction
from nonlin.primitives.arithmetic import finite, largest
from nonlin.primitives.exponential import exp, expm1
from nonlin.primitives.logarithm import log
from nonlin.primitives.rows import Row

# Each of Newton's steps quarters the product of the excess and its slope, and each of a bracket's halves its bits.
_MOST_STEPS = 80


def poison(logits: Node) -> Node:
    """NaN in a row that holds one, and zero in any other."""
    return where(count(is_nan(logits)) > 0, math.nan, 0).named("poison")


def from_peak(logits: Node) -> Node:
    """The logits less the largest. Entries of +inf tie at zero."""
    return twin(at_most(0, Row(logits).below), logits).named("gap")


def simplex_threshold(gaps: Node) -> Node:
    """τ for which max(gaps − τ, 0) sums to 1. Newton's method rises to it from −1, and stops on it."""

    def step(threshold: Node, _: Node) -> tuple[Node, Node]:
        is_in = gaps > threshold
        raised = (row_sum(where(is_in, gaps, 0)).named("total") - 1) / count(is_in).named("support")
        return at_least(threshold, raised), row_min(where(is_in, gaps, math.inf)).named("least")

    threshold, _ = iterate((-1, -2), lambda threshold, least: least < threshold, step, _MOST_STEPS)
    return frozen(threshold).named("threshold")


@Primitive
def positive_power(machine: Machine, base: Node, exponent: Node) -> Node:
    """base ** exponent for a positive base, and zero for any other."""
    general, held = rarely(~(base <= 0), exp(exponent * log(base)), 0), at_least(base, 0)
    return rarely((exponent != 1) & (exponent != 2), general, held * where(exponent == 2, held, 1))


@positive_power.slopes
def _positive_power_slopes(base: Node, exponent: Node) -> tuple[Node, Node]:
    by_exponent = positive_power(base, exponent) * log(base)
    return where(base <= 0, 0, exponent * positive_power(base, exponent - 1)), where(base <= 0, 0, by_exponent)


@RowReduction
def power_threshold(machine: Machine, gaps: Node, exponent: Node) -> Node:
    """The t for which max(gaps - t, 0) ** exponent sums to 1."""

    def step(threshold: Node, _: Node) -> tuple[Node, Node]:
        """Newton's, on the root of that sum, which is convex and nearly straight."""
        base, is_in = (gaps - threshold).named("base"), gaps > threshold
        slope = positive_power(base, exponent - 1).named("slope")
        mass, steepness = row_sum(where(is_in, slope * base, 0)).named("mass"), row_sum(where(is_in, slope, 0))
        rise = where(mass > 0, -mass * expm1(-log(mass) / exponent) / steepness, 0).named("rise")
        return threshold + rise, rise

    def is_moving(threshold: Node, rise: Node) -> Node:
        return abs(rise) > abs(threshold) * 2.0 ** (3 - machine.precision.fraction_bits)

    return iterate((-1, 1), is_moving, step, _MOST_STEPS)[0].named("threshold")


@power_threshold.slopes
def _power_threshold_slopes(gaps: Node, exponent: Node) -> tuple[Node, Node]:
    base = gaps - power_threshold(gaps, exponent)
    slope = positive_power(base, exponent - 1)
    share = slope * (1 / row_sum(slope))
    return where(base <= 0, 0, share), where(base <= 0, 0, share * base * log(base) / exponent)


def _halfway_in_bits(low: Node, high: Node) -> Node:
    """Near enough: the geometric mean, or zero between numbers of two signs."""
    first, second = (sqrt(at_least(abs(end), 8 / largest())) for end in (low, high))
    return where((low < 0) & (high > 0), 0, copysign(first * second, low + high))


def highest_cut(logits: Node, mass: Operand, wanted: Node, low: Node, is_needed: Node) -> Node:
    """The cut that keeps the fewest largest logits whose `mass` reaches `wanted`. All from `low` up do reach it.

    Each pass tries three cuts, and closes the bracket onto the entries inside it.
    """
    peak = Row(logits).peak

    def step(low: Node, high: Node, failed: Node) -> tuple[Node, Node, Node]:
        inner = (0.75 * low + 0.25 * high, _halfway_in_bits(low, high), 0.25 * low + 0.75 * high)
        # `at_least` changes nothing, but shows that only entries from `low` up matter: see `Pass.filter`.
        cuts = [at_least(low, where(cut > low, at_most(cut, high), high)).named("cut") for cut in inner]
        is_in = logits >= low
        high = row_max(where(is_in & (logits < failed), logits, -math.inf)).named("most")
        low = row_min(where(is_in, logits, math.inf)).named("least")
        for cut in cuts:
            held = row_sum(where(logits >= cut, mass, 0)).named("mass")
            is_enough, high = held >= wanted, where(held == wanted, -math.inf, high)
            low, failed = where(is_enough, at_least(low, cut), low), where(is_enough, failed, at_most(failed, cut))
        return low, at_most(high, failed), failed

    first = (finite(low), where(is_needed & (peak < math.inf), peak, -math.inf), math.inf)
    return frozen(iterate(first, lambda low, high, _: low < high, step, _MOST_STEPS)[0]).named("cut")
