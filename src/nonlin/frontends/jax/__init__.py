"""JAX arrays and tracers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nonlin.frontends.base import Array, Rows
from nonlin.frontends.jax.autodiff import differentiable
from nonlin.frontends.jax.operations import Call, padded
from nonlin.frontends.namespace import NamespaceFrontend, checked_dtype
from nonlin.frontends.numpy.operands import common_shape, dtype_format, to_array
from nonlin.graph.node import to_single
from nonlin.graph.program import Program


def _operand(value: Any) -> Array:
    """Something that `jit` takes. A Python number stays one, since JAX's weak types never widen an array."""
    if isinstance(value, jax.Array) or type(value) is bool:
        return value
    if type(value) in (float, int):  # JAX would warn if it overflowed on the way to float32
        return to_single(value) if abs(value) > 1e38 and jnp.result_type(float).itemsize == 4 else float(value)
    if hasattr(value, "__jax_array__"):  # such as a Flax parameter
        return value.__jax_array__()
    array = to_array(value)
    dtype_format(array.dtype)  # refuses strings and objects
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _result_dtype(program: Program, operands: Sequence[Array]) -> np.dtype[Any]:
    data = [x for x, role in zip(operands, program.roles, strict=True) if role == "data"]
    strong = [x.dtype for x in map(jax.typeof, data) if not x.weak_type]
    floats = [dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.result_type(float) for dtype in strong]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*floats, float)


def _traced(program: Program, rows: Rows | None, *operands: Array) -> tuple[Array, ...]:
    """Runs under `jit`, so the checks are made once for each set of shapes and dtypes."""
    checked_dtype(program, operands)
    rank, dtype = len(common_shape(program, operands)), _result_dtype(program, operands)
    axes = tuple(axis - rank for axis in rows.axes(rank)) if rows else ()
    outputs = differentiable(Call(program, dtype, axes), *(padded(x, rank) for x in operands))
    is_squeezed = rows is not None and program.reduces and not rows.keepdims
    return tuple((y.squeeze(axes) if is_squeezed else y).astype(dtype) for y in outputs)


def _compiled(program: Program, rows: Rows | None) -> Any:
    function = partial(_traced, program, rows)
    function.__name__ = program.name  # type: ignore[attr-defined]  # shown in jaxprs and profiles
    return jax.jit(function)


class JaxFrontend(NamespaceFrontend):
    namespace, accumulator = jnp, None  # float64 may be switched off

    def evaluate(
        self, program: Program, operands: Sequence[Array], rows: Rows | None = None, out: Array = None
    ) -> tuple[Array, ...]:
        if out is not None:
            raise TypeError(f"JAX arrays are immutable, so {program.name} takes no out= with them: use its result")
        operands = [_operand(value) for value in operands]
        if rows is not None and type(rows.axis) is not int:
            rows = Rows(rows.axes(max(map(np.ndim, operands))), rows.keepdims)
        function = program.cached(("jax", rows), lambda: _compiled(program, rows))
        return function(*operands)  # type: ignore[no-any-return]

    def result_dtype(self, program: Program, operands: Sequence[Array]) -> np.dtype[Any]:
        return _result_dtype(program, [_operand(value) for value in operands])

    def as_array(self, x: Array) -> Array:
        return jnp.asarray(_operand(x))

    def identity_mask(self, size: int, like: Array) -> Array:
        return jnp.eye(size, dtype=bool)


FRONTEND = JaxFrontend()
