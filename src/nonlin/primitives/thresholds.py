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
    length,
    row_max,
    row_min,
    row_sum,
    sqrt,
    twin,
    where,
)
from nonlin.primitives.arithmetic import finite, largest
from nonlin.primitives.logarithm import log
from nonlin.primitives.rows import Row

# No search needs more. A step of Newton's method quarters the product of the excess and its slope, and a step of
# `highest_cut` halves the number of floats in its bracket.
MOST_STEPS = 80


def nan_if_any(logits: Node) -> Node:
    """NaN for a row that holds one, and zero for any other. Adding it spreads a NaN that a search would miss."""
    return where(count(is_nan(logits)) > 0, math.nan, 0).named("poison")


def less_peak(logits: Node) -> Node:
    """The logits less the largest. Entries of +inf tie at zero."""
    return twin(at_most(0, Row(logits).shifted), logits).named("gap")


def simplex_threshold(gaps: Node) -> Node:
    """Find the τ for which max(gaps − τ, 0) sums to 1. Newton's method rises to it from −1, and stops on it."""

    def step(threshold: Node, _: Node) -> tuple[Node, Node]:
        is_in = gaps > threshold
        raised = (row_sum(where(is_in, gaps, 0)).named("total") - 1) / count(is_in).named("support")
        return at_least(threshold, raised), row_min(where(is_in, gaps, math.inf)).named("least")

    threshold, _ = iterate((-1, -2), lambda threshold, least: least < threshold, step, MOST_STEPS)
    return frozen(threshold).named("threshold")


def _halfway_in_bits(low: Node, high: Node) -> Node:
    """A float about halfway between two in their order: the geometric mean, or zero if their signs differ."""
    first, second = (sqrt(at_least(abs(end), 8 / largest())) for end in (low, high))
    return where((low < 0) & (high > 0), 0, copysign(first * second, low + high))


def highest_cut(logits: Node, mass: Operand, wanted: Node, low: Node, is_needed: Node) -> Node:
    """The cut that keeps the fewest largest logits whose `mass` reaches `wanted`. All from `low` up do reach it.

    The cut lies in a bracket from `low` to `high`, and below `failed`, the lowest cut that kept too little. Each pass
    tries three cuts, and narrows the bracket to the entries inside it. A row where `is_needed` is false takes no pass.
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
            kept_mass = row_sum(where(logits >= cut, mass, 0)).named("mass")
            is_enough = kept_mass >= wanted
            high = where(kept_mass == wanted, -math.inf, high)  # an exact hit ends the search
            low = where(is_enough, at_least(low, cut), low)
            failed = where(is_enough, failed, at_most(failed, cut))
        return low, at_most(high, failed), failed

    first = (finite(low), where(is_needed & (peak < math.inf), peak, -math.inf), math.inf)
    return frozen(iterate(first, lambda low, high, _: low < high, step, MOST_STEPS)[0]).named("cut")


def is_truncated(logits: Node, top_k: Node, top_p: Node, min_p: Node) -> Node:
    """Whether an entry falls to top_k, then top_p, then min_p. A `top_k` that is infinite or under 1 is off."""
    row, has_top_k = Row(logits), (top_k >= 1) & (top_k < math.inf)
    least = row_min(where(logits == -math.inf, math.inf, logits))
    cut = where(has_top_k, highest_cut(logits, 1, top_k, least, has_top_k & (top_k < length())), -math.inf)
    total = row_sum(where(logits < cut, 0, row.weight)).named("total")
    floor = at_least(cut, row.level + log((1 - top_p) / length()))  # all below it have under 1 − top_p together
    cut = where(top_p < 1, highest_cut(logits, row.weight, top_p * total, floor, top_p < 1), cut)
    return (logits < frozen(cut)) | ((min_p > 0) & (row.shifted < frozen(log(min_p))))
