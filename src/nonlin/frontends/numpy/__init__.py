"""NumPy arrays, lists and Python numbers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nonlin.frontends.base import Array, Frontend, PackedLayout
from nonlin.frontends.numpy.operands import (
    ArrayOrFloat,
    NDArray,
    check_out,
    numpy_dtype,
    to_array,
    view_of,
    would_clobber,
)
from nonlin.frontends.wrappers import require_lossless_conversion
from nonlin.graph.program import Program
from nonlin.runtime.call import Call, OutputSpec, Request, Shape, run_checks
from nonlin.runtime.cpu.launcher import launcher
from nonlin.runtime.cpu.planner import plan
from nonlin.runtime.cpu.recycling import WORTH_RECYCLING, recycled_bytes
from nonlin.runtime.layout import broadcast


class Blank(NamedTuple):
    """An output, but for its memory."""

    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape | None = None

    def allocate(self) -> NDArray:
        size = math.prod(self.shape) * self.dtype.itemsize
        return np.ndarray(
            self.shape, self.dtype, recycled_bytes(size) if size >= WORTH_RECYCLING else None, 0, self.strides
        )


def _signature(operands: Sequence[ArrayOrFloat]) -> tuple[Any, ...]:
    return tuple([None if type(x) is float else (x.dtype, x.shape, x.strides) for x in operands])  # type: ignore[union-attr]


def blanks(program: Program, spec: OutputSpec, operands: Sequence[ArrayOrFloat]) -> list[Blank]:
    """A whole output has the order in memory of the first whole operand."""
    arrays = [x for x in operands if not isinstance(x, float)]
    full = broadcast([(), *(x.shape for x in arrays)])
    model = next((x for x in arrays if x.shape == full and 0 not in x.strides), None)
    found = []
    for shape, name in zip(spec.shapes(program, full), spec.dtypes, strict=True):
        dtype, strides = numpy_dtype(name), None
        if model is not None and shape == full and not model.flags.c_contiguous:
            order = sorted(range(len(full)), key=lambda axis: -abs(model.strides[axis]))
            after = {axis: order[place + 1 :] for place, axis in enumerate(order)}
            strides = tuple(dtype.itemsize * math.prod(full[i] for i in after[axis]) for axis in range(len(full)))
        found.append(Blank(shape, dtype, strides))
    return found


def plan_for(program: Program, spec: OutputSpec, every: Sequence[ArrayOrFloat]) -> bytes:
    """For the inputs, and then the outputs."""
    return program.recent((spec, _signature(every)), lambda: plan(program, spec, list(map(view_of, every))))


def fill(program: Program, spec: OutputSpec, operands: Sequence[ArrayOrFloat], outputs: Sequence[NDArray]) -> None:
    every = (*operands, *outputs)
    launcher()(plan_for(program, spec, every), every, 0)


class NumPyFrontend(Frontend):
    def as_array(self, x: Array) -> NDArray:
        return to_array(x)

    def readable(self, x: Array) -> NDArray:
        return to_array(x)

    def analyse(self, request: Request, operands: Sequence[Array]) -> Call:
        key = tuple([None if type(x) is float else (x.dtype, x.shape) for x in operands])
        return request.recall(key) or request.recent(key, lambda: Frontend.analyse(self, request, operands))

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        results = super().evaluate(request, values, out)
        if out is not None or all(y.ndim for y in results):
            return results
        return [y if y.ndim else float(y) if gives_float(request, values, i) else y[()] for i, y in enumerate(results)]

    def run(self, program: Program, spec: OutputSpec, operands: Sequence[Array]) -> list[NDArray]:
        shells = program.recent((Blank, spec, _signature(operands)), lambda: blanks(program, spec, operands))
        fill(program, spec, operands, outputs := [shell.allocate() for shell in shells])
        return outputs

    def write(self, call: Call, operands: Sequence[Array], out: Array) -> None:
        require_lossless_conversion(out)
        target = check_out(out, call.result_shape(0), numpy_dtype(call.spec.dtypes[0]))
        if call.squeezed[0]:
            target = np.expand_dims(target, call.squeezed[0])
        if any(would_clobber(target, x) for x in operands):
            target[...] = self.run(call.program, call.spec, operands)[0]
        else:
            fill(call.program, call.spec, operands, [target])

    def packed_gradient(
        self, request: Request, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        operands = self.prepare(request, (dy, *self.split(x, layout), *parameters))
        if (call := self.analyse(request, operands)).shape != operands[1].shape:
            return super().packed_gradient(request, dy, x, parameters, layout)
        run_checks(request.checks, operands[1:], self.readable)
        gradient = Blank((*call.shape[:-1], 2 * call.shape[-1]), numpy_dtype(call.spec.dtypes[0])).allocate()
        fill(call.program, call.spec, operands, self.split(gradient, layout))
        return gradient


def gives_float(request: Request, values: Sequence[Array], output: int) -> bool:
    """Whether a result with no axes is a Python float: the gradient by one, or the value of nothing else."""
    if request.mode == "vjp":
        deciding = [values[request.seeds + request.by[output]]]
    else:
        deciding = [x for x, role in zip(values, request.roles, strict=True) if role == "data"]
    return request.dtype is None and all(type(x) in (float, int, bool) for x in deciding)


FRONTEND = NumPyFrontend()
