"""Run a plan. This is the plain path's way into compiled code, and it uses only ctypes."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache

from nonlin.runtime.cpu import plan as plans
from nonlin.runtime.cpu.executor import print_executor
from nonlin.runtime.cpu.jit import Code
from nonlin.runtime.cpu.python_api import keep_forever
from nonlin.targets.llvm.builder import module


@cache
def run_steps_address() -> int:
    """The address of `run_steps` (see executor.py), which fast paths call directly. Its caller must hold the GIL."""
    *helpers, run_steps = print_executor()
    return keep_forever(Code(module(*helpers, run_steps), run_steps.name)).addresses[0]


@cache
def _run_steps() -> Callable[[bytes, int, int], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64)(run_steps_address())


def launch(plan: bytes, operands: Sequence[int | float], openmp_threads: int = 0) -> None:
    """Run the plan, and check nothing. An operand is an address, or a float if its format is "number".

    With `openmp_threads` at zero, the work is shared among our own workers.
    """
    numbers = array("d", operands)
    first_number = numbers.buffer_info()[0]
    addresses = array("Q", [0])  # for the workspace
    for index, operand in enumerate(operands):
        addresses.append(operand if isinstance(operand, int) else first_number + 8 * index)
    if _run_steps()(plan, addresses.buffer_info()[0], openmp_threads) == plans.NO_MEMORY:
        raise MemoryError("there is no memory for a kernel's workspace")
