"""Decide when a forward pass saves values of each row, such as its logsumexp, for the backward pass."""

import math

from nonlin.graph.program import Program
from nonlin.graph.saving import Saving, saving
from nonlin.graph.stages import needs_whole_rows
from nonlin.runtime.call import OutputSpec, Shape, working_dtype

# Below these, finding the values again costs less than allocating them, or than the memory that they take.
_MIN_ELEMENTS = 8192
_MIN_LENGTH_PER_SAVED_VALUE = 32


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def saving_that_pays(program: Program, spec: OutputSpec, by: tuple[int, ...], shape: Shape) -> Saving | None:
    """The two passes with saved values, for operands of this common shape, or None if saving gains nothing."""
    if not program.spans_rows or not (found := saving(program, by, spec.precision(program))).extra:
        return None
    if not all(type(size) is int for size in shape):  # a test of a symbolic size would compile the graph twice
        return found
    # Sizes count to a factor of two, so that all calls that share an entry of the fast path decide alike.
    length = math.prod(shape[axis] for axis in spec.axes)
    rows, length = _next_power_of_two(math.prod(shape) // max(length, 1)), _next_power_of_two(length)
    are_rows_costly = length >= _MIN_LENGTH_PER_SAVED_VALUE * found.extra or needs_whole_rows(program)
    return found if rows * length >= _MIN_ELEMENTS and are_rows_costly else None


def with_saved_values(program: Program, spec: OutputSpec, by: tuple[int, ...]) -> tuple[Program, OutputSpec]:
    """The forward pass whose outputs are followed by what the gradients by these operands read of each row."""
    found = saving(program, by, spec.precision(program))
    dtypes = spec.dtypes + (working_dtype(spec.widest),) * found.extra
    sums = spec.sums + ((),) * found.extra if spec.sums else ()
    return found.forward, spec._replace(dtypes=dtypes, sums=sums)
