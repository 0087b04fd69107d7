"""What pandas and xarray share: take the labels off, call the front end of the bare arrays, and put them back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from nonlin.frontends import frontend_for
from nonlin.frontends.base import Array, Frontend, PackedLayout, Rows, halves
from nonlin.graph.program import Program


class Labels(ABC):
    """The labels that the operands of a call have together. `lead` is the operand whose name a result takes."""

    shape: tuple[int, ...]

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
    def reduced_cotangent(self, dy: Array, rows: Rows) -> Array:
        """The labelled cotangent of a reduction, bare, and with the row's axes at length 1."""


class LabelledFrontend(Frontend):
    """Jacobians and matrix products have new axes, which no labels fit. They are bare arrays."""

    kinds: tuple[type, ...]

    @abstractmethod
    def labels(self, lead: Array, others: Sequence[Array]) -> Labels: ...

    @abstractmethod
    def unwrap(self, x: Array) -> Array:
        """The array inside a labelled object."""

    @abstractmethod
    def last_axis(self, x: Array, part: slice) -> Array:
        """A slice of the last axis, with its labels."""

    @abstractmethod
    def store(self, out: Array, y: Array) -> None: ...

    def _labels_of(self, program: Program, operands: Sequence[Array]) -> Labels:
        labelled = [(x, name) for x, name in zip(operands, program.names, strict=True) if isinstance(x, self.kinds)]
        # A cotangent or a tangent comes first, but the axes are those of the forward call's input.
        seeds = {"dy", *(f"d{name}" for name in program.names)}
        ordered = [x for x, name in sorted(labelled, key=lambda pair: pair[1] in seeds)]
        return self.labels(ordered[0], ordered[1:])

    def _bare(self, labels: Labels, operands: Sequence[Array]) -> list[Array]:
        arrays = [labels.bare(x) if isinstance(x, self.kinds) else x for x in operands]
        for x in arrays:
            shape = getattr(x, "shape", None) or self.as_array(x).shape
            sizes = zip(shape[::-1], labels.shape[::-1], strict=False)
            if len(shape) > len(labels.shape) or any(own not in (1, size) for own, size in sizes):
                raise ValueError(f"an operand of shape {shape} does not fit the labelled shape {labels.shape}")
        return arrays

    def evaluate(
        self, program: Program, operands: Sequence[Array], rows: Rows | None = None, out: Array = None
    ) -> tuple[Array, ...]:
        if not any(isinstance(x, self.kinds) for x in operands):
            return frontend_for(operands).evaluate(program, operands, rows, out)
        labels = self._labels_of(program, operands)
        arrays = self._bare(labels, operands)
        if rows is not None:
            rows = Rows(labels.axes(rows.axis), rows.keepdims)
        reduction = rows if rows is not None and program.reduces else ()
        outputs = tuple(labels.result(y, *reduction) for y in frontend_for(arrays).evaluate(program, arrays, rows))
        if out is None:
            return outputs
        if type(out) is not type(outputs[0]):
            raise TypeError(f"out must be a {type(outputs[0]).__name__}, as the result is, not {type(out).__name__}")
        if out.shape != outputs[0].shape:
            raise ValueError(f"out has shape {out.shape}, but the result has shape {outputs[0].shape}")
        self.store(out, outputs[0])
        return (out,)

    def gradients(
        self, program: Program, by: tuple[int, ...], dy: Array, operands: Sequence[Array], rows: Rows | None = None
    ) -> tuple[Array, ...]:
        is_reduced = program.reduces and isinstance(dy, self.kinds)
        if is_reduced and not any(isinstance(x, self.kinds) for x in operands):
            dy = self.unwrap(dy)
            return frontend_for((dy, *operands)).gradients(program, by, dy, operands, rows)
        labels = self._labels_of(program.vjp(by), (None if is_reduced else dy, *operands))
        if rows is not None:
            rows = Rows(labels.axes(rows.axis), rows.keepdims)
        if rows is not None and is_reduced:
            dy, rows = labels.reduced_cotangent(dy, rows), Rows(rows.axis, keepdims=True)
        elif not program.reduces:
            (dy,) = self._bare(labels, [dy])
        arrays = self._bare(labels, operands)
        gradients = frontend_for((dy, *arrays)).gradients(program, by, dy, arrays, rows)
        return tuple(
            labels.gradient(y, operands[index]) if isinstance(operands[index], self.kinds) else y
            for index, y in zip(by, gradients, strict=True)
        )

    def as_array(self, x: Array) -> Array:
        return self.unwrap(x) if isinstance(x, self.kinds) else frontend_for((x,)).as_array(x)

    def split(self, x: Array, layout: PackedLayout) -> tuple[Array, Array]:
        """The halves pair up by position, so the gate's labels serve for both."""
        if not isinstance(x, self.kinds):
            return frontend_for((x,)).split(x, layout)
        gate, up = halves(self.unwrap(x).shape, layout)
        labelled = self.last_axis(x, gate)
        return labelled, self.labels(labelled, ()).result(self.unwrap(x)[..., up])

    def packed_gradient(
        self, program: Program, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        parts = [self.as_array(y) for y in self.gradients(program, (0, 1), dy, (*self.split(x, layout), *parameters))]
        gradient = self.join(parts[::-1] if layout == "gate_last" else parts, interleave=layout == "interleaved")
        return self.labels(x, ()).result(gradient) if isinstance(x, self.kinds) else gradient

    def join(self, parts: Sequence[Array], *, interleave: bool) -> Array:
        return frontend_for(parts).join(parts, interleave=interleave)

    def identity_mask(self, size: int, like: Array) -> Array:
        return frontend_for((like,)).identity_mask(size, like)

    def linear(self, x: Array, weight: Array) -> Array:
        x, weight = self.as_array(x), self.as_array(weight)
        return frontend_for((x, weight)).linear(x, weight)
