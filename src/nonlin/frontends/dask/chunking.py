"""Join the chunks of a row, and split a result in the same way again. Unlike `rechunk`, this takes unknown sizes."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import dask.array
import numpy as np

from nonlin.frontends.base import Array

da: Any = dask.array  # most of it is untyped


def with_index(x: Array) -> tuple[Array, tuple[int, ...] | None]:
    """Pair an argument of `blockwise` with its index. Axes count from the end, so that operands broadcast."""
    return x, tuple(range(-x.ndim, 0)) if isinstance(x, da.Array) else None


def is_split(x: Array, axis: int) -> bool:
    return isinstance(x, da.Array) and -axis <= x.ndim and x.numblocks[axis] > 1


def _join_chunks(x: Array, axis: int) -> Array:
    if not is_split(x, axis):
        return x
    if not math.isnan(x.shape[axis]):
        return x.rechunk({x.ndim + axis: -1})
    renamed = [0 if index == axis else index for index in range(-x.ndim, 0)]  # blockwise joins along what it drops
    return da.blockwise(np.asanyarray, renamed, *with_index(x), new_axes={0: np.nan}, concatenate=True, meta=x._meta)


def join_rows(operands: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
    return [reduce(_join_chunks, axes, x) for x in operands]


def _block_length(axis: int, block: Array) -> Array:
    return np.full((1,) * block.ndim, block.shape[axis])


def _block_slice(axis: int, whole: Array, size: Array, end: Array) -> Array:
    index = [slice(None)] * whole.ndim
    index[axis] = slice((end - size).item(), end.item())
    return whole[tuple(index)]


def rechunk_like(x: Array, y: Array, axis: int) -> Array:
    """Split `y`, which has one chunk along the axis, into the chunks that `x` has there."""
    if not math.isnan(x.shape[axis]):
        return y.rechunk({y.ndim + axis: x.chunks[axis]})
    sizes = x.map_blocks(partial(_block_length, axis), chunks=(1,) * x.ndim, meta=np.empty((0,) * x.ndim, int))
    chunks = dict(enumerate(y.chunks, -y.ndim)) | {axis: x.chunks[axis]}
    operands = *with_index(y), *with_index(sizes), *with_index(sizes.cumsum(axis))
    options = {"align_arrays": False, "adjust_chunks": chunks, "meta": y._meta}
    return da.blockwise(partial(_block_slice, axis), operands[1], *operands, **options)


def _uniform_block(axes: tuple[int, ...], block: Array, seed: Array) -> Array:
    shape = [1 if axis in axes else size for axis, size in enumerate(block.shape, -block.ndim)]
    return np.random.default_rng(seed.item()).random(shape)


def uniform_in_unknown_chunks(x: Array, axes: tuple[int, ...]) -> Array:
    """Return a random number in [0, 1) for each row of `x`. Only its blocks can tell how many rows they hold."""
    (rows,) = join_rows([x], axes)
    seeds = da.random.randint(2**62, size=rows.numblocks, chunks=1, dtype=np.int64)
    options = {"align_arrays": False, "adjust_chunks": dict(enumerate(rows.chunks, -x.ndim)) | dict.fromkeys(axes, 1)}
    operands = *with_index(rows), *with_index(seeds)
    meta = np.empty((0,) * x.ndim)
    return da.blockwise(partial(_uniform_block, axes), operands[1], *operands, meta=meta, **options).squeeze(axes)
