"""A program as `jax.lax` operations, which XLA fuses with their neighbours.

Every primitive is expanded by our own recipe: on a CPU even our exp runs faster under XLA than XLA's does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nonlin.graph.lowering import lower
from nonlin.graph.node import REDUCTIONS, Node, walk
from nonlin.graph.primitive import Machine, Primitive
from nonlin.graph.program import Program
from nonlin.graph.rare import is_rare
from nonlin.graph.schedule import entry_work
from nonlin.targets.emitter import BIT_STEPS, ArrayEmitter, array_operations, lowered

_REDUCERS = {"add": jnp.sum, "max": jnp.max}


class StaticCall(NamedTuple):
    """The static parameter of nonlin's JAX primitive: everything about a call but its arrays."""

    program: Program
    dtype: str  # it decides the precision
    axes: tuple[int, ...]  # counted from the end, so that vmap may add axes in front
    results: tuple[str, ...]  # the dtype of each output

    def __repr__(self) -> str:
        return self.program.name

    @property
    def working(self) -> np.dtype[Any]:
        return np.dtype(f"float{self.program.precision(self.dtype).width}")

    @property
    def machine(self) -> Machine:
        return Machine(self.program.precision(self.dtype), fused=False, reorders=True)

    def broadcast_like(self, value: Any, operands: Sequence[Any], *, per_row: bool = False, dtype: Any = None) -> Any:
        """Broadcast `value` to the shape and the sharding of the operands together, or to one value for each row."""
        value = value.astype(self.working if dtype is None else dtype)
        for operand in operands:  # XLA drops the subtraction and keeps the broadcast
            zeros = jnp.zeros_like(operand, value.dtype)
            value = value - (zeros.sum(self.axes, keepdims=True) if per_row and zeros.ndim else zeros)
        return value

    def outputs(self, values: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
        """Give each output its shape and dtype. One with a value for each row keeps the row's axes, with length 1."""
        described = zip(values, self.program.per_row, self.results, strict=True)
        return [self.broadcast_like(y, operands, per_row=flag, dtype=dtype) for y, flag, dtype in described]


def does_rare_work(call: StaticCall) -> bool:
    """Whether the formula has a slow side that a machine without branches always takes."""

    def find() -> bool:
        outputs = lower(call.program.outputs, replace(call.machine, native=frozenset(Primitive.by_name)))
        rare = list(filter(is_rare, walk(outputs)))
        tests = lower([node.args[0] for node in rare], call.machine)
        constant_tests = {node: test.attr for node, test in zip(rare, tests, strict=True) if test.op == "truth"}

        def live_arguments(node: Node) -> Sequence[Node]:
            return node.args[2:] if constant_tests.get(node) is False else node.args  # without the slow side

        return any(constant_tests.get(node) for node in walk(outputs, live_arguments))

    return call.program.cached(("does rare work", call.machine), find)


def with_rank(x: Any, rank: int) -> Any:
    """Add leading axes of length 1 to `x`, since users may forbid JAX to add them."""
    return lax.expand_dims(x, range(rank - x.ndim)) if x.ndim else x


def _uncontracted(x: Any) -> Any:
    """Return `x` through a selection, which keeps XLA from merging the product that made it into an FMA."""
    return jnp.where(jnp.isnan(x), np.nan, x)


def _where(test: Any, then: Any, otherwise: Any) -> Any:
    """JAX 0.7.0 reshards only the operands that `where` broadcasts, so sharded cases get an axis to broadcast over."""
    if not any(any(jax.typeof(x).sharding.spec) for x in (test, then, otherwise)):
        return jnp.where(test, then, otherwise)
    test = test | jnp.zeros_like(then, bool) | jnp.zeros_like(otherwise, bool)
    return jnp.where(test[None], then, otherwise)[0]


class _Emitter(ArrayEmitter):
    def __init__(self, call: StaticCall, operands: Sequence[Any]) -> None:
        self.call, self.operands = call, operands
        self.operations = array_operations(jnp) | {"where": _where}
        self.machine = call.machine
        self.outputs = lowered(call.program, self.machine)
        # XLA computes these again in each pass, and the largest less their maximum must be exactly zero.
        self.compared = set(entry_work([node.args[0] for node in walk(self.outputs) if node.op == "row_max"]))
        self.shape = jnp.broadcast_shapes(*(x.shape for x in operands))

    def leaf(self, node: Node) -> Any:
        axes, working = self.call.axes, self.call.working
        if node.op == "truth":
            return jnp.asarray(node.attr)
        sizes = [size if axis in axes else 1 for axis, size in enumerate(self.shape, -len(self.shape))]
        if node.op == "position":
            return lax.iota(working, math.prod(sizes)).reshape(sizes)
        value = math.prod(sizes) if node.op == "length" else self.machine.precision.round(node.attr)
        # Hidden, or XLA would rewrite a/2 + b/2 as (a + b)/2, which overflows, and a/3 as a·(1/3).
        return lax.optimization_barrier(jnp.asarray(value, working))  # type: ignore[no-untyped-call]

    def edit_bits(self, x: Any, steps: Sequence[tuple[str, int]]) -> Any:
        width = self.machine.precision.width
        pattern = lax.bitcast_convert_type(x, f"uint{width}")
        for step, amount in steps:
            pattern = BIT_STEPS[step](pattern, pattern.dtype.type(amount % 2**width))
        return lax.bitcast_convert_type(pattern, self.call.working)

    def reduce(self, op: str, terms: Any) -> Any:
        identity, combine = REDUCTIONS[op]
        options = {"initial": identity} if identity else {}
        return _REDUCERS[combine](
            self.call.broadcast_like(terms, self.operands), self.call.axes, keepdims=True, **options
        )  # type: ignore[operator]

    def repeat(self, test: Callable[..., Any], step: Callable[..., list[Any]], states: list[Any]) -> Sequence[Any]:
        def for_each_row(values: list[Any]) -> list[Any]:
            return [self.call.broadcast_like(value, self.operands, per_row=True) for value in values]

        return lax.while_loop(lambda now: test(*now).any(), lambda now: for_each_row(step(*now)), for_each_row(states))

    def apply(self, node: Node, *args: Any) -> Any:
        if node.op in ("mul", "fma") and node in self.compared:
            return sum(args[2:], _uncontracted(args[0] * args[1]))
        if node.op in ("sub", "add") and node.args[0].op == "input" and node.args[0] in self.compared:
            args = (_uncontracted(args[0]), args[1])  # the caller may have scaled it
        return super().apply(node, *args)


def compute(call: StaticCall, *operands: Any) -> list[Any]:
    """Evaluate the call's program with JAX's own operations."""
    program, emitter = call.program, _Emitter(call, operands)
    inputs = [x if role == "mask" else x.astype(call.working) for x, role in zip(operands, program.roles, strict=True)]
    outputs = emitter.evaluate(emitter.outputs, dict(zip(program.inputs, inputs, strict=True)))
    return call.outputs(outputs, operands)
