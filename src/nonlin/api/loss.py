"""The two losses that take labels. They check the labels' shape, and cross-entropy picks its formula by their dtype."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, NoReturn

from numpy import ndarray

from nonlin.api.base import Names
from nonlin.api.binding import check_names
from nonlin.api.dynamo import one_node
from nonlin.api.graph_references import FUNCTIONS
from nonlin.api.reduction import MEAN, Loss, LossCall, RowLoss, is_in_formula
from nonlin.api.rows import RowActivation
from nonlin.cache import BoundedCache
from nonlin.frontends import frontend_for
from nonlin.frontends.base import is_same_shape
from nonlin.frontends.wrappers import is_masked, require_lossless_conversion, unwrap_variable
from nonlin.graph.derivatives import mixes_row
from nonlin.graph.node import Node, walk
from nonlin.graph.ops import in_row, length
from nonlin.runtime.call import FLOATS, Shape, working_dtype

_CONSTANT_TYPES = frozenset((int, float, str, type(None)))


class Forms(NamedTuple):
    """The formulas that cross-entropy is made of."""

    of_labels: RowActivation  # (logits, labels, classes): the loss of each row
    of_probabilities: RowActivation  # (logits, labels): the same for soft labels
    weight_of: RowActivation  # (weight, labels): the weight of each row's class
    mean: RowActivation  # (losses, labels): their sum, over the total weight of the rows that count
    share: RowActivation  # (dy, labels): dy, over that total weight


def _describe(x: Any) -> tuple[str, Shape]:
    return frontend_for((x,)).describe(x)


def _shape(x: Any) -> Shape:
    return _describe(x)[1]


def _split_arguments(loss: Loss, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The logits, the labels, and all other arguments by name, the bound ones too."""
    signature, positional = loss.definition.signature, loss.positional_names
    if len(args) > len(positional):
        raise TypeError(f"{loss.__name__}{signature} got {len(args)} positional arguments")
    given = dict(zip(positional, args, strict=False))
    for name, value in options.items():
        if (own_name := loss.definition.own_name(name)) in given:
            raise TypeError(f"{loss.__name__} got two values for {own_name}")
        if own_name not in signature.parameters and own_name != "out":
            check_names(loss.__name__, [own_name], list(signature.parameters))
        given[own_name] = value
    if "logits" not in given or "labels" not in given:
        raise TypeError(f"{loss.__name__}{signature} needs both logits and labels")
    return unwrap_variable(given.pop("logits")), unwrap_variable(given.pop("labels")), loss.bound | given


class BinaryCrossEntropy(Loss):
    """The class of `nl.binary_cross_entropy`."""

    def analyse(self, args: Sequence[Any], options: Mapping[str, Any]) -> LossCall:
        logits, labels, others = _split_arguments(self, args, options)
        # Shapes (n,) and (n, 1) would broadcast to (n, n).
        is_on_arrays = Node not in (type(logits), type(labels))
        if is_on_arrays and not frontend_for((logits, labels)).is_shaped_like(logits, labels, _shape):
            raise ValueError(f"labels must have the shape of the logits, {_shape(logits)}, not {_shape(labels)}")
        return super().analyse((logits, labels), others)


def _class_weights(weight: Any, classes: int) -> Any:
    weight = frontend_for((weight,)).as_array(weight)
    if is_masked(weight):  # a class cannot be left out by its weight
        require_lossless_conversion(weight)
    if tuple(weight.shape) != (classes,):
        raise ValueError(f"weight needs one entry for each of {classes} classes, not shape {weight.shape}")
    return weight


class CrossEntropyCall(LossCall):
    """A call on arrays. With class numbers as labels, a mean is over the weight of the rows that are not ignored."""

    def __init__(self, forms: Forms, logits: Any, labels: Any, options: dict[str, Any], reduction: str) -> None:
        frontend, self.forms = frontend_for((logits,)), forms
        dtype, shape, axis = frontend.describe_rows(logits, options.get("axis", -1))
        labels, weight = frontend.in_order_of(logits, axis, labels, unwrap_variable(options.get("weight")))
        if (classes := shape[axis]) != classes:
            raise ValueError("the loss must know the number of classes: call compute_chunk_sizes() on the logits")
        self.dtype, self.row_shape = working_dtype(dtype), shape[:axis] + shape[axis + 1 :]
        label_dtype, label_shape = _describe(labels)
        self.has_classes = label_dtype not in FLOATS
        if label_dtype == "bool" or not is_same_shape(label_shape, self.row_shape if self.has_classes else shape):
            raise (TypeError if label_shape in (self.row_shape, shape) else ValueError)(
                f"labels must be integers of shape {self.row_shape}, or probabilities (floats) of shape {shape}, "
                f"but they are {label_dtype} of shape {label_shape}"
            )
        self.labels = labels
        self.weight: Any = None if weight is None else _class_weights(weight, classes)
        self.trailing_axes = len(shape) - 1 - axis
        if self.weight is not None:
            options["weight"] = self._along_classes(self.weight)
        if self.has_classes:
            super().__init__(forms.of_labels, (logits, labels, classes), options, reduction)
        else:
            options.pop("ignore_index", None)
            super().__init__(forms.of_probabilities, (logits, labels), options, reduction)

    def _along_classes(self, vector: Any) -> Any:
        return vector[(..., *[None] * self.trailing_axes)]

    def _counting(self) -> dict[str, Any]:
        """The arguments that say how much each row counts in a mean."""
        counting = {"labels": self.labels}
        if "ignore_index" in self.options:
            counting["ignore_index"] = self.options["ignore_index"]
        if self.weight is not None:
            counting["weight"] = self.forms.weight_of(self.weight, self.labels)
        return counting

    def _is_weighted_mean(self) -> bool:
        return self.reduction == "mean" and self.has_classes

    def reducer(self) -> Callable[..., Any]:
        return partial(self.forms.mean, **self._counting()) if self._is_weighted_mean() else super().reducer()

    def mean_cotangent(self, dy: Any) -> Any:
        """Unless rows are masked, or their number is unknown, this needs no pass over the logits."""
        has_masks = any(is_masked(frontend_for([x]).as_array(x)) for x in self.args[:2])
        if self.has_classes and has_masks:
            return self.forms.mean.vjp(dy, self.terms(), wrt="losses", **self._counting())
        if self.has_classes:
            return self.forms.share(dy, dtype=self.dtype, **self._counting())
        if has_masks or any(size != size for size in self.row_shape):
            return MEAN.vjp(dy, self.terms())
        return dy / max(math.prod(self.row_shape), 1)

    def _weight_position(self, wrt: Names) -> int | None:
        """Where `wrt` names the weight, if it does."""
        names = [wrt] if isinstance(wrt, str) else list(wrt or ())
        if "weight" in names and self.weight is None:
            raise ValueError("to differentiate by weight, pass one: it has an entry for each class")
        return names.index("weight") if "weight" in names else None

    def _divisor_gradient(self, dy: Any) -> Any:
        """The gradient by the class weights through the total weight that divides the mean."""
        by_row = self.forms.mean.vjp(dy, self.terms(), wrt="weight", **self._counting())
        return self.forms.weight_of.vjp(by_row, self.weight, self.labels)

    def vjp(self, dy: Any, wrt: Names) -> Any:
        if (position := self._weight_position(wrt)) is None:
            return super().vjp(dy, wrt)
        if "out" in self.result_options:
            raise TypeError("the gradient by weight takes no out=")
        gradients = list(super().vjp(dy, [wrt] if isinstance(wrt, str) else wrt))
        gradients[position] = gradients[position].reshape(-1)
        if self._is_weighted_mean():
            gradients[position] += self._divisor_gradient(dy)
        return gradients[0] if isinstance(wrt, str) else tuple(gradients)

    def jvp(self, tangent: Any, wrt: Names) -> Any:
        if (position := self._weight_position(wrt)) is None:
            return super().jvp(tangent, wrt)
        tangents = [tangent] if isinstance(wrt, str) else list(tangent)
        of_weight = _class_weights(tangents[position], len(self.weight))
        tangents[position] = self._along_classes(of_weight)
        change = super().jvp(tangents, [wrt] if isinstance(wrt, str) else wrt)
        if self._is_weighted_mean():
            change += (self._divisor_gradient(1.0) * of_weight).sum()
        return change

    def as_function(self) -> Callable[[Any, Any], Any]:
        """The same call, if it has no weight, on any logits and labels like these. It holds neither array."""
        classes, is_reduced = self.args[2:], self.reduction != "none"
        terms = partial(self.formula, **self.options, **({} if is_reduced else self.result_options))
        if not is_reduced:
            return lambda logits, labels: terms(logits, labels, *classes)
        if not self._is_weighted_mean():
            reduce = partial(self.reducer(), **self.result_options)
            return lambda logits, labels: reduce(terms(logits, labels, *classes))
        counting = {name: value for name, value in self._counting().items() if name != "labels"}
        mean = partial(self.forms.mean, **counting, **self.result_options)
        return lambda logits, labels: mean(terms(logits, labels, *classes), labels)


def _call_in_formula(forms: Forms, logits: Any, labels: Any, options: dict[str, Any]) -> LossCall:
    """A formula knows no dtypes. Labels are class numbers there, unless they are computed along the row."""
    if isinstance(labels, Node) and labels.per_element and any(map(mixes_row, walk([labels]))):
        options.pop("ignore_index", None)
        return LossCall(forms.of_probabilities, (logits, labels), options, "none")
    ignored = options.get("ignore_index", forms.of_labels.definition.defaults["ignore_index"])
    return LossCall(forms.of_labels, (logits, in_row(labels, ignored), length()), options, "none")


def _cache_key(logits: Any, labels: Any, *settings: Any) -> tuple[Any, ...] | None:
    """All that the checks of a call depend on, if its two arrays are plain and its other arguments are constants."""
    kind, setting_types = type(logits), tuple(map(type, settings))
    is_plain = kind is ndarray or kind is getattr(sys.modules.get("torch"), "Tensor", None)
    if not (is_plain and type(labels) is kind and _CONSTANT_TYPES.issuperset(setting_types)):
        return None
    return logits.dtype, logits.shape, labels.dtype, labels.shape, settings, setting_types


class CrossEntropy(RowLoss):
    """The class of `nl.cross_entropy`."""

    forms: ClassVar[Forms]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Checking a small call takes several times as long as running its two kernels.
        self._checked_calls: BoundedCache[Any, Callable[[Any, Any], Any]] = BoundedCache(64)

    def analyse(self, args: Sequence[Any], options: Mapping[str, Any]) -> LossCall:
        logits, labels, others = _split_arguments(self, args, options)
        reduction = self.take_reduction((logits, labels), others)
        if is_in_formula((logits, labels), others):
            return _call_in_formula(self.forms, logits, labels, others)
        return CrossEntropyCall(self.forms, logits, labels, others, reduction)

    @one_node
    def __call__(self, /, logits: Any, labels: Any, *args: Any, **options: Any) -> Any:
        try:
            known = self._checked_calls.get(key := _cache_key(logits, labels, *args, *options, *options.values()))
        except TypeError:  # a compiler's symbolic sizes cannot be hashed
            known = key = None
        if known:
            return known(logits, labels)
        call = self.analyse((logits, labels, *args), options)
        if key and isinstance(call, CrossEntropyCall) and call.weight is None:
            self._checked_calls.put(key, call.as_function())
        return call.value()

    def resolve(self, args: Any, options: Any) -> NoReturn:
        raise TypeError(
            f"{self.__name__} picks its formula by the dtype of its labels, so it cannot run here: call it inside a "
            'formula, as in lambda z, labels: nl.cross_entropy(z, labels, reduction="none")'
        )


# A torch.fx graph that version 0.2.0 stored has these names for the methods.
FUNCTIONS.update({f"{__name__}.CrossEntropy.{method.__name__}": method for method in (Loss.vjp, Loss.jvp)})
