"""The shapes of tiles. They follow trial kernels that were timed on an H100, and nothing is tuned at run time."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from nonlin.targets.triton.variant import WARP


@dataclass(frozen=True, eq=False)
class Chip:
    """A GPU, and the limits that plans for it keep to."""

    processors: int = 132
    shared_bytes: int = 227 * 1024  # for one block
    is_hopper: bool = True
    block_bytes: int = 4096  # of each operand, in the smallest tile: two accesses for each of 128 threads
    on_chip: int = 32768  # the 32-bit values that a block can hold: half of a multiprocessor's registers
    chunk: int = 8192  # the entries of a long row that one block takes
    seats: int = 128  # the partial results of a row that a block merges
    few_blocks: int = 1024  # with fewer, the second reading of a long row comes from the cache
    patience: int = 2000  # the times that a block looks for the others of its row, about 1 µs apart
    walkers: int = 16  # the warps on each multiprocessor, when blocks walk
    shortest_walk: int = 8  # in rows; it bounds the workspace of a sum by a share of the input
    shortest_ragged: int = 2048  # shorter rows would be mostly ends
    stages: int = 3  # the tiles that a walking block has on their way from memory


class Demand(NamedTuple):
    """What a program asks of a block."""

    item_size: int  # in memory
    words: int  # the registers that one entry takes between reductions
    is_lean: bool  # it has one wide input, and as little to do as softmax
    walks: bool
    searches: bool
    is_light: bool  # it turns one 16-bit row into another
    reductions: int


class Shape(NamedTuple):
    rows: int
    columns: int
    warps: int
    pieces: int = 1
    registers: int | None = None  # a limit, which is raised if the kernel would spill

    @property
    def width(self) -> int:
        return self.pieces * self.columns


def cover(count: int, size: int) -> int:
    return (count + (size - 1)) // size


def power_above(count: int) -> int:
    power = 1
    while power < count:
        power *= 2
    return power


def _power_below(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)


def _count(span: int, columns: int) -> int:
    """`cover`, as a plain integer."""
    return next(pieces for pieces in itertools.count(1) if span <= pieces * columns)


def _widened(span: int, columns: int) -> int:
    """Triton's tiles are powers of two, and a single one might be half empty. So a row takes up to five pieces."""
    while span > 5 * columns:
        columns *= 2
    return columns


def _values(demand: Demand) -> int:
    """The entries for one thread, or up to a quarter more."""
    if demand.walks:  # each sum in float64 costs a thread as much as several entries do
        return 16 if demand.reductions > 1 and demand.item_size == 4 and demand.words <= 2 else 8
    return max(32 // demand.words, 8)


def capacity(chip: Chip, demand: Demand) -> int:
    """The entries that a block can keep between reductions without spilling registers."""
    return chip.on_chip // demand.words // (1 if demand.is_lean and not demand.walks else 2)


def _single(chip: Chip, demand: Demand, columns: int) -> Shape:
    """One piece, and 16 entries for each thread until only one block would fit. So softmax runs as fast as a copy."""
    rows = max(chip.block_bytes // demand.item_size // columns, 1)
    words = rows * columns * demand.words
    return Shape(rows, columns, max(4, min(words // (16 * WARP), 16), words // (32 * WARP)))


def along(chip: Chip, demand: Demand, span: int, lanes: int) -> Shape:
    """For rows that fit on chip. The fewer threads share a row, the less passes between them."""
    is_simple = demand.is_lean or (demand.searches and lanes > 1 and span <= WARP * lanes)
    if is_simple and 4 * span > 3 * power_above(span):
        return _single(chip, demand, power_above(span))
    values, fewest = _values(demand), min(max(16 // demand.item_size // lanes, 2), power_above(cover(span, lanes)))
    threads = min(max(power_above(cover(4 * span, 5 * values)), fewest), WARP * 32)
    columns = _widened(span, threads * lanes)
    pieces, threads = _count(span, columns), max(threads, min(columns // lanes, WARP))
    warps = 4 if columns <= WARP * lanes else threads // WARP  # Triton spreads warps along a row first
    repeats = _power_below(values * threads // (pieces * columns))
    return Shape(repeats * warps * WARP // threads, columns, warps, pieces)


def across(chip: Chip, demand: Demand, length: int, count: int) -> Shape | None:
    """For `count` neighbouring rows, if they fit on chip."""
    if length > capacity(chip, demand) * demand.item_size // 32:
        return None
    columns, values = _widened(length, 4), max(64 // demand.words, 16)
    width = _count(length, columns) * columns
    rows = max(_power_below(WARP * values // width), 64 // demand.item_size)
    rows = min(rows, _power_below(capacity(chip, demand) // width))
    while rows >= 2 * count and rows * demand.item_size > 32:
        rows //= 2
    return Shape(rows, columns, min(power_above(cover(rows * width, WARP * values)), 32), width // columns)


def chunk_along(chip: Chip, demand: Demand, *, is_few: bool) -> Shape:
    """For one chunk of a long row."""
    if is_few or demand.searches:
        return Shape(1, chip.chunk // 2, 4 if demand.searches else 8)
    # Blocks stand idle while they meet, so four must fit on a multiprocessor; five, if each brings only 16 KiB.
    width = chip.chunk // min(demand.words, 4)
    # In one piece, Triton 3.6 would compute all of a thread's terms before it added any, and spill them.
    columns = min(width, 16 * 4 * WARP)
    return Shape(1, columns, 4, width // columns, registers=96 if demand.is_light else 128)


def chunk_of_walk(chip: Chip) -> Shape:
    """For the same chunk of many long rows, which a block takes in turn."""
    return Shape(1, chip.chunk // 4, 4)


def chunk_across(chip: Chip, demand: Demand) -> Shape:
    rows = 64 // demand.item_size
    return Shape(rows, max(chip.chunk // min(demand.words, 4) // rows, 4), 4)
