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

exp.growth, decay.growth, summed_decay.growth = exp, decay, decay


class Row:
    """The quantities that the recipes share. Those that a recipe does not use are never computed."""

    def __init__(self, logits: Node) -> None:
        self.peak = row_max(logits).named("peak")
        self.level = at_least(self.peak, -largest())  # in a row of −inf, nothing is on top
        self.on_top = logits == self.level
        self.below = (logits - self.level).named("below")
        self.weight = decay(where(self.on_top, 0, self.below)).named("weight")  # +inf entries tie
        self.total = at_least(row_sum(self.weight).named("total"), 1)
        # For the logarithms: the total less 1, from a cheaper exponential.
        self.scaled_weight = where(self.on_top, 0, summed_decay(self.below)).named("term")
        others = row_sum(self.scaled_weight).named("others") * sum_unit()
        self.excess = kept(at_least((count(self.on_top).named("ties") - 1) + others, 0).named("excess"))
        self.log_total = log1p_of_sum(self.excess).named("log_total")

    @property
    def probability(self) -> Node:
        """softmax, from what the logarithms compute."""
        reciprocal = 1 / (1 + self.excess)
        return where(self.on_top, reciprocal, self.scaled_weight * (sum_unit() * reciprocal))

    def centred(self, values: Node) -> Node:
        """`values` less their mean under the probabilities, times `summand_scale`."""
        scaled, rest = values * summand_scale(), where(self.on_top, 0, self.weight)
        top, others = row_sum(where(self.on_top, scaled, 0)), row_sum(rest * scaled)
        dominated = self.total < 2
        offset = where(dominated, fma(-top, row_sum(rest), others), top + others) / self.total
        return (scaled - where(dominated, top, 0)) - offset


def present(logits: Node, values: Node | float) -> Node:
    """`values`, with zeros at the entries that are left out."""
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
    return where(row.below < 0, row.below, 0) - row.log_total  # a NaN comes through the sum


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
    return twin(Row(logits).probability, softmax(logits))


def complement(logits: Node) -> Node:
    """1 − softmax."""
    row = Row(logits)
    return twin(where(row.on_top, row.excess / (1 + row.excess), 1 - row.probability), 1 - softmax(logits))


@negative_log_likelihood.slopes
def _negative_log_likelihood_slopes(logits: Node, label: Node) -> tuple[Node, float]:
    row, picked = Row(logits), at_label(logits, label)
    label_slope = where(picked == row.level, -row.excess, decay(picked - row.level) - 1 - row.excess) / (1 + row.excess)
    is_label = position() == label
    return twin(where(is_label, label_slope, row.probability), softmax(logits) - is_label), 0


def _softmax_product(logits: Node, vector: Node) -> Node:
    row, vector, p = Row(logits), present(logits, vector), softmax(logits)
    value = (row.weight * (1 / (row.total * summand_scale()))) * row.centred(vector)
    return twin(value, p * (vector - row_sum(p * vector)))


def _log_softmax_pushforward(logits: Node, tangent: Node) -> Node:
    tangent = present(logits, tangent)
    value = Row(logits).centred(tangent) * (1 / summand_scale())
    return present(logits, twin(value, tangent - row_sum(softmax(logits) * tangent)))


def _log_softmax_pullback(logits: Node, cotangent: Node) -> Node:
    row, cotangent = Row(logits), present(logits, cotangent)
    scaled = cotangent * summand_scale()
    top, others = row_sum(where(row.on_top, scaled, 0)), row_sum(where(row.on_top, 0, scaled))
    at_dominant = fma(top, row.excess, -others) / (1 + row.excess)
    elsewhere = fma(row.probability, -(top + others), scaled)
    value = where(logits == where(row.excess < 1, row.level, math.nan), at_dominant, elsewhere)
    return twin(value * (1 / summand_scale()), cotangent - softmax(logits) * row_sum(cotangent))


softmax.pushforward = softmax.pullback = _softmax_product
log_softmax.pushforward, log_softmax.pullback = _log_softmax_pushforward, _log_softmax_pullback
logsumexp.slopes(lambda logits: present(logits, _probability(logits)))
at_label.slopes(lambda values, label: (where(position() == label, 1, 0), 0))
