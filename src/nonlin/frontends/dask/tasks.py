"""The task that runs on a Dask worker. This module does not import Dask."""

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
    """A callable that runs a program on one block of each operand, and returns a list of its outputs."""

    def __init__(self, program: Program, spec: OutputSpec, *, rejects_masked_blocks: bool) -> None:
        self.graph, self.spec = program.cached("pickled", lambda: pickle.dumps(program)), spec
        # A mask that its Dask array declares arrives as an operand of its own. Only an undeclared one is in a block.
        self.rejects_masked_blocks = rejects_masked_blocks

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return hashlib.sha256(self.graph).hexdigest(), self.spec, self.rejects_masked_blocks

    def __call__(self, *blocks: Array) -> Any:
        frontend = frontend_for(blocks)
        if self.rejects_masked_blocks and any(map(is_masked, blocks)):
            raise TypeError(
                "a chunk is a MaskedArray, but its Dask array does not say so: use dask.array.ma.masked_array"
            )
        with single_threaded():
            operands = [x if type(x) is float else frontend.as_array(x) for x in blocks]
            return frontend.run(_unpickled(self.graph), self.spec, operands)
