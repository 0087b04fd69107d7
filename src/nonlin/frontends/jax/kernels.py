"""A program as one primitive. It becomes `jax.lax` operations, which XLA fuses with their neighbours.

But XLA's CPU back end makes a pass over memory for each reduction, and cannot skip rare work. So on a single CPU device
such a program becomes a call of our own kernel, unless it is being exported.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from nonlin.frontends.base import Array
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.cpu import xla as custom_calls
from nonlin.runtime.layout import View
from nonlin.targets.jax import Static, compute, does_rare_work, padded

_MOST_INLINED = 32  # values read and written; XLA makes one function of a loop over so few, if it holds no custom call

primitive: Any = Primitive("nonlin")
primitive.multiple_results = True


def run(call: Static, *operands: Array) -> list[Array]:
    return primitive.bind(*operands, call=call)  # type: ignore[no-any-return]


def output_types(*types: Any, call: Static, **_: Any) -> list[Any]:
    def blanks(*arrays: Array) -> list[Array]:
        return call.outputs([jnp.zeros(())] * len(call.results), arrays)

    return list(jax.make_jaxpr(blanks)(*types).out_avals)


def batch_first(args: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """Each batch axis goes in front, and broadcasting does the rest."""
    rank = max(x.ndim - (axis is not None) for x, axis in zip(args, axes, strict=True))
    return [
        padded(x, rank + 1) if axis is None else jnp.expand_dims(jnp.moveaxis(x, axis, 0), range(1, rank + 2 - x.ndim))
        for x, axis in zip(args, axes, strict=True)
    ]


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, call: Static) -> Any:
    return run(call, *batch_first(args, axes)), [0] * len(call.results)


@cache
def _kernel_lowering() -> Any:
    handler = jax.ffi.pycapsule(custom_calls.handler())  # type: ignore[no-untyped-call]
    jax.ffi.register_ffi_target("nonlin", handler, platform="cpu")
    return jax.ffi.ffi_lowering("nonlin")


def _view(x: Any) -> View:
    return View(x.dtype.name, x.shape, [x.dtype.itemsize * math.prod(x.shape[i + 1 :]) for i in range(x.ndim)])


def _gains_by_a_kernel(call: Static) -> bool:
    return call.program.spans_rows or does_rare_work(call)


def _lower_on_cpu(context: Any, *operands: Any, call: Static) -> Any:
    module = context.module_context
    is_ours = not module.lowering_parameters.for_export and getattr(module.axis_context, "num_devices", None) == 1
    arrays = *context.avals_in, *context.avals_out
    if not is_ours or sum(x.size for x in arrays) <= _MOST_INLINED or not _gains_by_a_kernel(call):
        return _as_operations(context, *operands, call=call)
    spec = OutputSpec(call.axes, call.results, call.dtype)
    key = custom_calls.enter(call.program, spec, list(map(_view, arrays)))
    return _kernel_lowering()(context, *operands, plan=np.int64(key))


_as_operations = mlir.lower_fun(lambda *operands, call: compute(call, *operands), multiple_results=True)
primitive.def_impl(partial(xla.apply_primitive, primitive))
primitive.def_abstract_eval(output_types)
mlir.register_lowering(primitive, _as_operations)
mlir.register_lowering(primitive, _lower_on_cpu, platform="cpu")
batching.primitive_batchers[primitive] = _batch
