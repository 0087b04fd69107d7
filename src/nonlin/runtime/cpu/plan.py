"""The format of a plan, which planner.py writes and executor.py walks.

A plan is a list of steps. Each step is a kernel, and the tiles that cover arrays of any rank.

It is stored as an array of words: a header, and then the steps. A step has a header too; then four tables with a word
for each operand; and then a record for each dimension: its size, the size of a tile, the number of tiles, and the bytes
that each operand moves from one tile to the next. The last two dimensions are the kernel's rows and length.
"""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from nonlin.targets.llvm.builder import Word

# The workspace begins with FLAGS words that the steps must leave at zero, and CLEARED bytes of it start at zero.
STEPS, WORKSPACE, CLEARED, FLAGS, FIRST_STEP = range(5)
# A thread claims BATCH tiles at once. COST is in ns. A tile needs SCRATCH bytes for each entry of one row.
# Neighbouring tiles along the dimension JOINED, counted from the last, may run in one call. It is −1 if none may.
KERNEL, OPERANDS, RANK, TILES, BATCH, COST, SCRATCH, JOINED, WORDS, HEADER = range(10)
SOURCES, OFFSETS, ROW_STRIDES, STRIDES, TABLES = range(5)  # source 0 is the workspace, and the rest are the caller's
SIZE, TILE, TILE_COUNT, JUMPS = range(4)
DONE, FLAGGED, NO_MEMORY = range(3)  # how a run ends; FLAGGED is a plan of checks of which one failed


class Buffer(NamedTuple):
    """The memory of one operand: which source it lies in, where it starts there, and how it is laid out."""

    format: str
    strides: tuple[int, ...]  # in bytes
    source: int
    offset: int = 0


class Tiled(NamedTuple):
    """A dimension, and the size of a tile along it."""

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
    """In generated code, the address of one of a step's four tables."""
    return step + 8 * (HEADER + step[OPERANDS] * which)


def record(step: Word, dimension: Word | int) -> Word:
    """In generated code, the address of the record of one of a step's dimensions."""
    return table(step, TABLES) + 8 * (step[OPERANDS] + JUMPS) * dimension
