"""Outputs that are summed, as a parameter's gradient is.

Each block writes the partial sum of its own elements to the workspace. A small second launch adds those up, always in
the same order, so the bits repeat.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from nonlin.graph.node import placeholder
from nonlin.graph.ops import row_sum
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, working_dtype
from nonlin.runtime.cuda.operand_layout import OperandLayout, static_stride
from nonlin.runtime.cuda.plans import Buffer, LaunchPlan
from nonlin.runtime.layout import Dimension, Layout
from nonlin.targets.triton.variant import FORMATS, OperandAccess, Variant


class FinalSum(NamedTuple):
    """A call that adds up the partial sums of some outputs."""

    program: Program
    spec: OutputSpec
    layout: Layout
    addresses: list[int]
    buffers: list[Buffer]


@cache
def _sums_of_rows(count: int) -> Program:
    partials = [placeholder("partials") for _ in range(count)]
    return Program("total", partials, [row_sum(each) for each in partials])


class _PartialSums(NamedTuple):
    """The table of an output's partial sums. It has the dimensions of the launch, less what each block adds up."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    static_strides: tuple[int | None, ...]
    sums_rows: bool
    sums_columns: bool

    @staticmethod
    def of(
        variant: Variant,
        dimensions: Sequence[Dimension],
        axes: tuple[int, ...],
        groups: int,
        chunks: int,
        *,
        is_per_row: bool,
    ) -> "_PartialSums":
        """Lay out the table for an output that is summed over `axes`."""
        row_axis, column_axes = variant.outer - 1, range(variant.outer, len(dimensions))
        sums_rows = row_axis in axes
        sums_columns = not is_per_row and all(axis in axes for axis in column_axes)
        block_counts = {}  # the axes on which the table has an entry for each block
        if sums_rows:
            block_counts[row_axis] = groups
        if sums_columns:
            block_counts[column_axes[-1]] = chunks
        kept = range(variant.outer) if is_per_row or sums_columns else range(len(dimensions))
        present = {axis: dimensions[axis].size for axis in kept} | block_counts
        # The table is contiguous along the axis that the threads of a block follow.
        fastest = row_axis if variant.across else column_axes[-1]
        strides, count = [0] * len(dimensions), 1
        for axis in sorted(present, key=lambda axis: (axis != fastest, -axis)):
            strides[axis] = count
            count = count * present[axis]
        static: list[int | None] = [None if stride else 0 for stride in strides]
        if fastest not in block_counts:
            static[fastest] = static_stride(strides[fastest])
        sizes = tuple(present.get(axis, 1) for axis in range(len(dimensions)))
        return _PartialSums(sizes, tuple(strides), tuple(static), sums_rows, sums_columns)


class SummedOutputs:
    """The outputs of a call that are summed over some axes. They are known by their numbers as operands."""

    def __init__(self, operands: OperandLayout, program: Program, spec: OutputSpec) -> None:
        self.operands, self.working = operands, working_dtype(spec.widest)
        self.per_row = dict(enumerate(program.per_row, operands.inputs))
        self.outputs = [operand for operand, axes in enumerate(spec.sums, operands.inputs) if axes]

    def _is_constant_along_row(self, output: int) -> bool:
        return all(strides[output] == 0 for _, strides in self.operands.inside)

    @property
    def per_column(self) -> list[int]:
        """The summed outputs that have a value for each column, as the gradient of a norm's weight does."""
        return [output for output in self.outputs if not (self.per_row[output] or self._is_constant_along_row(output))]

    @property
    def are_summed_over_rows(self) -> bool:
        """Whether one of those is summed over a tile's rows. Blocks then loop over tiles, to leave few partial sums."""
        return any(each.strides[output] == 0 for output in self.per_column for each in self.operands.outside[-1:])

    def choose_rows(self) -> None:
        """Have tiles span the longest dimension down which columns are summed."""
        outputs = self.per_column
        if found := [each for each in self.operands.outside if any(each.strides[output] == 0 for output in outputs)]:
            self.operands.put_last(max(found, key=lambda dimension: dimension.size))

    def redirect(
        self,
        plan: LaunchPlan,
        variant: Variant,
        buffers: list[Buffer],
        integers: dict[str, int],
        groups: int,
        chunks: int,
    ) -> tuple[Variant, list[Buffer], list[FinalSum]]:
        """Send the summed outputs of a launch to the workspace.

        Return its new variant and buffers, and the calls that finish the sums. Its `integers` gain the new strides.
        """
        dimensions, accesses, buffers = self.operands.dimensions, list(variant.operands), list(buffers)
        alike: dict[tuple[bool, tuple[int, ...]], list[int]] = {}  # outputs that one call can finish together
        for output in self.outputs:
            axes = tuple(axis for axis, dimension in enumerate(dimensions) if dimension.strides[output] == 0)
            alike.setdefault((self.per_row[output], axes), []).append(output)
        final_sums = []
        for (is_per_row, axes), outputs in alike.items():
            table = _PartialSums.of(variant, dimensions, axes, groups, chunks, is_per_row=is_per_row)
            sums_rows, sums_columns = table.sums_rows, table.sums_columns
            if all(table.sizes[axis] == 1 for axis in axes):  # one block has each whole sum
                for output in outputs:
                    accesses[output] = accesses[output]._replace(sums_rows=sums_rows, sums_columns=sums_columns)
                continue
            size = math.prod(table.sizes) * FORMATS[self.working].size
            partials = [Buffer(None, plan.reserve(size)) for _ in outputs]
            final_sums.append(self._final_sum(table, axes, outputs, [*partials, *(buffers[each] for each in outputs)]))
            for output, buffer in zip(outputs, partials, strict=True):
                accesses[output] = OperandAccess(self.working, table.static_strides, "", sums_rows, sums_columns)
                buffers[output] = buffer
                integers |= {f"stride{output}_{axis}": stride for axis, stride in enumerate(table.strides)}
        return variant._replace(operands=tuple(accesses)), buffers, final_sums

    def _final_sum(
        self, table: _PartialSums, axes: tuple[int, ...], outputs: list[int], buffers: list[Buffer]
    ) -> FinalSum:
        operands, count = self.operands, len(outputs)
        formats = tuple(operands.formats[output] for output in outputs)
        strides = [tuple(dimension.strides[output] for dimension in operands.dimensions) for output in outputs]
        layout = Layout(table.sizes, (*[self.working] * count, *formats), (*[table.strides] * count, *strides), axes)
        addresses = [0] * count + [operands.addresses[output] for output in outputs]  # the workspace is aligned
        return FinalSum(_sums_of_rows(count), OutputSpec(axes, formats, self.working), layout, addresses, buffers)
