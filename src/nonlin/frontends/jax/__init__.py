"""JAX arrays and tracers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nonlin.frontends.base import Array, Frontend
from nonlin.frontends.jax import autodiff, kernels  # noqa: F401 (autodiff registers the rules)
from nonlin.frontends.numpy.operands import dtype_format, to_array
from nonlin.graph.node import to_single
from nonlin.graph.program import Program
from nonlin.runtime.call import FLOATS, OutputSpec, Request, run_checks, working_dtype
from nonlin.targets.emitter import NUMBER
from nonlin.targets.jax import Static, padded


def _operand(value: Any) -> Array:
    """Something that `jit` takes. A Python number stays one, since JAX's weak types never widen an array."""
    if isinstance(value, jax.Array) or type(value) is bool:
        return value
    if type(value) in (float, int):  # JAX would warn if it overflowed on the way to float32
        return to_single(value) if abs(value) > 1e38 and jnp.result_type(float).itemsize == 4 else float(value)
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    array = to_array(value)
    dtype_format(array.dtype)  # refuses strings and objects
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _weak(y: Array) -> Array:
    """The result of Python numbers must not widen an array later, any more than they would."""
    return jax.lax.convert_element_type_p.bind(y, new_dtype=y.dtype, weak_type=True, sharding=None)


class JaxFrontend(Frontend):
    namespace = jnp

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        if out is not None:
            raise TypeError(f"JAX arrays are immutable, so {request.program.name} takes no out=: use its result")
        operands = [_operand(value) for value in values]
        run_checks(request.checks, values[request.seeds :], self.readable)
        return request.cached("jax", lambda: self._compiled(request))(*operands)  # type: ignore[no-any-return]

    def _compiled(self, request: Request) -> Any:
        """Under `jit`, a call is analysed once for each set of shapes and dtypes."""

        def traced(*values: Array) -> list[Array]:
            operands = list(map(jnp.asarray, values))
            call = self.analyse(request, operands)
            results = self.results(call, self.run(call.program, call.spec, call.aligned(operands)))
            data = [x for x, role in zip(operands, request.roles, strict=True) if role == "data"]
            is_weak = request.dtype is None and all(x.weak_type for x in data)
            return [_weak(y) if is_weak else y for y in results]

        traced.__name__ = request.program.name  # shown in jaxprs and profiles
        return jax.jit(traced)

    def describe(self, x: Array) -> tuple[str, tuple[int, ...]]:
        dtype, shape = super().describe(x)
        return NUMBER if not shape and dtype in FLOATS and jax.typeof(x).weak_type else dtype, shape

    def common_dtype(self, data: Sequence[Array]) -> str:
        strong = [x.dtype for x in map(jax.typeof, data) if not x.weak_type]
        floats = [dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.result_type(float) for dtype in strong]
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(*floats, float).name

    def run(self, program: Program, spec: OutputSpec, operands: Sequence[Array]) -> list[Array]:
        if spec.widest == "float64" and jnp.result_type(float).itemsize == 4:
            raise ValueError(
                f"this call of {program.name} needs float64, for its dtype or its long rows: set jax_enable_x64"
            )
        operands = list(map(jnp.asarray, operands))
        rank, sums = max(x.ndim for x in operands), spec.sums or [()] * len(spec.dtypes)
        results = [working_dtype(spec.widest) if axes else dtype for axes, dtype in zip(sums, spec.dtypes, strict=True)]
        call = Static(program, spec.widest, spec.axes, tuple(results))
        outputs = kernels.run(call, *(padded(x, rank) for x in operands))
        return [
            (y.sum(axes, keepdims=True) if axes else y).astype(dtype)
            for y, axes, dtype in zip(outputs, sums, spec.dtypes, strict=True)
        ]

    def as_array(self, x: Array) -> Array:
        return jnp.asarray(_operand(x))

    def identity_mask(self, size: int, like: Array) -> Array:
        return jnp.eye(size, dtype=bool)


FRONTEND = JaxFrontend()
