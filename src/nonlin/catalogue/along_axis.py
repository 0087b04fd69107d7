"""softmax and its relatives, with scale, bias and mask fused."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nonlin.api.definition import RowBound
from nonlin.api.rows import RowActivation
from nonlin.catalogue.registry import built_in_row
from nonlin.graph.node import Input, Node, Operand, make, number
from nonlin.graph.ops import at_least, count, fma, position, rarely, row_min, row_sum, twin, where
from nonlin.graph.program import Program
from nonlin.primitives import rows
from nonlin.primitives.arithmetic import has_cheap_branches
from nonlin.primitives.entmax import entmax as entmax_of_logits
from nonlin.primitives.thresholds import is_truncated, less_peak, nan_if_any, simplex_threshold

_ARGUMENTS = """It acts on scale * x + bias, over the entries where `where` is true. `bias` and `where` broadcast,
and never widen the dtype. `axis` is an int, a tuple or None. Masked and -inf entries have a gradient of zero."""


def logits_of(x: Node, scale: Operand, bias: Operand = -0.0, mask: Any = True) -> Node:
    """scale·x + bias, with −inf for a masked entry. Adding −0 is exact, so it compiles to nothing.

    An infinite entry stays so at a scale of zero, and adds nothing to the gradient by the scale.
    """
    scale, bias, is_infinite = number(scale), number(bias), abs(x) == math.inf
    by_branch = rarely(scale == 0, where(is_infinite, x, 0 * x) + bias, fma(scale, x, bias))
    by_selection = fma(where(is_infinite, where(scale == 0, 1, scale), scale), x, bias)
    value = where(has_cheap_branches() == 1, by_branch, by_selection)
    slopes = (x, scale, scale, where(is_infinite, 0, x), bias, number(1))
    return where(mask, make("stated", value, *slopes), -math.inf)


# What `Definition.of` must know of the arguments that several functions share.
ON_LOGITS: dict[str, Any] = {
    "declared": (Input("where", "mask"), Input("bias", "parameter", accepts="no booleans")),
    "neutral": {"bias": -0.0, "where": True},
    "unbounded": ("bias",),
    "per_entry": ("bias",),
}
LIMITS: dict[str, Any] = {
    "declared": (
        Input("top_k", "index", "row"),
        Input("top_p", "parameter", "row"),
        Input("min_p", "parameter", "row"),
    ),
    "neutral": {"top_k": math.inf},
    "if_none": {"top_p": 1.0, "min_p": 0.0},
    "requires": ("top_k >= -1", "top_p > 0", "top_p <= 1", "min_p >= 0", "min_p <= 1"),
}


def merged_facts(*groups: dict[str, Any]) -> dict[str, Any]:
    """Join keyword arguments for `Definition.of`. Tuples or dicts under one key are concatenated."""
    merged: dict[str, Any] = {}
    for group in groups:
        for key, value in group.items():
            if key not in merged:
                merged[key] = value
            else:
                merged[key] = merged[key] | value if isinstance(value, dict) else (*merged[key], *value)
    return merged


def _on_logits(bound: RowBound, **facts: Any) -> Callable[[Callable[..., Any]], RowActivation]:
    return built_in_row(bound, notes=_ARGUMENTS, **merged_facts(ON_LOGITS, facts))


def _distance_from_largest(x: Any) -> Any:
    return np.nan_to_num(x.max(axis=-1, keepdims=True) - x, posinf=0)


def gap_to_second_largest(x: Any) -> Any:
    """How far the largest entry of each row lies above the next."""
    return np.sort(_distance_from_largest(np.sort(x, axis=-1)[..., -2:]), axis=-1)[..., -1:]


AS_SOFTMAX = RowBound("8 + 2·(max − x) ULP", lambda x, y: (8 + 2 * _distance_from_largest(x), 0))
AS_LOG_SOFTMAX = RowBound(
    "8 ULP; the largest entry 8 + 2·gap ULP",
    lambda x, y: (8 + 2 * np.where(x == x.max(axis=-1, keepdims=True), gap_to_second_largest(x), 0), 0),
)


@_on_logits(AS_SOFTMAX)
def softmax(x: Node, axis: Any = -1, *, scale: Operand = 1, bias: Any = None, where: Any = None) -> Node:
    """Probabilities from logits: exp(x) / sum(exp(x)) along an axis.

    A row with nothing but masked or -inf entries gives zeros. Entries of +inf share the probability equally.
    """
    return rows.softmax(logits_of(x, scale, bias, where))


@_on_logits(AS_LOG_SOFTMAX)
def log_softmax(x: Node, axis: Any = -1, *, scale: Operand = 1, bias: Any = None, where: Any = None) -> Node:
    """Log-probabilities from logits: x - log(sum(exp(x))) along an axis.

    The largest entry keeps its tiny value: log_softmax([0, -18])[0] is -1.523e-8. Masked entries give -inf.
    """
    return rows.log_softmax(logits_of(x, scale, bias, where))


@_on_logits(
    RowBound(  # the peak and the logarithm may cancel
        "8 + 2·gap ULP + 4ε·|max|",
        lambda x, y: (8 + 2 * gap_to_second_largest(x), 4 * x.max(axis=-1, keepdims=True)),
    ),
    defer=False,
)
def logsumexp(x: Node, axis: Any = -1, *, scale: Operand = 1, bias: Any = None, where: Any = None) -> Node:
    """Smooth maximum: log(sum(exp(x))) along an axis.

    A row with no entries, or only masked ones, gives -inf.
    """
    return make("dropped", rows.logsumexp(logits_of(x, scale, bias, where)))


def _sparsemax(logits: Node) -> Node:
    gaps = less_peak(logits)
    found = simplex_threshold(gaps) + nan_if_any(logits)
    is_out = gaps <= found
    threshold = twin(found, row_sum(where(is_out, 0, gaps)) / (count(~is_out) + nan_if_any(logits)))
    return where(is_out, 0, gaps - threshold)


@_on_logits(RowBound("8ε, absolute", lambda x, y: (0, 8)))
def sparsemax(x: Node, axis: Any = -1, *, scale: Operand = 1, bias: Any = None, where: Any = None) -> Node:
    """The nearest probabilities: max(x - t, 0), where t makes the sum 1.

    From Martins and Astudillo (2016). Most entries are exactly zero.
    """
    return _sparsemax(logits_of(x, scale, bias, where))


@_on_logits(
    RowBound(
        "8ε/(alpha − 1) and never over 32ε, absolute",
        lambda x, y, alpha: (0, 8 / np.maximum(alpha - 1, 0.25)),
        ("alpha",),
    ),
    declared=[Input("alpha", "parameter", "row")],
    requires=("alpha >= 1", "alpha <= 2"),
)
def entmax(
    x: Node, axis: Any = -1, *, alpha: Operand = 1.5, scale: Operand = 1, bias: Any = None, where: Any = None
) -> Node:
    """Between softmax and sparsemax: max((alpha - 1) * x - t, 0)^(1 / (alpha - 1)), where t makes the sum 1.

    From Peters et al. (2019). `alpha` lies in [1, 2], where 1 is softmax. It may hold a value for each row, and can be
    learned.
    """
    return entmax_of_logits(logits_of(x, scale, bias, where), number(alpha))


def _hardmax(logits: Node) -> Node:
    first = row_min(where(rows.Row(logits).is_largest, position(), math.inf)).named("first")
    return twin((position() == first) + nan_if_any(logits), where(nan_if_any(logits) == 0, 0, logits * math.nan))


@_on_logits(RowBound("exact", lambda x, y: (0, 0)))
def hardmax(x: Node, axis: Any = -1, *, scale: Operand = 1, bias: Any = None, where: Any = None) -> Node:
    """One-hot of the largest entry: 1 at the first maximum, else 0.

    Its gradient is zero. `nl.straight_through(nl.hardmax(x), nl.softmax(x))` has softmax's.
    """
    return _hardmax(logits_of(x, scale, bias, where))


def _truncated(logits: Node, top_k: Node, top_p: Node, min_p: Node) -> Node:
    is_out = is_truncated(logits, top_k, top_p, min_p)
    weight = where(~is_out, rows.Row(logits).weight, 0)
    survivors = where(is_out & (nan_if_any(logits) == 0), -math.inf, logits)  # a NaN reaches every entry's gradient
    return twin(weight * (1 / at_least(row_sum(weight), 1)), rows.softmax(survivors))


@_on_logits(
    AS_SOFTMAX._replace(text=f"{AS_SOFTMAX.text}; the cut may move by 16ε of probability"),
    **LIMITS,
)
def truncated_softmax(
    x: Node,
    axis: Any = -1,
    *,
    top_k: Any = None,
    top_p: Operand = 1,
    min_p: Operand = 0,
    scale: Operand = 1,
    bias: Any = None,
    where: Any = None,
) -> Node:
    """Probabilities to sample from: softmax over the entries that survive top_k, then top_p, then min_p.

    Those are the k largest; of them, renormalised, the fewest largest whose probability reaches `top_p`; and those with
    at least `min_p` times the top probability. A tie with a survivor survives, and the largest always does.
    Each limit may hold a value for each row. One of None is off, and so is a `top_k` of 0 or -1. `scale` is
    1 / temperature. The gradient holds the survivors fixed.
    """
    return _truncated(logits_of(x, scale, bias, where), top_k, number(top_p), number(min_p))


def _enter_jacobians() -> None:
    """Give softmax and log_softmax the factors of their Jacobians, from which `api.jacobian` builds them quickly.

    Each Jacobian has a diagonal of its own, and elsewhere is minus the outer product of a column and a row.
    """
    for activation in (softmax, log_softmax):
        program = activation.definition.program
        (logits,) = program.outputs[0].args
        scale = program.inputs[program.names.index("scale")]
        p, complement = rows.softmax(logits), rows.complement(logits)
        if activation is softmax:
            diagonal, column = scale * p * complement, p
        else:
            diagonal, column = rows.zero_if_absent(logits, scale * complement), rows.zero_if_absent(logits, 1)
        factors = (diagonal, column, scale * p)
        activation.definition.extras["jacobian"] = Program(f"{program.name}_jacobian", program.inputs, factors)


_enter_jacobians()
