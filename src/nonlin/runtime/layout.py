"""Reduce operands of any rank and strides to the fewest dimensions."""

from collections.abc import Sequence
from typing import NamedTuple


class Layout(NamedTuple):
    """The operands of a call, inputs first, all broadcast to one shape."""

    shape: tuple[int, ...]
    formats: tuple[str, ...]  # see targets.llvm.formats
    strides: tuple[tuple[int, ...], ...]  # in bytes
    axes: tuple[int, ...] = ()  # of a row, in ascending order


class View(NamedTuple):
    """How one operand lies in memory. A number has no axes."""

    format: str
    shape: Sequence[int] = ()
    strides: Sequence[int] = ()

    def spread(self, rank: int) -> tuple[int, ...]:
        """The operand's strides among operands of this rank. They are zero wherever it may be broadcast."""
        own = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return (0,) * (rank - len(own)) + tuple(own)


def broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """The shape to which these broadcast. A size may be a compiler's symbol, or NaN, as Dask's unknown ones are."""
    common = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(common) - len(shape)):
            if common[axis] == 1:
                common[axis] = size
            elif size != 1 and (size < common[axis] or size > common[axis]):
                raise ValueError("the shapes do not broadcast together")
    return tuple(common)


def layout_of(views: Sequence[View], axes: Sequence[int] = ()) -> Layout:
    """The layout of operands that broadcast together. `axes` are those of a row, and may count from the end."""
    shape = broadcast([view.shape for view in views])
    formats, strides = tuple([view.format for view in views]), tuple([view.spread(len(shape)) for view in views])
    return Layout(shape, formats, strides, tuple([axis % len(shape) for axis in axes]))


class Dimension(NamedTuple):
    """One loop over the operands."""

    size: int
    strides: tuple[int, ...]  # one for each operand


def merge(dimensions: Sequence[Dimension]) -> list[Dimension]:
    """Drop dimensions of size 1, and join neighbours that every operand steps through evenly."""
    merged: list[Dimension] = []
    for size, strides in dimensions:
        if size == 1:
            continue
        if merged and all(outer == size * inner for outer, inner in zip(merged[-1].strides, strides, strict=True)):
            merged[-1] = Dimension(merged[-1].size * size, strides)
        else:
            merged.append(Dimension(size, strides))
    return merged


def dimensions_of(layout: Layout) -> tuple[list[Dimension], list[Dimension]]:
    """The merged dimensions outside the row, and those of the row.

    The former are ordered by the strides of one operand, largest first: the last of those that are broadcast least.
    """
    every = [Dimension(*pair) for pair in zip(layout.shape, zip(*layout.strides, strict=True), strict=True)]
    outside = [each for axis, each in enumerate(every) if axis not in layout.axes and each.size != 1]
    if len(outside) > 1:

        def broadcast_count(operand: int) -> int:
            return sum(dimension.strides[operand] == 0 for dimension in outside)

        guide = min(reversed(range(len(layout.strides))), key=broadcast_count)
        outside.sort(key=lambda dimension: -abs(dimension.strides[guide]))
    return merge(outside), merge([every[axis] for axis in layout.axes])
