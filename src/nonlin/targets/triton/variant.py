"""All that is fixed when a kernel is compiled. Sizes, strides and parameter values are not: they are arguments."""

from typing import Literal, NamedTuple, TypeAlias

from nonlin.graph.primitive import Precision

WIDEST_ACCESS = 16  # bytes
WARP = 32

# Triton's name for each tensor format, and its size in bytes.
FORMATS = {
    "bool": ("i1", 1),
    "float16": ("fp16", 2),
    "bfloat16": ("bf16", 2),
    "float32": ("fp32", 4),
    "float64": ("fp64", 8),
    **{
        f"{prefix}int{width}": (f"{prefix or 'i'}{width}", width // 8)
        for prefix in ("", "u")
        for width in (8, 16, 32, 64)
    },
}

# What one block does:
#   whole    computes a tile from start to end: elementwise, or rows that fit on chip
#   met      keeps one chunk of a long row on chip, and meets the row's other blocks after each stage
#   looped   walks a long row chunk by chunk, once for each stage and once more to write it
#   reduce   writes the partial results of one chunk, for one stage, to a table
#   fold     merges a group of partial results into one
#   finish   merges the partial results of its rows, and writes one chunk of them
Method: TypeAlias = Literal["whole", "met", "looped", "reduce", "fold", "finish"]


class Access(NamedTuple):
    """How a kernel reaches one operand."""

    format: str
    steps: tuple[int | None, ...] = ()  # the stride of each dimension if it is 0 or 1; None if it is an argument
    pair: Literal["", "even", "odd"] = ""  # two neighbouring operands that interleave are moved together
    # An output may be summed over the block's rows or columns. That dimension then counts blocks.
    sums_rows: bool = False
    sums_columns: bool = False


class Variant(NamedTuple):
    """A block works on `pieces` tiles of `rows` by `columns`, side by side.

    The first `outer` dimensions pick a row, and the tile spans the last of them. The others pick a column.
    """

    precision: Precision
    operands: tuple[Access, ...]  # inputs, then outputs
    outer: int = 0
    rows: int = 1
    columns: int = 1
    warps: int = 4
    pieces: int = 1
    lanes: int = 1  # the elements in one access, of an operand with a step of 1
    ragged: bool = False  # rows may begin and end inside such an access
    across: bool = False  # accesses run from row to row, not along a row
    far: bool = False  # offsets need 64 bits
    chunked: bool = True  # or else a row ends in the last piece
    flush: bool = False  # a row ends where the last piece does
    walks: int = 0  # a block takes many tiles of rows in turn, and has this many of them on their way from memory
    method: Method = "whole"
    stage: int = 0
    seats: int = 0  # the partial results that a block can merge for each row
    registers: int | None = None  # the most that a thread may take
    rough: bool = False  # the results have 16 bits, so the hardware's approximations will do

    @property
    def width(self) -> int:
        return self.pieces * self.columns

    def is_wide(self, access: Access) -> bool:
        return self.lanes > 1 and (bool(access.pair) or access.steps[self.outer - 1 if self.across else -1] == 1)


def alignment(format: str, lanes: int) -> int:
    """The bytes to which a pointer must be aligned for accesses of `lanes` elements."""
    return min(WIDEST_ACCESS, lanes * FORMATS[format][1])
