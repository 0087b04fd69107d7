"""What a front end provides. Only `evaluate` is required; the rest has defaults built on it."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nonlin.graph.program import Program

Array: TypeAlias = Any
PackedLayout: TypeAlias = Literal["gate_first", "gate_last", "interleaved"]


class Rows(NamedTuple):
    """The axis of a row function, as the user gave it."""

    axis: Any = -1
    keepdims: bool = False

    def axes(self, rank: int) -> tuple[int, ...]:
        """In ascending order. An array with no axes counts as a row of one entry."""
        if self.axis is None:
            return tuple(range(rank))
        try:
            axes = [
                operator.index(axis) for axis in (self.axis if isinstance(self.axis, tuple | list) else [self.axis])
            ]
        except TypeError:
            raise TypeError(f"axis must be an int, a tuple of ints or None, not {self.axis!r}") from None
        return () if rank == 0 and axes in ([0], [-1]) else tuple(sorted(normalize_axis_tuple(axes, rank, "axis")))


def halves(shape: Sequence[int], layout: PackedLayout) -> tuple[slice, slice]:
    """Where the gate and the up values lie on the last axis."""
    if layout not in ("gate_first", "gate_last", "interleaved"):
        raise ValueError(f"layout must be 'gate_first', 'gate_last' or 'interleaved', not {layout!r}")
    if not shape or shape[-1] % 2:
        raise ValueError(f"a packed input needs a last axis of even length, but its shape is {tuple(shape)}")
    if layout == "interleaved":
        return slice(0, None, 2), slice(1, None, 2)
    first, last = slice(None, shape[-1] // 2), slice(shape[-1] // 2, None)
    return (first, last) if layout == "gate_first" else (last, first)


def broadcast_axes(shape: Sequence[int], full: Sequence[int]) -> tuple[int, ...]:
    """The axes of `full` along which `shape` was broadcast."""
    padded = (1,) * (len(full) - len(shape)) + tuple(shape)
    return tuple(axis for axis, (own, size) in enumerate(zip(padded, full, strict=True)) if own == 1 and size != 1)


def check_cotangent(program: Program, dy: Sequence[int], result: tuple[int, ...], together: tuple[int, ...]) -> None:
    """The shape of `dy` may broadcast to that of the result, but not beyond it."""
    if together != result:
        raise ValueError(f"dy has shape {tuple(dy)}, but the result of {program.name} has shape {result}")


class Frontend(ABC):
    """Operands are one array or number for each input of the program. `rows` is None for an elementwise program."""

    @abstractmethod
    def evaluate(
        self, program: Program, operands: Sequence[Array], rows: Rows | None = None, out: Array = None
    ) -> tuple[Array, ...]:
        """The outputs. Each has the broadcast shape, less the row's axes if the program reduces."""

    def as_array(self, x: Array) -> Array:
        """`x` as something with a shape, that can be sliced."""
        return x if hasattr(x, "shape") else np.asarray(x)

    def join(self, parts: Sequence[Array], *, interleave: bool) -> Array:
        """Arrays of one shape, side by side or interleaved on the last axis."""
        if interleave:
            return np.stack(parts, axis=-1).reshape(*parts[0].shape[:-1], 2 * parts[0].shape[-1])
        return np.concatenate(parts, axis=-1)

    def identity_mask(self, size: int, like: Array) -> Array:
        """A boolean identity matrix that combines with `like`. This one is a view of 2·size bytes."""
        return np.ndarray((size, size), bool, bytes(size) + b"\1" + bytes(size), size, (-1, 1))

    def aligned_cotangent(self, program: Program, dy: Array, operands: Sequence[Array], rows: Rows | None) -> Array:
        """`dy` with the axes put back that the forward call reduced."""
        if rows is None or rows.keepdims or not program.reduces or not self.as_array(dy).shape:
            return dy
        dy = self.as_array(dy)
        rank = max(len(self.as_array(operand).shape) for operand in operands)
        axes = rows.axes(rank)
        if len(dy.shape) != rank - len(axes):
            raise ValueError(f"dy has {len(dy.shape)} axes, but the result of {program.name} has {rank - len(axes)}")
        return dy[tuple(None if axis in axes else slice(None) for axis in range(rank))]

    def gradients(
        self, program: Program, by: tuple[int, ...], dy: Array, operands: Sequence[Array], rows: Rows | None = None
    ) -> tuple[Array, ...]:
        """The gradient by each operand in `by`, with that operand's shape."""
        dy = self.aligned_cotangent(program, dy, operands, rows)
        sums = []
        for index, gradient in zip(by, self.evaluate(program.vjp(by), (dy, *operands), rows), strict=True):
            shape = self.as_array(operands[index]).shape
            axes = broadcast_axes(shape, gradient.shape)
            sums.append((gradient.sum(axes) if axes else gradient).reshape(shape))
        return tuple(sums)

    def split(self, x: Array, layout: PackedLayout) -> tuple[Array, Array]:
        x = self.as_array(x)
        gate, up = halves(x.shape, layout)
        return x[..., gate], x[..., up]

    def packed(
        self, program: Program, x: Array, parameters: Sequence[Array], layout: PackedLayout, out: Array = None
    ) -> Array:
        return self.evaluate(program, (*self.split(x, layout), *parameters), None, out)[0]

    def packed_gradient(
        self, program: Program, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        gradients = self.gradients(program, (0, 1), dy, (*self.split(x, layout), *parameters))
        return self.join(gradients[::-1] if layout == "gate_last" else gradients, interleave=layout == "interleaved")

    def linear(self, x: Array, weight: Array) -> Array:
        """x·weightᵀ, by the library's own matrix product."""
        return self.as_array(x) @ self.as_array(weight).T
