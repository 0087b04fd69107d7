"""What a front end provides: how to read its library's arrays, and how to run a program on them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, TypeAlias
from weakref import WeakSet

import numpy as np

from nonlin.frontends.fast_path import FastPath
from nonlin.frontends.wrappers import require_lossless_conversion
from nonlin.graph.program import Program
from nonlin.runtime.call import FLOATS, Call, OutputSpec, Request, Shape, check_dtypes, row_axes, widest
from nonlin.runtime.checks import Check, run_checks, unreadable_checks
from nonlin.runtime.layout import broadcast
from nonlin.targets.emitter import NUMBER

Array: TypeAlias = Any
PackedLayout: TypeAlias = Literal["gate_first", "gate_last", "interleaved"]

# The definitions of built-ins and of their gated forms, for a front end that has another way to compute some.
BUILT_IN_DEFINITIONS: WeakSet[Any] = WeakSet()


def halves(shape: Sequence[int], layout: PackedLayout) -> tuple[slice, slice]:
    """Where the gate and the up values lie on the last axis."""
    if layout not in ("gate_first", "gate_last", "interleaved"):
        raise ValueError(f"layout must be 'gate_first', 'gate_last' or 'interleaved', not {layout!r}")
    if not shape or shape[-1] % 2:
        raise ValueError(f"a packed input needs a last axis of even length, but its shape is {tuple(shape)}")
    if layout == "interleaved":
        return slice(0, None, 2), slice(1, None, 2)
    first, last = slice(None, shape[-1] // 2), slice(shape[-1] // 2, None)
    return (first, last) if layout == "gate_first" else (last, first)


def is_same_shape(shape: Shape, wanted: Shape) -> bool:
    """Dask gives NaN for a size that it does not know."""
    return len(shape) == len(wanted) and all(a == b or (a != a and b != b) for a, b in zip(shape, wanted, strict=True))


def is_number(value: Any) -> bool:
    return type(value) in (float, int, bool)


class Frontend:
    """A library with kernels supplies `run`. One that wraps other arrays overrides `evaluate` instead."""

    namespace: Any = np

    def fast_path(self, bound_values: tuple[Any, ...], *, is_single: bool) -> FastPath | None:
        """A new, empty fast path for one method of one activation, if this library has any."""
        return None

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        """The results, from one array or number for each operand of the request.

        `out` is an array for the only result, or a tuple with an array or None for each.
        """
        operands = self.prepare(request, values)
        call = self.analyse(request, operands)
        run_checks(call.checks, values[request.seeds :], self.readable)
        if type(out) is tuple:
            return self.write_tuple(call, call.aligned(operands), out)
        if out is not None:
            self.write(call, call.aligned(operands), out)
            return (out,)
        return self.results(call, self.run(call.program, call.spec, call.aligned(operands)))

    def prepare(self, request: Request, values: Sequence[Array]) -> list[Array]:
        """Arrays of this library, and floats."""
        return [
            float(value) if is_number(value) and role != "mask" else self.as_array(value)
            for value, role in zip(values, request.roles, strict=True)
        ]

    def analyse(self, request: Request, operands: Sequence[Array]) -> Call:
        dtypes, shapes = zip(*map(self.describe, operands), strict=True)
        check_dtypes(request, dtypes)
        data = [x for x, role in zip(operands, request.roles, strict=True) if role == "data"]
        unchecked = self.unchecked(request, operands) if request.unchecked is None else request.unchecked
        return Call(request, shapes, dtypes, self.common_dtype(data), unchecked)

    def unchecked(self, request: Request, values: Sequence[Array]) -> tuple[Check, ...]:
        """The checks that cannot be run on these values. The results are then NaN where one would have failed."""
        return unreadable_checks(request.checks, values[request.seeds :], self.readable)

    def results(self, call: Call, outputs: Sequence[Array]) -> list[Array]:
        return [self.squeeze(y, axes) if axes else y for y, axes in zip(outputs, call.squeezed, strict=True)]

    def as_array(self, x: Array) -> Array:
        """`x` as something with a shape, that can be sliced."""
        raise NotImplementedError

    def describe(self, x: Array) -> tuple[str, Shape]:
        """The name of its dtype, and its shape."""
        if type(x) is float:
            return NUMBER, ()
        x = self.as_array(x)
        return self.name_of(x.dtype), tuple(x.shape)

    def describe_rows(self, x: Array, axis: Any) -> tuple[str, Shape, int]:
        """The dtype of results from `x`, its shape, and the position of an axis."""
        shape = self.describe(x)[1]
        if not hasattr(axis, "__index__"):
            raise TypeError(f"axis must be an int here, not {axis!r}")
        return (
            self.common_dtype([self.as_array(x)]),
            shape,
            np.lib.array_utils.normalize_axis_index(axis, len(shape), "axis"),
        )

    def in_order_of(self, logits: Array, axis: Any, labels: Array, weight: Array) -> tuple[Array, Array]:
        """The labels and the class weights of a loss, so that they pair up with the logits by position."""
        return labels, weight

    def name_of(self, dtype: Any) -> str:
        return numpy_name(dtype)

    def common_dtype(self, data: Sequence[Array]) -> str:
        """That of a result. By NumPy's rules, integers and booleans count as float64, and numbers do not count."""
        names = [self.name_of(x.dtype) for x in data if type(x) is not float]
        return widest(*(name if name in FLOATS else "float64" for name in names or ["float64"]))

    def readable(self, x: Array) -> np.ndarray[Any, Any] | None:
        """The values of a parameter, unless they are on a device, lazy or traced."""
        if isinstance(x, list | tuple):
            require_lossless_conversion(x)  # it may hold tensors that NumPy would fail to read
        return np.asanyarray(x) if isinstance(x, np.ndarray | np.generic | list | tuple | int | float) else None

    def run(self, program: Program, spec: OutputSpec, operands: Sequence[Array]) -> Sequence[Array]:
        """The outputs, each with as many axes as the operands have together."""
        raise NotImplementedError

    def write(self, call: Call, operands: Sequence[Array], out: Array) -> None:
        raise NotImplementedError

    def write_tuple(self, call: Call, operands: Sequence[Array], outs: tuple[Array, ...]) -> Sequence[Array]:
        """The results, each written to its entry of `outs`, or new where that is None."""
        raise TypeError(f"{call.program.name} takes no out= on these arrays: use its results")

    def squeeze(self, y: Array, axes: tuple[int, ...]) -> Array:
        return y.squeeze(axes)

    def join(self, parts: Sequence[Array], *, interleave: bool) -> Array:
        """Arrays of one shape, side by side or interleaved on the last axis."""
        if not interleave:
            return self.namespace.concatenate(parts, axis=-1)
        *leading, length = parts[0].shape
        return self.namespace.stack(parts, axis=-1).reshape(*leading, 2 * length)

    def identity_mask(self, size: int, like: Array) -> Array:
        """A boolean identity matrix that combines with `like`. This one is a view of 2·size bytes."""
        return np.ndarray((size, size), bool, bytes(size) + b"\1" + bytes(size), size, (-1, 1))

    def random_uniform(self, shape: Shape, like: Array) -> Array:
        """Numbers in [0, 1) that combine with `like`, from the library's default generator."""
        return np.random.random(shape)

    def uniform_for_rows(self, logits: Array, axis: Any, parameters: Sequence[Array]) -> Array:
        """A random number in [0, 1) for each row of a call, which its parameters may give more rows than the logits."""
        shape, axes = self.shape_and_axes(logits, axis, parameters)
        return self.random_uniform(tuple([n for index, n in enumerate(shape) if index not in axes]), logits)

    def shape_and_axes(self, logits: Array, axis: Any, parameters: Sequence[Array]) -> tuple[Shape, tuple[int, ...]]:
        """The shape of the operands together, and the positions of a row's axes in it."""
        shape = self.describe(logits)[1]
        if axis is not None and not isinstance(axis, int | tuple | list):  # another library's integer
            axis = self.describe_rows(logits, axis)[2] - len(shape)
        for x in parameters:
            with suppress(ValueError):  # the call itself names the arguments that do not broadcast
                shape = broadcast([shape, tuple(np.shape(x))])
        return shape, row_axes(tuple(axis) if isinstance(axis, list) else axis, len(shape))

    def is_shaped_like(self, x: Array, other: Array, shape_of: Callable[[Array], Shape]) -> bool:
        """Whether `other` is one number, or pairs up with `x` entry for entry."""
        return not (shape := shape_of(other)) or is_same_shape(shape, shape_of(x))

    def split(self, x: Array, layout: PackedLayout) -> tuple[Array, Array]:
        x = self.as_array(x)
        gate, up = halves(x.shape, layout)
        return x[..., gate], x[..., up]

    def packed(
        self, request: Request, x: Array, parameters: Sequence[Array], layout: PackedLayout, out: Array = None
    ) -> Array:
        return self.evaluate(request, (*self.split(x, layout), *parameters), out)[0]

    def packed_gradient(
        self, request: Request, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        gradients = self.evaluate(request, (dy, *self.split(x, layout), *parameters))
        return self.join(gradients[::-1] if layout == "gate_last" else gradients, interleave=layout == "interleaved")

    def gated_product(self, request: Request, operands: Sequence[Array], x: Array) -> Array | None:
        """The request on two projections of `x`, whose weights lead the operands. None if no one kernel does that."""
        return None

    def linear(self, x: Array, weight: Array) -> Array:
        """x·weightᵀ, by the library's own matrix product."""
        x, weight = self.as_array(x), self.as_array(weight)
        with np.errstate(all="ignore"):
            product = x @ weight.T
            # ml_dtypes multiplies bfloat16 matrices into float32.
            return product.astype(x.dtype) if x.dtype == weight.dtype != product.dtype else product


@lru_cache(maxsize=64)
def numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.name in FLOATS or dtype.kind in "biu" else str(dtype)
