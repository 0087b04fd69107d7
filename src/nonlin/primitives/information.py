"""The entropy of a row of logits, and the divergences between two rows. P and Q are the softmax of each.

Everything is formed from the distances below a row's peak, so a large offset costs no digits. An entry with
probability 0 adds nothing, in value or gradient. Each slope is a `twin`: a quick and accurate form, beside the textbook
form that gives the higher derivatives.
"""

import math
from typing import NamedTuple

from nonlin.graph.node import Node
from nonlin.graph.ops import at_least, at_most, fma, kept, row_sum, twin, where
from nonlin.graph.primitive import Machine, RowReduction
from nonlin.primitives.arithmetic import largest
from nonlin.primitives.exponential import decay, exp_floor, sum_unit
from nonlin.primitives.logarithm import positive_log
from nonlin.primitives.rows import Row, log_softmax, softmax, zero_if_absent
from nonlin.primitives.scaling import summand_scale

_LEAST_LOG = -1e4  # stands for the logarithm of zero, where a probability of zero will multiply it


def _finite_gaps(row: Row) -> Node:
    """The logits less the largest, kept finite where their probability is zero. Entries of +inf tie at zero."""
    return at_most(0, at_least(row.shifted, exp_floor())).named("gap")


def _mean_gap(row: Row) -> Node:
    total = row_sum(where(row.is_largest, 0, row.scaled_weight * _finite_gaps(row))).named("weighted_gaps")
    return kept(total * sum_unit()) / (1 + row.excess)


@RowReduction
def entropy(machine: Machine, logits: Node) -> Node:
    """log(sum(exp(x - max(x)))) less the mean of x - max(x) under P. Neither term is negative, so nothing cancels."""
    row = Row(logits)
    return row.log_total - _mean_gap(row)


@entropy.slopes
def _entropy_slope(logits: Node) -> Node:
    row = Row(logits)
    textbook = -softmax(logits) * (at_least(log_softmax(logits), _LEAST_LOG) + entropy(logits))
    return twin(row.probability * (_mean_gap(row) - _finite_gaps(row)), textbook)


def _gap_differences(p: Row, q: Row) -> Node:
    """log(P/Q), but for a constant of the row. It is +inf where only Q is zero, and finite wherever P is."""
    return at_least(-largest(), at_most(0, p.shifted) - at_most(0, q.shifted)).named("difference")


def _mean_difference(p: Row, q: Row) -> Node:
    """Under P. The terms are scaled down first, since a difference may be near the largest number."""
    difference, weight = _gap_differences(p, q), where(p.is_largest, 1 / sum_unit(), p.scaled_weight)
    terms = where(difference == math.inf, math.inf, weight * (difference * (sum_unit() * summand_scale())))
    return row_sum(terms).named("weighted_differences") / (summand_scale() * (1 + p.excess))


def _mass(row: Row) -> Node:
    """The sum of the probabilities: 1, or 0 in a row with nothing but −inf."""
    return where(row.peak == -math.inf, 0, 1)


@RowReduction
def kl_divergence(machine: Machine, p_logits: Node, q_logits: Node) -> Node:
    """The sum of P * log(P / Q)."""
    p, q = Row(p_logits), Row(q_logits)
    return at_least(_mean_difference(p, q) + (_mass(p) * q.log_total - p.log_total), 0)


@kl_divergence.slopes
def _kl_slopes(p_logits: Node, q_logits: Node) -> tuple[Node, Node]:
    p, q = Row(p_logits), Row(q_logits)
    mean = _mean_difference(p, q) + 0 * q.excess  # a NaN in either row spreads
    log_ratio = zero_if_absent(p_logits, log_softmax(p_logits) - log_softmax(q_logits))
    by_p = twin(
        where(p.probability == 0, 0, p.probability * (_gap_differences(p, q) - mean)),
        softmax(p_logits) * (log_ratio - kl_divergence(p_logits, q_logits)),
    )
    by_q = twin(_mass(p) * q.probability - p.probability, softmax(q_logits) - softmax(p_logits))
    return by_p, zero_if_absent(q_logits, by_q)


class _Mixture(NamedTuple):
    """What each entry adds to the divergences of P and Q from M = βP + (1 − β)Q."""

    p: Node
    q: Node
    p_term: Node  # P·log(P/M)
    q_term: Node  # Q·log(Q/M)


def _mixture(p_logits: Node, q_logits: Node, beta: Node) -> _Mixture:
    """Both terms come from the ratio of the smaller probability to the larger, which neither overflows nor is 0/0."""
    log_p, log_q = (at_least(log_softmax(logits), _LEAST_LOG) for logits in (p_logits, q_logits))
    p_leads = log_q <= log_p
    log_ratio = where(p_leads, log_q - log_p, log_p - log_q).named("log_ratio")
    ratio, larger = decay(log_ratio).named("ratio"), decay(where(p_leads, log_p, log_q)).named("larger")
    smaller = (larger * ratio).named("smaller")
    larger_share, smaller_share = where(p_leads, beta, 1 - beta), where(p_leads, 1 - beta, beta)
    log_mixture = positive_log(smaller_share * (ratio - 1), fma(smaller_share, ratio, larger_share))  # over `larger`
    larger_term, smaller_term = -larger * log_mixture, smaller * (log_ratio - log_mixture)
    return _Mixture(
        where(p_leads, larger, smaller),
        where(p_leads, smaller, larger),
        where(p_leads, larger_term, smaller_term),
        where(p_leads, smaller_term, larger_term),
    )


@RowReduction
def js_divergence(machine: Machine, p_logits: Node, q_logits: Node, beta: Node) -> Node:
    """beta * KL(P, M) + (1 - beta) * KL(Q, M), with M = beta * P + (1 - beta) * Q."""
    mixture = _mixture(p_logits, q_logits, beta)
    return at_least(beta * row_sum(mixture.p_term) + (1 - beta) * row_sum(mixture.q_term), 0)


@js_divergence.slopes
def _js_slopes(p_logits: Node, q_logits: Node, beta: Node) -> tuple[Node, Node, Node]:
    """M is the distribution that makes the sum least, so it counts as a constant."""
    p, q, p_term, q_term = _mixture(p_logits, q_logits, beta)
    return beta * (p_term - p * row_sum(p_term)), (1 - beta) * (q_term - q * row_sum(q_term)), p_term - q_term
