"""Choose the kernels, grids and integer arguments for a layout. This needs no device.

Sizes, strides and addresses may be symbolic integers, so they are only compared and used in arithmetic.
"""

import math
from collections.abc import Sequence
from typing import Any

from nonlin.graph.program import Program
from nonlin.graph.stages import needs_whole_rows
from nonlin.runtime.call import FLOATS, OutputSpec
from nonlin.runtime.cuda import tiling
from nonlin.runtime.cuda.operand_layout import OperandLayout
from nonlin.runtime.cuda.plans import Buffer, KernelLaunch, LaunchPlan
from nonlin.runtime.cuda.summed_outputs import FinalSum, SummedOutputs
from nonlin.runtime.cuda.tiling import DeviceLimits, TileShape, Workload, ceil_div, next_power_of_two
from nonlin.runtime.layout import Layout
from nonlin.targets.emitter import NUMBER
from nonlin.targets.triton.arithmetic import machine_of
from nonlin.targets.triton.block_schedule import block_schedule
from nonlin.targets.triton.variant import FORMATS, WARP, WIDEST_ACCESS, Strategy, Variant

_HALVES = frozenset(FLOATS[2:])
_MAX_TILES_PER_BLOCK = 512  # in a grid-stride loop, whose running sums round at each tile


class _Planner:
    """Adds the launches of one program to a plan."""

    def __init__(
        self,
        plan: LaunchPlan,
        program: Program,
        spec: OutputSpec,
        layout: Layout,
        addresses: Sequence[int],
        buffers: list[Buffer],
    ) -> None:
        self.plan, self.limits, self.program, self.buffers = plan, plan.limits, program, buffers
        self.operands = OperandLayout(layout, addresses, len(program.inputs), has_rows=program.spans_rows)
        self.sums = SummedOutputs(self.operands, program, spec)
        precision = spec.precision(program)
        is_approximate = precision.width == 32 and (spec.widest in _HALVES or _HALVES.issuperset(spec.dtypes))
        self.base = Variant(precision, (), wide_offsets=self.operands.wide_offsets, approximate=is_approximate)
        self.schedule = block_schedule(program, machine_of(self.base), chunked=True)

    def _variant(self, shape: TileShape, vector_width: int, ragged: bool = False, **more: Any) -> Variant:
        accesses = self.operands.accesses(may_pair=vector_width > 1 and not ragged)
        variant = self.base._replace(operands=accesses, outer=len(self.operands.outside), **shape._asdict())
        return variant._replace(vector_width=vector_width, ragged=ragged, **more)

    def _chunks(self, variant: Variant) -> int:
        return ceil_div(self.operands.length, variant.width)

    def _with_grid_stride_loop(self, variant: Variant, tiles: int, blocks_per_group: int) -> tuple[Variant, int]:
        """Let each group of blocks loop over tiles of rows. Also return the number of groups that fills the GPU."""
        limits, inputs = self.limits, variant.operands[: len(self.program.inputs)]
        resident = max(limits.grid_stride_warps // variant.warps, 1)
        streamed = [x for x in inputs if x.format != NUMBER and 0 not in (x.strides[variant.outer - 1], x.strides[-1])]
        tile_bytes = variant.rows * variant.width * sum(FORMATS[x.format].size for x in streamed)
        prefetched = min(limits.shared_bytes * 3 // 4 // max(resident * tile_bytes, 1), limits.pipeline_stages - 1)
        if variant.across:  # Triton 3.6 fails to compile some such loops if they are pipelined
            prefetched = 0
        groups = max(resident * limits.multiprocessors // blocks_per_group, ceil_div(tiles, _MAX_TILES_PER_BLOCK))
        most_groups = ceil_div(tiles, ceil_div(limits.min_rows_per_block, variant.rows))
        return variant._replace(pipeline_stages=prefetched + 1), min(groups, most_groups)

    def _launch(self, variant: Variant, chunks: int, **integers: int) -> None:
        """Add a launch, and after it those that add up the partial sums of its summed outputs."""
        operands, buffers = self.operands, self.buffers
        *outer_sizes, rows = [dimension.size for dimension in operands.outside] or [1]
        groups = tiles = ceil_div(rows, variant.rows)
        blocks_per_group = math.prod(outer_sizes) * (1 if variant.strategy == "looped" else chunks)
        integers |= {"length": operands.length, "chunks": chunks, "all_rows": operands.rows, "tiles": tiles}
        for index, (size, strides) in enumerate(operands.dimensions):
            integers[f"size{index}"] = size
            integers |= {f"stride{operand}_{index}": stride for operand, stride in enumerate(strides)}
        if self.sums.are_summed_over_rows and variant.strategy in ("whole", "finish"):
            variant, groups = self._with_grid_stride_loop(variant, tiles, blocks_per_group)
        final_sums: list[FinalSum] = []
        if self.sums.outputs and variant.strategy not in ("reduce", "fold"):
            variant, buffers, final_sums = self.sums.redirect(self.plan, variant, buffers, integers, groups, chunks)
        integers["groups"] = groups
        self.plan.launches.append(KernelLaunch(self.program, variant, blocks_per_group * groups, buffers, integers))
        for final_sum in final_sums:
            _Planner(self.plan, *final_sum).rows()

    def elementwise(self) -> None:
        """Plan a program with no rows. The fastest dimension gives a tile's columns, and one other its rows."""
        operands = self.operands
        columns = elements = self.limits.block_bytes // operands.item_size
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
            widths = [32, 256, 4, elements] if crossing else [256, elements, 32, 4]
            if self.sums.outputs and not self.sums.per_column:
                widths.insert(0, elements)
            columns = tiling.first_good_width(widths, elements, operands.outside[-1].size, inner.size)
        vector_width, ragged = operands.vector_width(inner, may_be_ragged=columns >= 64 and not self.sums.per_column)
        shape = TileShape(elements // columns, columns, warps=4)
        variant = self._variant(shape, 1 if columns < vector_width else vector_width, ragged)
        self._launch(variant, self._chunks(variant))

    def rows(self) -> None:
        """Plan a program with rows. Threads go along a row or across rows, whichever is contiguous."""
        operands, leading = self.operands, self.operands.leading
        if not needs_whole_rows(self.program):  # the order of the entries does not matter
            operands.inside = operands.sorted(operands.inside)
        operands.inside = operands.inside or [operands.single(WIDEST_ACCESS)]
        operands.outside = operands.outside or [operands.single(WIDEST_ACCESS)]
        if operands.inside[-1].strides[leading] != 1:
            for dimension in reversed(operands.outside):
                if dimension.strides[leading] == 1 and dimension.size > 4:
                    operands.put_last(dimension)
                    return self._across()
        return self._along()

    def _workload(self, *, is_aligned: bool) -> Workload:
        operands, width, reduces = self.operands, self.base.precision.width, self.program.reduces
        inputs = zip(self.program.roles, operands.outside[-1].strides, operands.inside[-1].strides, strict=False)
        streamed = [role for role, down, along in inputs if role != "mask" and down and along]
        along_rows = [stride for stride in operands.inside[-1].strides[: operands.inputs] if stride]
        reductions = sum(map(len, self.schedule.stages))
        return Workload(
            item_size=operands.item_size,
            registers_per_entry=next_power_of_two(len(streamed)) * width // 32,
            reductions=reductions,
            searches=self.schedule.searches,
            has_grid_stride_loop=self.sums.are_summed_over_rows,
            is_light=is_aligned and width == 32 and not reduces and reductions <= 2,
            is_half_to_half=len(along_rows) == 1 and operands.item_size == 2 and not reduces,
        )

    def _along(self) -> None:
        operands, limits, length = self.operands, self.limits, self.operands.length
        vector_width, ragged = 1, False
        if len(operands.inside) == 1:
            may_be_ragged = length >= limits.min_ragged_length and not self.sums.per_column
            vector_width, ragged = operands.vector_width(operands.inside[0], may_be_ragged=may_be_ragged)
        operands.longest_last(32)
        self.sums.choose_rows()
        workload = self._workload(is_aligned=vector_width > 1 and not ragged)
        if length <= (tiling.capacity(limits, workload) if self.schedule.steps else limits.chunk // 2):
            return self._whole(
                self._variant(tiling.along(limits, workload, length, vector_width), vector_width, ragged)
            )
        is_few = operands.rows * ceil_div(length, limits.chunk) < limits.few_blocks
        shape = tiling.chunk_along(limits, workload, is_few=is_few)
        return self._long(self._variant(shape, vector_width, ragged), limits.partial_slots, is_few=is_few)

    def _across(self) -> None:
        operands, limits = self.operands, self.limits
        vector_width, _ = operands.vector_width(operands.outside[-1], may_be_ragged=False)
        workload = self._workload(is_aligned=False)
        if shape := tiling.across(limits, workload, operands.length, operands.outside[-1].size):
            return self._whole(self._variant(shape, vector_width, across=True))
        shape = tiling.chunk_across(limits, workload)
        slots = max(4 * limits.partial_slots // shape.rows, 4)
        is_few = operands.rows * operands.length < limits.few_blocks * limits.chunk
        return self._long(self._variant(shape, vector_width, across=True), slots, is_few=is_few)

    def _whole(self, variant: Variant) -> None:
        exact_fit = not variant.ragged and self.operands.length == variant.width
        self._launch(variant._replace(chunked=False, exact_fit=exact_fit), 1)

    def _long(self, variant: Variant, slots: int, *, is_few: bool) -> None:
        """Plan rows of several chunks. A block can merge the partial results of at least `slots` of those."""
        schedule, chunks = self.schedule, self._chunks(variant)
        if not schedule.steps:
            return self._write_chunks(variant._replace(pieces=1, columns=variant.width))
        # With fewer slots than threads, Triton 3.6 has every thread load all of them, and spills.
        variant = variant._replace(partial_slots=max(slots, variant.warps * WARP // variant.rows))
        can_exchange = variant.precision.width == 32 and chunks <= min(slots, self.limits.multiprocessors)
        is_read_once_anyway = self.program.reduces and len(schedule.stages) == 1
        gains = schedule.searches or not (is_few or is_read_once_anyway or self.sums.are_summed_over_rows)
        # A block that works alone reads the chunks of the others, so they must not be overwritten.
        if can_exchange and gains and not self.operands.is_in_place:
            words = 2 * max(map(len, schedule.stages)) * self.operands.rows * chunks
            table = self.plan.reserve(words * 8, zeroed=True)
            variant = variant._replace(strategy="single_pass")
            return self._launch(variant, chunks, workspace=table, max_polls=self.limits.max_polls)
        if schedule.searches:
            return self._launch(variant._replace(strategy="looped", registers=None), chunks)
        return self._split(variant, chunks)

    def _write_chunks(self, variant: Variant, **integers: int) -> None:
        """Launch a kernel that writes long rows and reduces none of their entries, so any chunks will do."""
        if self.sums.are_summed_over_rows and not variant.across:
            variant = variant._replace(**tiling.grid_stride_chunk(self.limits)._asdict())
        has_only_row_outputs = variant.strategy == "finish" and self.program.reduces
        self._launch(variant, 1 if has_only_row_outputs else self._chunks(variant), **integers)

    def _split(self, variant: Variant, chunks: int) -> None:
        """For each stage, launch a kernel that reduces chunks, and more that fold until a block can merge the rest."""
        tables, item_size = {"workspace": 0}, variant.precision.width // 8
        # A block in a grid-stride loop would merge partial results for each of its rows, so a fold does that first.
        last_slots = 1 if self.sums.are_summed_over_rows else variant.partial_slots
        count = 0  # the partial results of each row in the tables that are read

        def launch_into_table(strategy: Strategy, stage: int, chunks: int, **integers: int) -> int:
            size = len(self.schedule.stages[stage]) * self.operands.rows * chunks * item_size
            target = self.plan.reserve(size) // item_size
            each = variant._replace(strategy=strategy, stage=stage)
            self._launch(each, chunks, count=count, target=target, **tables, **integers)
            return target

        for stage in range(len(self.schedule.stages)):
            table = launch_into_table("reduce", stage, chunks)
            count = chunks
            while count > last_slots:
                folded = ceil_div(count, variant.partial_slots)
                table = launch_into_table("fold", stage, folded, source=table)
                count = folded
            tables[f"table{stage}"] = table
        self._write_chunks(variant._replace(strategy="finish", partial_slots=last_slots), count=count, **tables)


def plan(
    limits: DeviceLimits, program: Program, spec: OutputSpec, layout: Layout, addresses: Sequence[int]
) -> LaunchPlan:
    """Return the launches for a layout with no empty axis, whose strides count elements."""
    buffers = [Buffer(operand) for operand in range(len(addresses))]
    planner = _Planner(LaunchPlan(limits), program, spec, layout, addresses, buffers)
    if program.spans_rows:
        planner.rows()
    else:
        planner.elementwise()
    return planner.plan
