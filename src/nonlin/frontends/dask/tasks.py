"""What runs on a Dask worker. It imports no Dask."""

import hashlib
import pickle
from functools import lru_cache
from typing import Any

from nonlin.frontends import frontend_for
from nonlin.frontends.base import Array
from nonlin.graph.program import Program
from nonlin.runtime.call import Form
from nonlin.runtime.cpu.sharing import solo


@lru_cache(maxsize=256)
def _unpickled(graph: bytes) -> Program:
    """Kernels are cached on their program, so all the tasks on a worker must get the same one."""
    program: Program = pickle.loads(graph)
    return program


class BlockTask:
    """Runs a program on one block of each operand, and gives a list of its outputs."""

    def __init__(self, program: Program, form: Form) -> None:
        self.graph, self.form = program.cached("pickled", lambda: pickle.dumps(program)), form

    def __dask_tokenize__(self) -> tuple[Any, ...]:
        return hashlib.sha256(self.graph).hexdigest(), self.form

    def __call__(self, *blocks: Array) -> Any:
        frontend = frontend_for(blocks)
        with solo():
            operands = [x if type(x) is float else frontend.as_array(x) for x in blocks]
            return frontend.run(_unpickled(self.graph), self.form, operands)
