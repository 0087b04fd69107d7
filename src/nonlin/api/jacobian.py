"""Dense Jacobians. Most are a diagonal, with at most an outer product around it."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from nonlin.api.binding import Purpose
from nonlin.api.definition import Definition
from nonlin.api.method import Method
from nonlin.frontends.base import Array, Frontend
from nonlin.graph.node import Input, Node
from nonlin.graph.ops import where
from nonlin.graph.program import Program

MAX_ENTRIES = 2**31


def check_size(frontend: Frontend, program: Program, operands: Sequence[Array]) -> None:
    shapes = [tuple(frontend.as_array(operand).shape) for operand in operands]
    pairs = zip(shapes, program.inputs, strict=True)
    shapes = [(*shape, 1) if shape and x.attr.extent == "dropped" else shape for shape, x in pairs]
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes[0]
    if not shape:
        raise ValueError(f"the Jacobian of {program.name} needs an input with at least one axis")
    if (entries := math.prod(shape) * shape[-1]) > MAX_ENTRIES and not program.reduces:
        raise ValueError(
            f"the Jacobian of {program.name} on shape {shape} has {entries:,} entries, above the limit of 2³¹: "
            "use vjp or jvp, which multiply by it without building it"
        )


def _diagonal(diagonal: Node, on_diagonal: Node) -> Node:
    return where(on_diagonal, diagonal, 0)


def _with_outer_product(diagonal: Node, on_diagonal: Node, left: Node, right: Node) -> Node:
    return where(on_diagonal, diagonal, 0 - left * right)


@cache
def _assembler(formula: Callable[..., Node]) -> Method:
    return Method(Definition.of(formula, "jacobian", declared=[Input("on_diagonal", "mask")]), {}, Purpose())


def assemble(frontend: Frontend, diagonal: Array, *factors: Array) -> Array:
    """The matrices with this diagonal. Elsewhere they are zero, or −left[i]·right[j] if those factors are given."""
    diagonal, factors = frontend.as_array(diagonal), tuple(map(frontend.as_array, factors))
    operands = [diagonal[..., None, :], frontend.identity_mask(diagonal.shape[-1], diagonal)]
    if factors:
        operands += [factors[0][..., :, None], factors[1][..., None, :]]
    return _assembler(_with_outer_product if factors else _diagonal).call(tuple(operands), {})
