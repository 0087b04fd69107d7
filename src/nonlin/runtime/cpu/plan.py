"""A plan: steps, each a kernel and the tiles that cover arrays of any rank. Python writes it; compiled code walks it.

It is an array of words: a header, and then the steps. A step has a header too; then four tables with a word for each
operand; and then a record for each dimension: its size, the size of a tile, the number of tiles, and the bytes that
each operand moves from one tile to the next. The last two dimensions are the kernel's rows and length.
"""

import ctypes
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from nonlin.graph.float_mode import C_LIBRARY
from nonlin.targets.llvm.builder import Function, Word

# The workspace begins with FLAGS words that the steps must leave at zero, and CLEARED bytes of it start at zero.
STEPS, WORKSPACE, CLEARED, FLAGS, FIRST_STEP = range(5)
# A thread claims BATCH tiles at once. COST is in ns. A tile needs SCRATCH bytes for each entry of one row.
# Neighbouring tiles along the dimension JOINED, counted from the last, may run in one call. It is −1 if none may.
KERNEL, OPERANDS, RANK, TILES, BATCH, COST, SCRATCH, JOINED, WORDS, HEADER = range(10)
SOURCES, OFFSETS, ROW_STRIDES, STRIDES, TABLES = range(5)  # source 0 is the workspace, and the rest are the caller's
SIZE, TILE, TILE_COUNT, JUMPS = range(4)
DONE, FLAGGED, NO_MEMORY = range(3)
ON_STACK = 8192  # bytes; a thread's whole stack may be 128 KiB
WIDEST_VECTOR = 16  # elements


class Buffer(NamedTuple):
    """The memory of one operand: which source it lies in, where it starts there, and how it is laid out."""

    format: str
    strides: tuple[int, ...]  # in bytes
    source: int
    offset: int = 0


class Tiled(NamedTuple):
    size: int
    tile: int

    @property
    def tiles(self) -> int:
        return -(-self.size // self.tile) if self.size else 1


def encode_step(
    kernel: int,
    dimensions: Sequence[Tiled],
    operands: Sequence[Buffer],
    jumps: Sequence[Sequence[int]],
    batch: int,
    cost: float,
    scratch: int,
    joined: int,
) -> list[int]:
    counts = [dimension.tiles for dimension in dimensions]
    words = [kernel, len(operands), len(dimensions), math.prod(counts), batch, int(cost), scratch, joined, 0]
    words += [x.source for x in operands] + [x.offset for x in operands]
    words += [x.strides[-2] for x in operands] + [x.strides[-1] for x in operands]
    for dimension, count, moves in zip(dimensions, counts, zip(*jumps, strict=True), strict=True):
        words += [*dimension, count, *moves]
    words[WORDS] = len(words)
    return words


def encode(steps: Sequence[Sequence[int]], workspace: int, cleared: int, flags: int) -> bytes:
    return array("q", [len(steps), workspace, cleared, flags, *(word for step in steps for word in step)]).tobytes()


def table(step: Word, which: int) -> Word:
    return step + 8 * (HEADER + step[OPERANDS] * which)


def record(step: Word, dimension: Word | int) -> Word:
    return table(step, TABLES) + 8 * (step[OPERANDS] + JUMPS) * dimension


def can_resize(plan: bytes, rows: int, length: int, item_sizes: Sequence[int]) -> bool:
    """Whether it is one step over such rows, in which each operand is packed or broadcast."""
    words, count = memoryview(plan).cast("q"), len(item_sizes)
    step = words[FIRST_STEP:]
    if words[STEPS] != 1 or list(step[HEADER + TABLES * count + SIZE :: JUMPS + count]) != [rows, length]:
        return False
    row_strides, strides = (step[HEADER + count * which :][:count] for which in (ROW_STRIDES, STRIDES))
    return all(
        stride in (0, size) and (rows == 1 or row_stride in (0, stride * length or size))
        for size, row_stride, stride in zip(item_sizes, row_strides, strides, strict=True)
    )


def words_of_one_step(operands: int) -> int:
    return FIRST_STEP + HEADER + 2 * JUMPS + (TABLES + 2) * operands


def resized_row_stride(function: Function, step: Word, operand: Word, length: Word) -> Word:
    """From one row of this length to the next."""
    row_stride, stride = table(step, ROW_STRIDES)[operand], table(step, STRIDES)[operand]
    return function.choose((row_stride != 0) & (stride != 0), stride * length, row_stride)


def resize(function: Function, plan: Word, copy: Word, rows: Word, length: Word) -> None:
    """Write a copy of a plan that may stretch, with other rows and another length."""
    with function.loop(0, FIRST_STEP + plan[FIRST_STEP + WORDS]) as index:
        copy[index] = plan[index]
    step = copy + 8 * FIRST_STEP
    outer, inner = record(step, 0), record(step, 1)
    step[COST] = (step[COST] * (((rows * length) << 8) // (outer[SIZE] * inner[SIZE]))) >> 8
    for dimension, size in ((outer, rows), (inner, length)):
        is_whole = dimension[TILE_COUNT] == 1  # it stays so, as a row must
        dimension[SIZE], dimension[TILE] = size, function.choose(is_whole, size, dimension[TILE])
        with function.when(is_whole == 0):
            dimension[TILE_COUNT] = (size - 1) // dimension[TILE] + 1
    with function.loop(0, step[OPERANDS]) as index:
        table(step, ROW_STRIDES)[index] = row_stride = resized_row_stride(function, step, index, length)
        outer[JUMPS + index] = row_stride * outer[TILE]
    step[TILES] = outer[TILE_COUNT] * inner[TILE_COUNT]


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


def print_run_tiles() -> Function:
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


def print_run_steps(run_step: Function) -> Function:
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


def print_run_step(run_plan: Function) -> Function:
    function = Function("run_step", 3)
    step, sources, openmp_threads = function.arguments
    operands = step[OPERANDS]
    addresses, picks, offsets = function.stack(operands + 1), table(step, SOURCES), table(step, OFFSETS)
    with function.loop(0, operands) as operand:
        addresses[operand] = sources[picks[operand]] + offsets[operand]
    addresses[operands] = DONE
    function.call(run_plan, step, addresses, openmp_threads)
    function.give(addresses[operands])
    return function
