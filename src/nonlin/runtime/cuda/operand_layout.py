"""How the operands of a launch lie in memory: their dimensions, and the accesses that those allow."""

import math
from collections.abc import Sequence

from nonlin.runtime.layout import Dimension, Layout, merge
from nonlin.targets.emitter import NUMBER
from nonlin.targets.triton.variant import FORMATS, WIDEST_ACCESS, OperandAccess, alignment

_MAX_INT32_OFFSET = 2**31 - 2**20  # offsets below this fit 32 bits, with room for the last tile to overhang


def static_stride(stride: int) -> int | None:
    """A stride of 0 or 1 is compiled into a kernel. Any other is an argument, for which this gives None."""
    return 0 if stride == 0 else 1 if stride == 1 else None


class OperandLayout:
    """The dimensions `outside` a row and `inside` it, merged, and slowest first in the operand that leads."""

    def __init__(self, layout: Layout, addresses: Sequence[int], inputs: int, *, has_rows: bool) -> None:
        self.formats, self.addresses, self.inputs, self.has_rows = layout.formats, addresses, inputs, has_rows
        every = [Dimension(*pair) for pair in zip(layout.shape, zip(*layout.strides, strict=True), strict=True)]
        # The leading operand is the first with the most elements of its own. With no rows, outputs come first.
        tensors = [index for index, format in enumerate(self.formats) if format not in (NUMBER, "bool")]
        if not has_rows:
            tensors.sort(key=lambda index: index < inputs)
        self.leading = max(tensors, key=lambda index: math.prod(n for n, strides in every if n != 1 and strides[index]))
        self.outside = self.sorted([dimension for axis, dimension in enumerate(every) if axis not in layout.axes])
        self.inside = merge([every[axis] for axis in layout.axes])
        self.item_size = max(FORMATS[self.formats[self.leading]].size, 2)
        self.widest_vector = WIDEST_ACCESS // self.item_size
        merged = self.dimensions
        reaches = [sum((n - 1) * strides[index] for n, strides in merged) for index in range(len(self.formats))]
        self.wide_offsets = any(reach >= _MAX_INT32_OFFSET for reach in (math.prod(n for n, _ in merged), *reaches))

    @property
    def dimensions(self) -> list[Dimension]:
        return [*self.outside, *self.inside]

    @property
    def length(self) -> int:
        return math.prod(dimension.size for dimension in self.inside)

    @property
    def rows(self) -> int:
        return math.prod(dimension.size for dimension in self.outside)

    @property
    def is_in_place(self) -> bool:
        tensors = [index for index in range(self.inputs) if self.formats[index] != NUMBER]
        return any(self.addresses[index] == address for index in tensors for address in self.addresses[self.inputs :])

    def sorted(self, dimensions: Sequence[Dimension]) -> list[Dimension]:
        real = [dimension for dimension in dimensions if dimension.size != 1]
        return merge(sorted(real, key=lambda dimension: dimension.strides[self.leading], reverse=True))

    def single(self, stride: int) -> Dimension:
        """Return a dimension of size 1 whose strides are like those of a larger one, so that both share a kernel."""
        return Dimension(1, tuple(0 if format == NUMBER else stride for format in self.formats))

    def put_last(self, dimension: Dimension) -> None:
        self.outside = [*(other for other in self.outside if other is not dimension), dimension]

    def longest_last(self, enough: int) -> None:
        """Let tiles span the longest of the outside dimensions, unless the last already has `enough` rows."""
        if len(self.outside) > 1 and self.outside[-1].size < enough:
            self.put_last(max(reversed(self.outside), key=lambda dimension: dimension.size))

    def _is_aligned(self, operand: int) -> bool:
        return self.addresses[operand] % alignment(self.formats[operand], self.widest_vector) == 0

    def _misalignments(self, fastest: Dimension, operand: int) -> list[int]:
        """Return how far a step in each of the other dimensions moves an operand off the alignment of vectors."""
        return [
            dimension.strides[operand] % self.widest_vector for dimension in self.dimensions if dimension is not fastest
        ]

    def vector_width(self, fastest: Dimension, *, may_be_ragged: bool) -> tuple[int, bool]:
        """Return the elements in one access along a dimension, and whether rows then begin or end inside an access."""
        contiguous = [operand for operand, stride in enumerate(fastest.strides) if stride == 1]
        misalignments = [self._misalignments(fastest, operand) for operand in contiguous]
        are_alike = all(each == misalignments[0] for each in misalignments) and all(map(self._is_aligned, contiguous))
        if not are_alike or not (contiguous or self._pairs(fastest)):
            return 1, False
        if fastest.size % self.widest_vector == 0 and not any(map(any, misalignments)):
            return self.widest_vector, False
        return (self.widest_vector, True) if may_be_ragged and contiguous else (1, False)

    def _pairs(self, fastest: Dimension) -> list[int]:
        """Return the operands that interleave with the next one."""
        found: list[int] = []
        for even, format in enumerate(() if self.has_rows else self.formats[:-1]):
            if (
                fastest.strides[even] == 2
                and even - 1 not in found
                and even + 1 != self.inputs
                and format == self.formats[even + 1]
                and self.addresses[even + 1] - self.addresses[even] == FORMATS[format].size
                and all(strides[even] == strides[even + 1] for _, strides in (*self.outside, fastest))
                and self._is_aligned(even)
                and not any(self._misalignments(fastest, even))
            ):
                found.append(even)
        return found

    def accesses(self, *, may_pair: bool) -> tuple[OperandAccess, ...]:
        pairs = self._pairs(self.inside[-1]) if may_pair else []
        return tuple(
            OperandAccess(
                format,
                tuple(static_stride(strides[operand]) for _, strides in self.dimensions),
                "even" if operand in pairs else "odd" if operand - 1 in pairs else "",
            )
            for operand, format in enumerate(self.formats)
        )
