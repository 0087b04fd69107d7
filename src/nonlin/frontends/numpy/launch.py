"""Run a program on the memory of ndarrays: lay out its outputs, plan it, and launch the plan."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nonlin.frontends.numpy.operands import ArrayOrFloat, NDArray, numpy_dtype, view_of
from nonlin.frontends.numpy.recycling import WORTH_RECYCLING, recycled_bytes
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, Request, Shape
from nonlin.runtime.cpu.launcher import launch
from nonlin.runtime.cpu.planner import plan
from nonlin.runtime.layout import broadcast


class ArrayLayout(NamedTuple):
    """An output that has no memory yet. Without strides it is contiguous."""

    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allocate(self) -> NDArray:
        size = self.nbytes
        memory = recycled_bytes(size) if size >= WORTH_RECYCLING else None
        return np.ndarray(self.shape, self.dtype, memory, 0, self.strides)


def _layouts_of(operands: Sequence[ArrayOrFloat]) -> tuple[Any, ...]:
    return tuple([None if isinstance(x, float) else (x.dtype, x.shape, x.strides) for x in operands])


def _strides_like(model: NDArray, item_size: int) -> Shape:
    """Strides with no gaps, in the order that the model's axes have in memory."""
    strides, step = [0] * model.ndim, item_size
    slowest_first = sorted(range(model.ndim), key=lambda axis: -abs(model.strides[axis]))
    for axis in reversed(slowest_first):
        strides[axis] = step
        step *= model.shape[axis]
    return tuple(strides)


def output_layouts(program: Program, spec: OutputSpec, operands: Sequence[ArrayOrFloat]) -> list[ArrayLayout]:
    """An output with the call's full shape has the memory order of the first operand with that shape."""

    def build() -> list[ArrayLayout]:
        arrays = [x for x in operands if not isinstance(x, float)]
        full = broadcast([(), *(x.shape for x in arrays)])
        model = next((x for x in arrays if x.shape == full and 0 not in x.strides), None)
        layouts = []
        for shape, dtype in zip(spec.shapes(program, full), map(numpy_dtype, spec.dtypes), strict=True):
            if model is not None and shape == full and not model.flags.c_contiguous:
                layouts.append(ArrayLayout(shape, dtype, _strides_like(model, dtype.itemsize)))
            else:
                layouts.append(ArrayLayout(shape, dtype))
        return layouts

    return program.recent((ArrayLayout, spec, _layouts_of(operands)), build)


def plan_for(program: Program, spec: OutputSpec, arrays: Sequence[ArrayOrFloat]) -> bytes:
    """The plan for these inputs, followed by these outputs."""
    return program.recent((spec, _layouts_of(arrays)), lambda: plan(program, spec, list(map(view_of, arrays))))


def fill(program: Program, spec: OutputSpec, operands: Sequence[ArrayOrFloat], outputs: Sequence[NDArray]) -> None:
    """Compute the outputs. One may overlap an input only element for element."""
    arrays = (*operands, *outputs)
    launch(plan_for(program, spec, arrays), [x if isinstance(x, float) else x.ctypes.data for x in arrays])


def gives_float(request: Request, values: Sequence[Any], output: int) -> bool:
    """Whether a result with no axes is a Python float: the gradient by one, or the value of nothing else."""
    if request.mode == "vjp":
        deciding = [values[request.seeds + request.by[output]]]
    elif output in request.program.returns.integer:
        return False
    else:
        deciding = [x for x, role in zip(values, request.roles, strict=True) if role == "data"]
    return request.dtype is None and all(type(x) in (float, int, bool) for x in deciding)
