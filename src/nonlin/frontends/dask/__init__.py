"""Dask arrays. Results are lazy, and keep their chunks: a row that spans chunks is done in passes over them."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import dask.array
import numpy as np
from dask.base import is_dask_collection

from nonlin.frontends.base import Array, Frontend, is_number
from nonlin.frontends.dask.tasks import BlockTask
from nonlin.frontends.numpy.masked import evaluate_masked
from nonlin.frontends.numpy.operands import numpy_dtype, to_array
from nonlin.graph.program import Program
from nonlin.graph.stages import needs_whole_rows
from nonlin.runtime.call import Call, Form, Request, working_dtype
from nonlin.runtime.chunks import Chunks

da: Any = dask.array  # most of it is untyped


def _is_lazy(x: Array) -> bool:
    return isinstance(x, da.Array)


def _blockwise(program: Program, form: Form, operands: Sequence[Array]) -> list[Array]:
    """The program on each block. Where an output has length 1, each block leaves one entry. Sums are then added up."""
    rank, sums = max(x.ndim for x in operands if _is_lazy(x)), form.sums or [()] * len(form.dtypes)
    dtypes = [working_dtype(form.widest) if axes else dtype for dtype, axes in zip(form.dtypes, sums, strict=True)]
    indexed = [item for x in operands for item in (x, tuple(range(rank - x.ndim, rank)) if _is_lazy(x) else None)]
    task = BlockTask(program, form._replace(dtypes=tuple(dtypes)))
    metas = [np.empty((0,) * rank, numpy_dtype(dtype)) for dtype in dtypes]
    blocks = da.blockwise(task, tuple(range(rank)), *indexed, token=program.name, meta=metas[0])
    outputs = []
    for index, (collapsed, axes) in enumerate(zip(form.collapsed(program), sums, strict=True)):
        chunks = [(1,) * len(own) if axis in collapsed else own for axis, own in enumerate(blocks.chunks, -rank)]
        y = blocks.map_blocks(operator.getitem, index, chunks=chunks, meta=metas[index])
        outputs.append(y.sum(axes, np.float64, keepdims=True).astype(numpy_dtype(form.dtypes[index])) if axes else y)
    return outputs


def _whole_rows(operands: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
    return [x.rechunk({axis % x.ndim: -1 for axis in axes if -axis <= x.ndim}) if _is_lazy(x) else x for x in operands]


class _Blocks(Chunks[Array]):
    def __init__(self, form: Form) -> None:
        self.form = form

    def reduce(self, program: Program, operands: Sequence[Array]) -> list[Array]:
        dtypes = (working_dtype(self.form.widest),) * len(program.outputs)
        return _blockwise(program, self.form._replace(dtypes=dtypes, sums=()), operands)

    def merge(self, program: Program, partials: Sequence[Array]) -> list[Array]:
        return self.reduce(program, _whole_rows(partials, self.form.axes))

    def finish(self, program: Program, operands: Sequence[Array], outputs: Sequence[int]) -> list[Array]:
        return _blockwise(program, self.form.of_outputs(outputs), operands)


class DaskFrontend(Frontend):
    namespace = da

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        arrays = [
            x if is_number(x) or not np.ma.isMaskedArray(getattr(x, "_meta", x)) else self.as_array(x) for x in values
        ]
        masks = {i: da.ma.getmaskarray(x) for i, x in enumerate(arrays) if _is_lazy(x) and np.ma.isMaskedArray(x._meta)}
        if masks and out is None:
            return evaluate_masked(self, da.ma, request, arrays, masks)
        return super().evaluate(request, arrays, out)

    def run(self, program: Program, form: Form, operands: Sequence[Array]) -> list[Array]:
        arrays, axes = [x for x in operands if _is_lazy(x)], form.axes if program.spans_rows else ()
        if all(x.numblocks[axis] == 1 for x in arrays for axis in axes if -axis <= x.ndim):
            return _blockwise(program, form, operands)
        if needs_whole_rows(program):
            return _blockwise(program, form, _whole_rows(operands, axes))
        length = math.prod(np.max([x.shape[axis] for x in arrays if -axis <= x.ndim]) for axis in axes)
        if math.isnan(length):  # the chunks have unknown sizes, so their entries are counted
            counts = [da.ones_like(x, np.float64).sum(axes, keepdims=True) for x in arrays if np.isnan(x.shape).any()]
            return _Blocks(form).run(program, form.precision(program), operands, counts[0])
        return _Blocks(form).run(program, form.precision(program), operands, float(length))

    def write(self, call: Call, operands: Sequence[Array], out: Array) -> None:
        raise TypeError(f"a Dask result is lazy, so {call.program.name} takes no out=: write it with dask.array.store")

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


FRONTEND = DaskFrontend()
