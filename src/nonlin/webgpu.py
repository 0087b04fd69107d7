"""Run activations on any WebGPU adapter, from NumPy arrays. wgpu loads on the first call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.api.base import Activation
from nonlin.catalogue.spellings import get
from nonlin.frontends.base import Frontend
from nonlin.frontends.numpy import NumPyFrontend
from nonlin.frontends.numpy.operands import ArrayOrFloat, NDArray, numpy_dtype
from nonlin.graph.node import lost_in_single, placeholder, substitute, to_single, walk
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, common_shape

__all__ = ["adapter_info", "apply"]


def adapter_info() -> dict[str, Any]:
    """Return what wgpu says of the adapter in use."""
    from nonlin.runtime import webgpu as runtime

    return runtime.adapter_info()


def apply(f: Activation | str, /, *arrays: Any, order: int = 0, **params: Any) -> Any:
    """Compute `f(*arrays, **params)` in a shader, or with `order` 1 or 2 that derivative of a function of one input.

    WGSL computes in float32, so that is the dtype of a real result, unless the inputs are of a 16-bit type. A formula
    with several results gives a tuple of arrays, from one shader for each.
    """
    activation = get(f)
    request, values = activation.resolve(arrays, params)
    if order not in (0, 1, 2):
        raise ValueError(f"order must be 0, 1 or 2, not {order!r}")
    if order and (len(activation.inputs) > 1 or request.program.spans_rows):
        raise TypeError(f"{activation.__name__} is not an elementwise function of one input, so it takes no order")
    if request.dtype == "float64":
        raise TypeError("WGSL has no float64: ask for float32 or a 16-bit type")
    results = _WebGpu().evaluate(request.on(request.program.derivative(order)) if order else request, values)
    return tuple(map(np.asarray, results)) if request.program.returns.is_tuple else np.asarray(results[0])


class _WebGpu(NumPyFrontend):
    evaluate = Frontend.evaluate  # a result with no axes stays an array

    def run(self, program: Program, spec: OutputSpec, operands: Sequence[ArrayOrFloat]) -> list[NDArray]:
        each = [(index,) for index in range(len(program.outputs))]
        return [self._run_one(program.select(output), spec.of_outputs(output), operands) for output in each]

    def _run_one(self, program: Program, spec: OutputSpec, operands: Sequence[ArrayOrFloat]) -> NDArray:
        from nonlin.runtime.webgpu import run

        shape, axes = common_shape(program, list(map(np.shape, operands))), spec.axes
        dtype = "float32" if spec.dtypes == ("float64",) else spec.dtypes[0]
        if 0 in shape:
            return super().run(program, spec._replace(dtypes=(dtype,)), operands)[0]
        program, operands = _with_leftovers(program, operands)
        last, (result,) = tuple(range(-len(axes), 0)), spec.shapes(program, shape)
        per_row = tuple(1 if axis in axes else size for axis, size in enumerate(shape, -len(shape)))

        def flat(x: NDArray) -> NDArray:
            """Move the row to the last axis."""
            moved = np.moveaxis(x, axes, last)
            return moved.reshape(*moved.shape[: x.ndim - len(axes)], -1) if program.spans_rows else moved

        arranged = [
            float(np.asarray(x).item())
            if node.attr.role in ("parameter", "index") and np.size(x) == 1
            else flat(np.broadcast_to(x, shape if node.per_element else per_row))
            for x, node in zip(operands, program.inputs, strict=True)
        ]
        y = run(program, arranged, flat(np.broadcast_to(0, shape)).shape)
        with np.errstate(all="ignore"):
            y = y.reshape(np.moveaxis(np.broadcast_to(0, result), axes, last).shape)
            return np.moveaxis(y, last, axes).astype(numpy_dtype(dtype), copy=False)


def _with_leftovers(program: Program, operands: Sequence[ArrayOrFloat]) -> tuple[Program, tuple[ArrayOrFloat, ...]]:
    """Pass what a parameter loses in float32 as one more parameter, to the formulas that ask for it."""
    numbers = {node: x for node, x in zip(program.inputs, operands, strict=True) if isinstance(x, float)}
    leftovers = program.cached("leftovers", lambda: [node for node in walk(program.outputs) if node.op == "leftover"])
    wanted = tuple(node for node in leftovers if math.isfinite(to_single(numbers.get(node.args[0], math.nan))))

    def build() -> Program:
        extra = {node: placeholder("leftover", "parameter", "row") for node in wanted}
        return program.rewritten([*program.inputs, *extra.values()], substitute(program.outputs, extra))

    lost = [lost_in_single(numbers[node.args[0]]) for node in wanted]
    return program.cached(("leftovers", *map(id, wanted)), build) if wanted else program, (*operands, *lost)
