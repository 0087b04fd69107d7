"""Choose the kernels, grids and integer arguments for a layout. This needs no device.

Nothing is tuned at run time: a length picks one of a few tile shapes, and all other sizes are arguments.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nonlin.graph.primitive import Precision
from nonlin.graph.program import Program
from nonlin.graph.stages import needs_whole_rows
from nonlin.runtime.layout import Dimension, Layout, dimensions_of, merge
from nonlin.targets.triton.arithmetic import machine_of
from nonlin.targets.triton.printer import divided
from nonlin.targets.triton.variant import FORMATS, NUMBER, WARP, WIDEST_ACCESS, Access, Method, Variant, alignment

BLOCK_BYTES = 4096  # of each operand, in the smallest tile: two accesses for each of 128 threads
ON_CHIP = 32768  # the 32-bit values that a block can hold: half of a multiprocessor's registers
LOOP_WARPS = 8  # so that several blocks share a multiprocessor, and one loads while another reduces
FEW_ROWS = 384  # with a block for each, fewer rows than this would leave a large GPU partly idle
SPLIT_TILE = 4096  # the elements in each block of a row that is split
SEATS = 128  # the partial results of a row that a block merges
ACROSS_BYTES = 64  # of neighbouring rows in a tile, when accesses run from row to row
ACROSS_SEATS = 16
_SHORTEST_RAGGED = 64  # shorter rows would be mostly ends
_NEAR = 2**31 - 2**20  # offsets below this fit 32 bits, with room for the last tile to overhang


class Step(NamedTuple):
    """One launch."""

    variant: Variant
    blocks: int
    integers: dict[str, int]


class Plan(NamedTuple):
    steps: list[Step]
    workspace: int = 0  # in values of the working precision


def _cover(count: int, size: int) -> int:
    return -(-count // size)


def _power_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _warps(elements: int, precision: Precision) -> int:
    """16 registers of data for each thread, until that would leave room for only one block on a multiprocessor."""
    words = elements * precision.width // 32
    return max(4, min(words // (16 * WARP), 16), words // (32 * WARP))


class _Planner:
    def __init__(
        self, program: Program, precision: Precision, layout: Layout, addresses: Sequence[int], interpreted: bool
    ) -> None:
        self.program, self.precision, self.interpreted = program, precision, interpreted
        self.stages = divided(program, machine_of(precision, interpreted=interpreted)).stages
        self.formats, self.addresses = layout.formats, addresses
        self.outside, self.inside = dimensions_of(layout)
        self.item_size = max(FORMATS[layout.formats[self._lead() if program.spans_rows else -1]][1], 2)
        self.lanes = WIDEST_ACCESS // self.item_size
        reaches = [sum((n - 1) * step for n, step in zip(layout.shape, each, strict=True)) for each in layout.strides]
        self.far = max(math.prod(layout.shape), *reaches) >= _NEAR

    def _single(self) -> Dimension:
        """A dimension of size 1 whose strides are like those of a larger one, so that both share a kernel."""
        return Dimension(1, tuple(0 if format == NUMBER else WIDEST_ACCESS for format in self.formats))

    def _put_last(self, dimension: Dimension) -> None:
        self.outside = [*(other for other in self.outside if other is not dimension), dimension]

    def _longest_last(self, enough: int) -> None:
        if self.outside and self.outside[-1].size < enough:
            self._put_last(max(reversed(self.outside), key=lambda dimension: dimension.size))

    def _is_aligned(self, operand: int) -> bool:
        return self.addresses[operand] % alignment(self.formats[operand], self.lanes) == 0

    def _skews(self, lane: Dimension, operands: Sequence[int]) -> set[tuple[int, ...]]:
        """For each operand, how far each of the other dimensions moves it off the grid of wide accesses."""
        others = [dimension for dimension in (*self.outside, *self.inside) if dimension is not lane]
        return {tuple(dimension.strides[operand] % self.lanes for dimension in others) for operand in operands}

    def _width(self, lane: Dimension, *, may_be_ragged: bool) -> tuple[int, bool]:
        """The elements in an access along `lane`, and whether rows are then ragged."""
        dense = [operand for operand, stride in enumerate(lane.strides) if stride == 1]
        skews = self._skews(lane, dense)
        if len(skews) > 1 or not all(map(self._is_aligned, dense)) or not (dense or self._pairs(lane)):
            return 1, False
        if lane.size % self.lanes == 0 and not any(map(any, skews)):
            return self.lanes, False
        return (self.lanes, True) if may_be_ragged and dense else (1, False)

    def _pairs(self, lane: Dimension) -> list[int]:
        """The operands that interleave with the next one."""
        found: list[int] = []
        for even, format in enumerate(self.formats[:-1]):
            if (
                lane.strides[even] == 2
                and even - 1 not in found
                and even + 1 != len(self.program.inputs)
                and format == self.formats[even + 1]
                and self.addresses[even + 1] - self.addresses[even] == FORMATS[format][1]
                and all(strides[even] == strides[even + 1] for _, strides in (*self.outside, lane))
                and self._is_aligned(even)
                and not any(map(any, self._skews(lane, [even])))
            ):
                found.append(even)
        return [] if self.program.spans_rows else found

    def _variant(self, rows: int, columns: int, lanes: int, ragged: bool, *, across: bool = False) -> Variant:
        pairs = self._pairs(self.inside[-1]) if lanes > 1 and not ragged else []
        dimensions = [*self.outside, *self.inside]
        operands = tuple(
            Access(
                format,
                tuple(strides[operand] if strides[operand] in (0, 1) else None for _, strides in dimensions),
                "even" if operand in pairs else "odd" if operand - 1 in pairs else "",
            )
            for operand, format in enumerate(self.formats)
        )
        warps = _warps(rows * columns, self.precision)
        variant = Variant(self.precision, operands, len(self.outside), rows, columns, warps, lanes, ragged, across)
        return variant._replace(far=self.far, interpreted=self.interpreted)

    @property
    def length(self) -> int:
        return math.prod(dimension.size for dimension in self.inside)

    def _span(self, lanes: int, ragged: bool) -> int:
        """The columns that a row may cover, counting those before its start."""
        return self.length + (lanes - 1 if ragged else 0)

    def _step(self, variant: Variant, chunks: int, **integers: int) -> Step:
        sizes = [dimension.size for dimension in self.outside] or [1]
        integers |= {"length": self.length, "chunks": chunks, "all_rows": math.prod(sizes)}
        for index, (size, strides) in enumerate([*self.outside, *self.inside]):
            integers[f"size{index}"] = size
            integers |= {f"stride{operand}_{index}": stride for operand, stride in enumerate(strides)}
        row_blocks = math.prod(sizes[:-1]) * _cover(sizes[-1], variant.rows)
        return Step(variant, row_blocks * (1 if variant.method == "looped" else chunks), integers)

    def elementwise(self) -> Plan:
        elements = BLOCK_BYTES // self.item_size
        inner = self.outside.pop() if self.outside else Dimension(1, tuple(int(f != NUMBER) for f in self.formats))
        self.inside, columns = [inner], elements
        gathered = [operand for operand, stride in enumerate(inner.strides) if stride > 2]
        crossing = [other for other in self.outside if any(other.strides[operand] == 1 for operand in gathered)]
        if crossing:  # a square tile reads a transposed operand in whole sectors
            self._put_last(crossing[-1])
        if self.outside:
            if not crossing:
                self._longest_last(elements // inner.size)
            count = self.outside[-1].size
            areas = {
                width: _cover(inner.size, width) * _cover(count, elements // width)
                for width in ((32, 256, 4, elements) if crossing else (256, elements, 32, 4))
            }
            columns = next(width for width, area in areas.items() if area <= 1.125 * min(areas.values()))
        lanes, ragged = self._width(inner, may_be_ragged=columns >= _SHORTEST_RAGGED)
        if columns < lanes:
            lanes = 1
        variant = self._variant(elements // columns, columns, lanes, ragged)
        return Plan([self._step(variant, _cover(self._span(lanes, ragged), columns))])

    def _lead(self) -> int:
        """The operand whose layout matters most: the first with the most elements of its own."""
        dimensions = [*self.outside, *self.inside]
        tensors = [index for index, format in enumerate(self.formats) if format not in (NUMBER, "bool")]
        return max(tensors, key=lambda i: math.prod(n for n, strides in dimensions if strides[i]))

    def rows(self) -> Plan:
        lead = self._lead()
        if not needs_whole_rows(self.program):  # the order of the entries does not matter
            self.inside = merge(sorted(self.inside, key=lambda dimension: -dimension.strides[lead]))
        self.inside = self.inside or [self._single()]
        self.outside = self.outside or [self._single()]
        neighbours = [dimension for dimension in self.outside if dimension.strides[lead] == 1 and dimension.size > 4]
        if neighbours and self.inside[-1].strides[lead] != 1:
            self._put_last(neighbours[-1])
            return self._across()
        return self._along()

    def _capacity(self, *, is_plain: bool) -> int:
        """The elements that a block can keep between reductions without spilling registers."""
        inputs = zip(self.program.roles, self.inside[-1].strides, strict=False)
        streams = max(sum(role != "mask" and stride != 0 for role, stride in inputs), 1)
        is_lean = is_plain and self.precision.width == 32 and sum(map(len, self.stages)) <= 2
        return ON_CHIP * 32 // self.precision.width // _power_above(streams) // (1 if is_lean else 2)

    def _along(self) -> Plan:
        lanes, ragged = 1, False
        if len(self.inside) == 1:
            lanes, ragged = self._width(self.inside[0], may_be_ragged=self.length >= _SHORTEST_RAGGED)
        span, capacity = self._span(lanes, ragged), self._capacity(is_plain=lanes > 1 and not ragged)
        if span <= capacity:
            columns = max(_power_above(span), 4)
            rows = max(BLOCK_BYTES // self.item_size // columns, 1)
            self._longest_last(rows)
            return Plan([self._step(self._variant(rows, columns, lanes, ragged), 1)])
        columns = max(capacity, ON_CHIP // 2) // 4 if self.precision.width == 32 else SPLIT_TILE // 4
        chunks = _cover(span, columns)
        if math.prod(dimension.size for dimension in self.outside) >= FEW_ROWS and chunks <= SEATS:
            variant = self._variant(1, columns, lanes, ragged)._replace(method="looped", seats=SEATS, warps=LOOP_WARPS)
            return Plan([self._step(variant, chunks)])
        return self._split(self._variant(1, SPLIT_TILE, lanes, ragged)._replace(seats=SEATS), span)

    def _across(self) -> Plan:
        lane, columns = self.outside[-1], max(_power_above(self.length), 4)
        lanes, _ = self._width(lane, may_be_ragged=False)
        rows = ACROSS_BYTES // self.item_size
        if rows * columns <= self._capacity(is_plain=False):
            rows = max(rows, min(BLOCK_BYTES // self.item_size // columns, _power_above(lane.size)))
            return Plan([self._step(self._variant(rows, columns, lanes, False, across=True), 1)])
        variant = self._variant(rows, SPLIT_TILE // rows, lanes, False, across=True)
        return self._split(variant._replace(seats=ACROSS_SEATS), self.length)

    def _split(self, variant: Variant, span: int) -> Plan:
        """For each stage, a launch that reduces chunks, and more that fold the results until a block can seat them."""
        steps: list[Step] = []
        tables: dict[str, int] = {}
        chunks, all_rows = _cover(span, variant.columns), math.prod(dimension.size for dimension in self.outside)
        used = count = 0

        def add(method: Method, stage: int, chunks: int, **integers: int) -> None:
            steps.append(self._step(variant._replace(method=method, stage=stage), chunks, **tables, **integers))

        for number, stage in enumerate(self.stages):
            add("reduce", number, chunks, count=count, target=used)
            table, count = used, chunks
            used += len(stage) * all_rows * count
            while count > variant.seats:
                add("fold", number, _cover(count, variant.seats), count=count, source=table, target=used)
                table, count = used, _cover(count, variant.seats)
                used += len(stage) * all_rows * count
            tables[f"table{number}"] = table
        add("finish", 0, 1 if self.program.reduces else chunks, count=count)
        return Plan(steps, used)


def plan(
    program: Program, precision: Precision, layout: Layout, addresses: Sequence[int], *, interpreted: bool = False
) -> Plan:
    """The launches for a layout with no empty axis, whose strides count elements.

    It holds for any addresses with the same remainders by 16, and the same distances where those are under 16.
    """
    planner = _Planner(program, precision, layout, addresses, interpreted)
    return planner.rows() if program.spans_rows else planner.elementwise()
