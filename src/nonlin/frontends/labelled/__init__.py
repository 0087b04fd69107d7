"""For pandas, xarray and Polars: take the labels off, call the front end of the bare arrays, and put them back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.frontends import frontend_for
from nonlin.frontends.base import Array, Frontend, PackedLayout, halves
from nonlin.runtime.call import Request, Shape


class Labels(ABC):
    """The labels that the operands of a call have together. `lead` is the operand whose name a result takes."""

    shape: tuple[int, ...]
    keeps_dtypes = True  # the call names no dtype, so a column may get its own back

    @abstractmethod
    def bare(self, x: Array) -> Array:
        """An operand as an array that broadcasts with the others by position."""

    @abstractmethod
    def axes(self, axis: Any) -> tuple[int, ...]:
        """The positions of an axis, or of several, given by number or by name."""

    @abstractmethod
    def result(self, y: Array, reduced: tuple[int, ...] = (), keepdims: bool = False) -> Array: ...

    @abstractmethod
    def gradient(self, y: Array, x: Array) -> Array:
        """`y`, which is shaped like `bare(x)`, labelled like `x`."""

    @abstractmethod
    def per_row(self, x: Array, name: str, axes: tuple[int, ...]) -> Array:
        """An operand with one value for each row, bare, and with the row's axes at length 1."""


class LabelledFrontend(Frontend, ABC):
    """Jacobians and matrix products have new axes, which no labels fit. They are bare arrays."""

    kinds: tuple[type, ...]
    has_named_axes = False  # if not, only a parameter's extent says that it holds a value for each row

    @abstractmethod
    def labels(self, lead: Array, others: Sequence[Array]) -> Labels: ...

    @abstractmethod
    def unwrap(self, x: Array) -> Array:
        """The array inside a labelled object."""

    @abstractmethod
    def last_axis(self, x: Array, part: slice) -> Array:
        """A slice of the last axis, with its labels."""

    def check_dtypes(self, out: Array, y: Array) -> None:
        """Refuse an `out` whose dtypes are not the result's."""
        raise NotImplementedError

    def store(self, out: Array, y: Array) -> None:
        raise NotImplementedError

    def _bare(self, labels: Labels, x: Array) -> Array:
        x = labels.bare(x) if isinstance(x, self.kinds) else x
        shape = getattr(x, "shape", None) or self.as_array(x).shape
        sizes = zip(shape[::-1], labels.shape[::-1], strict=False)
        if len(shape) > len(labels.shape) or any(own not in (1, size) for own, size in sizes):
            raise ValueError(f"an operand of shape {shape} does not fit the labelled shape {labels.shape}")
        return x

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        seeds, program = request.seeds, request.program
        per_row = [
            i
            for i in range(len(values))
            if request.is_dropped(i)
            or (i < seeds and request.mode == "vjp" and program.per_row[i])
            or (i >= seeds and program.inputs[i - seeds].attr.extent == "row" and not self.has_named_axes)
        ]
        # Seeds come first, but the axes are those of the forward call's input.
        order = [i for i in (*range(seeds, len(values)), *range(seeds)) if i not in per_row]
        if not (labelled := [values[i] for i in order if isinstance(values[i], self.kinds)]):
            arrays = [self.unwrap(x) if isinstance(x, self.kinds) else x for x in values]
            return frontend_for(arrays).evaluate(request, arrays, out)
        labels = self.labels(labelled[0], labelled[1:])
        axes, labels.keeps_dtypes = labels.axes(request.axis) if program.spans_rows else (), request.dtype is None
        arrays = [x if index in per_row else self._bare(labels, x) for index, x in enumerate(values)]
        for index in per_row:
            if isinstance(values[index], self.kinds):
                bare = labels.per_row(values[index], request.names[index], axes)
                arrays[index] = bare.squeeze(axes) if request.is_dropped(index) else bare
        outputs = frontend_for(arrays).evaluate(request.changed(axis=axes) if program.spans_rows else request, arrays)
        if request.mode == "vjp":
            results = [
                self._gradient(labels, y, values[seeds + i], axes if seeds + i in per_row else ())
                for i, y in zip(request.by, outputs, strict=True)
            ]
        else:  # a result may have one value for each row only in this call, so its shape tells
            results = [
                labels.result(y, axes if np.shape(y) != labels.shape else (), request.keeps_axis(index))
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
            return labels.gradient(y, x)
        keepdims = len(self.describe(x)[1]) == len(labels.shape)
        return labels.result(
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
            labels = self.labels(logits, [labels]).bare(labels)
        elif isinstance(labels, self.kinds):
            labels = own.per_row(labels, "labels", axes).squeeze(axes)
        if isinstance(weight, self.kinds):
            others = tuple(other for other in range(rank) if other not in axes)
            weight = own.per_row(weight, "weight", others).squeeze(others)
        return labels, weight

    def readable(self, x: Array) -> Any:
        return frontend_for([bare := self.as_array(x)]).readable(bare)

    def as_array(self, x: Array) -> Array:
        return self.unwrap(x) if isinstance(x, self.kinds) else frontend_for((x,)).as_array(x)

    def split(self, x: Array, layout: PackedLayout) -> tuple[Array, Array]:
        """The halves pair up by position, so the gate's labels serve for both."""
        if not isinstance(x, self.kinds):
            return frontend_for([bare := self.as_array(x)]).split(bare, layout)
        gate, up = halves(self.unwrap(x).shape, layout)
        labelled = self.last_axis(x, gate)
        return labelled, self.labels(labelled, ()).result(self.unwrap(x)[..., up])

    def packed_gradient(
        self, request: Request, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        parts = [self.as_array(y) for y in self.evaluate(request, (dy, *self.split(x, layout), *parameters))]
        gradient = self.join(parts[::-1] if layout == "gate_last" else parts, interleave=layout == "interleaved")
        return self.labels(x, ()).result(gradient) if isinstance(x, self.kinds) else gradient

    def join(self, parts: Sequence[Array], *, interleave: bool) -> Array:
        return frontend_for(parts).join(parts, interleave=interleave)

    def identity_mask(self, size: int, like: Array) -> Array:
        return frontend_for((like,)).identity_mask(size, like)

    def linear(self, x: Array, weight: Array) -> Array:
        x, weight = self.as_array(x), self.as_array(weight)
        return frontend_for((x, weight)).linear(x, weight)
