"""The shapes of tiles. They follow trial kernels that were timed on an H100, and nothing is tuned at run time."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from nonlin.targets.triton.variant import WARP

_MANY_REDUCTIONS = 6


@dataclass(frozen=True, eq=False)
class DeviceLimits:
    """A GPU, and the limits that plans for it keep to."""

    multiprocessors: int = 132
    shared_bytes: int = 227 * 1024  # for one block
    is_hopper: bool = True
    block_bytes: int = 4096  # of each operand, in the smallest tile: two accesses for each of 128 threads
    register_values: int = 32768  # the 32-bit values that a block can hold: half of a multiprocessor's registers
    chunk: int = 8192  # the entries of a long row that one block takes
    partial_slots: int = 128  # the partial results of a row that a block merges
    few_blocks: int = 1024  # with fewer, the second reading of a long row comes from the cache
    max_polls: int = 2000  # the times that a block polls for the others of its row, about 1 µs apart
    grid_stride_warps: int = 16  # the warps on each multiprocessor, when blocks have a grid-stride loop
    min_rows_per_block: int = 8  # in such a loop; it bounds the workspace of a sum by a share of the input
    min_ragged_length: int = 2048  # shorter rows would be mostly ends
    pipeline_stages: int = 3  # the tiles that such a loop has on their way from memory


class Workload(NamedTuple):
    """What a program asks of a block."""

    item_size: int  # in memory
    registers_per_entry: int  # the registers that one entry takes between reductions
    is_light: bool  # its rows are aligned, and it has at most two reductions, as softmax does
    has_grid_stride_loop: bool
    searches: bool
    is_half_to_half: bool  # it turns one 16-bit row into another
    reductions: int


class TileShape(NamedTuple):
    rows: int
    columns: int
    warps: int
    pieces: int = 1
    registers: int | None = None  # a limit, which is raised if the kernel would spill

    @property
    def width(self) -> int:
        return self.pieces * self.columns


def ceil_div(count: int, size: int) -> int:
    return (count + (size - 1)) // size


def next_power_of_two(count: int) -> int:
    power = 1
    while power < count:
        power *= 2
    return power


def _previous_power_of_two(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)


def _piece_count(span: int, columns: int) -> int:
    """Like `ceil_div`, but a symbolic span gives a plain integer, and a guard."""
    return next(pieces for pieces in itertools.count(1) if span <= pieces * columns)


def _piece_width(span: int, columns: int) -> int:
    """Triton's tiles are powers of two, and a single one might be half empty. So a row takes up to five pieces."""
    while span > 5 * columns:
        columns *= 2
    return columns


def _entries_per_thread(workload: Workload) -> int:
    """Return the entries for one thread. It may get up to a quarter more."""
    if workload.has_grid_stride_loop:  # each sum in float64 costs a thread as much as several entries do
        return 16 if workload.reductions > 1 and workload.item_size == 4 and workload.registers_per_entry <= 2 else 8
    return max(32 // workload.registers_per_entry, 8)


def first_good_width(widths: list[int], elements: int, rows: int, columns: int) -> int:
    """Return the first width whose tiles of that many elements cover a matrix in at most 9/8 of the fewest."""
    counts = {width: ceil_div(columns, width) * ceil_div(rows, elements // width) for width in widths}
    return next(width for width, count in counts.items() if all(8 * count <= 9 * other for other in counts.values()))


def capacity(limits: DeviceLimits, workload: Workload) -> int:
    """Return the entries that a block can keep between reductions without spilling registers."""
    return (
        limits.register_values
        // workload.registers_per_entry
        // (1 if workload.is_light and not workload.has_grid_stride_loop else 2)
    )


def _one_piece(limits: DeviceLimits, workload: Workload, columns: int) -> TileShape:
    """Return a tile of one piece. Each thread has 16 entries, until only one block would fit on a multiprocessor."""
    rows = max(limits.block_bytes // workload.item_size // columns, 1)
    words = rows * columns * workload.registers_per_entry
    return TileShape(rows, columns, max(4, min(words // (16 * WARP), 16), words // (32 * WARP)))


def along(limits: DeviceLimits, workload: Workload, span: int, vector_width: int) -> TileShape:
    """Return the tile for rows that fit in registers. The fewer threads share a row, the less passes between them."""
    is_simple = workload.is_light or (workload.searches and vector_width > 1 and span <= WARP * vector_width)
    if is_simple and 4 * span > 3 * next_power_of_two(span):
        return _one_piece(limits, workload, next_power_of_two(span))
    values = _entries_per_thread(workload)
    fewest = min(max(16 // workload.item_size // vector_width, 2), next_power_of_two(ceil_div(span, vector_width)))
    # With 32 warps a thread has 64 registers: too few for two inputs, several reductions and the sums over rows.
    needs_registers = workload.has_grid_stride_loop and workload.reductions > 1 and workload.registers_per_entry > 1
    most = WARP * (16 if needs_registers else 32)
    threads = min(max(next_power_of_two(ceil_div(4 * span, 5 * values)), fewest), most)
    columns = _piece_width(span, threads * vector_width)
    pieces, threads = _piece_count(span, columns), max(threads, min(columns // vector_width, WARP))
    warps = 4 if columns <= WARP * vector_width else threads // WARP  # Triton spreads warps along a row first
    repeats = _previous_power_of_two(values * threads // (pieces * columns))
    return TileShape(repeats * warps * WARP // threads, columns, warps, pieces)


def across(limits: DeviceLimits, workload: Workload, length: int, count: int) -> TileShape | None:
    """Return the tile for `count` rows that are neighbours in memory, or None if they do not fit in registers."""
    if length > capacity(limits, workload) * workload.item_size // 32:
        return None
    columns, values = _piece_width(length, 4), max(64 // workload.registers_per_entry, 16)
    width = _piece_count(length, columns) * columns
    rows = max(_previous_power_of_two(WARP * values // width), 64 // workload.item_size)
    rows = min(rows, _previous_power_of_two(capacity(limits, workload) // width))
    while rows >= 2 * count and rows * workload.item_size > 32:
        rows //= 2
    return TileShape(rows, columns, min(next_power_of_two(ceil_div(rows * width, WARP * values)), 32), width // columns)


def chunk_along(limits: DeviceLimits, workload: Workload, *, is_few: bool) -> TileShape:
    """Return the tile for one chunk of a long row."""
    if is_few or workload.searches:
        return TileShape(1, limits.chunk // 2, 4 if workload.searches else 8)
    # Blocks stand idle while they exchange, so four must fit on a multiprocessor; five, if each brings only 16 KiB.
    width = limits.chunk // min(workload.registers_per_entry, 4)
    if workload.reductions > _MANY_REDUCTIONS:  # their terms take as many registers as a second input would
        width = min(width, limits.chunk // 2)
    # In one piece, Triton 3.6 would compute all of a thread's terms before it added any, and spill them.
    columns = min(width, 16 * 4 * WARP)
    return TileShape(1, columns, 4, width // columns, registers=96 if workload.is_half_to_half else 128)


def grid_stride_chunk(limits: DeviceLimits) -> TileShape:
    """Return the tile for the same chunk of many long rows, which a block takes in turn."""
    return TileShape(1, limits.chunk // 4, 4)


def chunk_across(limits: DeviceLimits, workload: Workload) -> TileShape:
    """Return the tile for one chunk of long rows that are neighbours in memory."""
    rows = 64 // workload.item_size
    return TileShape(rows, max(limits.chunk // min(workload.registers_per_entry, 4) // rows, 4), 4)
