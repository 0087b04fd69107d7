"""Pick the kernel variant that suits some strides, and cut its work into tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nonlin.graph.ops import row_sum
from nonlin.graph.primitive import Precision
from nonlin.graph.program import Program
from nonlin.graph.schedule import Loop
from nonlin.runtime.cpu.jit import instruction_set
from nonlin.runtime.cpu.kernels import Compiled, compiled
from nonlin.runtime.cpu.plan import Tiled
from nonlin.runtime.cpu.threads import FEWEST_TILES, settings
from nonlin.runtime.layout import Dimension
from nonlin.targets.llvm.formats import item_size
from nonlin.targets.llvm.kernel import BLOCK, Stash, Variant, rows_at_once, scheduled
from nonlin.targets.llvm.memory import KNOWN_STEPS, Access
from nonlin.targets.llvm.pieces import partitioned, scratch_values

_LONGEST_ACROSS = 6  # entries; contiguous rows this short are quicker with one in each lane
_FEWEST_GROUPED, _FEWEST_BATCHED = 3, 32  # the rows that pay for one group, and for a batch of several
_BATCH_BYTES = 40 << 10  # that the passes over a batch of rows touch, so that they stay in the first-level cache
_LONGEST_HEAVY_GROUP = 280  # entries, for a large program; and for a search, which goes on until its last row is done
_TILE_MULTIPLE = 64
_LONGEST_TILE = 25_000  # ns; a thread that loses its core holds up the call by no more than its tile
_BEYOND_CACHE = 36 << 20  # bytes that a call reads and writes
_SHORTEST_STREAM = 1536  # elements; the ends of a row share their cache lines with ordinary stores
_CACHED_SCRATCH, _LARGEST_SCRATCH = 1 << 17, 1 << 23  # bytes
_SUMMING_TILES = 16  # fixed, since the bits of a sum must not depend on the thread count
_LONGEST_SUM = 256  # the plain additions into one element of a tile's partial sums


class Tiling(NamedTuple):
    """A kernel and its tiles. The last two dimensions are the kernel's rows and length."""

    kernel: Compiled
    accesses: tuple[Access, ...]
    dimensions: list[Dimension]
    tile: tuple[int, int]
    elements: int  # that a thread should claim at once
    lane_axis: int  # the dimension along which lanes run
    scratch: int = 0  # bytes for each entry of a row

    @property
    def tiled(self) -> list[Tiled]:
        extents = [1] * (len(self.dimensions) - 2) + list(self.tile)
        return [Tiled(size, extent) for (size, _), extent in zip(self.dimensions, extents, strict=True)]

    @property
    def joined(self) -> int:
        """The dimension, counted from the last, along which one call may cover several tiles; or −1.

        A call costs some 40 ns. But each tile has partial sums of its own, and blocks of several rows suit the cache.
        """
        rows, length = self.tiled[-2:]
        if any(access.summed for access in self.accesses):
            return -1
        if length.tiles == 1:
            return 1
        return 0 if rows.tile == 1 and not self.scratch else -1


def _gathers(accesses: Sequence[Access]) -> int:
    return len([access for access in accesses if access.step is None])


def _round_up(count: int, multiple: int = _TILE_MULTIPLE) -> int:
    return -(-count // multiple) * multiple


def _put_longest_last(dimensions: list[Dimension]) -> None:
    dimensions.append(dimensions.pop(max(range(len(dimensions)), key=lambda index: dimensions[index].size)))


class Tiler:
    """Tiles one step. `summed` lists the broadcast outputs, for which each tile has partial sums of its own."""

    def __init__(
        self, program: Program, precision: Precision, formats: Sequence[str], summed: Sequence[int], total: int
    ) -> None:
        self.program, self.precision, self.formats, self.summed, self.total = program, precision, formats, summed, total
        self.isa, self.first_output = instruction_set(), len(program.inputs)
        self.lanes, self.machine = self.isa.lanes(precision), self.isa.machine(precision)

    def _accesses(self, lanes_run_along: Dimension) -> list[Access]:
        accesses = []
        for index, (format, stride) in enumerate(zip(self.formats, lanes_run_along.strides, strict=True)):
            step, remainder = divmod(stride, item_size(format))
            known = KNOWN_STEPS if index < self.first_output else (0, 1)
            if index in self.summed:
                accesses.append(Access(f"float{self.precision.width}", int(stride != 0), summed=True))
            else:
                accesses.append(Access(format, step if step in known and not remainder else None))
        return accesses

    def _is_beyond_cache(self, accesses: Sequence[Access], inner: Dimension) -> bool:
        moved = self.total * sum(item_size(x.format) for x in accesses if x.step != 0 and not x.summed)
        return inner.size >= _SHORTEST_STREAM and moved >= _BEYOND_CACHE

    def _elements(self, kernel: Compiled) -> int:
        """The elements in a tile. A long job needs tiles for balance, and a short one a few for each thread."""
        fewest = _SUMMING_TILES if self.summed else settings[FEWEST_TILES]
        return max(int(min(_LONGEST_TILE, max(self.total * kernel.cost / fewest, 800)) / kernel.cost), 1)

    def _summed_rows(self, wanted: int, inner: Dimension, rows: int) -> int:
        """The rows in a tile: enough that its column sums take at most a sixteenth of the operands' memory."""
        columns = sum(inner.strides[index] != 0 for index in self.summed) * self.precision.width // 8
        fewest = 8 * columns // item_size(self.formats[0])
        return min(max(wanted, fewest, min(8 * fewest, -(-rows // _SUMMING_TILES))), _LONGEST_SUM)

    def elementwise(self, dimensions: list[Dimension]) -> Tiling:
        if len(dimensions) > 1 and dimensions[-1].size < self.lanes:
            _put_longest_last(dimensions)
        *outer, inner = dimensions or [Dimension(1, tuple(map(item_size, self.formats)))]
        accesses = self._accesses(inner)
        # An operand that is transposed against the output is read in blocks, so that each cache line is used in full.
        crossing = [dimension for dimension in outer if _gathers(accesses) and _is_nearer(dimension, inner, accesses)]
        summing = sorted(each for each in outer if any(each.strides[index] == 0 for index in self.summed))
        rows = (summing or crossing or outer or [Dimension(1, inner.strides)])[-1]
        bypasses_cache = self._is_beyond_cache(accesses, inner) and not crossing
        variant = Variant(self.isa, self.precision, tuple(accesses), bypasses_cache=bypasses_cache)
        program = self._with_sums(accesses)
        kernel = compiled(program, variant)
        elements = self._elements(kernel)
        length = min(inner.size, _TILE_MULTIPLE if crossing else _round_up(elements))
        height = max(elements // length, 1)
        if summing:
            height = self._summed_rows(height, inner, rows.size)
            length = min(length, _round_up(max(elements // height, 1024)))
        outer = [dimension for dimension in outer if dimension is not rows]
        tile, scratch = (min(rows.size, height), length), self._scratch_of_pieces(program)
        return Tiling(kernel, variant.operands, [*outer, rows, inner], tile, elements, len(outer) + 1, scratch)

    def _with_sums(self, accesses: Sequence[Access]) -> Program:
        """The program, with a reduction for each output that is summed along the lanes, so that registers hold it."""
        program, flags = self.program, tuple([x.summed and x.step == 0 for x in accesses[self.first_output :]])

        def build() -> Program:
            outputs = [row_sum(y) if flag else y for y, flag in zip(program.outputs, flags, strict=True)]
            return Program(program.name, program.inputs, outputs, short=program.short, per_row=flags)

        return program.cached(("with sums", flags), build) if any(flags) else program

    def _scratch_of_pieces(self, program: Program) -> int:
        """The scratch bytes for each entry if the program is cut into pieces, and otherwise zero."""
        parts = partitioned(program, self.machine)
        return 0 if parts is None else scratch_values(parts) * self.precision.width // 8

    def _stash(self, accesses: Sequence[Access], entries: int) -> tuple[Stash, int]:
        """Where values are stashed, and the scratch bytes for each entry."""
        if size := self._scratch_of_pieces(self.program):
            return "scratch", size
        schedules = [scheduled(self.program, machine) for machine in self.isa.machines(self.precision)]
        size = max(len(schedule.stash) for schedule in schedules) * self.precision.width // 8
        outputs = [access._replace(rows="strided") for access in accesses[self.first_output :]]
        fits_output = outputs == [Access(f"float{self.precision.width}", 1)]
        if size * entries > _CACHED_SCRATCH and fits_output and all(x.can_stash_in_output for x in schedules):
            return "output", 0
        return ("scratch", size) if 0 < size * entries <= _LARGEST_SCRATCH else ("nowhere", 0)

    def _prefers_across(self, count: int, length: int, *, gathers_less: bool) -> bool:
        if scratch := self._scratch_of_pieces(self.program):
            has_room = scratch * length * BLOCK * self.lanes <= _LARGEST_SCRATCH
            return count >= self.lanes and has_room and (gathers_less or length < self.lanes)
        return count >= self.lanes and (gathers_less or length <= _LONGEST_ACROSS)

    def _batch_size(self, rows: Dimension, row: Dimension) -> int:
        """The rows that go through each pass together. It is a power of four, so that few variants are compiled."""
        if rows.size < _FEWEST_GROUPED:
            return 1
        if self._scratch_of_pieces(self.program):
            return BLOCK if row.size <= _LONGEST_HEAVY_GROUP else 1
        schedule = scheduled(self.program, self.machine)
        if row.size > _LONGEST_HEAVY_GROUP and any(isinstance(step, Loop) for step in schedule.steps):
            return 1
        operands = zip(self.formats, rows.strides, row.strides, strict=True)
        streamed = sum(item_size(format) for format, down, along in operands if down and along)
        stashed = len(schedule.stash) * self.precision.width // 8
        most = BLOCK if rows.size < _FEWEST_BATCHED else BLOCK * self.lanes
        fitting = _BATCH_BYTES // max(row.size * (streamed + stashed), 1)
        return next((size for size in (64, 16, 4) if size <= min(fitting, most)), 1)

    def _row_variant(self, rows: Dimension, row: Dimension) -> Variant:
        """The fastest way to walk these rows. All give the same bits."""
        along, sideways = self._accesses(row), self._accesses(rows)
        # One access for each row costs the same either way.
        varies = [*(x.per_element for x in self.program.inputs), *(not flag for flag in self.program.per_row)]
        gathers = [_gathers([x for x, flag in zip(way, varies, strict=True) if flag]) for way in (along, sideways)]
        if self._prefers_across(rows.size, row.size, gathers_less=gathers[1] < gathers[0]):
            return Variant(self.isa, self.precision, tuple(sideways), "across")
        size = self._batch_size(rows, row)
        for index, (down, stride) in enumerate(zip(rows.strides, row.strides, strict=True)):
            if stride and not down:
                along[index] = along[index]._replace(rows="shared")
            elif stride and down == stride * row.size and size > 1 and not along[index].summed:
                along[index] = along[index]._replace(rows="dense")
        if size == 1:
            return Variant(self.isa, self.precision, tuple(along), "along")
        return Variant(self.isa, self.precision, tuple(along), "grouped", groups=size // BLOCK)

    def rows(self, dimensions: list[Dimension], row: Dimension) -> Tiling:
        dimensions = dimensions or [Dimension(1, row.strides)]
        if dimensions[-1].size < self.lanes:
            _put_longest_last(dimensions)
        count, variant = dimensions[-1].size, self._row_variant(dimensions[-1], row)
        accesses, traversal, at_once = variant.operands, variant.traversal, rows_at_once(variant)
        stash, scratch = self._stash(accesses, row.size * at_once)
        is_aligned = dimensions[-1].strides[self.first_output] % 16 == 0
        streams = traversal == "along" and stash != "output" and is_aligned and self._is_beyond_cache(accesses, row)
        kernel = compiled(self.program, variant._replace(stash=stash, bypasses_cache=streams))
        elements, length = self._elements(kernel), max(row.size, 1)
        height = max(elements // length, 1)
        if any(dimensions[-1].strides[index] == 0 for index in self.summed):
            group = at_once if traversal == "across" else 1
            height = self._summed_rows(math.ceil(height / group), row, count // group) * group
        # A short job keeps its small tiles, for balance, though they leave a batch partly empty.
        multiple = at_once if height > at_once else at_once // variant.groups
        tile = min(count, _round_up(height, multiple)), length
        lane_axis = len(dimensions) - 1 if traversal == "across" else len(dimensions)
        return Tiling(kernel, accesses, [*dimensions, row], tile, elements, lane_axis, scratch * at_once)


def _is_nearer(candidate: Dimension, inner: Dimension, accesses: Sequence[Access]) -> bool:
    """Whether a gathered operand stays in a cache line along `candidate`, but leaves it along `inner`."""
    strides = zip(candidate.strides, inner.strides, accesses, strict=True)
    return any(access.step is None and 0 < abs(near) < 64 <= abs(far) for near, far, access in strides)
