"""NumPy arrays, lists and Python numbers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nonlin.frontends.base import Array, Frontend, PackedLayout, Rows, broadcast_axes
from nonlin.frontends.numpy_operands import (
    NDArray,
    Operand,
    broadcast_strides,
    check_out,
    common_shape,
    format_of,
    prepare,
    result_dtype,
    shape_of,
    to_array,
    would_clobber,
)
from nonlin.graph.program import Program
from nonlin.runtime import cpu, shortcut
from nonlin.runtime.layout import Layout, ScatteredRowError

_SLAB = 1 << 17  # elements in a temporary


class _Call(NamedTuple):
    """What follows from the dtypes, shapes and strides of the operands."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    kept_shape: tuple[int, ...]  # of an output, with a reduced axis as 1
    result_shape: tuple[int, ...]
    order: tuple[int, ...] | None  # an output's axes from the slowest in memory, if that is not C order

    def allocate(self, dtype: np.dtype[Any]) -> NDArray:
        if self.order is None:
            return np.empty(self.kept_shape, dtype)
        inverse = sorted(range(len(self.order)), key=self.order.__getitem__)
        return np.empty([self.kept_shape[axis] for axis in self.order], dtype).transpose(inverse)


def _signature(operands: Sequence[Operand]) -> tuple[Any, ...]:
    return tuple([None if type(x) is float else (x.dtype, x.shape, x.strides) for x in operands])  # type: ignore[union-attr]


def _analyse(program: Program, operands: Sequence[Operand], rows: Rows | None) -> _Call:
    shape = common_shape(program, operands)
    axes = rows.axes(len(shape)) if rows else ()
    kept_shape = result_shape = shape
    if rows and program.reduces:
        kept_shape = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        result_shape = kept_shape if rows.keepdims else tuple(n for axis, n in enumerate(shape) if axis not in axes)
    order = None
    whole = [x for x in operands if not isinstance(x, float) and x.shape == shape and 0 not in x.strides]
    if whole and not whole[0].flags.c_contiguous and not program.reduces:
        order = tuple(sorted(range(len(shape)), key=lambda axis: -abs(whole[0].strides[axis])))
    return _Call(result_dtype(program, operands), shape, axes, kept_shape, result_shape, order)


def _slabs(shape: tuple[int, ...], whole_axes: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Cover `shape` in pieces of about _SLAB elements that never cut `whole_axes`."""
    room, extents = max(_SLAB // max(math.prod(shape[axis] for axis in whole_axes), 1), 1), list(shape)
    for axis in reversed(range(len(shape))):
        if axis not in whole_axes:
            extents[axis] = min(shape[axis], room)
            room = max(room // extents[axis], 1)
    for corner in np.ndindex(*(-(-size // extent) for size, extent in zip(shape, extents, strict=True))):
        yield tuple(slice(at * extent, (at + 1) * extent) for at, extent in zip(corner, extents, strict=True))


def _piece(operand: Operand, slab: tuple[slice, ...]) -> Any:
    if isinstance(operand, float):
        return operand
    own = zip(slab[len(slab) - operand.ndim :], operand.shape, strict=True)
    index: Any = (*(part if size > 1 else slice(None) for part, size in own), ...)
    return operand[index]


def run(program: Program, dtype: np.dtype[Any], operands: tuple[Operand, ...], axes: tuple[int, ...]) -> None:
    """Run on inputs followed by outputs, none empty, at the precision that `dtype` calls for."""

    def make_plan() -> bytes:
        shape = common_shape(program, operands)
        strides = tuple(broadcast_strides(operand, len(shape)) for operand in operands)
        layout = Layout(shape, tuple(map(format_of, operands)), strides, axes)
        return cpu.plan(program, program.precision(dtype.name), layout)

    try:
        plan = program.recent((axes, dtype, _signature(operands)), make_plan)
    except ScatteredRowError:
        _run_on_gathered_rows(program, dtype, operands, axes)
    else:
        cpu.launcher()(plan, operands, 0)


def _run_on_gathered_rows(
    program: Program, dtype: np.dtype[Any], operands: tuple[Operand, ...], axes: tuple[int, ...]
) -> None:
    """Copy a few rows at a time, with their axes last. Outputs are written in place where they lie that way already."""
    shape, inputs = common_shape(program, operands), len(program.inputs)
    last = tuple(range(len(shape) - len(axes), len(shape)))
    for slab in _slabs(shape, axes):
        pieces = [_piece(operand, slab) for operand in operands]
        full = common_shape(program, pieces)
        sources = [
            x if isinstance(x, float) else np.moveaxis(np.broadcast_to(x, full), axes, last) for x in pieces[:inputs]
        ]
        targets = [np.moveaxis(x, axes, last) for x in pieces[inputs:]]
        buffers = [x if x.flags.c_contiguous else np.empty(x.shape, x.dtype) for x in targets]
        first, spare = sources[0], buffers[0]
        is_free = not any(np.may_share_memory(spare, x) for x in sources)
        if (
            inputs == 1
            and is_free
            and not isinstance(first, float)
            and (first.shape, first.dtype) == (spare.shape, spare.dtype)
        ):
            spare[...] = first
            sources[0] = spare
        run(
            program, dtype, (*(x if isinstance(x, float) else np.ascontiguousarray(x) for x in sources), *buffers), last
        )
        for target, buffer in zip(targets, buffers, strict=True):
            if buffer is not target:
                target[...] = buffer


def _by_shortcut(program: Program, operands: tuple[Operand, ...], call: _Call, out: Array) -> Any:
    """Install the compiled entry if it could serve this call, and try it."""
    first = operands[0]
    alike = all(
        isinstance(x, float) or (x.dtype is call.dtype and x.shape == call.shape and x.flags.c_contiguous)
        for x in operands
    )
    is_long = program.spans_rows and (call.axes != (len(call.shape) - 1,) or call.shape[-1] > 1 << 14)
    if isinstance(first, float) or not alike or is_long or not call.shape:
        return None
    shortcut.install(program, call.dtype, tuple(isinstance(x, float) for x in operands))
    return program.shortcut(operands) if out is None else program.shortcut(operands, out)


class NumPyFrontend(Frontend):
    def as_array(self, x: Array) -> NDArray:
        return to_array(x)

    def _analysis(self, program: Program, operands: tuple[Operand, ...], rows: Rows | None) -> _Call:
        if rows is not None and type(rows.axis) is not int:
            return _analyse(program, operands, rows)
        return program.recent((rows, _signature(operands)), lambda: _analyse(program, operands, rows))

    def evaluate(
        self, program: Program, operands: Sequence[Array], rows: Rows | None = None, out: Array = None
    ) -> tuple[Array, ...]:
        quick = None
        if rows is None or (type(rows.axis) is int and rows.axis == -1):
            quick = program.shortcut(tuple(operands)) if out is None else program.shortcut(tuple(operands), out)
        if quick is None:
            prepared = prepare(program, operands)
            call = self._analysis(program, prepared, rows)
            quick = _by_shortcut(program, prepared, call, out)
            if quick is None:
                return self._evaluate(program, prepared, call, out)
        return quick if type(quick) is tuple else (quick,)

    def _evaluate(self, program: Program, operands: tuple[Operand, ...], call: _Call, out: Array) -> tuple[Array, ...]:
        if out is None:
            outputs = [call.allocate(call.dtype) for _ in program.outputs]
        else:
            target = check_out(out, call.result_shape, call.dtype)
            if call.kept_shape != call.result_shape:
                target = np.expand_dims(target, call.axes)
            is_unsafe = any(would_clobber(target, x) for x in operands)
            outputs = [call.allocate(call.dtype) if is_unsafe else target]
        if 0 not in call.shape:
            run(program, call.dtype, (*operands, *outputs), call.axes)
        elif program.reduces:
            outputs[0][...] = program.of_empty_row
        if out is not None:
            if outputs[0] is not target:
                target[...] = outputs[0]
            return (out,)
        if call.result_shape:
            return tuple([y.reshape(call.result_shape) for y in outputs] if program.reduces else outputs)
        return tuple(_scalar(y.reshape(()), operands, program) for y in outputs)

    def gradients(
        self, program: Program, by: tuple[int, ...], dy: Array, operands: Sequence[Array], rows: Rows | None = None
    ) -> tuple[Array, ...]:
        backward = program.vjp(by)
        prepared = prepare(backward, (self.aligned_cotangent(program, dy, operands, rows), *operands))
        call = self._analysis(backward, prepared, rows)
        shapes = [shape_of(prepared[1 + index]) for index in by]
        if all(shape == call.shape for shape in shapes):
            if all(program.roles[index] == "data" for index in by):
                return self.evaluate(backward, prepared, rows)
        elif (result := common_shape(program, prepared[1:])) != call.shape:
            raise ValueError(
                f"dy has shape {shape_of(prepared[0])}, but the result of {program.name} has shape {result}"
            )
        totals = _summed_gradients(backward, prepared, call, shapes)
        with np.errstate(all="ignore"):
            return tuple(
                _like(total, prepared[1 + i], program.roles[i], call) for total, i in zip(totals, by, strict=True)
            )

    def packed_gradient(
        self, program: Program, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        backward = program.vjp((0, 1))
        operands = prepare(backward, (dy, *self.split(x, layout), *parameters))
        call = self._analysis(backward, operands, None)
        if call.shape != shape_of(operands[1]) or 0 in call.shape:
            return super().packed_gradient(program, dy, x, parameters, layout)
        gradient = np.empty((*call.shape[:-1], 2 * call.shape[-1]), call.dtype)
        run(backward, call.dtype, (*operands, *self.split(gradient, layout)), ())
        return gradient

    def linear(self, x: Array, weight: Array) -> Array:
        x, weight = to_array(x), to_array(weight)
        with np.errstate(all="ignore"):
            product = x @ weight.T
            # ml_dtypes multiplies bfloat16 matrices into float32.
            return product.astype(x.dtype, copy=False) if x.dtype == weight.dtype else product


def _scalar(y: NDArray, operands: Sequence[Operand], program: Program) -> Any:
    data = [x for x, role in zip(operands, program.roles, strict=True) if role == "data"]
    return float(y) if all(isinstance(x, float) for x in data) else y[()]


def _summed_gradients(
    backward: Program, operands: tuple[Operand, ...], call: _Call, shapes: Sequence[tuple[int, ...]]
) -> list[NDArray]:
    """Gradients by broadcast operands, added up in float64 a slab at a time, so that none is ever held in full."""
    is_summed = [math.prod(shape) != math.prod(call.shape) for shape in shapes]
    working = np.dtype(np.float64 if call.dtype.itemsize == 8 else np.float32)
    totals = [
        np.zeros(shape, np.float64 if summed else working) for shape, summed in zip(shapes, is_summed, strict=True)
    ]
    for slab in () if 0 in call.shape else _slabs(call.shape, call.axes):
        pieces = [_piece(operand, slab) for operand in operands]
        full = common_shape(backward, pieces)
        targets = [_piece(total, slab) for total in totals]
        outputs = [np.empty(full, working) if summed else y for y, summed in zip(targets, is_summed, strict=True)]
        run(backward, working, (*pieces, *outputs), call.axes)
        with np.errstate(all="ignore"):
            for target, output in zip(targets, outputs, strict=True):
                if output is not target:
                    target += output.sum(broadcast_axes(target.shape, full), np.float64).reshape(target.shape)
    return totals


def _like(gradient: NDArray, operand: Operand, role: str, call: _Call) -> Any:
    """A parameter's gradient has the parameter's own float type."""
    if isinstance(operand, float):
        return float(gradient)
    is_own = role == "parameter" and operand.dtype.kind not in "biu"
    return gradient.astype(operand.dtype.type if is_own else call.dtype, copy=False)[()]


FRONTEND = NumPyFrontend()
