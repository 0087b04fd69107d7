"""Entropy, and the divergences between two rows of logits."""

from collections.abc import Callable
from typing import Any

from nonlin.api.definition import RowBound
from nonlin.api.reduction import RowLoss
from nonlin.catalogue.along_axis import gap_to_second_largest, logits_of
from nonlin.catalogue.losses import built_in_loss
from nonlin.graph.node import Input, Node, Operand, make
from nonlin.graph.ops import widened
from nonlin.primitives import information

_ARGUMENTS = """It acts on scale * x, over the entries where `where` is true. An entry with probability 0 adds nothing,
in value or gradient. `reduction` is "none", "sum" or "mean", over the rows. Half types give float32."""


def _of_each_row(bound: RowBound, *declared: Input, **facts: Any) -> Callable[[Callable[..., Any]], RowLoss]:
    declared = (Input("where", "mask"), *declared)
    stated = {"bound": bound, "declared": declared, "neutral": {"where": True}, **facts}
    return built_in_loss(RowLoss, reduction="none", notes=_ARGUMENTS, **stated)


def _divergence_bound(of: str) -> RowBound:
    """The allowance knows only the first row, so it leaves the entropy out."""
    return RowBound(f"16ε·(1 + the entropy of {of} + the result), absolute", lambda x, y: (0, 16 * (1 + y)))


@_of_each_row(RowBound("16 + 2·gap ULP", lambda x, y: (16 + 2 * gap_to_second_largest(x), 0)))
def entropy(logits: Node, axis: Any = -1, *, scale: Operand = 1, where: Any = None) -> Node:
    """Shannon entropy, in nats: -sum(P * log(P)), where P = softmax(logits).

    A confident row keeps its tiny value. A row with nothing but masked or -inf entries gives 0.
    """
    return widened(make("dropped", information.entropy(logits_of(logits, scale, mask=where))))


@_of_each_row(_divergence_bound("P"))
def kl_divergence(p_logits: Node, q_logits: Node, axis: Any = -1, *, scale: Operand = 1, where: Any = None) -> Node:
    """Kullback-Leibler divergence: sum(P * log(P / Q)), where P and Q are the softmax of each argument.

    It is never negative, and exactly 0 for equal rows. It is inf if Q leaves out an entry that P does not.
    """
    p, q = (logits_of(x, scale, mask=where) for x in (p_logits, q_logits))
    return widened(make("dropped", information.kl_divergence(p, q)))


@_of_each_row(_divergence_bound("M"), Input("beta", "parameter", "row"), requires=("beta > 0", "beta < 1"))
def js_divergence(
    p_logits: Node, q_logits: Node, axis: Any = -1, *, beta: Operand = 0.5, scale: Operand = 1, where: Any = None
) -> Node:
    """Jensen-Shannon divergence: beta * KL(P, M) + (1 - beta) * KL(Q, M), where M = beta * P + (1 - beta) * Q.

    P and Q are the softmax of each argument. It is finite, never negative, and exactly 0 for equal rows. `beta` lies
    between 0 and 1, and may hold a value for each row.
    """
    p, q = (logits_of(x, scale, mask=where) for x in (p_logits, q_logits))
    return widened(make("dropped", information.js_divergence(p, q, beta)))
