"""Run a program on arrays that are already checked and allocated, with no temporary that grows with them."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from nonlin.frontends.numpy.operands import NDArray, Operand, broadcast_strides, common_shape, format_of, working_dtype
from nonlin.graph.node import make, placeholder
from nonlin.graph.program import Program
from nonlin.graph.stages import stages
from nonlin.runtime.cpu import planner as cpu
from nonlin.runtime.layout import Layout, ScatteredRowError

_SLAB = 1 << 17  # elements in a temporary
_LONGEST_WHOLE_ROW = 1 << 19  # a longer one is cut into segments, which threads share
_SEGMENT = 1 << 14


def signature(operands: Sequence[Any]) -> tuple[Any, ...]:
    """All that a plan depends on."""
    return tuple([(x.dtype, x.shape, x.strides) if type(x) is np.ndarray else type(x) for x in operands])


def slabs(shape: tuple[int, ...], whole_axes: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Cover `shape` in pieces of about _SLAB elements that never cut `whole_axes`."""
    room, extents = max(_SLAB // max(math.prod(shape[axis] for axis in whole_axes), 1), 1), list(shape)
    for axis in reversed(range(len(shape))):
        if axis not in whole_axes:
            extents[axis] = min(shape[axis], room)
            room = max(room // extents[axis], 1)
    for corner in np.ndindex(*(-(-size // extent) for size, extent in zip(shape, extents, strict=True))):
        yield tuple(slice(at * extent, (at + 1) * extent) for at, extent in zip(corner, extents, strict=True))


def piece(operand: Operand, slab: tuple[slice, ...]) -> Any:
    if isinstance(operand, float):
        return operand
    own = zip(slab[len(slab) - operand.ndim :], operand.shape, strict=True)
    index: Any = (*(part if size > 1 else slice(None) for part, size in own), ...)
    return operand[index]


def run(program: Program, dtype: np.dtype[Any], operands: tuple[Operand, ...], axes: tuple[int, ...]) -> bytes:
    """Run on inputs followed by outputs, none empty, at the precision that `dtype` calls for.

    Gives the plan, if a single one did the job.
    """

    def make_plan() -> bytes:
        shape = common_shape(program, operands)
        if math.prod(shape[axis] for axis in axes) > _LONGEST_WHOLE_ROW:
            return b""
        strides = tuple(broadcast_strides(operand, len(shape)) for operand in operands)
        layout = Layout(shape, tuple(map(format_of, operands)), strides, axes)
        try:
            return cpu.plan(program, program.precision(dtype.name), layout)
        except ScatteredRowError:
            return b""

    if plan := program.recent((axes, dtype, signature(operands)), make_plan):
        cpu.launcher()(plan, operands, 0)
    elif math.prod((shape := common_shape(program, operands))[axis] for axis in axes) > _SLAB:
        _run_in_segments(program, working_dtype(dtype), operands, shape, axes)
    else:
        _run_on_gathered_rows(program, dtype, operands, shape, axes)
    return plan


def _run_on_gathered_rows(
    program: Program, dtype: np.dtype[Any], operands: tuple[Operand, ...], shape: tuple[int, ...], axes: tuple[int, ...]
) -> None:
    """The row's axes do not merge, so a few rows at a time are copied, with those axes last."""
    inputs, last = len(program.inputs), tuple(range(len(shape) - len(axes), len(shape)))
    for slab in slabs(shape, axes):
        pieces = [piece(operand, slab) for operand in operands]
        full = common_shape(program, pieces)
        sources = [
            x if isinstance(x, float) else np.moveaxis(np.broadcast_to(x, full), axes, last).copy()
            for x in pieces[:inputs]
        ]
        targets = [np.moveaxis(y, axes, last) for y in pieces[inputs:]]
        buffers = [np.empty(y.shape, y.dtype) for y in targets]
        run(program, dtype, (*sources, *buffers), last)
        for target, buffer in zip(targets, buffers, strict=True):
            target[...] = buffer


@cache
def _reduction(op: str) -> Program:
    partial = placeholder("partial")
    return Program(op, [partial], [make(op, partial)])


def _run_in_segments(
    program: Program,
    working: np.dtype[Any],
    operands: tuple[Operand, ...],
    shape: tuple[int, ...],
    axes: tuple[int, ...],
) -> None:
    """Each pass leaves a partial result for each segment, and those are merged before the next pass."""
    precision = program.precision(working.name)
    *passes, last = program.cached(("stages", precision), lambda: stages(program, precision))
    inputs, outputs = operands[: len(program.inputs)], operands[len(program.inputs) :]
    merged: list[NDArray] = []
    for stage in passes:
        reads = (0.0, *inputs, *(merged[index] for index in stage.reads))
        for node, partials in zip(
            stage.program.outputs, _partials(stage.program, working, reads, shape, axes), strict=True
        ):
            merged.append(np.empty([1 if axis in axes else size for axis, size in enumerate(shape)], working))
            run(_reduction(node.op), working, (partials, merged[-1]), axes)
    reads = (0.0, *(inputs if last.takes_operands else ()), *(merged[index] for index in last.reads))
    run(last.program, working, (*reads, *outputs), ())


def _partials(
    program: Program, working: np.dtype[Any], inputs: tuple[Operand, ...], shape: tuple[int, ...], axes: tuple[int, ...]
) -> list[NDArray]:
    """A segment is the row's last axes, and a stretch of the one before them."""
    whole = list(axes)
    while (inner := math.prod(shape[axis] for axis in whole[1:])) > _SEGMENT:
        whole.pop(0)
    cut = whole.pop(0)
    stretch = 1 if inner >= 1024 else min(_SEGMENT // inner, shape[cut])
    count = shape[cut] // stretch
    extents = [-(-size // stretch) if axis == cut else 1 if axis in whole else size for axis, size in enumerate(shape)]
    partials = [np.empty(extents, working) for _ in program.outputs]

    def split(x: NDArray, start: int, count: int, stretch: int) -> NDArray:
        part = x[(*[slice(None)] * cut, slice(start, start + count * stretch))]
        return part.reshape(*x.shape[:cut], count, stretch, *x.shape[cut + 1 :])  # splitting an axis never copies

    for first, segments, length in ((0, count, stretch), (count, 1, shape[cut] % stretch)):
        if length:
            start = first * stretch
            views = [
                x if isinstance(x, float) else split(np.broadcast_to(x, shape), start, segments, length) for x in inputs
            ]
            targets = [split(partial, first, segments, 1) for partial in partials]
            run(program, working, (*views, *targets), tuple(axis + 1 for axis in (cut, *whole)))
    return partials
