"""NumPy arrays, lists and Python numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nonlin.frontends.base import Array, Frontend, PackedLayout, Rows, broadcast_axes, check_cotangent
from nonlin.frontends.numpy.launch import piece, run, signature, slabs
from nonlin.frontends.numpy.operands import (
    NDArray,
    Operand,
    check_out,
    common_shape,
    prepare,
    result_dtype,
    shape_of,
    to_array,
    working_dtype,
    would_clobber,
)
from nonlin.graph.program import Program
from nonlin.runtime.cpu import planner as cpu
from nonlin.runtime.cpu import shortcut
from nonlin.runtime.cpu.recycling import WORTH_RECYCLING, recycled_bytes


def _empty(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray:
    size = math.prod(shape) * dtype.itemsize
    return np.empty(shape, dtype) if size < WORTH_RECYCLING else np.ndarray(shape, dtype, recycled_bytes(size))


@dataclass(slots=True)
class _Call:
    """What follows from the dtypes, shapes and strides of the operands."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    kept_shape: tuple[int, ...]  # of an output, with a reduced axis as 1
    result_shape: tuple[int, ...]
    order: tuple[int, ...] | None  # an output's axes from the slowest in memory, if that is not C order
    plan: bytes = b""  # for fresh outputs, once a call has made it

    def allocate(self) -> NDArray:
        if self.order is None:
            return _empty(self.kept_shape, self.dtype)
        if self.order == (1, 0):
            return _empty(self.kept_shape[::-1], self.dtype).T
        inverse = sorted(range(len(self.order)), key=self.order.__getitem__)
        return _empty([self.kept_shape[axis] for axis in self.order], self.dtype).transpose(inverse)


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


def _analysis(program: Program, values: Sequence[Array], rows: Rows | None) -> tuple[tuple[Operand, ...], _Call]:
    """The operands as a kernel takes them, and what is known about a call on such operands."""
    if rows is not None and type(rows.axis) is not int:
        operands = prepare(program, values)
        return operands, _analyse(program, operands, rows)
    if (call := program.recall((rows, signature(values)))) is not None:
        return tuple(values), call
    operands = prepare(program, values)
    return operands, program.recent((rows, signature(operands)), lambda: _analyse(program, operands, rows))


def _by_shortcut(program: Program, operands: tuple[Operand, ...], call: _Call, out: Array) -> Any:
    """Install the compiled entry if it could serve this call, and try it."""
    first = operands[0]
    if isinstance(first, float) or not call.shape or call.axes != (len(call.shape) - 1,) * program.spans_rows:
        return None
    for x in operands:
        if not isinstance(x, float) and not (x.dtype is call.dtype and x.shape == call.shape and x.flags.c_contiguous):
            return None
    shortcut.install(program, first, tuple(isinstance(x, float) for x in operands))
    return program.shortcut(operands) if out is None else program.shortcut(operands, out)


def _into(program: Program, operands: tuple[Operand, ...], call: _Call, out: Array) -> None:
    target = check_out(out, call.result_shape, call.dtype)
    if call.kept_shape != call.result_shape:
        target = np.expand_dims(target, call.axes)
    if any(would_clobber(target, x) for x in operands):
        _fill(program, operands, call, [spare := call.allocate()])
        target[...] = spare
    else:
        _fill(program, operands, call, [target])


def _fill(program: Program, operands: tuple[Operand, ...], call: _Call, outputs: list[NDArray]) -> bytes:
    if 0 not in call.shape:
        return run(program, call.dtype, (*operands, *outputs), call.axes)
    for output in outputs if program.reduces else ():
        output[...] = program.of_empty_row
    return b""


class NumPyFrontend(Frontend):
    def as_array(self, x: Array) -> NDArray:
        return to_array(x)

    def evaluate(
        self, program: Program, operands: Sequence[Array], rows: Rows | None = None, out: Array = None
    ) -> tuple[Array, ...]:
        quick = None
        if rows is None or (type(rows.axis) is int and rows.axis in (-1, getattr(operands[0], "ndim", 0) - 1)):
            quick = program.shortcut(tuple(operands)) if out is None else program.shortcut(tuple(operands), out)
        if quick is None:
            operands, call = _analysis(program, operands, rows)
            quick = None if call.plan else _by_shortcut(program, operands, call, out)
        if quick is not None:
            return quick if type(quick) is tuple else (quick,)
        if out is not None:
            _into(program, tuple(operands), call, out)
            return (out,)
        outputs = [call.allocate() for _ in program.outputs]
        if call.plan:
            cpu.launcher()(call.plan, (*operands, *outputs), 0)
        else:
            call.plan = _fill(program, tuple(operands), call, outputs)
        if call.result_shape:
            return tuple([y.reshape(call.result_shape) for y in outputs] if program.reduces else outputs)
        return tuple([_scalar(y.reshape(()), operands, program) for y in outputs])

    def gradients(
        self, program: Program, by: tuple[int, ...], dy: Array, operands: Sequence[Array], rows: Rows | None = None
    ) -> tuple[Array, ...]:
        backward = program.vjp(by)
        prepared, call = _analysis(backward, (self.aligned_cotangent(program, dy, operands, rows), *operands), rows)
        shapes = [shape_of(prepared[1 + index]) for index in by]
        if all(shape == call.shape for shape in shapes):
            if all(program.roles[index] == "data" for index in by):
                return self.evaluate(backward, prepared, rows)
        else:
            check_cotangent(program, shape_of(prepared[0]), common_shape(program, prepared[1:]), call.shape)
        totals = _summed_gradients(backward, prepared, call, shapes)
        with np.errstate(all="ignore"):
            return tuple(
                _like(total, prepared[1 + i], program.roles[i], call) for total, i in zip(totals, by, strict=True)
            )

    def packed_gradient(
        self, program: Program, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        backward = program.vjp((0, 1))
        operands, call = _analysis(backward, (dy, *self.split(x, layout), *parameters), None)
        if call.shape != shape_of(operands[1]) or 0 in call.shape:
            return super().packed_gradient(program, dy, x, parameters, layout)
        gradient = _empty((*call.shape[:-1], 2 * call.shape[-1]), call.dtype)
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
    working = working_dtype(call.dtype)
    totals = [
        np.zeros(shape, np.float64 if summed else working) for shape, summed in zip(shapes, is_summed, strict=True)
    ]
    for slab in () if 0 in call.shape else slabs(call.shape, call.axes):
        pieces = [piece(operand, slab) for operand in operands]
        full = common_shape(backward, pieces)
        targets = [piece(total, slab) for total in totals]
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
