"""Cross-entropy, over classes and for single logits."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from nonlin.api.definition import Definition, keyword, plain_signature
from nonlin.api.loss import BinaryCrossEntropy, CrossEntropy, Forms
from nonlin.api.reduction import Loss
from nonlin.api.requirements import Requirement
from nonlin.api.rows import RowActivation
from nonlin.catalogue import saturating
from nonlin.catalogue.along_axis import AS_LOG_SOFTMAX, logits_of
from nonlin.catalogue.registry import PACKAGE, register
from nonlin.graph import ops
from nonlin.graph.node import Input, Node, make, number
from nonlin.graph.ops import at_least, depending_on, frozen, row_sum, times, widened
from nonlin.primitives import rows
from nonlin.primitives.logarithm import log1p_exp

L = TypeVar("L", bound=Loss)


def built_in_loss(kind: type[L], *, reduction: str, notes: str = "", **facts: Any) -> Callable[[Callable[..., Any]], L]:
    """Enter a formula for the terms of a loss. It gains the argument `reduction`, with this default."""

    def decorate(formula: Callable[..., Any]) -> L:
        doc = f"{inspect.getdoc(formula)}\n\n{notes}".strip()
        terms = Definition.of(formula, formula.__name__, ulp=8, doc=doc, module=PACKAGE, **facts)
        signature = inspect.Signature([*terms.signature.parameters.values(), keyword("reduction", reduction)])
        return register(kind(replace(terms, signature=signature)))

    return decorate


@built_in_loss(
    BinaryCrossEntropy,
    reduction="mean",
    declared=[Input("labels", "parameter")],
    neutral={"weight": 1.0, "pos_weight": 1.0},
    per_entry=("labels", "weight", "pos_weight"),
)
def binary_cross_entropy(logits: Node, labels: Node, *, weight: Any = None, pos_weight: Any = None) -> Node:
    """The loss of a yes-or-no classifier: -labels * log(sigmoid(logits)) - (1 - labels) * log(sigmoid(-logits)).

    It is PyTorch's binary_cross_entropy_with_logits. `labels` is shaped like `logits`. `weight` multiplies the loss,
    and `pos_weight` its first term; both broadcast. `reduction` is "mean", "sum" or "none". Half types give a float32
    loss.
    """
    return widened(times(weight, times(pos_weight * labels, log1p_exp(-logits)) + times(1 - labels, log1p_exp(logits))))


def _logits(logits: Node, scale: Node, softcap: Node, mask: Node) -> Node:
    scaled = logits_of(logits, scale)
    return ops.where(mask, ops.where(softcap == math.inf, scaled, saturating.softcap(scaled, softcap)), -math.inf)


def _uniform_probability(logits: Node, mask: Node) -> Node:
    """1 over the number of classes that are not masked. A mask with one value for a row counts for each class."""
    return frozen(1 / at_least(row_sum(depending_on(number(mask), logits)), 1))


def _add_term(loss: Node, factor: Node, term: Node) -> Node:
    """loss + factor·term, where a factor of zero adds nothing, even to an infinite term."""
    unchanged = make("stated", loss, loss, number(1), factor, term)  # but for its slope by the factor
    return ops.where(factor == 0, unchanged, loss + factor * term)


def _with_z_loss(loss: Node, logits: Node, z_loss: Node) -> Node:
    return _add_term(loss, z_loss, rows.logsumexp(logits) * rows.logsumexp(logits))


def _of_labels(
    logits: Node,
    labels: Node,
    classes: Node,
    axis: Any = -1,
    scale: Any = 1,
    softcap: Any = None,
    weight: Any = None,
    ignore_index: Any = -100,
    label_smoothing: Any = 0,
    z_loss: Any = 0,
    where: Any = None,
) -> Node:
    z, labels = _logits(logits, scale, softcap, where), labels[..., None]
    sharp = times((1 - label_smoothing) * rows.at_label(weight, labels), rows.negative_log_likelihood(z, labels))
    # The smooth part is the weighted mean of −log_softmax, split so that it needs no pass of its own.
    uniform, gaps = _uniform_probability(logits, where), frozen(rows.Row(z).level) - z
    total_weight = row_sum(depending_on(ops.where(where, weight, 0), logits))
    smooth = row_sum(ops.where(where, weight * uniform * gaps, 0)) + total_weight * uniform * rows.log_total(z)
    loss = _with_z_loss(_add_term(sharp, label_smoothing, smooth), z, z_loss)
    checked = loss * ops.where((labels >= 0) & (labels < classes), 1, math.nan)
    return widened(make("dropped", ops.where(labels == ignore_index, 0, checked)))


def _of_probabilities(
    logits: Node,
    labels: Node,
    axis: Any = -1,
    scale: Any = 1,
    softcap: Any = None,
    weight: Any = None,
    label_smoothing: Any = 0,
    z_loss: Any = 0,
    where: Any = None,
) -> Node:
    z = _logits(logits, scale, softcap, where)
    target = _add_term((1 - label_smoothing) * labels, label_smoothing, _uniform_probability(logits, where))
    loss = row_sum(ops.where(where, times(target * weight, -rows.log_softmax(z)), 0))
    return widened(make("dropped", _with_z_loss(loss, z, z_loss)))


def _weight_of(weight: Node, labels: Node) -> Node:
    return make("dropped", rows.at_label(weight, labels[..., None]))


def _over_total_weight(value: Node, labels: Node, weight: Node, ignore_index: Node) -> Node:
    """Divide by the total weight of the rows that count. These formulas take all the labels as one row."""
    total = make("dropped", row_sum(ops.where(labels == ignore_index, 0, weight)))
    return ops.where(total == 0, 0, value / total)


def _mean(losses: Node, labels: Node, weight: Any = 1, ignore_index: Any = -100, axis: Any = None) -> Node:
    return _over_total_weight(make("dropped", row_sum(losses)), labels, weight, ignore_index)


def _share(dy: Node, labels: Node, weight: Any = 1, ignore_index: Any = -100, axis: Any = None) -> Node:
    return _over_total_weight(dy, labels, weight, ignore_index)


_IN_RANGE = Requirement(
    ("labels", "classes", "ignore_index"),
    lambda labels, classes, ignore_index: ((labels >= 0) & (labels < classes)) | (labels == ignore_index),
    "labels holds {:.0f}, which is neither one of the {:.0f} classes nor ignore_index ({:.0f})".format,
    kind="enforced",
)
_LABELS = [Input("labels", "index"), Input("ignore_index", "index", "scalar")]


def _form(formula: Any, *declared: Input, **facts: Any) -> RowActivation:
    """One of the formulas that cross-entropy is made of."""
    return RowActivation(Definition.of(formula, "cross_entropy", declared=declared, module=PACKAGE, **facts))


def _row_loss(formula: Any, *declared: Input, requires: tuple[Requirement, ...] = ()) -> RowActivation:
    """A formula for the loss of each row."""
    return _form(
        formula,
        *declared,
        Input("where", "mask"),
        *(Input(name, "parameter", "row") for name in ("softcap", "label_smoothing", "z_loss")),
        neutral={"softcap": math.inf, "weight": 1.0, "where": True},
        requires=("softcap > 0", "label_smoothing >= 0", "label_smoothing <= 1", "z_loss >= 0", *requires),
        unbounded=("softcap",),
        per_entry=("labels",),
        ulp=8,
    )


def _public_signature(
    logits: Any,
    labels: Any,
    axis: Any = -1,
    *,
    scale: Any = 1,
    softcap: Any = None,
    weight: Any = None,
    ignore_index: Any = -100,
    label_smoothing: Any = 0,
    z_loss: Any = 0,
    where: Any = None,
    reduction: str = "mean",
) -> None:
    """The loss of a classifier: -log(softmax(logits)[labels]), with PyTorch's options.

    It acts on softcap(scale * logits). `labels` holds class numbers, or probabilities shaped like `logits`. `weight`
    has one entry for each class. `z_loss` adds that many logsumexp^2 to each counted row. Classes where `where` is
    false are left out. `reduction` is "mean", "sum" or "none". Half types give a float32 loss. An ignored row adds
    nothing, whatever it holds. A mean over no rows is 0.
    """


CrossEntropy.forms = Forms(
    of_labels=_row_loss(_of_labels, *_LABELS, Input("classes", "index", "scalar"), requires=(_IN_RANGE,)),
    of_probabilities=_row_loss(_of_probabilities, Input("labels", "parameter")),
    weight_of=_form(_weight_of, _LABELS[0]),
    mean=_form(_mean, *_LABELS, per_entry=("weight",)),
    share=_form(_share, *_LABELS, per_entry=("weight",)),
)
cross_entropy = register(
    CrossEntropy(
        replace(
            CrossEntropy.forms.of_labels.definition,
            signature=plain_signature(_public_signature),
            doc=inspect.getdoc(_public_signature) or "",
            bound=AS_LOG_SOFTMAX._replace(text="for one row with no options, as log_softmax"),
        )
    )
)
