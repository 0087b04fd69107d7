"""All that is fixed when a kernel is compiled. Sizes, strides and parameter values are not: they are arguments."""

from typing import Literal, NamedTuple, TypeAlias

from nonlin.graph.primitive import Precision

WIDEST_ACCESS = 16  # bytes
WARP = 32


class TritonType(NamedTuple):
    name: str
    size: int  # in bytes


FORMATS = {
    "bool": TritonType("i1", 1),
    "float16": TritonType("fp16", 2),
    "bfloat16": TritonType("bf16", 2),
    "float32": TritonType("fp32", 4),
    "float64": TritonType("fp64", 8),
    **{f"int{width}": TritonType(f"i{width}", width // 8) for width in (8, 16, 32, 64)},
    **{f"uint{width}": TritonType(f"u{width}", width // 8) for width in (8, 16, 32, 64)},
}

# What one block does:
#   whole        computes a tile from start to end: elementwise, or rows that fit in registers
#   single_pass  keeps one chunk of a long row in registers, and exchanges partial results with the row's other blocks
#   looped       loops over the chunks of a long row, once for each stage and once more to write it
#   reduce       writes the partial results of one chunk, for one stage, to a table
#   fold         merges a group of partial results into one
#   finish       merges the partial results of its rows, and writes one chunk of them
Strategy: TypeAlias = Literal["whole", "single_pass", "looped", "reduce", "fold", "finish"]


class OperandAccess(NamedTuple):
    """How a kernel reaches one operand."""

    format: str
    strides: tuple[int | None, ...] = ()  # the stride of each dimension if it is 0 or 1; None if it is an argument
    pair: Literal["", "even", "odd"] = ""  # two neighbouring operands that interleave are moved together
    # An output may be summed over the block's rows or columns. That dimension then counts blocks.
    sums_rows: bool = False
    sums_columns: bool = False


class Variant(NamedTuple):
    """A block works on `pieces` tiles of `rows` by `columns`, side by side.

    The first `outer` dimensions pick a row, and the tile spans the last of them. The others pick a column.
    """

    precision: Precision
    operands: tuple[OperandAccess, ...]  # inputs, then outputs
    outer: int = 0
    rows: int = 1
    columns: int = 1
    warps: int = 4
    pieces: int = 1
    vector_width: int = 1  # the elements in one access, of an operand with a stride of 1
    ragged: bool = False  # rows may begin and end inside such an access
    across: bool = False  # accesses run from row to row, not along a row
    wide_offsets: bool = False  # offsets need 64 bits
    chunked: bool = True  # or else a row ends in the last piece
    exact_fit: bool = False  # a row ends where the last piece does
    pipeline_stages: int = 0  # of a grid-stride loop over tiles of rows; 0 if a block takes one tile
    strategy: Strategy = "whole"
    stage: int = 0
    partial_slots: int = 0  # the partial results that a block can merge for each row
    registers: int | None = None  # the most that a thread may take
    approximate: bool = False  # the results have 16 bits, so the hardware's approximations will do

    @property
    def width(self) -> int:
        return self.pieces * self.columns

    def is_vectorized(self, access: OperandAccess) -> bool:
        stride = access.strides[self.outer - 1 if self.across else -1]
        return self.vector_width > 1 and (bool(access.pair) or stride == 1)


def alignment(format: str, vector_width: int) -> int:
    """Return the bytes to which a pointer must be aligned for accesses of `vector_width` elements."""
    return min(WIDEST_ACCESS, vector_width * FORMATS[format].size)
