"""The loss: a function of each row, and then a sum or a mean of those."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

from nonlin.api.binding import check_names
from nonlin.api.dynamo import one_node
from nonlin.api.rows import RowActivation
from nonlin.frontends import frontend_for
from nonlin.frontends.wrappers import is_masked, refuse_loss, value_of
from nonlin.runtime.call import FLOATS, working_dtype

_REDUCTIONS = ("mean", "sum", "none")


class Forms(NamedTuple):
    """The formulas that a loss is made of."""

    of_labels: RowActivation  # (logits, labels, classes): the loss of each row
    of_probabilities: RowActivation  # (logits, labels)
    weight_of: RowActivation  # (weight, labels): that of each row's class
    mean: RowActivation  # (losses, labels): their sum, over the weight of the rows that count
    share: RowActivation  # (dy, labels): dy, over that weight
    sum: RowActivation  # (losses)
    average: RowActivation  # (losses)


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Dask gives NaN for a size that it does not know."""
    return len(shape) == len(wanted) and all(a == b or (a != a and b != b) for a, b in zip(shape, wanted, strict=True))


class _Loss:
    """One call, with its arguments checked."""

    def __init__(self, loss: "CrossEntropy", logits: Any, labels: Any, axis: Any, options: dict[str, Any]) -> None:
        given = {loss.definition.own_name(name): value for name, value in options.items()}
        self.options = options = loss.bound | given | ({} if axis is None else {"axis": axis})
        self.out, self.dtype, self.forms = options.pop("out", None), options.pop("dtype", None), loss.forms
        check_names(loss.__name__, options, list(loss.definition.signature.parameters)[2:])
        self.reduction = options.pop("reduction", "mean")
        if self.reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {', '.join(map(repr, _REDUCTIONS))}, not {self.reduction!r}")
        logits, labels = value_of(logits), value_of(labels)
        frontend = frontend_for((logits,))
        self.own_dtype, shape, axis = frontend.describe_rows(logits, options.get("axis", -1))
        labels, weight = frontend.in_order_of(logits, axis, labels, value_of(options.get("weight")))
        if shape[axis] != shape[axis]:
            raise ValueError("the loss must know the number of classes: call compute_chunk_sizes() on the logits")
        label_dtype, label_shape = frontend_for((labels,)).describe(labels)
        self.has_classes = label_dtype not in FLOATS
        self.row_shape = shape[:axis] + shape[axis + 1 :]
        if label_dtype == "bool" or not _fits(label_shape, self.row_shape if self.has_classes else shape):
            raise (TypeError if label_shape in (self.row_shape, shape) else ValueError)(
                f"labels must be integers of shape {self.row_shape}, or probabilities (floats) of shape {shape}, "
                f"but they are {label_dtype} of shape {label_shape}"
            )
        self.labels, self.weight = labels, weight
        if self.weight is not None:
            self.weight = frontend_for((self.weight,)).as_array(self.weight)
            if is_masked(self.weight):  # a class cannot be left out by its weight
                refuse_loss(self.weight)
            if tuple(self.weight.shape) != (shape[axis],):
                raise ValueError(
                    f"weight needs one entry for each of {shape[axis]} classes, not shape {self.weight.shape}"
                )
            options["weight"] = self.weight[(..., *[None] * (len(shape) - 1 - axis))]
        if self.has_classes:
            self.rows, self.args = self.forms.of_labels, (logits, labels, shape[axis])
        else:
            self.rows, self.args = self.forms.of_probabilities, (logits, labels)  # type: ignore[assignment]
            options.pop("ignore_index", None)

    def over_count(self, form: Callable[..., Any], value: Any, **options: Any) -> Any:
        """`value`, divided as the mean is."""
        if "ignore_index" in self.options:
            options["ignore_index"] = self.options["ignore_index"]
        if self.weight is not None:
            options["weight"] = self.forms.weight_of(self.weight, self.labels)
        return form(value, self.labels, **options)

    def share(self, dy: Any) -> Any:
        """The cotangent of each row's loss, from that of their mean."""
        working = working_dtype(self.own_dtype)
        has_masks = any(is_masked(frontend_for([x]).as_array(x)) for x in self.args[:2])
        if has_masks or (not self.has_classes and any(size != size for size in self.row_shape)):  # rows need counting
            losses = self.rows(*self.args, **self.options, dtype=working)
            mean = partial(self.forms.mean.vjp, dy, wrt="losses")
            return self.over_count(mean, losses) if self.has_classes else self.forms.average.vjp(dy, losses)
        if self.has_classes:
            return self.over_count(self.forms.share, dy, dtype=working)
        return dy / max(math.prod(self.row_shape), 1)

    def reduced(self, of_rows: Any, *args: Any) -> Any:
        working = working_dtype(self.own_dtype)
        last = {"out": self.out, "dtype": self.dtype or working}
        if self.reduction == "none":
            return of_rows(*args, *self.args, **self.options, **last)
        losses = of_rows(*args, *self.args, **self.options, dtype=working)
        if self.reduction == "sum":
            return self.forms.sum(losses, **last)
        return (
            self.over_count(self.forms.mean, losses, **last) if self.has_classes else self.forms.average(losses, **last)
        )


class CrossEntropy(RowActivation):
    """`nl.cross_entropy`."""

    forms: ClassVar[Forms]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.inputs = ("logits", "labels")

    @one_node
    def __call__(self, /, logits: Any, labels: Any, axis: Any = None, **options: Any) -> Any:
        loss = _Loss(self, logits, labels, axis, options)
        return loss.reduced(loss.rows)

    @one_node
    def jvp(self, tangent: Any, /, logits: Any, labels: Any, axis: Any = None, **options: Any) -> Any:  # type: ignore[override]
        """Forward mode: the tangent of the logits, then the arguments of the forward call."""
        loss = _Loss(self, logits, labels, axis, options)
        return loss.reduced(loss.rows.jvp, tangent)

    @one_node
    def vjp(self, dy: Any, /, logits: Any, labels: Any, axis: Any = None, **options: Any) -> Any:  # type: ignore[override]
        """The gradient by the logits, in their dtype: `dy`, then the arguments of the forward call."""
        loss = _Loss(self, logits, labels, axis, options)
        if loss.reduction != "none" and (shape := frontend_for([dy := value_of(dy)]).describe(dy)[1]):
            raise ValueError(f"dy has shape {tuple(shape)}, but the {loss.reduction} of the losses is one number")
        if loss.reduction == "mean":
            dy = loss.share(dy)
        return loss.rows.vjp(dy, *loss.args, **loss.options, out=loss.out, dtype=loss.dtype or loss.own_dtype)

    def jacobian(self, /, *args: Any, **options: Any) -> Any:
        """The gradient of the loss, or of each row's loss, by the logits."""
        return self.vjp(1.0, *args, **options)
