"""A program as `jax.lax` operations, which XLA fuses with their neighbours.

Every primitive is expanded by our own recipe: on a CPU even our exp runs faster under XLA than XLA's does.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from nonlin.frontends.base import Array
from nonlin.frontends.numpy.operands import working_dtype
from nonlin.graph.node import COMPARISONS, Node
from nonlin.graph.primitive import Machine
from nonlin.graph.program import Program
from nonlin.targets.interpreter import interpret

_OPERATIONS: dict[str, Callable[..., Array]] = {
    **COMPARISONS,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": lax.bitwise_not,
    "neg": lax.neg,
    "abs": lax.abs,
    "sqrt": lax.sqrt,
    "copysign": jnp.copysign,
    "round": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "fma": lambda a, b, c: a * b + c,
    "min": lambda a, b: jnp.where(b < a, b, a),
    "max": lambda a, b: jnp.where(b > a, b, a),
    "where": jnp.where,
}
_BIT_STEPS = {"<<": operator.lshift, ">>": operator.rshift, "&": operator.and_, "|": operator.or_, "+": operator.add}


class Call(NamedTuple):
    """All that is static in a call."""

    program: Program
    dtype: np.dtype[Any]  # of the final result
    axes: tuple[int, ...]  # counted from the end, so that vmap may add axes in front

    def __repr__(self) -> str:
        return self.program.name

    def spread(self, value: Array, operands: Sequence[Array]) -> Array:
        """`value` in the working type, with the shape and the sharding that the operands have together."""
        working = working_dtype(self.dtype)
        value = value.astype(working)
        for operand in operands:  # XLA drops the subtraction and keeps the broadcast
            value = value - jnp.zeros_like(operand, working)
        return value


def padded(x: Array, rank: int) -> Array:
    """`x` with leading axes of length 1, since users may forbid JAX to add them."""
    return lax.expand_dims(x, range(rank - x.ndim)) if x.ndim else x


def _rounded(x: Array) -> Array:
    """`x`, behind a selection that keeps the product which made it from merging into a later FMA.

    XLA computes a row's logits again in each pass, and the largest of them less their maximum must be exactly zero.
    """
    return jnp.where(jnp.isnan(x), np.nan, x)


def compute(call: Call, *operands: Array) -> list[Array]:
    """The outputs in the working type. Those of a program that reduces keep the row's axes, with length 1."""
    program, working = call.program, working_dtype(call.dtype)
    machine = Machine(program.precision(call.dtype.name), fused=False, reorders=True)

    def apply(node: Node, *args: Array) -> Array:
        match node.op:
            case "const":  # hidden, or XLA would rewrite a/2 + b/2 as (a + b)/2, which overflows, and a/3 as a·(1/3)
                constant = jnp.asarray(machine.precision.round(node.attr), working)
                return lax.optimization_barrier(constant)  # type: ignore[no-untyped-call]
            case "truth":
                return jnp.asarray(node.attr)
            case "bits":
                pattern = lax.bitcast_convert_type(args[0], f"uint{machine.precision.width}")
                for step, amount in node.attr:
                    pattern = _BIT_STEPS[step](pattern, pattern.dtype.type(amount % 2**machine.precision.width))
                return lax.bitcast_convert_type(pattern, working)
            case "mul" | "fma" if program.spans_rows and node.args[0].op == node.args[1].op == "input":
                return sum(args[2:], _rounded(args[0] * args[1]))  # scale·x + bias
            case "sub" if program.spans_rows and node.args[0].op == "input":  # the caller may have scaled x
                return _rounded(args[0]) - args[1]
            case "row_sum":
                return call.spread(args[0], operands).sum(call.axes, keepdims=True)
            case "row_max":
                return call.spread(args[0], operands).max(call.axes, keepdims=True, initial=-np.inf)
        return _OPERATIONS[node.op](*args)

    inputs = [x if role == "mask" else x.astype(working) for x, role in zip(operands, program.roles, strict=True)]
    outputs = interpret(program, machine, inputs, apply)
    return outputs if program.reduces else [call.spread(y, operands) for y in outputs]
