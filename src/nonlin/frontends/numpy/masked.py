"""Masked arrays. A result is masked where any operand is, and a row leaves its masked entries out."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from nonlin.frontends import numpy as numpy_frontend
from nonlin.frontends.base import Array, Frontend
from nonlin.frontends.numpy.operands import check_out, to_array
from nonlin.frontends.wrappers import require_lossless_conversion, type_name
from nonlin.graph.node import COMPARISONS, REDUCTIONS, Node, make, placeholder, rewrite, walk
from nonlin.graph.ops import count, length, where
from nonlin.graph.primitive import RowPrimitive
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, Request
from nonlin.runtime.checks import run_checks


def _bounds_an_index(node: Node) -> bool:
    """Whether the node compares the row's length with a label."""
    if node.op not in COMPARISONS or not any(arg is length() for arg in node.args):
        return False
    return any(leaf.op == "input" and leaf.attr.role == "index" for leaf in walk(node.args))


def _leaving_out(program: Program, masked: tuple[int, ...]) -> Program:
    """The program with a mask for each of these inputs. Its reductions skip the entries that any of them hides."""
    masks = {}
    for x in (program.inputs[index] for index in masked):
        masks[x] = placeholder(f"mask of {x.attr.name}", "mask", x.attr.extent)
    hidden = reduce(operator.or_, masks.values())

    def leave_out(node: Node, args: list[Node]) -> Node | None:
        if node.op in REDUCTIONS:
            return make(node.op, where(hidden, REDUCTIONS[node.op].identity, args[0]))
        if _bounds_an_index(node):  # positions count the masked entries too
            return make(node.op, *[old if old is length() else new for old, new in zip(node.args, args, strict=True)])
        rows = [arg for arg in node.args if arg.per_element]
        if isinstance(node.attr, RowPrimitive) and not masks.keys().isdisjoint(walk([*node.args[:1], *rows])):
            first, *others = args
            others = [where(hidden, -math.inf, arg) if arg.per_element else arg for arg in others]
            return node.attr(where(hidden, -math.inf, first), *others)
        return count(~hidden) if node is length() else None

    outputs = rewrite(program.outputs, leave_out)
    outputs = [y if flag else where(hidden, 0, y) for y, flag in zip(outputs, program.per_row, strict=True)]
    return program.rewritten([*program.inputs, *masks.values()], outputs)


def _without(program: Program, masked: tuple[int, ...]) -> Program:
    return program.cached(("masked", masked), lambda: _leaving_out(program, masked))


def _mask_of(y: Array, hidden: Array, rank: int, collapsed: tuple[int, ...], squeezed: tuple[int, ...] = ()) -> Array:
    """A mask of its own, in full. A sum is masked where all of its terms are."""
    if collapsed or squeezed:
        hidden = np.squeeze(hidden[(*[None] * (rank - hidden.ndim), ...)].all(axis=collapsed, keepdims=True), squeezed)
    return hidden | np.zeros_like(y, dtype=bool)


def evaluate_masked(
    inner: Frontend, ma: Any, request: Request, values: Sequence[Array], masks: dict[int, Array]
) -> list[Array]:
    """`masks` has the mask of each masked operand, by position. `ma` is numpy.ma, or stands for it."""
    program, seeds = request.program, request.seeds
    data = [_filled(ma, x, index < seeds) if index in masks else x for index, x in enumerate(values)]
    call = inner.analyse(request, inner.prepare(request, data))
    hidden = reduce(operator.or_, (mask[call.restored.get(index, ...)] for index, mask in masks.items()))
    if own := tuple(index - seeds for index in masks if index >= seeds):
        run_checks(call.checks, values[seeds:], lambda x: x if np.ma.isMaskedArray(x) else inner.readable(x))
        # What lies under a mask may be anything, so a masked parameter gets no guard.
        unchecked = [check for check in inner.unchecked(request, data) if set(own).isdisjoint(check.positions)]
        request = request.on(_without(program, own), checks=(), unchecked=tuple(unchecked))
        data = [*data, *(masks[seeds + i] for i in own)]
    outputs = map(inner.as_array, inner.evaluate(request, data))
    return [
        ma.masked_array(y, _mask_of(y, hidden, len(call.shape), collapsed, squeezed))
        for y, collapsed, squeezed in zip(outputs, call.spec.collapsed(call.program), call.squeezed, strict=True)
    ]


def _filled(ma: Any, x: Array, is_seed: bool) -> Array:
    """Masked seeds are zeroed, since a NaN among them would spread along the row."""
    return ma.filled(x, x.dtype.type(0)) if is_seed else ma.getdata(x)


def _masks(values: Sequence[Array]) -> dict[int, Array]:
    masked = {index: x for index, x in enumerate(values) if np.ma.isMaskedArray(x)}
    for x in masked.values():
        require_lossless_conversion(np.ma.getdata(x), x)
    return {index: np.ma.getmaskarray(x) for index, x in masked.items()}


def _check_out(out: Array, y: Array) -> Array:
    """The array under `out`, if that can hold this result."""
    if not np.ma.isMaskedArray(out):
        raise TypeError(f"out must be a masked array, to hold the mask, not {type_name(out)}")
    require_lossless_conversion(np.ma.getdata(out), out)
    return check_out(out, y.shape, y.dtype)


def _store(out: Array, y: Array) -> None:
    target, is_hard = _check_out(out, y), out.hardmask
    try:
        out.soften_mask().mask = np.ma.getmaskarray(y)  # first, since it may be read-only
    finally:
        if is_hard:
            out.harden_mask()
    target[...] = y.data


class MaskedFrontend(Frontend):
    namespace = np.ma

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        if masks := _masks(values):
            outputs = evaluate_masked(numpy_frontend.FRONTEND, np.ma, request, values, masks)
        else:
            outputs = list(map(np.ma.masked_array, numpy_frontend.FRONTEND.evaluate(request, values)))
        if out is not None:
            pairs = list(zip(out if type(out) is tuple else (out,), outputs, strict=True))
            given = [(each, y) for each, y in pairs if each is not None]
            numpy_frontend.require_separate([_check_out(each, y) for each, y in given])
            for each, y in given:
                _store(each, y)
            return [y if each is None else each for each, y in pairs]
        if not masks:
            return [y.data if y.shape else y[()] for y in outputs]
        first = values[min(masks)]
        for y in outputs:
            if y.dtype == first.dtype and first.shape and first.fill_value != np.ma.default_fill_value(first):
                y.fill_value = first.fill_value
        return [y if y.shape else y[()] for y in outputs]

    def run(self, program: Program, spec: OutputSpec, operands: Sequence[Array]) -> list[Array]:
        """For the blocks of a Dask array that did not say that it is masked."""
        masks = _masks(operands)
        data = [to_array(np.ma.getdata(x)) if index in masks else x for index, x in enumerate(operands)]
        outputs = numpy_frontend.FRONTEND.run(_without(program, tuple(masks)), spec, [*data, *masks.values()])
        hidden = reduce(operator.or_, masks.values())
        return [
            np.ma.masked_array(y, _mask_of(y, hidden, y.ndim, collapsed))
            for y, collapsed in zip(outputs, spec.collapsed(program), strict=True)
        ]

    def as_array(self, x: Array) -> Array:
        return x if _masks([x]) else to_array(x)

    def linear(self, x: Array, weight: Array) -> Array:
        """A sum with a masked term is masked."""
        product = numpy_frontend.FRONTEND.linear(np.ma.filled(x, 0), np.ma.filled(weight, 0))
        hidden = np.ma.getmaskarray(x).any(axis=-1, keepdims=True) | np.ma.getmaskarray(weight).any(axis=-1)
        return np.ma.masked_array(product, hidden)


FRONTEND = MaskedFrontend()
