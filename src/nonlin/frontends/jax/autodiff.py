"""nonlin's derivatives under JAX's transformations.

JAX gets reverse mode by transposing forward mode, but the transpose of a stable formula need not be stable: softmax's
cancels at its largest entry. So the tangent is a linear primitive, whose transpose is our own backward program.
`custom_jvp` would not do: JAX drops its rule from work that it lifts out of a loop.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from nonlin.frontends.base import Array
from nonlin.frontends.jax.primitive import bind, move_batch_axes_first, nonlin_p, output_types
from nonlin.graph.node import Node
from nonlin.targets.jax import StaticCall

# It takes a tangent for each operand whose position is in `by`, and then the operands.
_tangent_p: Any = Primitive("nonlin_tangent")
_tangent_p.multiple_results = True


def _bind_tangent(
    call: StaticCall, by: tuple[int, ...], tangents: Sequence[Array], operands: Sequence[Array]
) -> list[Array]:
    def broadcast(dx: Array, x: Node) -> Array:
        """The transpose of this is the sum that a broadcast operand's gradient needs, so it avoids half types."""
        whole = call.broadcast_like(dx, [*tangents, *operands], per_row=not x.per_element)
        return call.broadcast_like(dx, [whole], dtype=dx.dtype) if whole.shape == dx.shape else whole

    inputs = [call.program.inputs[index] for index in by]
    return _tangent_p.bind(*map(broadcast, tangents, inputs), *operands, call=call, by=by)  # type: ignore[no-any-return]


def _output_tangents(call: StaticCall, operands: Sequence[Array], tangents: Sequence[Any]) -> list[Array]:
    by = tuple(
        index
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    )
    if not by:
        return [jnp.zeros_like(y) for y in bind(call, *operands)]
    return _bind_tangent(call, by, [tangents[index] for index in by], operands)


def _jvp(args: Sequence[Array], tangents: Sequence[Any], *, call: StaticCall) -> Any:
    return bind(call, *args), _output_tangents(call, args, tangents)


def _forward_mode(call: StaticCall, by: tuple[int, ...]) -> StaticCall:
    return call._replace(program=call.program.jvp(by))


def _evaluate_tangent(*args: Array, call: StaticCall, by: tuple[int, ...]) -> list[Array]:
    return bind(_forward_mode(call, by), *args)


def _tangent_jvp(args: Sequence[Array], tangents: Sequence[Any], *, call: StaticCall, by: tuple[int, ...]) -> Any:
    return _tangent_p.bind(*args, call=call, by=by), _output_tangents(_forward_mode(call, by), args, tangents)


def _transpose_tangent(cotangents: Sequence[Any], *args: Any, call: StaticCall, by: tuple[int, ...]) -> list[Any]:
    wanted = tuple(index for index, x in enumerate(args) if isinstance(x, ad.UndefinedPrimal))
    # An output that nothing uses is left out: its cotangent of zero could meet an infinite slope.
    used = tuple(index for index, dy in enumerate(cotangents) if not isinstance(dy, ad.Zero))
    if not used:
        return [None] * len(args)
    if wanted[-1] < len(by):
        program, operands = call.program.select(used).vjp(tuple(by[index] for index in wanted)), args[len(by) :]
    else:  # in nested forward mode, the inner tangent is among the operands
        program = call.program.jvp(by).select(used).vjp(wanted)
        operands = tuple(ad.zeros_like_aval(x.aval) if index in wanted else x for index, x in enumerate(args))
    backward = call._replace(program=program, results=tuple(args[index].aval.dtype.name for index in wanted))
    gradients = bind(backward, *(cotangents[index] for index in used), *operands)
    by_position = dict(zip(wanted, gradients, strict=True))
    return [by_position.get(index) for index in range(len(args))]


def _batch_tangent(
    args: Sequence[Array], batch_axes: Sequence[int | None], *, call: StaticCall, by: tuple[int, ...]
) -> Any:
    moved = move_batch_axes_first(args, batch_axes)
    outputs = _bind_tangent(call, by, moved[: len(by)], moved[len(by) :])
    return outputs, [0] * len(outputs)


ad.primitive_jvps[nonlin_p] = _jvp
_tangent_p.def_impl(jax.jit(_evaluate_tangent, static_argnames=("call", "by")))
_tangent_p.def_abstract_eval(output_types)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate_tangent, multiple_results=True))
ad.primitive_jvps[_tangent_p] = _tangent_jvp
ad.primitive_transposes[_tangent_p] = _transpose_tangent
batching.primitive_batchers[_tangent_p] = _batch_tangent
