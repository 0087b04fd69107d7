"""Sum outputs to their shapes with an array library's own `sum`, for front ends whose kernels leave that undone."""

from collections.abc import Callable, Sequence
from typing import Any

from nonlin.frontends.base import Array
from nonlin.runtime.call import OutputSpec, working_dtype


def _summed_axes(spec: OutputSpec) -> Sequence[tuple[int, ...]]:
    return spec.sums or [()] * len(spec.dtypes)


def term_dtypes(spec: OutputSpec) -> tuple[str, ...]:
    """The dtype to compute each output in. The terms of a sum stay in the working type, so that it is rounded once."""
    pairs = zip(spec.dtypes, _summed_axes(spec), strict=True)
    return tuple(working_dtype(spec.widest) if axes else dtype for dtype, axes in pairs)


def sum_to_outputs(
    spec: OutputSpec, terms: Sequence[Array], cast: Callable[[Array, str], Array], accumulator: Any = None
) -> list[Array]:
    """Sum each array over its output's summed axes, in the dtype `accumulator`, and `cast` it to its output's dtype."""
    outputs = []
    for y, axes, dtype in zip(terms, _summed_axes(spec), spec.dtypes, strict=True):
        total = y.sum(axis=axes, keepdims=True, dtype=accumulator) if axes else y
        outputs.append(cast(total, dtype))
    return outputs
