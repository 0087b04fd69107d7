"""softmax, log_softmax and logsumexp of a row of logits, with their derivatives. A logit of −inf is left out.

When one entry holds nearly all the probability, its log-probability and its gradients are tiny differences from 1.
So the largest entries are summed apart from the rest, and the differences are formed from the rest alone.
"""

import math

from nonlin.graph.node import Node
from nonlin.graph.ops import at_least, fma, kept, row_max, row_sum, twin, where
from nonlin.graph.primitive import Machine, RowPrimitive
from nonlin.primitives.arithmetic import largest
from nonlin.primitives.exponential import decay, sum_unit, summed_decay
from nonlin.primitives.logarithm import log1p_of_sum


class _Row:
    """The quantities that the recipes share. Those that a recipe does not use are never computed."""

    def __init__(self, logits: Node) -> None:
        self.logits = logits
        self.peak = row_max(logits).named("peak")
        level = at_least(self.peak, -largest())  # in a row of −inf, nothing is on top
        self.on_top = logits == level
        self.below = (logits - level).named("below")
        self.weight = kept(decay(where(self.on_top, 0, self.below)).named("weight"))  # +inf entries tie
        self.ties = row_sum(where(self.on_top, 1, 0)).named("ties")
        self.rest = row_sum(where(self.on_top, 0, self.weight)).named("rest")
        self.total = at_least(self.ties + self.rest, 1).named("total")
        self.dominated = self.total < 2
        others = row_sum(where(self.on_top, 0, summed_decay(self.below))).named("others") * sum_unit()
        self.log_total = log1p_of_sum(at_least((self.ties - 1) + others, 0)).named("log_total")
        self.probability = self.weight * (1 / self.total)

    def mean(self, values: Node) -> tuple[Node, Node]:
        """The mean under the probabilities, as a dominant entry's value and an offset from it."""
        top = row_sum(where(self.on_top, values, 0))
        others = row_sum(where(self.on_top, 0, self.weight) * values)
        offset = where(self.dominated, fma(-top, self.rest, others), top + others) / self.total
        return where(self.dominated, top, 0), offset

    def centred(self, values: Node) -> Node:
        anchor, offset = self.mean(values)
        return (values - anchor) - offset


def present(logits: Node, values: Node | float) -> Node:
    """`values`, with zeros at the entries that are left out."""
    return where(logits == -math.inf, 0, values)


@RowPrimitive
def softmax(machine: Machine, logits: Node) -> Node:
    """exp(x - max(x)), divided by its sum."""
    weight = _Row(logits).weight
    return weight * (1 / at_least(row_sum(weight).named("total"), 1)).named("reciprocal")


@RowPrimitive
def log_softmax(machine: Machine, logits: Node) -> Node:
    """(x - max(x)) - log1p(the sum of exp(x - max(x)) over all entries but the largest)."""
    row = _Row(logits)
    return where(row.below < 0, row.below, 0) - row.log_total  # a NaN comes through the sum


@RowPrimitive
def logsumexp(machine: Machine, logits: Node) -> Node:
    """max(x) + log1p(the sum of exp(x - max(x)) over all entries but the largest)."""
    row = _Row(logits)
    return row.peak + row.log_total


def complement(logits: Node) -> Node:
    """1 − softmax."""
    row = _Row(logits)
    return twin(where(row.on_top & row.dominated, row.rest / row.total, 1 - row.probability), 1 - softmax(logits))


def _softmax_product(logits: Node, vector: Node) -> Node:
    row, vector, p = _Row(logits), present(logits, vector), softmax(logits)
    return twin(row.probability * row.centred(vector), p * (vector - row_sum(p * vector)))


def _log_softmax_pushforward(logits: Node, tangent: Node) -> Node:
    tangent = present(logits, tangent)
    return present(logits, twin(_Row(logits).centred(tangent), tangent - row_sum(softmax(logits) * tangent)))


def _log_softmax_pullback(logits: Node, cotangent: Node) -> Node:
    row, cotangent = _Row(logits), present(logits, cotangent)
    top, others = row_sum(where(row.on_top, cotangent, 0)), row_sum(where(row.on_top, 0, cotangent))
    at_dominant = fma(top, row.rest, -others) / row.total
    elsewhere = fma(row.weight, -(top + others) / row.total, cotangent)
    value = where(logits == where(row.dominated, at_least(row.peak, -largest()), math.nan), at_dominant, elsewhere)
    return twin(value, cotangent - softmax(logits) * row_sum(cotangent))


softmax.pushforward = softmax.pullback = _softmax_product
log_softmax.pushforward, log_softmax.pullback = _log_softmax_pushforward, _log_softmax_pullback
logsumexp.pushforward = lambda logits, tangent: row_sum(softmax(logits) * present(logits, tangent))
logsumexp.pullback = lambda logits, cotangent: softmax(logits) * present(logits, cotangent)
logsumexp.reduces, logsumexp.of_empty_row = True, -math.inf
