"""What runs on a Dask worker. It imports no Dask."""

import hashlib
import pickle
from functools import lru_cache
from typing import Any

from nonlin.frontends import frontend_for
from nonlin.frontends.base import Array
from nonlin.frontends.wrappers import is_masked
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.cpu.oversubscription import single_threaded


@lru_cache(maxsize=256)
def _unpickled(graph: bytes) -> Program:
    """Kernels are cached on their program, so all the tasks on a worker must get the same one."""
    program: Program = pickle.loads(graph)
    return program


class BlockTask:
    """Runs a program on one block of each operand, and gives a list of its outputs."""

    def __init__(self, program: Program, spec: OutputSpec, *, refuses_masks: bool) -> None:
        self.graph, self.spec = program.cached("pickled", lambda: pickle.dumps(program)), spec
        self.refuses_masks = refuses_masks  # a mask that was declared arrives as an operand of its own

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return hashlib.sha256(self.graph).hexdigest(), self.spec, self.refuses_masks

    def __call__(self, *blocks: Array) -> Any:
        frontend = frontend_for(blocks)
        if self.refuses_masks and any(map(is_masked, blocks)):
            raise TypeError(
                "a chunk is a MaskedArray, but its Dask array does not say so: use dask.array.ma.masked_array"
            )
        with single_threaded():
            operands = [x if type(x) is float else frontend.as_array(x) for x in blocks]
            return frontend.run(_unpickled(self.graph), self.spec, operands)
