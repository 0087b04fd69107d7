"""Labelled arrays and tables. A call takes the labels off, runs on the arrays inside, and labels the results."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.frontends import frontend_for
from nonlin.frontends.base import Array, Frontend, PackedLayout, halves
from nonlin.runtime.call import Request, Shape


class Labels(ABC):
    """The labels that the operands of a call have together. A result is named after the `primary` operand."""

    shape: tuple[int, ...]
    keeps_dtypes = True  # the call names no dtype, so a column may get its own back

    @abstractmethod
    def unlabelled(self, x: Array) -> Array:
        """Return an operand as an array that broadcasts with the others by position."""

    @abstractmethod
    def axes(self, axis: Any) -> tuple[int, ...]:
        """Return the positions of an axis, or of several, given by number or by name."""

    @abstractmethod
    def label_result(self, y: Array, reduced: tuple[int, ...] = (), keepdims: bool = False) -> Array:
        """Label a result. It lacks the `reduced` axes, or with `keepdims` has them at length 1."""

    @abstractmethod
    def label_gradient(self, y: Array, x: Array) -> Array:
        """Give `y`, which is shaped like `unlabelled(x)`, the labels of `x`."""

    @abstractmethod
    def unlabelled_per_row(self, x: Array, name: str, axes: tuple[int, ...]) -> Array:
        """Return an operand that holds one value for each row as an array, with the row's axes at length 1."""


class LabelledFrontend(Frontend, ABC):
    """The front end of a library of labelled arrays.

    Jacobians and matrix products have new axes, which no labels fit, so they are returned without labels.
    """

    kinds: tuple[type, ...]
    has_named_axes = False  # if not, only a parameter's extent says that it holds a value for each row

    @abstractmethod
    def labels(self, primary: Array, others: Sequence[Array]) -> Labels: ...

    @abstractmethod
    def unwrap(self, x: Array) -> Array:
        """Return the array inside a labelled object."""

    @abstractmethod
    def slice_last_axis(self, x: Array, part: slice) -> Array:
        """Return a slice of the last axis, with its labels."""

    def check_dtypes(self, out: Array, y: Array) -> None:
        """Refuse an `out` whose dtypes are not the result's."""
        raise NotImplementedError

    def store(self, out: Array, y: Array) -> None:
        raise NotImplementedError

    def _broadcastable(self, labels: Labels, x: Array) -> Array:
        """Return an operand without labels, and refuse one that would make the result larger than the labels."""
        x = labels.unlabelled(x) if isinstance(x, self.kinds) else x
        shape = getattr(x, "shape", None) or self.as_array(x).shape
        sizes = zip(shape[::-1], labels.shape[::-1], strict=False)
        if len(shape) > len(labels.shape) or any(own not in (1, size) for own, size in sizes):
            raise ValueError(f"an operand of shape {shape} does not fit the labelled shape {labels.shape}")
        return x

    def _is_per_row(self, request: Request, operand: int) -> bool:
        """Whether this operand holds one value for each row, so that it lacks the labels of the row's axes."""
        if request.is_dropped(operand):
            return True
        if operand < request.seeds:
            return request.mode == "vjp" and request.program.per_row[operand]
        return request.program.inputs[operand - request.seeds].attr.extent == "row" and not self.has_named_axes

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        seeds, program = request.seeds, request.program
        per_row = [index for index in range(len(values)) if self._is_per_row(request, index)]
        # Seeds come first among the operands, but the labels are those of the forward call's input.
        inputs_then_seeds = (*range(seeds, len(values)), *range(seeds))
        labelled = [values[i] for i in inputs_then_seeds if i not in per_row and isinstance(values[i], self.kinds)]
        if not labelled:
            arrays = [self.unwrap(x) if isinstance(x, self.kinds) else x for x in values]
            return frontend_for(arrays).evaluate(request, arrays, out)

        labels = self.labels(labelled[0], labelled[1:])
        labels.keeps_dtypes = request.dtype is None
        axes = labels.axes(request.axis) if program.spans_rows else ()
        arrays = list(values)
        for index, x in enumerate(values):
            if index not in per_row:
                arrays[index] = self._broadcastable(labels, x)
            elif isinstance(x, self.kinds):
                array = labels.unlabelled_per_row(x, request.names[index], axes)
                arrays[index] = array.squeeze(axes) if request.is_dropped(index) else array
        outputs = frontend_for(arrays).evaluate(request.changed(axis=axes) if program.spans_rows else request, arrays)

        if request.mode == "vjp":
            results = [
                self._gradient(labels, y, values[seeds + i], axes if seeds + i in per_row else ())
                for i, y in zip(request.by, outputs, strict=True)
            ]
        else:  # a result may have one value for each row only in this call, so its shape tells
            results = [
                labels.label_result(y, axes if np.shape(y) != labels.shape else (), request.keeps_axis(index))
                for index, y in enumerate(outputs)
            ]
        return results if out is None else self._store_all(out if type(out) is tuple else (out,), results)

    def _store_all(self, outs: Sequence[Array], results: Sequence[Array]) -> list[Array]:
        """Copy each result to its entry of `outs`, unless that is None. Nothing is written if any entry is bad."""
        given = [(out, y) for out, y in zip(outs, results, strict=True) if out is not None]
        for out, y in given:
            if type(out) is not type(y):
                raise TypeError(f"out must be a {type(y).__name__}, as the result is, not {type(out).__name__}")
            if out.shape != y.shape:
                raise ValueError(f"out has shape {out.shape}, but the result has shape {y.shape}")
            self.check_dtypes(out, y)
        for out, y in given:
            self.store(out, y)
        return [y if out is None else out for out, y in zip(outs, results, strict=True)]

    def _gradient(self, labels: Labels, y: Array, x: Array, dropped: tuple[int, ...]) -> Array:
        if not isinstance(x, self.kinds):
            return y
        if not dropped:
            return labels.label_gradient(y, x)
        keepdims = len(self.describe(x)[1]) == len(labels.shape)
        return labels.label_result(
            y.squeeze(dropped) if np.ndim(y) == len(labels.shape) and not keepdims else y, dropped, keepdims
        )

    def describe(self, x: Array) -> tuple[str, Shape]:
        return frontend_for([bare := self.as_array(x)]).describe(bare)

    def describe_rows(self, x: Array, axis: Any) -> tuple[str, Shape, int]:
        bare, axes = self.as_array(x), self.labels(x, ()).axes(axis)
        return frontend_for([bare]).describe_rows(bare, axes[0] if len(axes) == 1 else axis)

    def in_order_of(self, logits: Array, axis: Any, labels: Array, weight: Array) -> tuple[Array, Array]:
        own = self.labels(logits, ())
        axes, rank = own.axes(axis), len(own.shape)
        if isinstance(labels, self.kinds) and len(self.describe(labels)[1]) >= rank:
            labels = self.labels(logits, [labels]).unlabelled(labels)
        elif isinstance(labels, self.kinds):
            labels = own.unlabelled_per_row(labels, "labels", axes).squeeze(axes)
        if isinstance(weight, self.kinds):
            others = tuple(other for other in range(rank) if other not in axes)
            weight = own.unlabelled_per_row(weight, "weight", others).squeeze(others)
        return labels, weight

    def uniform_for_rows(self, logits: Array, axis: Any, parameters: Sequence[Array]) -> Array:
        """The numbers have no labels, and come from the library of the array inside."""
        labelled = [x for x in parameters if isinstance(x, self.kinds)] if self.has_named_axes else []
        labels = self.labels(logits, labelled)  # only a parameter with named axes can add rows
        array, others = labels.unlabelled(logits), list(map(labels.unlabelled, labelled))
        return frontend_for([array]).uniform_for_rows(array, labels.axes(axis), others)

    def readable(self, x: Array) -> Any:
        return frontend_for([bare := self.as_array(x)]).readable(bare)

    def as_array(self, x: Array) -> Array:
        return self.unwrap(x) if isinstance(x, self.kinds) else frontend_for((x,)).as_array(x)

    def split(self, x: Array, layout: PackedLayout) -> tuple[Array, Array]:
        """The halves pair up by position, so the gate's labels serve for both."""
        if not isinstance(x, self.kinds):
            return frontend_for([bare := self.as_array(x)]).split(bare, layout)
        gate, up = halves(self.unwrap(x).shape, layout)
        labelled = self.slice_last_axis(x, gate)
        return labelled, self.labels(labelled, ()).label_result(self.unwrap(x)[..., up])

    def packed_gradient(
        self, request: Request, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        parts = [self.as_array(y) for y in self.evaluate(request, (dy, *self.split(x, layout), *parameters))]
        gradient = self.join(parts[::-1] if layout == "gate_last" else parts, interleave=layout == "interleaved")
        return self.labels(x, ()).label_result(gradient) if isinstance(x, self.kinds) else gradient

    def join(self, parts: Sequence[Array], *, interleave: bool) -> Array:
        return frontend_for(parts).join(parts, interleave=interleave)

    def identity_mask(self, size: int, like: Array) -> Array:
        return frontend_for((like,)).identity_mask(size, like)

    def linear(self, x: Array, weight: Array) -> Array:
        x, weight = self.as_array(x), self.as_array(weight)
        return frontend_for((x, weight)).linear(x, weight)
