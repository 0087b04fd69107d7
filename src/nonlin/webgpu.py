"""Run activations on any WebGPU adapter, from NumPy arrays. wgpu loads on the first call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.api.base import Activation
from nonlin.catalogue.spellings import get
from nonlin.frontends.numpy.operands import NDArray, Operand, common_shape, prepare, result_dtype
from nonlin.graph.node import placeholder, substitute, to_single, walk
from nonlin.graph.program import Program


def adapter_info() -> dict[str, Any]:
    """What wgpu says of the adapter in use."""
    from nonlin.runtime import webgpu as runtime

    return runtime.adapter_info()


def apply(f: Activation | str, /, *arrays: Any, order: int = 0, **params: Any) -> NDArray:
    """`f(*arrays, **params)` computed by a shader, or with `order` 1 or 2 that derivative of a function of one input.

    WGSL computes in float32, so that is the dtype of the result, unless the inputs are of a 16-bit type.
    """
    from nonlin.runtime.webgpu import run

    activation = get(f)
    program, values, rows = activation.resolve(arrays, params)
    if order not in (0, 1, 2):
        raise ValueError(f"order must be 0, 1 or 2, not {order!r}")
    if order and (len(activation.inputs) > 1 or rows is not None):
        raise TypeError(f"{activation.__name__} is not an elementwise function of one input, so it takes no order")
    operands = prepare(program, values)
    shape, dtype = common_shape(program, operands), result_dtype(program, operands)
    program, operands = _with_leftovers(program.derivative(order) if order else program, operands)
    axes = () if rows is None else rows.axes(len(shape))
    last = tuple(range(len(shape) - len(axes), len(shape)))
    others = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    along = tuple(shape[axis] for axis in axes)
    flat = others if rows is None else (*others, math.prod(along))

    def arranged(x: Operand, role: str) -> Operand:
        if role == "parameter" and np.size(x) == 1:
            return float(np.asarray(x).item())
        return np.moveaxis(np.broadcast_to(x, shape), axes, last).reshape(flat)

    y = run(program, list(map(arranged, operands, program.roles)), flat)
    if rows is not None and program.reduces:
        y = np.expand_dims(y.reshape(others), axes if rows.keepdims else ())
    else:
        y = np.moveaxis(y.reshape(others + along), last, axes)
    with np.errstate(all="ignore"):
        return y.astype(dtype) if dtype.itemsize == 2 else y


def _with_leftovers(program: Program, operands: Sequence[Operand]) -> tuple[Program, tuple[Operand, ...]]:
    """What a parameter loses in float32 goes along as one more parameter, for the formulas that ask for it."""
    numbers = {node: x for node, x in zip(program.inputs, operands, strict=True) if isinstance(x, float)}
    leftovers = program.cached("leftovers", lambda: [node for node in walk(program.outputs) if node.op == "leftover"])
    wanted = tuple(node for node in leftovers if math.isfinite(to_single(numbers.get(node.args[0], math.nan))))

    def build() -> Program:
        extra = {node: placeholder("leftover", "parameter") for node in wanted}
        return Program(program.name, [*program.inputs, *extra.values()], substitute(program.outputs, extra))

    lost = [numbers[node.args[0]] - to_single(numbers[node.args[0]]) for node in wanted]
    return program.cached(("leftovers", *map(id, wanted)), build) if wanted else program, (*operands, *lost)
