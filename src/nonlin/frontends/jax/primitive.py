"""A program as one JAX primitive. It is lowered to `jax.lax` operations, which XLA fuses with their neighbours.

XLA's CPU back end makes a pass over memory for each reduction, and cannot skip rare work. So on a single CPU device a
program with either is lowered to a custom call of nonlin's own kernel, unless it is being exported.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from nonlin.frontends.base import Array
from nonlin.frontends.jax import custom_call, internals
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.cpu.jit import setup_lock
from nonlin.runtime.layout import View
from nonlin.targets.jax import StaticCall, compute, does_rare_work, with_rank

_MOST_INLINED = 32  # values read and written; XLA makes one function of a loop over so few, if it holds no custom call

nonlin_p: Any = Primitive("nonlin")
nonlin_p.multiple_results = True


def bind(call: StaticCall, *operands: Array) -> list[Array]:
    return nonlin_p.bind(*operands, call=call)  # type: ignore[no-any-return]


def output_types(*types: Any, call: StaticCall, **_: Any) -> list[Any]:
    """Abstract evaluation. It traces the broadcasts, so that JAX itself works out each output's sharding."""

    def zero_outputs(*operands: Array) -> list[Array]:
        return call.outputs([jnp.zeros(())] * len(call.results), operands)

    return list(jax.make_jaxpr(zero_outputs)(*types).out_avals)


def move_batch_axes_first(args: Sequence[Array], batch_axes: Sequence[int | None]) -> list[Array]:
    """Return the operands at one rank, each with its batch axis in front. Broadcasting does the rest of `vmap`."""
    ranks = [x.ndim if axis is None else x.ndim - 1 for x, axis in zip(args, batch_axes, strict=True)]
    moved = []
    for x, axis, rank in zip(args, batch_axes, ranks, strict=True):
        if axis is None:
            moved.append(with_rank(x, max(ranks) + 1))
        else:
            moved.append(jnp.expand_dims(jnp.moveaxis(x, axis, 0), range(1, 1 + max(ranks) - rank)))
    return moved


def _batch(args: Sequence[Array], batch_axes: Sequence[int | None], *, call: StaticCall) -> Any:
    return bind(call, *move_batch_axes_first(args, batch_axes)), [0] * len(call.results)


_jitted_bind = jax.jit(bind, static_argnums=0)


def _evaluate_eagerly(*operands: Array, call: StaticCall) -> Any:
    if apply_primitive := internals.eager_evaluator():
        return apply_primitive(nonlin_p, *operands, call=call)
    # With any of these settings `jit` would run its function eagerly, which leads back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _jitted_bind(call, *operands)


def _contiguous_view(x: Any) -> View:
    return View(x.dtype.name, x.shape, [x.dtype.itemsize * math.prod(x.shape[i + 1 :]) for i in range(x.ndim)])


def _gains_by_a_kernel(call: StaticCall) -> bool:
    return call.program.spans_rows or does_rare_work(call)


def _lower_on_cpu(context: Any, *operands: Any, call: StaticCall) -> Any:
    arrays = *context.avals_in, *context.avals_out
    is_local = internals.lowers_for_one_local_device(context)
    if is_local and sum(x.size for x in arrays) > _MOST_INLINED and _gains_by_a_kernel(call):
        with setup_lock:  # XLA refuses a second handler under the same name
            lower_to_custom_call = custom_call.lowering_rule()
        if lower_to_custom_call:
            spec = OutputSpec(call.axes, call.results, call.dtype)
            key = custom_call.register_plan(call.program, spec, list(map(_contiguous_view, arrays)))
            return lower_to_custom_call(context, *operands, plan=np.int64(key))
    return _lower_to_operations(context, *operands, call=call)


_lower_to_operations = mlir.lower_fun(lambda *operands, call: compute(call, *operands), multiple_results=True)
nonlin_p.def_impl(_evaluate_eagerly)
nonlin_p.def_abstract_eval(output_types)
mlir.register_lowering(nonlin_p, _lower_to_operations)
mlir.register_lowering(nonlin_p, _lower_on_cpu, platform="cpu")
batching.primitive_batchers[nonlin_p] = _batch
