"""The loss: a function of each row, and then a sum or a mean of those."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, NoReturn

from numpy import ndarray

from nonlin.api.binding import check_names
from nonlin.api.dynamo import one_node
from nonlin.api.rows import RowActivation
from nonlin.frontends import frontend_for
from nonlin.frontends.wrappers import is_masked, require_lossless_conversion, unwrap_variable
from nonlin.runtime.call import FLOATS, working_dtype

_REDUCTIONS = ("mean", "sum", "none")
_PLAIN = frozenset((int, float, str, type(None)))
_KEPT = 64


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
        logits, labels = unwrap_variable(logits), unwrap_variable(labels)
        frontend = frontend_for((logits,))
        self.own_dtype, shape, axis = frontend.describe_rows(logits, options.get("axis", -1))
        labels, weight = frontend.in_order_of(logits, axis, labels, unwrap_variable(options.get("weight")))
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
                require_lossless_conversion(self.weight)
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

    def counting(self) -> dict[str, Any]:
        """The options that say how much each row counts in a mean."""
        options = {name: self.options[name] for name in self.options.keys() & {"ignore_index"}}
        return options if self.weight is None else options | {"weight": self.forms.weight_of(self.weight, self.labels)}

    def share(self, dy: Any) -> Any:
        """The cotangent of each row's loss, from that of their mean."""
        working = working_dtype(self.own_dtype)
        has_masks = any(is_masked(frontend_for([x]).as_array(x)) for x in self.args[:2])
        if has_masks or (not self.has_classes and any(size != size for size in self.row_shape)):  # rows need counting
            losses = self.rows(*self.args, **self.options, dtype=working)
            if self.has_classes:
                return self.forms.mean.vjp(dy, losses, self.labels, wrt="losses", **self.counting())
            return self.forms.average.vjp(dy, losses)
        if self.has_classes:
            return self.forms.share(dy, self.labels, dtype=working, **self.counting())
        return dy / max(math.prod(self.row_shape), 1)

    def reducer(self, of_rows: Callable[..., Any]) -> Callable[..., Any]:
        """The whole loss, as a function of any tangent, the logits and the labels. It holds none of those."""
        working, classes = working_dtype(self.own_dtype), self.args[2:]
        last = {"out": self.out, "dtype": self.dtype or working}
        rows = partial(of_rows, **self.options, **(last if self.reduction == "none" else {"dtype": working}))
        if self.reduction == "none":
            return lambda *arrays: rows(*arrays, *classes)
        if self.reduction == "mean" and self.has_classes:
            mean = partial(self.forms.mean, **self.counting(), **last)
            return lambda *arrays: mean(rows(*arrays, *classes), arrays[-1])
        total = partial(self.forms.sum if self.reduction == "sum" else self.forms.average, **last)
        return lambda *arrays: total(rows(*arrays, *classes))


def _key_of(logits: Any, labels: Any, *settings: Any) -> tuple[Any, ...] | None:
    """All that the checks of a call depend on, if its arrays are plain and its settings are no arrays."""
    kind = type(logits)
    is_plain = kind is ndarray or kind is getattr(sys.modules.get("torch"), "Tensor", None)
    if not (is_plain and type(labels) is kind and _PLAIN.issuperset(kinds := tuple(map(type, settings)))):
        return None
    return logits.dtype, logits.shape, labels.dtype, labels.shape, settings, kinds


class CrossEntropy(RowActivation):
    """`nl.cross_entropy`."""

    forms: ClassVar[Forms]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.inputs = ("logits", "labels")
        self._checked: dict[Any, Callable[..., Any]] = {}

    @one_node
    def __call__(self, /, logits: Any, labels: Any, axis: Any = None, **options: Any) -> Any:
        try:
            known = self._checked.get(key := _key_of(logits, labels, axis, *options, *options.values()))
        except TypeError:  # a compiler's symbolic sizes
            known = key = None
        if known:
            return known(logits, labels)
        loss = _Loss(self, logits, labels, axis, options)
        whole = loss.reducer(loss.rows)
        if key and loss.weight is None and frontend_for((logits,)).describe(logits)[0] in FLOATS:
            if len(self._checked) >= _KEPT:
                self._checked.clear()
            self._checked[key] = whole
        return whole(*loss.args[:2])

    @one_node
    def jvp(self, tangent: Any, /, logits: Any, labels: Any, axis: Any = None, **options: Any) -> Any:  # type: ignore[override]
        """Forward mode: the tangent of the logits, then the arguments of the forward call."""
        loss = _Loss(self, logits, labels, axis, options)
        return loss.reducer(loss.rows.jvp)(tangent, *loss.args[:2])

    @one_node
    def vjp(self, dy: Any, /, logits: Any, labels: Any, axis: Any = None, **options: Any) -> Any:  # type: ignore[override]
        """The gradient by the logits, in their dtype: `dy`, then the arguments of the forward call."""
        loss = _Loss(self, logits, labels, axis, options)
        if loss.reduction != "none" and (shape := frontend_for([dy := unwrap_variable(dy)]).describe(dy)[1]):
            raise ValueError(f"dy has shape {tuple(shape)}, but the {loss.reduction} of the losses is one number")
        if loss.reduction == "mean":
            dy = loss.share(dy)
        return loss.rows.vjp(dy, *loss.args, **loss.options, out=loss.out, dtype=loss.dtype or loss.own_dtype)

    def resolve(self, args: Any, options: Any) -> NoReturn:
        raise TypeError(f"{self.__name__} takes several kernels, so it cannot run here: use log_softmax")

    def jacobian(self, /, *args: Any, **options: Any) -> Any:
        """The gradient of the loss, or of each row's loss, by the logits."""
        return self.vjp(1.0, *args, **options)
