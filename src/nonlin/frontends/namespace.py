"""What JAX, Dask and masked arrays share: a NumPy-like namespace, which joins arrays and sums gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.frontends.base import Array, Frontend, Rows, broadcast_axes, check_cotangent
from nonlin.frontends.numpy.operands import common_shape, prepare, result_dtype, working_dtype
from nonlin.graph.program import Program


def checked_dtype(program: Program, operands: Sequence[Array]) -> np.dtype[Any]:
    """The dtype of the result by NumPy's rules, with its errors for wrong types. No values are read."""
    stand_ins = [np.empty(0, x.dtype) if hasattr(x, "dtype") else x for x in operands]
    return result_dtype(program, prepare(program, stand_ins))


class NamespaceFrontend(Frontend):
    """Gradients are summed before they are rounded to a half type, and a parameter's has the parameter's dtype."""

    namespace: Any
    accumulator: Any = np.float64

    def result_dtype(self, program: Program, operands: Sequence[Array]) -> np.dtype[Any]:
        return checked_dtype(program, operands)

    def join(self, parts: Sequence[Array], *, interleave: bool) -> Array:
        if not interleave:
            return self.namespace.concatenate(parts, axis=-1)
        *leading, length = parts[0].shape
        return self.namespace.stack(parts, axis=-1).reshape(*leading, 2 * length)

    def gradients(
        self, program: Program, by: tuple[int, ...], dy: Array, operands: Sequence[Array], rows: Rows | None = None
    ) -> tuple[Array, ...]:
        backward, dy = program.vjp(by), self.aligned_cotangent(program, dy, operands, rows)
        arrays = [self.as_array(operand) for operand in operands]
        shapes = [x.shape for index, x in enumerate(arrays) if x.shape or index in by]
        is_whole = all(np.array_equal(shape, np.shape(dy), equal_nan=True) for shape in shapes)  # Dask has NaN lengths
        if is_whole and all(program.roles[index] == "data" for index in by):
            return self.evaluate(backward, (dy, *operands), rows)
        dtype, shape = self.result_dtype(backward, (dy, *operands)), common_shape(program, arrays)
        wide = self.as_array(dy).astype(working_dtype(dtype))
        check_cotangent(program, wide.shape, shape, common_shape(backward, [wide, *arrays]))
        gradients = []
        for index, terms in zip(by, self.evaluate(backward, (wide, *operands), rows), strict=True):
            like, axes = arrays[index], broadcast_axes(arrays[index].shape, shape)
            is_own = program.roles[index] == "parameter" and like.dtype.kind not in "biu"
            with np.errstate(all="ignore"):
                total = terms.sum(axis=axes, dtype=self.accumulator, keepdims=True) if axes else terms
                gradients.append(total.reshape(like.shape).astype(like.dtype if is_own else dtype))
        return tuple(gradients)
