"""Fit a plan for contiguous arrays to other sizes, so that a fast path needs no new plan for each new shape."""

from collections.abc import Sequence

from nonlin.runtime.cpu.plan import (
    COST,
    FIRST_STEP,
    HEADER,
    JUMPS,
    OPERANDS,
    ROW_STRIDES,
    SIZE,
    STEPS,
    STRIDES,
    TABLES,
    TILE,
    TILE_COUNT,
    TILES,
    WORDS,
    record,
    table,
)
from nonlin.targets.llvm.builder import Function, Word


def can_resize(plan: bytes, rows: int, length: int, item_sizes: Sequence[int]) -> bool:
    """Whether it is one step over such rows, in which each operand is contiguous or broadcast."""
    words, count = memoryview(plan).cast("q"), len(item_sizes)
    step = words[FIRST_STEP:]
    first_record, record_words = HEADER + TABLES * count, JUMPS + count
    sizes = list(step[first_record + SIZE :: record_words])
    if words[STEPS] != 1 or sizes != [rows, length]:
        return False
    row_strides, strides = (step[HEADER + count * which :][:count] for which in (ROW_STRIDES, STRIDES))
    return all(
        stride in (0, size) and (rows == 1 or row_stride in (0, stride * length or size))
        for size, row_stride, stride in zip(item_sizes, row_strides, strides, strict=True)
    )


def words_of_one_step(operands: int) -> int:
    """The length of a plan that has one step over two dimensions."""
    return FIRST_STEP + HEADER + 2 * JUMPS + (TABLES + 2) * operands


def resized_row_stride(function: Function, step: Word, operand: Word, length: Word) -> Word:
    """The bytes that an operand moves from one row of this length to the next."""
    row_stride, stride = table(step, ROW_STRIDES)[operand], table(step, STRIDES)[operand]
    return function.choose((row_stride != 0) & (stride != 0), stride * length, row_stride)


def resize(function: Function, plan: Word, copy: Word, rows: Word, length: Word) -> None:
    """Write a copy of a plan that passed `can_resize`, with other rows and another length."""
    with function.loop(0, FIRST_STEP + plan[FIRST_STEP + WORDS]) as index:
        copy[index] = plan[index]
    step = copy + 8 * FIRST_STEP
    outer, inner = record(step, 0), record(step, 1)
    growth = ((rows * length) << 8) // (outer[SIZE] * inner[SIZE])  # in 256ths
    step[COST] = (step[COST] * growth) >> 8
    for dimension, size in ((outer, rows), (inner, length)):
        is_whole = dimension[TILE_COUNT] == 1  # it stays so, as a row must
        dimension[SIZE], dimension[TILE] = size, function.choose(is_whole, size, dimension[TILE])
        with function.when(is_whole == 0):
            dimension[TILE_COUNT] = (size - 1) // dimension[TILE] + 1
    with function.loop(0, step[OPERANDS]) as index:
        table(step, ROW_STRIDES)[index] = row_stride = resized_row_stride(function, step, index, length)
        outer[JUMPS + index] = row_stride * outer[TILE]
    step[TILES] = outer[TILE_COUNT] * inner[TILE_COUNT]
