"""An entry of a table: a prepared task, written as the words that the replay reads.

The words are a header, a record for each operand, and a record for each output. An entry holds no size. In its place
stands a product: up to eight indices into the call's distinct sizes, one in each byte of a word.
"""

import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from nonlin.frontends.pytorch import internals, threads
from nonlin.frontends.pytorch.fast_path.signature import distinct_sizes
from nonlin.frontends.pytorch.fast_path.task import Operands, PreparedTask
from nonlin.frontends.pytorch.operands import tensors_in
from nonlin.runtime.cpu.arguments import MAX_RANK, size_class_of

# The header. A Python object is given by its address, and None by zero.
(
    GUARD,  # (*distinct tensors) tests what DLPack leaves out
    ROW_COUNT,  # a product
    LENGTH,  # a product
    SIZE_CLASSES,  # of those two, in a byte each
    EXACT_LENGTH,  # or zero for any of its class
    OPERAND_COUNT,
    OUTPUT_COUNT,
    ALLOCATE,  # (shape, strides, dtype)
    PLANS,  # the Plans; or if there is a MAKE_PLANS, a dict of them by sizes and strides
    MAKE_PLANS,  # (key, operands, outputs), for what that dict lacks
    RESIZES,  # whether the kernel's plan must be fitted to the row count and the length
    TEAM_SIZE,  # ()
    FILL,  # (operands, outputs) runs the kernel, if no plan does
    FINISH,  # (outputs, *operands) gives the results
    HEADER_WORDS,
) = range(15)

# An operand is the value at POSITION, or else the object DEFAULT. If IS_NUMBER, it is made a Python float.
POSITION, DEFAULT, IS_NUMBER, OPERAND_WORDS = range(4)

# An output with a DTYPE is allocated, and one without is the value at POSITION. Sizes and strides are products.
DTYPE, RANK, SHAPE = range(1, 4)
STRIDES = SHAPE + MAX_RANK
OUTPUT_WORDS = STRIDES + MAX_RANK


class Entry(NamedTuple):
    """The words of an entry, and the objects whose addresses they or their signature hold."""

    words: bytes
    kept_alive: list[Any]


class Positions(NamedTuple):
    """Where a call's operands and given outputs are among its values. An operand beyond the values is a default."""

    operands: Sequence[int]
    outputs: Sequence[int] = ()


class _EntryWriter:
    def __init__(self, values: Sequence[Any]) -> None:
        self._size_indices = {size: index for index, size in enumerate(distinct_sizes(values))}
        self.kept_alive: list[Any] = []

    def product(self, sizes: Sequence[int]) -> int:
        return int.from_bytes(bytes([self._size_indices[size] for size in sizes if size != 1]), "little")

    def products(self, factors: Sequence[Sequence[int]]) -> list[int]:
        """One product for each axis, padded to the highest rank."""
        return [*map(self.product, factors), *[0] * (MAX_RANK - len(factors))]

    def address(self, value: Any) -> int:
        self.kept_alive.append(value)
        return 0 if value is None else id(value)


def make_entry(
    prepared: PreparedTask, values: Sequence[Any], operands: Operands, positions: Positions, in_signature: Any
) -> Entry:
    """`in_signature` holds the objects that the signature knows by their addresses."""
    writer, make_guard = _EntryWriter(values), internals.guard_maker()
    assert make_guard is not None  # or there would be no signature
    distinct_tensors = list({id(x): x for x in tensors_in(values)}.values())
    rows, length = math.prod(prepared.row_count_factors), math.prod(prepared.length_factors)
    header = {
        GUARD: writer.address(make_guard(distinct_tensors)),
        ROW_COUNT: writer.product(prepared.row_count_factors),
        LENGTH: writer.product(prepared.length_factors),
        SIZE_CLASSES: size_class_of(rows) << 8 | size_class_of(length),
        EXACT_LENGTH: length if prepared.task.needs_exact_length else 0,
        OPERAND_COUNT: len(operands),
        OUTPUT_COUNT: len(positions.outputs) + len(prepared.new_outputs),
        ALLOCATE: writer.address(prepared.allocate),
        PLANS: writer.address(prepared.fixed_plans or prepared.plans_by_layout),
        MAKE_PLANS: writer.address(None if prepared.fixed_plans else prepared.make_plans),
        RESIZES: int(prepared.resizes),
        TEAM_SIZE: writer.address(threads.team_size),
        FILL: writer.address(prepared.fill),
        FINISH: writer.address(prepared.task.finish),
    }
    words = [header[index] for index in range(HEADER_WORDS)]
    for position, x in zip(positions.operands, operands, strict=True):
        source = [position, 0] if position < len(values) else [0, writer.address(x)]
        words += [*source, int(type(x) is float)]
    for position in positions.outputs:
        words += [position, *[0] * (OUTPUT_WORDS - 1)]
    for dtype, shape, stride_factors in prepared.new_outputs:
        words += [0, writer.address(dtype), len(shape)]
        words += writer.products([[size] for size in shape]) + writer.products(stride_factors)
    # A plan holds the addresses of kernels, which live as long as the task's program does.
    return Entry(array("Q", words).tobytes(), [prepared, in_signature, *writer.kept_alive])
