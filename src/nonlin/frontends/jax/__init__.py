"""JAX arrays and tracers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

if jax.__version_info__ < (0, 7):
    raise ImportError(
        f"nonlin needs JAX 0.7 or later, but this is {jax.__version__}, which would give wrong gradients under "
        "shard_map: pip install --upgrade jax"
    )

from nonlin.frontends.base import Array, Frontend
from nonlin.frontends.jax import autodiff, primitive  # noqa: F401 (importing autodiff registers its rules)
from nonlin.frontends.numpy.operands import dtype_format, to_array
from nonlin.frontends.sums import sum_to_outputs, term_dtypes
from nonlin.graph.node import to_single
from nonlin.graph.program import Program
from nonlin.runtime.call import FLOATS, OutputSpec, Request, working_dtype
from nonlin.runtime.checks import run_checks
from nonlin.targets.emitter import NUMBER
from nonlin.targets.jax import StaticCall, with_rank


def _has_float64() -> bool:
    return jnp.result_type(float).itemsize == 8


def _operand(value: Any) -> Array:
    """Convert an operand to what `jit` takes. A Python number stays one: its weak type never widens an array."""
    if isinstance(value, jax.Array) or type(value) is bool:
        return value
    if type(value) in (float, int):  # JAX would warn if it overflowed on the way to float32
        return to_single(value) if abs(value) > 1e38 and not _has_float64() else float(value)
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    array = to_array(value)
    dtype_format(array.dtype)  # refuses strings and objects
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _weakly_typed(y: Array) -> Array:
    """Give a result of Python numbers a weak type, so that it widens an array no more than they would."""
    if y.dtype != jnp.result_type(float):
        return y
    return jnp.vectorize(lambda value: jax.lax.full_like(0.0, value))(y)  # it takes only one value


class JaxFrontend(Frontend):
    namespace = jnp

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        if out is not None:
            raise TypeError(f"JAX arrays are immutable, so {request.program.name} takes no out=: use its result")
        operands = [_operand(value) for value in values]
        if not request.checks:
            return request.cached("jax", lambda: self._jitted(request))(*operands)  # type: ignore[no-any-return]
        self._run_checks(request, values[request.seeds :], operands)
        # The types of the values decide which checks the host cannot run.
        jitted = request.cached(("jax", *map(type, values)), lambda: self._guarded(request, values))
        return jitted(*operands)  # type: ignore[no-any-return]

    def _run_checks(self, request: Request, arguments: Sequence[Array], operands: Sequence[Array]) -> None:
        """Check what the host can read. Only a failure or a label needs the call's dtype and shape."""
        try:
            if run_checks(request.checks, arguments, self.readable):  # all of them ran
                return
            labels = [arguments[check.positions[0]] for check in request.checks if check.kind == "position"]
            if all(self.readable(x) is None for x in labels):
                return
        except ValueError:
            pass  # float64 may hold what float32 cannot
        run_checks(self.analyse(request, list(map(jnp.asarray, operands))).checks, arguments, self.readable)

    def _guarded(self, request: Request, values: Sequence[Array]) -> Any:
        """Return the jitted function that gives NaN where a check that the host cannot run would have failed."""
        unchecked = self.unchecked(request, values)
        return request.cached(("jax guarded", unchecked), lambda: self._jitted(request.changed(unchecked=unchecked)))

    def _jitted(self, request: Request) -> Any:
        """Return the request as a function under `jit`, which analyses it once for each set of shapes and dtypes."""

        def traced(*values: Array) -> list[Array]:
            operands = list(map(jnp.asarray, values))
            call = self.analyse(request, operands)
            results = self.results(call, self.run(call.program, call.spec, call.aligned(operands)))
            data = [x for x, role in zip(operands, request.roles, strict=True) if role == "data"]
            is_weak = request.dtype is None and all(x.weak_type for x in data)
            return [_weakly_typed(y) if is_weak else y for y in results]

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
        if spec.widest == "float64" and not _has_float64():
            raise ValueError(
                f"this call of {program.name} needs float64, for its dtype or its long rows: set jax_enable_x64"
            )
        operands = list(map(jnp.asarray, operands))
        rank = max(x.ndim for x in operands)
        # The primitive gives an index as a float, so that its rules of differentiation meet no integer.
        dtypes = [name if name in FLOATS else working_dtype(spec.widest) for name in term_dtypes(spec)]
        call = StaticCall(program, spec.widest, spec.axes, tuple(dtypes))
        terms = primitive.bind(call, *(with_rank(x, rank) for x in operands))
        return sum_to_outputs(spec, terms, lambda y, name: y.astype(name if name in FLOATS else int))

    def as_array(self, x: Array) -> Array:
        return jnp.asarray(_operand(x))

    def identity_mask(self, size: int, like: Array) -> Array:
        return jnp.eye(size, dtype=bool)

    def random_uniform(self, shape: tuple[int, ...], like: Array) -> Array:
        raise TypeError(f"JAX has no default generator: pass uniform=jax.random.uniform(key, {shape})")


FRONTEND = JaxFrontend()
