"""Generated code that runs a plan.

`run_steps` takes the steps in order, and `run_step` finds the operands of each. `dispatch_step` (team.py) decides which
threads share its tiles, and each of them calls the kernel from `run_tiles`.
"""

import ctypes

from nonlin.graph.float_mode import C_LIBRARY
from nonlin.runtime.cpu.plan import (
    CLEARED,
    DONE,
    FIRST_STEP,
    FLAGGED,
    FLAGS,
    JOINED,
    JUMPS,
    KERNEL,
    NO_MEMORY,
    OFFSETS,
    OPERANDS,
    RANK,
    ROW_STRIDES,
    SCRATCH,
    SIZE,
    SOURCES,
    STEPS,
    STRIDES,
    TILE,
    TILE_COUNT,
    WORDS,
    WORKSPACE,
    record,
    table,
)
from nonlin.runtime.cpu.team import print_dispatch_step
from nonlin.targets.llvm.builder import Function, Word
from nonlin.targets.llvm.memory import WIDEST_VECTOR

ON_STACK = 8192  # bytes; a thread's whole stack may be 128 KiB


def _c_function(name: str) -> int:
    return int(ctypes.cast(getattr(C_LIBRARY, name), ctypes.c_void_p).value or 0)


def _borrow(function: Function, size: Word) -> tuple[Word, Word]:
    """Memory on a cache line, or zero if there is none; and what `_give_back` needs."""
    heap = function.variable(0)
    with function.when(size > ON_STACK):
        heap.set(function.call(_c_function("malloc"), size + 64))
    small = function.stack(function.choose(size > ON_STACK, 0, (size + 7) >> 3))
    return function.choose(size > ON_STACK, (heap.word + 63) & -64, small), heap.word


def _give_back(function: Function, heap: Word) -> None:
    with function.when(heap):
        function.call(_c_function("free"), heap)


def _print_run_tiles() -> Function:
    """`run_tiles(step, addresses, first, end)` calls the kernel on those tiles.

    If memory runs out, it sets the word after the addresses.
    """
    function = Function("run_tiles", 4)
    step, origins, first, end = function.arguments
    operands, rank = step[OPERANDS], step[RANK]
    innermost, record_bytes = record(step, rank - 1), 8 * (JUMPS + operands)
    addresses, extents = function.stack(operands + 1), function.stack(rank)
    addresses[operands], heap = _borrow(function, step[SCRATCH] * (innermost[TILE] + WIDEST_VECTOR))
    with function.when(addresses[operands] == 0):
        origins[operands] = NO_MEMORY
        function.give()
    tile = function.variable(first)
    with function.repeat() as leave_if:
        leave_if(tile.word >= end)
        with function.loop(0, operands) as operand:
            addresses[operand] = origins[operand]
        remaining, taken = function.variable(tile.word), function.variable(1)
        with function.loop(0, rank) as depth:
            dimension, index = innermost - depth * record_bytes, function.variable(0)
            with function.when(remaining.word):
                index.set(remaining.word % dimension[TILE_COUNT])
                remaining.set(remaining.word // dimension[TILE_COUNT])
                with function.loop(0, operands) as operand:
                    addresses[operand] = addresses[operand] + index.word * dimension[JUMPS + operand]
            is_joined = depth == step[JOINED]
            count = function.choose(is_joined, function.min(end - tile.word, dimension[TILE_COUNT] - index.word), 1)
            taken.set(function.max(taken.word, count))
            extents[depth] = function.min(count * dimension[TILE], dimension[SIZE] - index.word * dimension[TILE])
        function.call(step[KERNEL], addresses, table(step, ROW_STRIDES), table(step, STRIDES), extents[1], extents[0])
        tile.set(tile.word + taken.word)
    _give_back(function, heap)
    return function


def _print_run_step(dispatch_step: Function) -> Function:
    """`run_step(step, sources, openmp_threads)` finds the operands and runs all tiles. It gives DONE or NO_MEMORY."""
    function = Function("run_step", 3)
    step, sources, openmp_threads = function.arguments
    operands = step[OPERANDS]
    addresses, source_indices, offsets = function.stack(operands + 1), table(step, SOURCES), table(step, OFFSETS)
    with function.loop(0, operands) as operand:
        addresses[operand] = sources[source_indices[operand]] + offsets[operand]
    addresses[operands] = DONE
    function.call(dispatch_step, step, addresses, openmp_threads)
    function.give(addresses[operands])
    return function


def _print_run_steps(run_step: Function) -> Function:
    """`run_steps(plan, sources, openmp_threads)` gives DONE, FLAGGED or NO_MEMORY. It fills in source 0."""
    function = Function("run_steps", 3)
    plan, sources, openmp_threads = function.arguments
    workspace, heap = _borrow(function, plan[WORKSPACE])
    with function.when(workspace == 0):
        function.give(NO_MEMORY)
    with function.when(plan[CLEARED]):
        function.call(_c_function("memset"), workspace, 0, plan[CLEARED])
    sources[0], step, outcome = workspace, function.variable(plan + 8 * FIRST_STEP), function.variable(DONE)
    with function.loop(0, plan[STEPS]), function.when(outcome.word == DONE):
        outcome.set(function.call(run_step, step.word, sources, openmp_threads))
        step.set(step.word + 8 * step.word[WORDS])
    with function.loop(0, plan[FLAGS]) as index, function.when(workspace[index]):
        outcome.set(FLAGGED)
    _give_back(function, heap)
    function.give(outcome.word)
    return function


def print_executor(*, holds_gil: bool = True) -> list[Function]:
    """Print the functions that run a plan. The last is `run_steps`, which callers enter."""
    run_tiles = _print_run_tiles()
    dispatch_step = print_dispatch_step(run_tiles, holds_gil=holds_gil)
    run_step = _print_run_step(dispatch_step)
    return [run_tiles, dispatch_step, run_step, _print_run_steps(run_step)]
