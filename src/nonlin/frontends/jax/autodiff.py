"""Our derivatives under JAX's transformations.

JAX gets reverse mode by transposing forward mode, but the transpose of a stable formula need not be stable: softmax's
cancels at its largest entry. So the tangent is a linear primitive, whose transpose is our own backward program.
`custom_jvp` would not do: JAX drops its rule from work that it lifts out of a loop.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from nonlin.frontends.base import Array
from nonlin.frontends.jax.kernels import batch_first, output_types, primitive, run
from nonlin.graph.node import Node
from nonlin.targets.jax import Static

# Takes a tangent for each operand in `by`, then the operands.
_tangent: Any = Primitive("nonlin_tangent")
_tangent.multiple_results = True


def _push(call: Static, by: tuple[int, ...], tangents: Sequence[Array], operands: Sequence[Array]) -> list[Array]:
    def spread(dx: Array, x: Node) -> Array:
        """Its transpose is the sum that a broadcast operand's gradient needs, which must not be in a half type."""
        whole = call.spread(dx, [*tangents, *operands], per_row=not x.per_element)
        return call.spread(dx, [whole], dtype=dx.dtype) if whole.shape == dx.shape else whole

    inputs = [call.program.inputs[index] for index in by]
    return _tangent.bind(*map(spread, tangents, inputs), *operands, call=call, by=by)  # type: ignore[no-any-return]


def _changes(call: Static, operands: Sequence[Array], tangents: Sequence[Any]) -> list[Array]:
    by = tuple(
        index
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    )
    if not by:
        return [jnp.zeros_like(y) for y in run(call, *operands)]
    return _push(call, by, [tangents[index] for index in by], operands)


def _forward_mode(call: Static, by: tuple[int, ...]) -> Static:
    return call._replace(program=call.program.jvp(by))


def _evaluate(*args: Array, call: Static, by: tuple[int, ...]) -> list[Array]:
    return run(_forward_mode(call, by), *args)


def _jvp(args: Sequence[Array], tangents: Sequence[Any], *, call: Static, by: tuple[int, ...]) -> Any:
    return _tangent.bind(*args, call=call, by=by), _changes(_forward_mode(call, by), args, tangents)


def _transpose(cotangents: Sequence[Any], *args: Any, call: Static, by: tuple[int, ...]) -> list[Any]:
    wanted = tuple(index for index, x in enumerate(args) if isinstance(x, ad.UndefinedPrimal))
    if wanted[-1] < len(by):
        program, operands = call.program.vjp(tuple(by[index] for index in wanted)), args[len(by) :]
    else:  # in nested forward mode, the inner tangent is among the operands
        program = call.program.jvp(by).vjp(wanted)
        operands = tuple(ad.zeros_like_aval(x.aval) if index in wanted else x for index, x in enumerate(args))
    backward = call._replace(program=program, results=tuple(args[index].aval.dtype.name for index in wanted))
    gradients = run(backward, *map(ad.instantiate_zeros, cotangents), *operands)
    return list(map(dict(zip(wanted, gradients, strict=True)).get, range(len(args))))


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, call: Static, by: tuple[int, ...]) -> Any:
    moved = batch_first(args, axes)
    outputs = _push(call, by, moved[: len(by)], moved[len(by) :])
    return outputs, [0] * len(outputs)


ad.primitive_jvps[primitive] = lambda args, tangents, call: (run(call, *args), _changes(call, args, tangents))
_tangent.def_impl(partial(jax.jit, static_argnames=("call", "by"))(_evaluate))
_tangent.def_abstract_eval(output_types)
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_tangent] = _jvp
ad.primitive_transposes[_tangent] = _transpose
batching.primitive_batchers[_tangent] = _batch
