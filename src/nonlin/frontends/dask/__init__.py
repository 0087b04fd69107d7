"""Dask arrays. Results are lazy, and keep their chunks: a row that spans chunks is done in passes over them."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array
import numpy as np
from dask.base import is_dask_collection

from nonlin.frontends.base import Array, Rows
from nonlin.frontends.dask.tasks import BlockTask, merge
from nonlin.frontends.namespace import NamespaceFrontend, checked_dtype
from nonlin.frontends.numpy.masked import evaluate_masked
from nonlin.frontends.numpy.operands import common_shape, to_array, working_dtype
from nonlin.graph.program import Program
from nonlin.graph.stages import stages

da: Any = dask.array  # most of it is untyped


def _is_lazy(x: Array) -> bool:
    return isinstance(x, da.Array)


def _blockwise(
    program: Program, operands: Sequence[Array], dtype: np.dtype[Any], axes: tuple[int, ...] | None
) -> list[Array]:
    """The program on each block. If it reduces, each block leaves one entry on the row's axes."""
    rank = max(x.ndim for x in operands if _is_lazy(x))
    indexed = [item for x in operands for item in (x, tuple(range(rank - x.ndim, rank)) if _is_lazy(x) else None)]
    meta = np.empty((0,) * rank, dtype)
    results = da.blockwise(
        BlockTask(program, axes),
        tuple(range(rank)),
        *indexed,
        token=program.name,
        meta=meta,
        adjust_chunks=dict.fromkeys(axes, 1) if axes and program.reduces else None,
    )
    if len(program.outputs) == 1:
        return [results]
    return [results.map_blocks(operator.getitem, index, meta=meta) for index in range(len(program.outputs))]


def _across_chunks(
    program: Program, operands: Sequence[Array], dtype: np.dtype[Any], axes: tuple[int, ...]
) -> list[Array]:
    working = working_dtype(dtype)
    precision = program.precision(working.name)
    *passes, last = program.cached(("stages", precision), lambda: stages(program, precision))
    merged: list[Array] = []
    for stage in passes:
        inputs = [working.type(0), *operands, *(merged[index] for index in stage.reads)]
        for node, partials in zip(stage.program.outputs, _blockwise(stage.program, inputs, working, axes), strict=True):
            combine, meta = partial(merge, node.op), np.empty((0,) * partials.ndim)
            merged.append(da.reduction(partials, combine, combine, axes, True, np.float64, name=node.op, meta=meta))
    inputs = [dtype.type(0), *(operands if last.takes_operands else ()), *(merged[index] for index in last.reads)]
    return _blockwise(last.program, inputs, dtype, None)


class DaskFrontend(NamespaceFrontend):
    namespace = da

    def evaluate(
        self, program: Program, operands: Sequence[Array], rows: Rows | None = None, out: Array = None
    ) -> tuple[Array, ...]:
        if out is not None:
            raise TypeError(f"a Dask result is lazy, so {program.name} takes no out=: write it with dask.array.store")
        operands = [x if type(x) in (float, int, bool) else self.as_array(x) for x in operands]
        dtype, arrays = checked_dtype(program, operands), [x for x in operands if _is_lazy(x)]
        if not any(np.isnan(x.shape).any() for x in arrays):
            common_shape(program, [x if _is_lazy(x) else 0.0 for x in operands])
        masked = [index for index, x in enumerate(operands) if _is_lazy(x) and np.ma.isMaskedArray(x._meta)]
        if masked:
            masks = {index: da.ma.getmaskarray(operands[index]) for index in masked}
            return evaluate_masked(self, da.ma, program, operands, masks, rows)
        if rows is None:
            return tuple(_blockwise(program, operands, dtype, None))
        rank = max(x.ndim for x in arrays)
        axes = rows.axes(rank)
        is_split = any(x.numblocks[axis - rank] > 1 for x in arrays for axis in axes if rank - axis <= x.ndim)
        outputs = (_across_chunks if is_split else _blockwise)(program, operands, dtype, axes)
        return tuple(y.squeeze(axes) if program.reduces and not rows.keepdims else y for y in outputs)

    def as_array(self, x: Array) -> Array:
        if _is_lazy(x):
            return x
        if is_dask_collection(x):
            raise TypeError(
                f"nonlin takes Dask arrays, and will not compute a {type(x).__name__} silently: "
                "convert it with to_dask_array or dask.array.from_delayed, or use map_partitions"
            )
        return da.from_array(x if np.ma.isMaskedArray(x) else to_array(x), asarray=False)

    def identity_mask(self, size: int, like: Array) -> Array:
        positions = da.arange(size, chunks=like.chunks[-1:])
        return positions[:, None] == positions

    def linear(self, x: Array, weight: Array) -> Array:
        x, weight = self.as_array(x), self.as_array(weight)
        product = x @ weight.T
        return product.astype(x.dtype) if x.dtype == weight.dtype else product


FRONTEND = DaskFrontend()
