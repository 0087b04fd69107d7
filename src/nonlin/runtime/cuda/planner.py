"""Choose the kernels, grids and integer arguments for a layout. This needs no device.

Sizes, strides and addresses may be `symbols`, so they are only compared and used in arithmetic.
"""

import math
from collections.abc import Sequence
from typing import Any

from nonlin.graph.program import Program
from nonlin.graph.stages import needs_whole_rows
from nonlin.runtime.call import FLOATS, OutputSpec
from nonlin.runtime.cuda import tiling
from nonlin.runtime.cuda.operands import Operands
from nonlin.runtime.cuda.plans import Place, Plan, Step
from nonlin.runtime.cuda.sums import Sums, Total
from nonlin.runtime.cuda.tiling import Chip, Demand, Shape, cover, power_above
from nonlin.runtime.layout import Layout
from nonlin.targets.emitter import NUMBER
from nonlin.targets.triton.arithmetic import machine_of
from nonlin.targets.triton.steps import steps_of
from nonlin.targets.triton.variant import FORMATS, WARP, WIDEST_ACCESS, Method, Variant

_HALVES = frozenset(FLOATS[2:])
_LONGEST_WALK = 512  # tiles, which are added in a chain


class _Planner:
    def __init__(
        self,
        plan: Plan,
        program: Program,
        spec: OutputSpec,
        layout: Layout,
        addresses: Sequence[int],
        places: list[Place],
    ) -> None:
        self.plan, self.chip, self.program, self.places = plan, plan.chip, program, places
        self.operands = Operands(layout, addresses, len(program.inputs), has_rows=program.spans_rows)
        self.sums = Sums(self.operands, program, spec)
        precision = spec.precision(program)
        is_rough = precision.width == 32 and (spec.widest in _HALVES or _HALVES.issuperset(spec.dtypes))
        self.base = Variant(precision, (), far=self.operands.far, rough=is_rough)
        self.work = steps_of(program, machine_of(self.base), chunked=True)

    def _variant(self, shape: Shape, lanes: int, ragged: bool = False, **more: Any) -> Variant:
        accesses, outer = self.operands.accesses(may_pair=lanes > 1 and not ragged), len(self.operands.outside)
        return self.base._replace(operands=accesses, outer=outer, lanes=lanes, ragged=ragged, **shape._asdict(), **more)

    def _chunks(self, variant: Variant) -> int:
        return cover(self.operands.length, variant.width)

    def _walk(self, variant: Variant, tiles: int, others: int) -> tuple[Variant, int]:
        """With the number of groups: enough to fill the GPU, given the other blocks that each brings."""
        chip, streams = self.chip, variant.operands[: len(self.program.inputs)]
        blocks = max(chip.walkers // variant.warps, 1)
        moving = [access for access in streams if access.format != NUMBER and access.steps[variant.outer - 1] != 0]
        size = variant.rows * variant.width * sum(FORMATS[x.format][1] for x in moving if x.steps[-1] != 0)
        ahead = min(chip.shared_bytes * 3 // 4 // max(blocks * size, 1), chip.stages - 1)
        if variant.across:  # Triton 3.6 fails to compile some such loops if they are pipelined
            ahead = 0
        groups = max(blocks * chip.processors // others, cover(tiles, _LONGEST_WALK))
        return variant._replace(walks=ahead + 1), min(groups, cover(tiles, cover(chip.shortest_walk, variant.rows)))

    def _launch(self, variant: Variant, chunks: int, **integers: int) -> None:
        operands, places, writes = self.operands, self.places, variant.method not in ("reduce", "fold")
        *others, last = [dimension.size for dimension in operands.outside] or [1]
        groups = tiles = cover(last, variant.rows)
        others.append(1 if variant.method == "looped" else chunks)
        integers |= {"length": operands.length, "chunks": chunks, "all_rows": operands.rows, "tiles": tiles}
        for index, (size, strides) in enumerate(operands.dimensions):
            integers[f"size{index}"] = size
            integers |= {f"stride{operand}_{index}": stride for operand, stride in enumerate(strides)}
        if writes and self.sums.go_down_columns and variant.method in ("whole", "finish"):
            variant, groups = self._walk(variant, tiles, math.prod(others))
        totals: list[Total] = []
        if writes and self.sums.outputs:
            variant, places, totals = self.sums.divert(self.plan, variant, places, integers, groups, chunks)
        self.plan.steps.append(
            Step(self.program, variant, math.prod(others) * groups, places, integers | {"groups": groups})
        )
        for total in totals:
            _Planner(self.plan, *total).rows()

    def elementwise(self) -> None:
        operands = self.operands
        columns = elements = self.chip.block_bytes // operands.item_size
        inner = operands.outside.pop() if operands.outside else operands.single(1)
        operands.inside = [inner]
        gathered = [operand for operand, stride in enumerate(inner.strides) if stride > 2]
        crossing = [other for other in operands.outside if any(other.strides[operand] == 1 for operand in gathered)]
        if crossing:  # a square tile reads a transposed operand in whole sectors
            operands.put_last(crossing[-1])
        elif operands.outside:
            operands.longest_last(elements // inner.size)
        self.sums.choose_rows()
        if operands.outside:
            count = operands.outside[-1].size
            widths: tuple[int, ...] = (32, 256, 4, elements) if crossing else (256, elements, 32, 4)
            widths = (elements, *widths) if self.sums.outputs and not self.sums.keep_columns else widths
            areas = {width: cover(inner.size, width) * cover(count, elements // width) for width in widths}
            columns = next(width for width, area in areas.items() if all(8 * area <= 9 * x for x in areas.values()))
        lanes, ragged = operands.width(inner, may_be_ragged=columns >= 64 and not self.sums.keep_columns)
        variant = self._variant(Shape(elements // columns, columns, 4), 1 if columns < lanes else lanes, ragged)
        self._launch(variant, self._chunks(variant))

    def rows(self) -> None:
        operands, lead = self.operands, self.operands.lead
        if not needs_whole_rows(self.program):  # the order of the entries does not matter
            operands.inside = operands.sorted(operands.inside)
        operands.inside = operands.inside or [operands.single(WIDEST_ACCESS)]
        operands.outside = operands.outside or [operands.single(WIDEST_ACCESS)]
        if operands.inside[-1].strides[lead] != 1:
            for dimension in reversed(operands.outside):
                if dimension.strides[lead] == 1 and dimension.size > 4:
                    operands.put_last(dimension)
                    return self._across()
        return self._along()

    def _demand(self, *, is_plain: bool) -> Demand:
        operands, width = self.operands, self.base.precision.width
        inputs = zip(self.program.roles, operands.outside[-1].strides, operands.inside[-1].strides, strict=False)
        streams = max(sum(bool(role != "mask" and down and along) for role, down, along in inputs), 1)
        words, reduces = power_above(streams) * width // 32, self.program.reduces
        reductions = sum(map(len, self.work.stages))
        is_lean = is_plain and width == 32 and not reduces and reductions <= 2
        along_rows = sum(map(bool, operands.inside[-1].strides[: operands.inputs]))
        is_light = along_rows == 1 and operands.item_size == 2 and not reduces
        walks = self.sums.go_down_columns
        return Demand(operands.item_size, words, is_lean, walks, self.work.searches, is_light, reductions)

    def _along(self) -> None:
        operands, chip, length = self.operands, self.chip, self.operands.length
        lanes, ragged = 1, False
        if len(operands.inside) == 1:
            may_be_ragged = length >= chip.shortest_ragged and not self.sums.keep_columns
            lanes, ragged = operands.width(operands.inside[0], may_be_ragged=may_be_ragged)
        operands.longest_last(32)
        self.sums.choose_rows()
        demand = self._demand(is_plain=lanes > 1 and not ragged)
        if length <= (tiling.capacity(chip, demand) if self.work.steps else chip.chunk // 2):
            return self._whole(tiling.along(chip, demand, length, lanes), lanes, ragged)
        is_few = operands.rows * cover(length, chip.chunk) < chip.few_blocks
        variant = self._variant(tiling.chunk_along(chip, demand, is_few=is_few), lanes, ragged, seats=chip.seats)
        return self._long(variant, is_few=is_few)

    def _across(self) -> None:
        operands, chip = self.operands, self.chip
        lanes, demand = operands.width(operands.outside[-1], may_be_ragged=False)[0], self._demand(is_plain=False)
        if shape := tiling.across(chip, demand, operands.length, operands.outside[-1].size):
            return self._whole(shape, lanes, across=True)
        shape = tiling.chunk_across(chip, demand)
        variant = self._variant(shape, lanes, across=True, seats=max(4 * chip.seats // shape.rows, 4))
        return self._long(variant, is_few=operands.rows * operands.length < chip.few_blocks * chip.chunk)

    def _whole(self, shape: Shape, lanes: int, ragged: bool = False, *, across: bool = False) -> None:
        is_flush = not ragged and self.operands.length == shape.width
        self._launch(self._variant(shape, lanes, ragged, across=across, chunked=False, flush=is_flush), 1)

    def _long(self, variant: Variant, *, is_few: bool) -> None:
        work, chunks = self.work, self._chunks(variant)
        if not work.steps:
            return self._write_chunks(variant._replace(seats=0, pieces=1, columns=variant.width))
        fits = variant.precision.width == 32 and chunks <= min(variant.seats, self.chip.processors)
        is_read_once = self.program.reduces and len(work.stages) == 1
        would_meet = fits and (work.searches or not (is_few or is_read_once or self.sums.go_down_columns))
        # With fewer seats than threads, Triton 3.6 has every thread load all of them, and spills.
        variant = variant._replace(seats=max(variant.seats, variant.warps * WARP // variant.rows))
        # A block that works alone reads the chunks of the others, so they must not be overwritten.
        if would_meet and not self.operands.is_in_place:
            size = 2 * max(map(len, work.stages)) * self.operands.rows * chunks * 8
            table = self.plan.reserve(size, zeroed=True)
            return self._launch(variant._replace(method="met"), chunks, workspace=table, patience=self.chip.patience)
        if work.searches:
            return self._launch(variant._replace(method="looped", registers=None), chunks)
        return self._split(variant, chunks)

    def _write_chunks(self, variant: Variant, **integers: int) -> None:
        """Launch a kernel that writes long rows and reduces none of their entries, so any chunks will do."""
        if self.sums.go_down_columns and not variant.across:
            variant = variant._replace(**tiling.chunk_of_walk(self.chip)._asdict())
        self._launch(
            variant, 1 if variant.method == "finish" and self.program.reduces else self._chunks(variant), **integers
        )

    def _split(self, variant: Variant, chunks: int) -> None:
        """For each stage, a launch that reduces chunks, and more that fold the results until a block can seat them."""
        tables, item_size = {"workspace": 0}, variant.precision.width // 8
        # A block that walks would merge partial results for each of its rows, so a small launch does that first.
        count, last_seats = 0, 1 if self.sums.go_down_columns else variant.seats

        def add(method: Method, stage: int, chunks: int, **integers: int) -> int:
            target = self.plan.reserve(len(self.work.stages[stage]) * self.operands.rows * chunks * item_size)
            each = variant._replace(method=method, stage=stage)
            self._launch(each, chunks, count=count, target=target // item_size, **tables, **integers)
            return target // item_size

        for number in range(len(self.work.stages)):
            table, count = add("reduce", number, chunks), chunks
            while count > last_seats:
                table, count = (
                    add("fold", number, cover(count, variant.seats), source=table),
                    cover(count, variant.seats),
                )
            tables[f"table{number}"] = table
        self._write_chunks(variant._replace(method="finish", seats=last_seats), count=count, **tables)


def plan(chip: Chip, program: Program, spec: OutputSpec, layout: Layout, addresses: Sequence[int]) -> Plan:
    """The launches for a layout with no empty axis, whose strides count elements."""
    places = [Place(operand) for operand in range(len(addresses))]
    planner = _Planner(Plan(chip), program, spec, layout, addresses, places)
    planner.rows() if program.spans_rows else planner.elementwise()
    return planner.plan
