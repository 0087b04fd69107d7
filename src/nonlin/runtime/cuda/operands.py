"""How the operands of a launch lie in memory: their dimensions, and the accesses that those allow."""

import math
from collections.abc import Sequence

from nonlin.runtime.layout import Dimension, Layout, merge
from nonlin.targets.emitter import NUMBER
from nonlin.targets.triton.variant import FORMATS, WIDEST_ACCESS, Access, alignment

_NEAR = 2**31 - 2**20  # offsets below this fit 32 bits, with room for the last tile to overhang


def step_of(stride: int) -> int | None:
    return 0 if stride == 0 else 1 if stride == 1 else None


class Operands:
    """The dimensions `outside` a row and `inside` it, merged, and slowest first in the operand that leads."""

    def __init__(self, layout: Layout, addresses: Sequence[int], inputs: int, *, has_rows: bool) -> None:
        self.formats, self.addresses, self.inputs, self.has_rows = layout.formats, addresses, inputs, has_rows
        every = [Dimension(*pair) for pair in zip(layout.shape, zip(*layout.strides, strict=True), strict=True)]
        # The layout that matters most: the first with the most elements of its own, and with no rows an output's.
        tensors = [index for index, format in enumerate(self.formats) if format not in (NUMBER, "bool")]
        tensors = tensors if has_rows else [*(index for index in tensors if index >= inputs), *tensors]
        self.lead = max(tensors, key=lambda index: math.prod(n for n, strides in every if n != 1 and strides[index]))
        self.outside = self.sorted([dimension for axis, dimension in enumerate(every) if axis not in layout.axes])
        self.inside = merge([every[axis] for axis in layout.axes])
        self.item_size = max(FORMATS[self.formats[self.lead]][1], 2)
        self.lanes = WIDEST_ACCESS // self.item_size
        merged = self.dimensions
        reaches = [sum((n - 1) * strides[index] for n, strides in merged) for index in range(len(self.formats))]
        self.far = any(reach >= _NEAR for reach in (math.prod(n for n, _ in merged), *reaches))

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
        return merge(sorted(real, key=lambda dimension: dimension.strides[self.lead], reverse=True))

    def single(self, stride: int) -> Dimension:
        """A dimension of size 1 whose strides are like those of a larger one, so that both share a kernel."""
        return Dimension(1, tuple(0 if format == NUMBER else stride for format in self.formats))

    def put_last(self, dimension: Dimension) -> None:
        self.outside = [*(other for other in self.outside if other is not dimension), dimension]

    def longest_last(self, enough: int) -> None:
        if len(self.outside) > 1 and self.outside[-1].size < enough:
            self.put_last(max(reversed(self.outside), key=lambda dimension: dimension.size))

    def _is_aligned(self, operand: int) -> bool:
        return self.addresses[operand] % alignment(self.formats[operand], self.lanes) == 0

    def _skews(self, lane: Dimension, operand: int) -> list[int]:
        """How far each of the other dimensions moves it off the grid of wide accesses."""
        return [dimension.strides[operand] % self.lanes for dimension in self.dimensions if dimension is not lane]

    def width(self, lane: Dimension, *, may_be_ragged: bool) -> tuple[int, bool]:
        """The elements in an access along `lane`, and whether rows are then ragged."""
        dense = [operand for operand, stride in enumerate(lane.strides) if stride == 1]
        skews = [self._skews(lane, operand) for operand in dense]
        are_alike = all(each == skews[0] for each in skews) and all(map(self._is_aligned, dense))
        if not are_alike or not (dense or self._pairs(lane)):
            return 1, False
        if lane.size % self.lanes == 0 and not any(map(any, skews)):
            return self.lanes, False
        return (self.lanes, True) if may_be_ragged and dense else (1, False)

    def _pairs(self, lane: Dimension) -> list[int]:
        """The operands that interleave with the next one."""
        found: list[int] = []
        for even, format in enumerate(() if self.has_rows else self.formats[:-1]):
            if (
                lane.strides[even] == 2
                and even - 1 not in found
                and even + 1 != self.inputs
                and format == self.formats[even + 1]
                and self.addresses[even + 1] - self.addresses[even] == FORMATS[format][1]
                and all(strides[even] == strides[even + 1] for _, strides in (*self.outside, lane))
                and self._is_aligned(even)
                and not any(self._skews(lane, even))
            ):
                found.append(even)
        return found

    def accesses(self, *, may_pair: bool) -> tuple[Access, ...]:
        pairs = self._pairs(self.inside[-1]) if may_pair else []
        return tuple(
            Access(
                format,
                tuple(step_of(strides[operand]) for _, strides in self.dimensions),
                "even" if operand in pairs else "odd" if operand - 1 in pairs else "",
            )
            for operand, format in enumerate(self.formats)
        )
