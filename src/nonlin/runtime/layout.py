"""Reduce operands of any rank and strides to the fewest dimensions."""

from collections.abc import Sequence
from typing import NamedTuple


class Layout(NamedTuple):
    """The operands of a call, inputs first, all broadcast to one shape."""

    shape: tuple[int, ...]
    formats: tuple[str, ...]  # see targets.llvm.formats
    strides: tuple[tuple[int, ...], ...]  # in bytes
    axes: tuple[int, ...] = ()  # of a row, in ascending order


class Dimension(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand


class ScatteredRowError(Exception):
    """The axes of a row do not merge into one with a single stride."""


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
    """The merged dimensions outside the row, slowest in the last output first; and those of the row."""
    every = [Dimension(*pair) for pair in zip(layout.shape, zip(*layout.strides, strict=True), strict=True)]
    outside = [dimension for axis, dimension in enumerate(every) if axis not in layout.axes]
    outside.sort(key=lambda dimension: -abs(dimension.strides[-1]))
    return merge(outside), merge([every[axis] for axis in layout.axes])
