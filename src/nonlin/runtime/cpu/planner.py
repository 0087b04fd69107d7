"""Plan a program on raw memory of any shape and strides.

Most calls are one step. Summed outputs, very long rows and rows whose axes do not merge take more, with a workspace.
"""

import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from nonlin.graph import ops
from nonlin.graph.node import Node, const, placeholder
from nonlin.graph.primitive import DOUBLE, Precision
from nonlin.graph.program import Program
from nonlin.graph.stages import needs_whole_rows
from nonlin.runtime.call import OutputSpec, Shape
from nonlin.runtime.checks import Check
from nonlin.runtime.chunks import Chunks
from nonlin.runtime.cpu.jit import instruction_set
from nonlin.runtime.cpu.plan import Buffer, encode, encode_step
from nonlin.runtime.cpu.tiling import Tiler, Tiling
from nonlin.runtime.layout import Dimension, Layout, View, dimensions_of, layout_of
from nonlin.targets.emitter import NUMBER
from nonlin.targets.llvm.formats import item_size
from nonlin.targets.llvm.memory import CACHE_LINE
from nonlin.targets.llvm.pieces import partitioned

_SLAB = 1 << 17  # elements in a copy of scattered rows
_LONGEST_WHOLE_ROW = 1 << 19  # a longer one is cut into segments, which threads share
_SEGMENT = 1 << 14
_HALF_TYPES = ("float16", "bfloat16")
# A plan holds only the addresses of its kernels, so any program but the caller's must live for good.
_ZERO, _LENGTH = Program("zero", [], [const(0)]), Program("length", [], [ops.length()])
_X = placeholder("x")
_COPY, _SUM = Program("copy", [_X], [_X]), Program("sum", [_X], [ops.row_sum(_X)])


class Planner:
    """Collects the steps of a plan, and lays out the workspace that they share."""

    def __init__(self, precision: Precision, flags: int = 0) -> None:
        self.precision, self.working, self.flags = precision, f"float{precision.width}", flags
        self.steps: list[list[int]] = []
        self.used = self.cleared = self.size = 8 * flags  # of the workspace

    def encoded(self) -> bytes:
        return encode(self.steps, self.size, self.cleared, self.flags)

    def allocate(self, shape: Sequence[int], format: str, order: Sequence[int] = ()) -> Buffer:
        """Allocate an array in the workspace. `order` lists its axes from the slowest."""
        strides, size = [0] * len(shape), item_size(format)
        for axis in reversed(order or range(len(shape))):
            strides[axis] = 0 if shape[axis] == 1 else size
            size *= shape[axis]
        offset = -(-self.used // CACHE_LINE) * CACHE_LINE
        self.used = offset + size
        self.size = max(self.size, self.used)
        return Buffer(format, tuple(strides), 0, offset)

    def add(self, program: Program, shape: Shape, operands: Sequence[Buffer], axes: tuple[int, ...] = ()) -> None:
        """Add the steps that run a program. Only the row may be empty.

        An output with a stride of zero gets the sum over that axis.
        """
        formats, strides = tuple([x.format for x in operands]), tuple([x.strides for x in operands])
        axes = axes if program.spans_rows else ()
        outside, row = dimensions_of(Layout(shape, formats, strides, axes))
        length = math.prod(dimension.size for dimension in row)
        if length > (_SLAB if len(row) > 1 else _LONGEST_WHOLE_ROW) and self._may_cut_rows(program):
            _Segments(self, shape, axes, operands[len(program.inputs) :]).add(program, operands[: len(program.inputs)])
        elif len(row) > 1 and length:
            self._add_gathered(program, shape, operands, axes)
        else:
            outputs = range(len(program.inputs), len(operands))
            summed = [index for index in outputs if any(not each.strides[index] for each in outside)]
            if not program.spans_rows:
                tiling = Tiler(program, self.precision, formats, summed, math.prod(shape)).elementwise(outside)
            else:
                whole = Dimension(length, row[0].strides if row else (0,) * len(operands))
                tiling = Tiler(program, self.precision, formats, summed, math.prod(shape)).rows(outside, whole)
            self._add_tiles(tiling, operands)

    def _may_cut_rows(self, program: Program) -> bool:
        """Whether long rows may be cut into segments. A large program would repeat too much work in each stage."""
        is_large = partitioned(program, instruction_set().machine(self.precision)) is not None
        return not is_large and not needs_whole_rows(program)

    def length_of_row(self, entries: int, rank: int) -> Buffer:
        """Put that number in the workspace. One kernel writes it for every length, and reads no entry."""
        holder = self.allocate((1,) * rank, self.working)
        self._add_tiles(
            Tiler(_LENGTH, self.precision, [self.working], [], 1).rows([], Dimension(entries, (0,))), [holder]
        )
        return holder

    def _add_tiles(self, tiling: Tiling, operands: Sequence[Buffer]) -> None:
        tiled, placed, jumps, merges = tiling.tiled, [], [], []
        for index, (x, access) in enumerate(zip(operands, tiling.accesses, strict=True)):
            x = x._replace(strides=tuple([dimension.strides[index] for dimension in tiling.dimensions]))
            moves = [stride * dimension.tile for stride, dimension in zip(x.strides, tiled, strict=True)]
            if access.summed:
                axes = tuple([axis for axis, stride in enumerate(x.strides) if not stride])
                shape = tuple([each.tiles if axis in axes else each.size for axis, each in enumerate(tiled)])
                partials = self._partial_sums(shape, axes, tiling.lane_axis if access.step else None)
                merges.append((shape, (partials, x), axes))
                moves = [s if axis in axes else s * tiled[axis].tile for axis, s in enumerate(partials.strides)]
                x = partials._replace(
                    strides=tuple([0 if axis in axes else s for axis, s in enumerate(partials.strides)])
                )
            placed.append(x)
            jumps.append(moves)
        batch, total = max(tiling.elements // math.prod(tiling.tile), 1), math.prod(each.size for each in tiled)
        address, cost = tiling.kernel.address, total * tiling.kernel.cost
        self.steps.append(encode_step(address, tiled, placed, jumps, batch, cost, tiling.scratch, tiling.joined))
        for merge in merges:
            self.add(_SUM, *merge)

    def _partial_sums(self, shape: Shape, axes: tuple[int, ...], lane_axis: int | None) -> Buffer:
        """Allocate zeroed partial sums for each tile. An axis along which lanes run is contiguous and padded."""
        kept = [axis for axis in range(len(shape)) if axis not in axes and axis != lane_axis]
        padded = [-(-size // 16) * 16 if axis == lane_axis else size for axis, size in enumerate(shape)]
        partials = self.allocate(padded, self.working, [*kept, *axes, *([] if lane_axis is None else [lane_axis])])
        self.cleared = self.used
        return partials

    def _add_gathered(self, program: Program, shape: Shape, operands: Sequence[Buffer], axes: tuple[int, ...]) -> None:
        """Add steps for rows whose axes do not merge. A few rows at a time are copied, with those axes last."""
        others, first = [axis for axis in range(len(shape)) if axis not in axes], len(program.inputs)
        # A copy keeps a half type, so that a result is rounded as it would be in place; but terms of a sum are wide.
        formats = [x.format if x.format in _HALF_TYPES else self.working for x in operands]
        varies = [any(x.strides[axis] for axis in axes) for x in operands[:first]]
        slabs = _slabs(shape, axes)
        for index, per_row in enumerate(program.per_row, first):
            varies.append(not per_row)
            output_axes = others if per_row else [*others, *axes]
            if any(shape[axis] > 1 and not operands[index].strides[axis] for axis in output_axes):  # it is summed
                formats[index], slabs = self.working, iter([((0,) * len(shape), shape)])
        start = self.used
        for corner, slab in slabs:
            self.used = start
            pieces = [x._replace(offset=x.offset + sum(map(operator.mul, corner, x.strides))) for x in operands]
            copies = [
                self.allocate(slab, format, [*others, *axes]) if is_copied else x
                for x, format, is_copied in zip(pieces, formats, varies, strict=True)
            ]
            for piece, copy in zip(pieces[:first], copies, strict=False):
                if copy is not piece:
                    self.add(_COPY, slab, (piece, copy))
            self.add(program, slab, copies, axes)
            for piece, copy in zip(pieces[first:], copies[first:], strict=True):
                if copy is not piece:
                    self.add(_COPY, slab, (copy, piece))
        self.used = self.size  # the last slab may be the smallest, and later partial sums need memory that is untouched


def _slabs(shape: Shape, whole_axes: tuple[int, ...]) -> Iterator[tuple[Shape, Shape]]:
    """The corners and shapes of pieces of about _SLAB elements, which never cut `whole_axes`."""
    room, extents = max(_SLAB // math.prod(shape[axis] for axis in whole_axes), 1), list(shape)
    for axis in reversed(range(len(shape))):
        if axis not in whole_axes:
            extents[axis] = min(shape[axis], room)
            room = max(room // extents[axis], 1)
    for index in np.ndindex(*(-(-size // extent) for size, extent in zip(shape, extents, strict=True))):
        corner = tuple(at * extent for at, extent in zip(index, extents, strict=True))
        yield corner, tuple(min(extent, size - at) for at, extent, size in zip(corner, extents, shape, strict=True))


class _Segments(Chunks[Buffer]):
    """Plans long rows in segments. A segment spans the row's last axes, and a range of the axis before them."""

    def __init__(self, planner: Planner, shape: Shape, axes: tuple[int, ...], outputs: Sequence[Buffer]) -> None:
        self.planner, self.shape, self.axes, self.outputs, self.whole = planner, shape, axes, outputs, list(axes)
        while (inner := math.prod(shape[axis] for axis in self.whole[1:])) > _SEGMENT:
            self.whole.pop(0)
        self.cut = self.whole.pop(0)
        self.extent = 1 if inner >= 1024 else min(_SEGMENT // inner, shape[self.cut])
        self.counts = tuple(
            -(-size // self.extent) if axis == self.cut else 1 if axis in self.whole else size
            for axis, size in enumerate(shape)
        )
        self.rows = tuple(1 if axis in axes else size for axis, size in enumerate(shape))

    def add(self, program: Program, inputs: Sequence[Buffer]) -> None:
        self.per_row = program.per_row
        length = self.planner.length_of_row(math.prod(self.shape[axis] for axis in self.axes), len(self.shape))
        self.run(program, self.planner.precision, inputs, length)

    def _split(self, x: Buffer, first: int, extent: int) -> Buffer:
        stride = x.strides[self.cut]
        strides = (*x.strides[: self.cut], stride * extent, *x.strides[self.cut :])
        return x._replace(strides=strides, offset=x.offset + first * extent * stride)

    def reduce(self, program: Program, operands: Sequence[Buffer]) -> list[Buffer]:
        partials = [self.planner.allocate(self.counts, self.planner.working) for _ in program.outputs]
        (count, rest), cut = divmod(self.shape[self.cut], self.extent), self.cut
        axes = tuple(axis + 1 for axis in (cut, *self.whole))
        for first, segments, length in ((0, count, self.extent), (count, 1, rest)):
            if length:
                shape = (*self.shape[:cut], segments, length, *self.shape[cut + 1 :])
                sources = [self._split(x, first, self.extent) for x in operands]
                targets = [self._split(y, first, 1) for y in partials]
                targets = [y._replace(strides=(*y.strides[: cut + 1], 0, *y.strides[cut + 2 :])) for y in targets]
                self.planner.add(program, shape, (*sources, *targets), axes)
        return partials

    def merge(self, program: Program, partials: Sequence[Buffer]) -> list[Buffer]:
        merged = [self.planner.allocate(self.rows, self.planner.working) for _ in program.outputs]
        self.planner.add(program, self.counts, (*partials, *merged), self.axes)
        return merged

    def finish(self, program: Program, operands: Sequence[Buffer], outputs: Sequence[int]) -> list[Buffer]:
        targets = [self.outputs[index] for index in outputs]
        self.planner.add(program, self.rows if self.per_row[outputs[0]] else self.shape, (*operands, *targets))
        return targets


def _operands(layout: Layout, sources: Sequence[int]) -> list[Buffer]:
    return [Buffer(*entry) for entry in zip(layout.formats, layout.strides, sources, strict=True)]


def plan(program: Program, spec: OutputSpec, views: Sequence[View]) -> bytes:
    """Plan a call on these inputs and then outputs. The plan is valid for as long as the program lives."""
    layout, planner = layout_of(views, spec.axes), Planner(spec.precision(program))
    operands, first = _operands(layout, range(1, len(views) + 1)), len(program.inputs)
    empty = {axis for axis, size in enumerate(layout.shape) if not size}
    if not empty or (any(program.per_row) and empty <= set(layout.axes)):
        for index, view in enumerate(views[:first]):
            if 0 in view.shape:  # it has no address, but a kernel reads what a row shares before it sees the length
                operands[index] = planner.allocate((1,) * len(layout.shape), view.format)
        planner.add(program, layout.shape, operands, layout.axes)
    else:  # a sum of nothing is zero
        for y, view in zip(operands[first:], views[first:], strict=True):
            if 0 not in view.shape:
                planner.add(_ZERO, (1,) * (len(layout.shape) - len(view.shape)) + tuple(view.shape), (y,))
    return planner.encoded()


def plan_checks(program: Program, checks: Sequence[Check], views: Sequence[View | None], first: int = 0) -> bytes:
    """A plan that raises a flag if some inputs fail their checks. None is for an input that cannot be read.

    The inputs follow `first` other operands. With nothing to check, it is empty.
    """
    groups: dict[Shape, list[Check]] = {}
    for check in checks:
        own = [view for position in check.positions if (view := views[position]) is not None]
        is_spared = check.spares_arrays and any(view.format != NUMBER for view in own)
        if len(own) == len(check.positions) and not is_spared and 0 not in (shape := layout_of(own).shape):
            groups.setdefault(shape, []).append(check)
    planner = Planner(DOUBLE, flags=len(groups))
    for flag, (shape, group) in enumerate(groups.items()):
        positions = sorted({position for check in group for position in check.positions})
        failures = program.cached(("failures", *group), lambda: _failures(group, positions))  # noqa: B023
        layout = layout_of([views[position] for position in positions])  # type: ignore[misc]
        operands = _operands(layout, [first + 1 + position for position in positions])
        planner.add(failures, shape, (*operands, Buffer("float64", (0,) * len(shape), 0, 8 * flag)))
    return planner.encoded() if groups else b""


def _failures(checks: Sequence[Check], positions: Sequence[int]) -> Program:
    inputs = {position: placeholder("x") for position in positions}
    failed: Node = const(0)
    for check in checks:
        failed = ops.where(check.holds(*(inputs[position] for position in check.positions)), failed, 1)
    return Program("failures", list(inputs.values()), [failed])
