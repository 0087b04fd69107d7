"""Dask arrays. Results are lazy, and keep their chunks. A row that spans chunks is done in passes, unless searched."""

import math
import operator
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
from dask.base import is_dask_collection

from nonlin.frontends.base import Array, Frontend
from nonlin.frontends.dask.chunking import cut_like, da, indexed, is_cut, whole_rows
from nonlin.frontends.dask.tasks import BlockTask
from nonlin.frontends.numpy import masked
from nonlin.frontends.numpy.operands import numpy_dtype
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
    program: Program, spec: OutputSpec, operands: Sequence[Array], *, refuses_masks: bool = False
) -> list[Array]:
    """The program on each block. Where an output has length 1, each block leaves one entry. Sums are then added up."""
    rank, sums = max(x.ndim for x in operands if _is_lazy(x)), spec.sums or [()] * len(spec.dtypes)
    dtypes = [working_dtype(spec.widest) if axes else dtype for dtype, axes in zip(spec.dtypes, sums, strict=True)]
    arguments = [item for x in operands for item in indexed(x)]
    task = BlockTask(program, spec._replace(dtypes=tuple(dtypes)), refuses_masks=refuses_masks)
    metas = [np.empty((0,) * rank, numpy_dtype(dtype)) for dtype in dtypes]
    blocks = da.blockwise(task, tuple(range(-rank, 0)), *arguments, token=program.name, meta=metas[0])
    outputs = []
    for index, (collapsed, axes) in enumerate(zip(spec.collapsed(program), sums, strict=True)):
        chunks = [(1,) * len(own) if axis in collapsed else own for axis, own in enumerate(blocks.chunks, -rank)]
        y = blocks.map_blocks(operator.getitem, index, chunks=chunks, meta=metas[index])
        outputs.append(y.sum(axes, np.float64, keepdims=True).astype(numpy_dtype(spec.dtypes[index])) if axes else y)
    return outputs


def _masked_array(data: Array, mask: Array) -> Array:
    """Dask's own refuses chunks of unknown size."""
    meta = np.ma.masked_array(data._meta)
    return da.blockwise(np.ma.masked_array, indexed(data)[1], *indexed(data), *indexed(mask), meta=meta)


_MA = SimpleNamespace(filled=da.ma.filled, getdata=da.ma.getdata, masked_array=_masked_array)


class _Blocks(Chunks[Array]):
    def __init__(self, program: Program, spec: OutputSpec) -> None:
        expanded = expand_rows(program.outputs, Machine(spec.precision(program)))
        self.spec = spec
        self.refuses_masks = any(node.op == "length" for node in walk(expanded))  # which has counted every entry

    def reduce(self, program: Program, operands: Sequence[Array]) -> list[Array]:
        dtypes = (working_dtype(self.spec.widest),) * len(program.outputs)
        return _blockwise(
            program, self.spec._replace(dtypes=dtypes, sums=()), operands, refuses_masks=self.refuses_masks
        )

    def merge(self, program: Program, partials: Sequence[Array]) -> list[Array]:
        return self.reduce(program, whole_rows(partials, self.spec.axes))

    def finish(self, program: Program, operands: Sequence[Array], outputs: Sequence[int]) -> list[Array]:
        return _blockwise(program, self.spec.of_outputs(outputs), operands)


class DaskFrontend(Frontend):
    namespace = da

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        arrays = [self.as_array(x) if is_masked(x) else x for x in values]
        masks = {index: da.ma.getmaskarray(x) for index, x in enumerate(arrays) if is_masked(x)}
        if masks and out is None:
            return masked.evaluate_masked(self, _MA, request, arrays, masks)
        if request.unchecked is None:  # a NumPy parameter is checked before it becomes lazy
            request = request.changed(unchecked=self.unchecked(request, values))
        return super().evaluate(request, arrays, out)

    def run(self, program: Program, spec: OutputSpec, operands: Sequence[Array]) -> list[Array]:
        arrays, axes = [x for x in operands if _is_lazy(x)], spec.axes if program.spans_rows else ()
        cuts = {axis: x for x in arrays for axis in axes if is_cut(x, axis)}
        if needs_whole_rows(program):
            outputs = _blockwise(program, spec, whole_rows(operands, axes), refuses_masks=True)
            for axis, x in cuts.items():
                outputs = [y if y.shape[axis] == 1 else cut_like(x, y, axis) for y in outputs]
            return outputs
        if not cuts:
            return _blockwise(program, spec, operands)
        length: Array = math.prod(float(np.max([x.shape[axis] for x in arrays if -axis <= x.ndim])) for axis in axes)
        if math.isnan(length):  # the chunks have unknown sizes, so their entries are counted
            counts = [da.ones_like(x, np.float64).sum(axes, keepdims=True) for x in arrays if np.isnan(x.shape).any()]
            length = counts[0]
        blocks = program.recent((_Blocks, spec), lambda: _Blocks(program, spec))
        return blocks.run(program, spec.precision(program), operands, length)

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

    def identity_mask(self, size: int, like: Array) -> Array:
        positions = da.arange(size, chunks=like.chunks[-1:])
        return positions[:, None] == positions


FRONTEND = DaskFrontend()
