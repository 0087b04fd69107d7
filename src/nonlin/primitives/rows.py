"""softmax, log_softmax and logsumexp of a row of logits, with their derivatives. A logit of −inf is left out.

When one entry holds nearly all the probability, its log-probability and its gradients are tiny differences from 1.
So the largest entries are summed apart from the rest, and the differences are formed from the rest alone.
"""

import math

from nonlin.graph.node import Node
from nonlin.graph.ops import at_least, count, fma, kept, position, row_max, row_sum, twin, where
from nonlin.graph.primitive import Machine, RowPrimitive, RowReduction
from nonlin.primitives.arithmetic import largest
from nonlin.primitives.exponential import decay, exp, sum_unit, summed_decay
from nonlin.primitives.logarithm import log1p_of_sum
from nonlin.primitives.scaling import summand_scale

# These are the exponentials that `graph.chunks` may rescale.
exp.growth, decay.growth, summed_decay.growth = exp, decay, decay


class Row:
    """The quantities of a row of logits that the recipes share. Those that a recipe does not use are never computed."""

    def __init__(self, logits: Node) -> None:
        self.peak = row_max(logits).named("peak")
        # What is subtracted from each logit. It is finite in a row of −inf, where no entry counts as the largest.
        self.level = at_least(self.peak, -largest())
        self.is_largest = logits == self.level
        self.shifted = (logits - self.level).named("shifted")
        # softmax is weight / total. Entries of +inf tie, with a weight of 1.
        self.weight = decay(where(self.is_largest, 0, self.shifted)).named("weight")
        self.total = at_least(row_sum(self.weight).named("total"), 1)
        # The logarithms use `excess`, the total less 1. Its terms leave out the largest entries, come from a cheaper
        # exponential, and are in units of `sum_unit`.
        self.scaled_weight = where(self.is_largest, 0, summed_decay(self.shifted)).named("term")
        others = row_sum(self.scaled_weight).named("others") * sum_unit()
        self.excess = kept(at_least((count(self.is_largest).named("ties") - 1) + others, 0).named("excess"))
        self.log_total = log1p_of_sum(self.excess).named("log_total")

    @property
    def probability(self) -> Node:
        """The softmax of each entry, from the values that the logarithms need anyway."""
        reciprocal = 1 / (1 + self.excess)
        return where(self.is_largest, reciprocal, self.scaled_weight * (sum_unit() * reciprocal))

    def less_mean(self, values: Node) -> Node:
        """`values` less their mean under the probabilities, times `summand_scale`.

        If one entry has over half the probability, its value is subtracted first, so that nothing cancels there.
        """
        scaled, rest = values * summand_scale(), where(self.is_largest, 0, self.weight)
        top, others = row_sum(where(self.is_largest, scaled, 0)), row_sum(rest * scaled)
        has_dominant = self.total < 2
        offset = where(has_dominant, fma(-top, row_sum(rest), others), top + others) / self.total
        return (scaled - where(has_dominant, top, 0)) - offset


def zero_if_absent(logits: Node, values: Node | float) -> Node:
    """Return `values`, with zeros where the logit is −inf."""
    return where(logits == -math.inf, 0, values)


@RowPrimitive
def softmax(machine: Machine, logits: Node) -> Node:
    """exp(x - max(x)), divided by its sum."""
    row = Row(logits)
    return row.weight * (1 / row.total).named("reciprocal")


@RowPrimitive
def log_softmax(machine: Machine, logits: Node) -> Node:
    """(x - max(x)) - log1p(the sum of exp(x - max(x)) over all entries but the largest)."""
    row = Row(logits)
    return where(row.shifted < 0, row.shifted, 0) - row.log_total  # a NaN comes through the sum


@RowReduction
def logsumexp(machine: Machine, logits: Node) -> Node:
    """max(x) + log1p(the sum of exp(x - max(x)) over all entries but the largest)."""
    row = Row(logits)
    return row.peak + row.log_total


@RowReduction
def at_label(machine: Machine, values: Node, label: Node) -> Node:
    """values[label], as a maximum. That is quicker than a sum, and a loss gets any NaN from its other terms."""
    return row_max(where(position() == label, values, -math.inf)).named("picked") if values.per_element else values


@RowReduction
def negative_log_likelihood(machine: Machine, logits: Node, label: Node) -> Node:
    """-log_softmax(x)[label]."""
    row = Row(logits)
    gap = row.level - at_label(logits, label)
    return where(gap > 0, gap, 0) + row.log_total


def log_total(logits: Node) -> Node:
    """logsumexp less the peak, which counts as a constant."""
    return twin(Row(logits).log_total, logsumexp(logits))


def _probability(logits: Node) -> Node:
    """softmax, for the slope of logsumexp: it needs no reductions but those of the value."""
    return twin(Row(logits).probability, softmax(logits))


def complement(logits: Node) -> Node:
    """1 − softmax, with all its digits at a dominant entry."""
    row = Row(logits)
    return twin(where(row.is_largest, row.excess / (1 + row.excess), 1 - row.probability), 1 - softmax(logits))


@negative_log_likelihood.slopes
def _negative_log_likelihood_slopes(logits: Node, label: Node) -> tuple[Node, float]:
    row, picked = Row(logits), at_label(logits, label)
    label_slope = where(picked == row.level, -row.excess, decay(picked - row.level) - 1 - row.excess) / (1 + row.excess)
    is_label = position() == label
    return twin(where(is_label, label_slope, row.probability), softmax(logits) - is_label), 0


def _softmax_product(logits: Node, vector: Node) -> Node:
    """The Jacobian of softmax, which is symmetric, times a vector."""
    row, p = Row(logits), softmax(logits)
    vector = zero_if_absent(logits, vector)
    value = (row.weight * (1 / (row.total * summand_scale()))) * row.less_mean(vector)
    return twin(value, p * (vector - row_sum(p * vector)))


def _log_softmax_pushforward(logits: Node, tangent: Node) -> Node:
    tangent = zero_if_absent(logits, tangent)
    value = Row(logits).less_mean(tangent) * (1 / summand_scale())
    return zero_if_absent(logits, twin(value, tangent - row_sum(softmax(logits) * tangent)))


def _log_softmax_pullback(logits: Node, cotangent: Node) -> Node:
    row, cotangent = Row(logits), zero_if_absent(logits, cotangent)
    scaled = cotangent * summand_scale()
    top, others = row_sum(where(row.is_largest, scaled, 0)), row_sum(where(row.is_largest, 0, scaled))
    at_dominant = fma(top, row.excess, -others) / (1 + row.excess)
    elsewhere = fma(row.probability, -(top + others), scaled)
    value = where(logits == where(row.excess < 1, row.level, math.nan), at_dominant, elsewhere)
    return twin(value * (1 / summand_scale()), cotangent - softmax(logits) * row_sum(cotangent))


softmax.pushforward = softmax.pullback = _softmax_product
log_softmax.pushforward, log_softmax.pullback = _log_softmax_pushforward, _log_softmax_pullback
logsumexp.slopes(lambda logits: zero_if_absent(logits, _probability(logits)))
at_label.slopes(lambda values, label: (where(position() == label, 1, 0), 0))
