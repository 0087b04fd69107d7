"""Masked arrays. A result is masked where any operand is, and a row leaves its masked entries out."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from nonlin.frontends import numpy as numpy_frontend
from nonlin.frontends.base import Array, Frontend, Rows
from nonlin.frontends.namespace import NamespaceFrontend
from nonlin.frontends.numpy.operands import check_out, common_shape, to_array
from nonlin.graph.node import Node, placeholder, substitute, walk
from nonlin.graph.ops import where
from nonlin.graph.passes import mixes_row
from nonlin.graph.program import Program


def _logits(program: Program) -> list[Node]:
    """What the row primitives act on."""
    return [node.args[0] for node in walk(program.outputs) if mixes_row(node) and node.op != "row_sum"]


def _leaving_out(program: Program) -> tuple[Program, list[int]]:
    """The program with one more input, which sets logits to −inf; and the positions of the inputs that feed those."""
    masked, logits = placeholder("masked", "mask"), _logits(program)
    outputs = substitute(program.outputs, {node: where(masked, -math.inf, node) for node in logits})
    feeding = set(walk(logits))
    positions = [index for index, node in enumerate(program.inputs) if node in feeding]
    return Program(program.name, [*program.inputs, masked], outputs, short=program.short), positions


def evaluate_masked(
    inner: Frontend,
    ma: Any,
    program: Program,
    operands: Sequence[Array],
    masks: dict[int, Array],
    rows: Rows | None,
) -> tuple[Array, ...]:
    """`masks` has the mask of each masked operand, by position. `ma` is numpy.ma or dask.array.ma."""
    hidden = reduce(operator.or_, masks.values())
    if rows is None:
        outputs = inner.evaluate(program, [ma.getdata(x) if i in masks else x for i, x in enumerate(operands)])
        return tuple(_masked(ma, inner.as_array(y), hidden) for y in outputs)
    # Masked values are zeroed, since a NaN among the tangents would spread along the row.
    data = [ma.filled(x, x.dtype.type(0)) if index in masks else x for index, x in enumerate(operands)]
    partial, feeding = program.cached("masked", lambda: _leaving_out(program))
    left_out = reduce(operator.or_, (masks[index] for index in feeding if index in masks), np.False_)
    outputs = inner.evaluate(partial, [*data, left_out], rows)
    if program.reduces:
        shape = common_shape(program, [inner.as_array(x) for x in data])
        hidden = np.broadcast_to(hidden, shape).all(axis=rows.axes(len(shape)), keepdims=rows.keepdims)
    return tuple(_masked(ma, inner.as_array(y), hidden) for y in outputs)


def _masked(ma: Any, y: Array, hidden: Array) -> Array:
    return ma.masked_array(y, mask=hidden | np.zeros_like(y, dtype=bool))  # a mask of its own, in full


class MaskedFrontend(NamespaceFrontend):
    namespace = np.ma

    def evaluate(
        self, program: Program, operands: Sequence[Array], rows: Rows | None = None, out: Array = None
    ) -> tuple[Array, ...]:
        masks = {index: np.ma.getmaskarray(x) for index, x in enumerate(operands) if np.ma.isMaskedArray(x)}
        if not masks:
            return numpy_frontend.FRONTEND.evaluate(program, operands, rows, out)
        common_shape(program, [self.as_array(x) for x in operands])
        outputs = evaluate_masked(numpy_frontend.FRONTEND, np.ma, program, operands, masks, rows)
        if out is not None:
            if not np.ma.isMaskedArray(out):
                raise TypeError(f"out must be a masked array, to hold the mask, not {type(out).__name__}")
            check_out(out, outputs[0].shape, outputs[0].dtype)
            out[...] = outputs[0]
            return (out,)
        first = operands[min(masks)]
        for y in outputs:
            if y.dtype == first.dtype and first.shape and first.fill_value != np.ma.default_fill_value(first):
                y.fill_value = first.fill_value
        return tuple(y if y.shape else y[()] for y in outputs)

    def as_array(self, x: Array) -> Array:
        return x if np.ma.isMaskedArray(x) else to_array(x)

    def linear(self, x: Array, weight: Array) -> Array:
        """A sum with a masked term is masked."""
        product = numpy_frontend.FRONTEND.linear(np.ma.filled(x, 0), np.ma.filled(weight, 0))
        hidden = np.ma.getmaskarray(x).any(axis=-1, keepdims=True) | np.ma.getmaskarray(weight).any(axis=-1)
        return np.ma.masked_array(product, hidden)


FRONTEND = MaskedFrontend()
