"""Dask arrays. Results are lazy, and keep their chunks.

A row that spans chunks is reduced in stages, which exchange a few numbers for each chunk. A program that searches a
row cannot be split like that, so its rows are first joined into one chunk.
"""

import math
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from dask.base import is_dask_collection

from nonlin.frontends.base import Array, Frontend
from nonlin.frontends.dask.chunking import da, is_split, join_rows, rechunk_like, uniform_in_unknown_chunks, with_index
from nonlin.frontends.dask.tasks import BlockTask
from nonlin.frontends.numpy import masked
from nonlin.frontends.numpy.operands import numpy_dtype
from nonlin.frontends.sums import sum_to_outputs, term_dtypes
from nonlin.frontends.wrappers import is_masked, require_lossless_conversion
from nonlin.graph.lowering import expand_rows
from nonlin.graph.node import walk
from nonlin.graph.primitive import Machine
from nonlin.graph.program import Program
from nonlin.graph.stages import needs_whole_rows
from nonlin.runtime.call import Call, OutputSpec, Request, working_dtype
from nonlin.runtime.chunks import Chunks


def _is_lazy(x: Array) -> bool:
    return isinstance(x, da.Array)


def _blockwise(
    program: Program, spec: OutputSpec, operands: Sequence[Array], *, rejects_masked_blocks: bool = False
) -> list[Array]:
    """Run the program on each block. Along an axis that an output reduces, each block contributes one entry."""
    rank, dtypes = max(x.ndim for x in operands if _is_lazy(x)), term_dtypes(spec)
    arguments = [item for x in operands for item in with_index(x)]
    task = BlockTask(program, spec._replace(dtypes=dtypes), rejects_masked_blocks=rejects_masked_blocks)
    metas = [np.empty((0,) * rank, numpy_dtype(dtype)) for dtype in dtypes]
    blocks = da.blockwise(task, tuple(range(-rank, 0)), *arguments, token=program.name, meta=metas[0])
    terms = []
    for index, collapsed in enumerate(spec.collapsed(program)):
        chunks = [(1,) * len(own) if axis in collapsed else own for axis, own in enumerate(blocks.chunks, -rank)]
        terms.append(blocks.map_blocks(operator.getitem, index, chunks=chunks, meta=metas[index]))
    return sum_to_outputs(spec, terms, lambda y, dtype: y.astype(numpy_dtype(dtype)), accumulator=np.float64)


def _masked_array(data: Array, mask: Array) -> Array:
    """Like `dask.array.ma.masked_array`, which refuses chunks of unknown size."""
    meta = np.ma.masked_array(data._meta)
    return da.blockwise(np.ma.masked_array, with_index(data)[1], *with_index(data), *with_index(mask), meta=meta)


_LAZY_MA = SimpleNamespace(filled=da.ma.filled, getdata=da.ma.getdata, masked_array=_masked_array)


def _row_length(arrays: Sequence[Array], axes: tuple[int, ...]) -> Array:
    """Return the number of entries in a row: a float, or a lazy count if the chunks have unknown sizes."""
    length = math.prod(float(np.max([x.shape[axis] for x in arrays if -axis <= x.ndim])) for axis in axes)
    if not math.isnan(length):
        return length
    unsized = next(x for x in arrays if np.isnan(x.shape).any())
    return da.ones_like(unsized, np.float64).sum(axes, keepdims=True)


class _BlockStages(Chunks[Array]):
    """Builds the task graph for the stages of a row program whose rows span chunks."""

    def __init__(self, program: Program, spec: OutputSpec) -> None:
        expanded = expand_rows(program.outputs, Machine(spec.precision(program)))
        self.spec = spec
        # The row's length is worked out beforehand, and would count the entries that such a block hides.
        self.rejects_masked_blocks = any(node.op == "length" for node in walk(expanded))

    def reduce(self, program: Program, operands: Sequence[Array]) -> list[Array]:
        dtypes = (working_dtype(self.spec.widest),) * len(program.outputs)
        return _blockwise(
            program,
            self.spec._replace(dtypes=dtypes, sums=()),
            operands,
            rejects_masked_blocks=self.rejects_masked_blocks,
        )

    def merge(self, program: Program, partials: Sequence[Array]) -> list[Array]:
        return self.reduce(program, join_rows(partials, self.spec.axes))

    def finish(self, program: Program, operands: Sequence[Array], outputs: Sequence[int]) -> list[Array]:
        return _blockwise(program, self.spec.of_outputs(outputs), operands)


class DaskFrontend(Frontend):
    namespace = da

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        arrays = [self.as_array(x) if is_masked(x) else x for x in values]
        masks = {index: da.ma.getmaskarray(x) for index, x in enumerate(arrays) if is_masked(x)}
        if masks and out is None:
            return masked.evaluate_masked(self, _LAZY_MA, request, arrays, masks)
        if request.unchecked is None:  # a NumPy parameter is checked before it becomes lazy
            request = request.changed(unchecked=self.unchecked(request, values))
        return super().evaluate(request, arrays, out)

    def run(self, program: Program, spec: OutputSpec, operands: Sequence[Array]) -> list[Array]:
        arrays = [x for x in operands if _is_lazy(x)]
        axes = spec.axes if program.spans_rows else ()
        # For each axis of the row that spans chunks, an operand that has those chunks.
        split_by = {axis: x for x in arrays for axis in axes if is_split(x, axis)}
        if needs_whole_rows(program):
            outputs = _blockwise(program, spec, join_rows(operands, axes), rejects_masked_blocks=True)
            for axis, x in split_by.items():
                outputs = [y if y.shape[axis] == 1 else rechunk_like(x, y, axis) for y in outputs]
            return outputs
        if not split_by:
            return _blockwise(program, spec, operands)
        stages = program.recent((_BlockStages, spec), lambda: _BlockStages(program, spec))
        return stages.run(program, spec.precision(program), operands, _row_length(arrays, axes))

    def write(self, call: Call, operands: Sequence[Array], out: Array) -> None:
        raise TypeError(f"a Dask result is lazy, so {call.program.name} takes no out=: write it with dask.array.store")

    def as_array(self, x: Array) -> Array:
        if _is_lazy(x):
            require_lossless_conversion(np.ma.getdata(x._meta) if is_masked(x) else x._meta, x)
            return x
        if is_dask_collection(x):
            raise TypeError(
                f"nonlin takes Dask arrays, and will not compute a {type(x).__name__} silently: "
                "convert it with to_dask_array or dask.array.from_delayed, or use map_partitions"
            )
        return da.from_array(masked.FRONTEND.as_array(x), asarray=False)

    def uniform_for_rows(self, logits: Array, axis: Any, parameters: Sequence[Array]) -> Array:
        """The numbers are lazy too. Dask's default generator seeds each chunk now, so a result never changes."""
        logits = self.as_array(logits)
        shape, axes = self.shape_and_axes(logits, axis, parameters)
        kept = [index - len(shape) for index in range(len(shape)) if index not in axes]
        if any(math.isnan(shape[index]) for index in kept):
            return uniform_in_unknown_chunks(logits, tuple(index - len(shape) for index in axes))
        chunks = [logits.chunks[i] if -i <= logits.ndim and logits.shape[i] == shape[i] else "auto" for i in kept]
        return da.random.random(tuple(shape[index] for index in kept), chunks=tuple(chunks))

    def identity_mask(self, size: int, like: Array) -> Array:
        positions = da.arange(size, chunks=like.chunks[-1:])
        return positions[:, None] == positions


FRONTEND = DaskFrontend()
