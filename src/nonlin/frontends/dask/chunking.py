"""Join the chunks of a row, and cut a result as they were cut. Their sizes may be unknown, which `rechunk` refuses."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import dask.array
import numpy as np

from nonlin.frontends.base import Array

da: Any = dask.array  # most of it is untyped


def indexed(x: Array) -> tuple[Array, tuple[int, ...] | None]:
    """An argument of `blockwise`, with its axes counted from the end."""
    return x, tuple(range(-x.ndim, 0)) if isinstance(x, da.Array) else None


def is_cut(x: Array, axis: int) -> bool:
    return isinstance(x, da.Array) and -axis <= x.ndim and x.numblocks[axis] > 1


def _joined(x: Array, axis: int) -> Array:
    if not is_cut(x, axis):
        return x
    if not math.isnan(x.shape[axis]):
        return x.rechunk({x.ndim + axis: -1})
    renamed = [0 if index == axis else index for index in range(-x.ndim, 0)]  # blockwise joins along what it drops
    return da.blockwise(np.asanyarray, renamed, *indexed(x), new_axes={0: np.nan}, concatenate=True, meta=x._meta)


def whole_rows(operands: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
    return [reduce(_joined, axes, x) for x in operands]


def _size(axis: int, block: Array) -> Array:
    return np.full((1,) * block.ndim, block.shape[axis])


def _part(axis: int, whole: Array, size: Array, end: Array) -> Array:
    return whole[(..., slice((end - size).item(), end.item()), *[slice(None)] * (-1 - axis))]


def cut_like(x: Array, y: Array, axis: int) -> Array:
    """`y`, which has one chunk along the axis, with the chunks that `x` has there."""
    if not math.isnan(x.shape[axis]):
        return y.rechunk({y.ndim + axis: x.chunks[axis]})
    sizes = x.map_blocks(partial(_size, axis), chunks=(1,) * x.ndim, meta=np.empty((0,) * x.ndim, int))
    chunks = dict(enumerate(y.chunks, -y.ndim)) | {axis: x.chunks[axis]}
    operands = *indexed(y), *indexed(sizes), *indexed(sizes.cumsum(axis))
    options = {"align_arrays": False, "adjust_chunks": chunks, "meta": y._meta}
    return da.blockwise(partial(_part, axis), operands[1], *operands, **options)
