"""Primitives that graphs stored by version 0.2.0 name, and that no formula of today uses under that name."""

from nonlin.graph.node import Node
from nonlin.graph.ops import row_sum, where
from nonlin.graph.primitive import Machine, Primitive, RowReduction
from nonlin.primitives.entmax import find_threshold
from nonlin.primitives.logarithm import log
from nonlin.primitives.power import general_power
from nonlin.primitives.rows import at_label, negative_log_likelihood

Primitive.by_name.update(surprise=negative_log_likelihood, pick=at_label)


@Primitive
def positive_power(machine: Machine, base: Node, exponent: Node) -> Node:
    """base ** exponent for a positive base, and zero for any other."""
    return where(base <= 0, 0, general_power(base, exponent))


@positive_power.slopes
def _positive_power_slopes(base: Node, exponent: Node) -> tuple[Node, Node]:
    by_exponent = positive_power(base, exponent) * log(base)
    return where(base <= 0, 0, exponent * positive_power(base, exponent - 1)), where(base <= 0, 0, by_exponent)


@RowReduction
def power_threshold(machine: Machine, gaps: Node, exponent: Node) -> Node:
    """The t for which max(gaps - t, 0) ** exponent sums to 1. The largest gap is zero."""
    return -find_threshold(gaps * exponent, 1 / exponent).high


@power_threshold.slopes
def _power_threshold_slopes(gaps: Node, exponent: Node) -> tuple[Node, Node]:
    base = gaps - power_threshold(gaps, exponent)
    slope = positive_power(base, exponent - 1)
    share = slope * (1 / row_sum(slope))
    return where(base <= 0, 0, share), where(base <= 0, 0, share * base * log(base) / exponent)
