"""A plan: a kernel, and the tiles that cover arrays of any rank. Python writes it, and compiled code walks it.

It is an array of words. After the header, each dimension has a record: its size, the size of a tile, the number of
tiles, and each operand's stride. The last two dimensions are the kernel's rows and length.
"""

import math
from array import array
from collections.abc import Sequence

from nonlin.runtime.layout import Dimension
from nonlin.targets.llvm.builder import Function

KERNEL, OPERANDS, RANK, TILES, BATCH, COST, HEADER = range(7)  # a thread claims BATCH tiles at once; COST is in ns
SIZE, TILE, TILE_COUNT, STRIDES = range(4)


def encode(kernel: int, dimensions: Sequence[Dimension], tile: tuple[int, int], batch: int, cost: int) -> bytes:
    extents = [1] * (len(dimensions) - 2) + list(tile)
    counts = [-(-dimension.size // extent) for dimension, extent in zip(dimensions, extents, strict=True)]
    words = [kernel, len(dimensions[0].strides), len(dimensions), math.prod(counts), batch, cost]
    for dimension, extent, count in zip(dimensions, extents, counts, strict=True):
        words += [dimension.size, extent, count, *dimension.strides]
    return array("q", words).tobytes()


def print_run_tiles() -> Function:
    """`run_tiles(plan, addresses, first, end)` calls the kernel on those tiles."""
    function = Function("run_tiles", 4)
    plan, origins, first, end = function.arguments
    operands, rank = plan[OPERANDS], plan[RANK]
    record_bytes = 8 * (STRIDES + operands)
    innermost = plan + 8 * HEADER + (rank - 1) * record_bytes
    addresses, extents = function.stack(operands), function.stack(rank)
    with function.loop(first, end) as tile:
        with function.loop(0, operands) as operand:
            addresses[operand] = origins[operand]
        remaining = function.variable(tile)
        with function.loop(0, rank) as depth:
            record = innermost - depth * record_bytes
            start = remaining.word % record[TILE_COUNT] * record[TILE]
            remaining.set(remaining.word // record[TILE_COUNT])
            extents[depth] = function.min(record[TILE], record[SIZE] - start)
            with function.loop(0, operands) as operand:
                addresses[operand] = addresses[operand] + start * record[STRIDES + operand]
        strides = innermost + 8 * STRIDES
        function.call(plan[KERNEL], addresses, strides - record_bytes, strides, extents[1], extents[0])
    return function
