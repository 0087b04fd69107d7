"""What runs on a Dask worker. It imports no Dask."""

import hashlib
import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from nonlin.frontends import frontend_for
from nonlin.frontends.base import Array, Rows
from nonlin.graph.program import Program
from nonlin.runtime.cpu.sharing import solo


@lru_cache(maxsize=256)
def _unpickled(graph: bytes) -> Program:
    """Kernels are cached on their program, so all the tasks on a worker must get the same one."""
    program: Program = pickle.loads(graph)
    return program


class BlockTask:
    """Runs a program on one block of each operand. `axes` are those of a row, and a reduction keeps them."""

    def __init__(self, program: Program, axes: tuple[int, ...] | None) -> None:
        self.graph, self.axes = program.cached("pickled", lambda: pickle.dumps(program)), axes

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return hashlib.sha256(self.graph).hexdigest(), self.axes

    def __call__(self, *blocks: Array) -> Any:
        program, frontend = _unpickled(self.graph), frontend_for(blocks)
        if self.axes is not None and program.reduces and (empty := _empty_results(program, blocks, self.axes)):
            outputs = empty
        else:
            with solo():
                outputs = frontend.evaluate(program, blocks, None if self.axes is None else Rows(self.axes, True))
        return outputs if len(outputs) > 1 else outputs[0]


def _empty_results(program: Program, blocks: tuple[Array, ...], axes: tuple[int, ...]) -> tuple[Array, ...]:
    """What partial sums and maxima are on a block with none of the row, so that merging ignores them."""
    shape = np.broadcast_shapes(*map(np.shape, blocks))
    if 0 not in shape or any(y.op not in NEUTRAL for y in program.outputs):
        return ()
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return tuple(np.full(kept, NEUTRAL[y.op], blocks[0].dtype) for y in program.outputs)


NEUTRAL = {"row_sum": 0.0, "row_max": -np.inf}
_MERGE: dict[str, Callable[..., Any]] = {"row_sum": np.add.reduce, "row_max": np.maximum.reduce}


def merge(op: str, partial: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    """Combine the partial results of a reduction, in float64."""
    with np.errstate(all="ignore"):
        return _MERGE[op](partial, axis=axis, dtype=np.float64, keepdims=keepdims, initial=NEUTRAL[op])
