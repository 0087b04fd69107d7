"""Cross-entropy."""

import inspect
import math
from dataclasses import replace
from typing import Any

from nonlin.api.definition import Definition, plain_signature
from nonlin.api.loss import CrossEntropy, Forms
from nonlin.api.requirements import Requirement
from nonlin.api.rows import RowActivation
from nonlin.catalogue import saturating
from nonlin.catalogue.along_axis import AS_LOG_SOFTMAX, logits_of
from nonlin.catalogue.registry import PACKAGE, register
from nonlin.graph.node import Input, Node, make
from nonlin.graph.ops import at_least, frozen, length, row_sum, times, where
from nonlin.primitives import rows


def _logits(logits: Node, scale: Node, softcap: Node) -> Node:
    scaled = logits_of(logits, scale)
    return where(softcap == math.inf, scaled, saturating.softcap(scaled, softcap))


def _plus(loss: Node, factor: Node, term: Node) -> Node:
    """A term with a factor of zero adds nothing, even if it is infinite."""
    return where(factor == 0, loss, loss + factor * term)


def _with_z_loss(loss: Node, logits: Node, z_loss: Node) -> Node:
    return _plus(loss, z_loss, rows.logsumexp(logits) * rows.logsumexp(logits))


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
) -> Node:
    z, labels = _logits(logits, scale, softcap), labels[..., None]
    sharp = times((1 - label_smoothing) * rows.pick(weight, labels), rows.negative_log_likelihood(z, labels))
    gaps = frozen(rows.Row(z).level) - z
    smooth = row_sum(weight * (1 / length()) * gaps) + row_sum(weight) / length() * rows.log_total(z)
    loss = _with_z_loss(_plus(sharp, label_smoothing, smooth), z, z_loss)
    checked = loss * where((labels >= 0) & (labels < classes), 1, math.nan)
    return make("dropped", where(labels == ignore_index, 0, checked))


def _of_probabilities(
    logits: Node,
    labels: Node,
    axis: Any = -1,
    scale: Any = 1,
    softcap: Any = None,
    weight: Any = None,
    label_smoothing: Any = 0,
    z_loss: Any = 0,
) -> Node:
    z = _logits(logits, scale, softcap)
    target = _plus((1 - label_smoothing) * labels, label_smoothing, 1 / length())
    return make("dropped", _with_z_loss(row_sum(times(target * weight, -rows.log_softmax(z))), z, z_loss))


def _weight_of(weight: Node, labels: Node) -> Node:
    return make("dropped", rows.pick(weight, labels[..., None]))


def _over_count(value: Node, labels: Node, weight: Node, ignore_index: Node) -> Node:
    counted = make("dropped", row_sum(where(labels == ignore_index, 0, weight)))
    return where(counted == 0, 0, value / counted)


def _mean(losses: Node, labels: Node, weight: Any = 1, ignore_index: Any = -100, axis: Any = None) -> Node:
    return _over_count(_sum(losses), labels, weight, ignore_index)


def _share(dy: Node, labels: Node, weight: Any = 1, ignore_index: Any = -100, axis: Any = None) -> Node:
    return _over_count(dy, labels, weight, ignore_index)


def _sum(losses: Node, axis: Any = None) -> Node:
    return make("dropped", row_sum(losses))


def _average(losses: Node, axis: Any = None) -> Node:
    return _sum(losses) / at_least(length(), 1)


_IN_RANGE = Requirement(
    ("labels", "classes", "ignore_index"),
    lambda labels, classes, ignore_index: ((labels >= 0) & (labels < classes)) | (labels == ignore_index),
    "labels holds {:.0f}, which is neither one of the {:.0f} classes nor ignore_index ({:.0f})".format,
    kind="enforced",
)
_LABELS = [Input("labels", "index"), Input("ignore_index", "index", "scalar")]


def _form(formula: Any, *declared: Input, **facts: Any) -> RowActivation:
    return RowActivation(Definition.of(formula, "cross_entropy", declared=declared, module=PACKAGE, **facts))


def _loss(formula: Any, *declared: Input, requires: tuple[Requirement, ...] = ()) -> RowActivation:
    return _form(
        formula,
        *declared,
        *(Input(name, "parameter", "row") for name in ("softcap", "label_smoothing", "z_loss")),
        neutral={"softcap": math.inf, "weight": 1.0},
        requires=("softcap > 0", "label_smoothing >= 0", "label_smoothing <= 1", "z_loss >= 0", *requires),
        unbounded=("softcap",),
        per_entry=("labels",),
        ulp=8,
    )


def _prototype(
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
    reduction: str = "mean",
) -> None:
    """The loss of a classifier: -log(softmax(logits)[labels]), with PyTorch's options.

    It acts on softcap(scale * logits). `labels` holds class numbers, or probabilities shaped like `logits`. `weight`
    has one entry for each class. `z_loss` adds that many logsumexp^2 to each counted row. `reduction` is "mean", "sum"
    or "none". Half types give a float32 loss. An ignored row adds nothing, whatever it holds. A mean over no rows is 0.
    """


CrossEntropy.forms = Forms(
    of_labels=_loss(_of_labels, *_LABELS, Input("classes", "index", "scalar"), requires=(_IN_RANGE,)),
    of_probabilities=_loss(_of_probabilities, Input("labels", "parameter")),
    weight_of=_form(_weight_of, _LABELS[0]),
    mean=_form(_mean, *_LABELS, per_entry=("weight",)),
    share=_form(_share, *_LABELS, per_entry=("weight",)),
    sum=_form(_sum),
    average=_form(_average),
)
cross_entropy = register(
    CrossEntropy(
        replace(
            CrossEntropy.forms.of_labels.definition,
            signature=plain_signature(_prototype),
            doc=inspect.getdoc(_prototype) or "",
            bound=AS_LOG_SOFTMAX._replace(text="for one row with no options, as log_softmax"),
        )
    )
)
