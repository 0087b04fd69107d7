"""Which elements a block works on, and how it loads and stores them.

Triton moves 16 bytes at once only where it can prove that addresses and masks keep to multiples of that. So the kernel
rounds offsets and lengths to whole vectors, which changes nothing when the plan is right.

A ragged row begins and ends inside a vector. Its tiles take the whole vectors, and an `EdgeTile` what is left over.
"""

from collections.abc import Sequence
from copy import copy

from nonlin.targets.triton.variant import WARP, OperandAccess, Variant
from nonlin.targets.triton.writer import KernelWriter


def all_of(*conditions: str | None) -> str | None:
    return " & ".join(f"({condition})" for condition in conditions if condition) or None


class RowGroup:
    """The rows that a block works on, and their addresses.

    As it is built, it has one row, which stands for the block's group of tiles; `at` gives the rows of one tile.
    Without a grid-stride loop, a group is one tile.
    """

    def __init__(self, writer: KernelWriter, variant: Variant) -> None:
        self.writer, self.variant = writer, variant
        self.index_type = "tl.int64" if variant.wide_offsets else "tl.int32"
        block = writer.let(f"tl.program_id(0).to({self.index_type})", "block")
        self.chunk, self.group, self.count, self.in_bounds = block, "0", 1, all_of()
        self.indices: list[str] = []
        self._outside: str | None = None
        if not variant.outer:
            return
        self.chunk = self.zero
        if variant.chunked and variant.strategy != "looped":
            block, self.chunk = self.unravel(block, [self.integer("chunks")])
        if variant.outer > 1:
            self._outside, block = self.unravel(block, [self.integer("groups")])
            self.indices = self.unravel(self._outside, [self.integer(f"size{d}") for d in range(1, variant.outer - 1)])
        self.group = block
        self.indices.append(block)

    def at(self, tile: str) -> "RowGroup":
        variant, rows = self.variant, copy(self)
        if variant.rows > 1:
            tile = self.writer.let(f"{tile} * {variant.rows} + {self.arange(variant.rows)}[:, None]", "row")
            rows.in_bounds = self.writer.let(
                f"{tile} < {self.round_to_vector(self.size) if variant.across else self.size}", "in_bounds"
            )
        rows.count, rows.indices = variant.rows, [*self.indices[:-1], tile][: variant.outer]
        return rows

    def in_pieces(self, count: int) -> "RowGroup":
        """Return the same rows, with each chunk cut into that many pieces."""
        rows = copy(self)
        rows.variant = self.variant._replace(pieces=count, columns=self.variant.width // count)
        return rows

    @property
    def zero(self) -> str:
        return f"tl.full([], 0, {self.index_type})"

    @property
    def size(self) -> str:
        return self.integer(f"size{self.variant.outer - 1}")

    def cell(self, table: str, chunk: str, count: str) -> str:
        """Return the offset of a partial result, among tables that have `count` of them for each row."""
        row = f"({self._outside} * {self.size} + {self.indices[-1]})" if self._outside else self.indices[-1]
        rows = self.integer("all_rows")
        within = f"{chunk} * {rows} + {row}" if self.variant.across else f"{row} * {count} + {chunk}"
        return f"({table} * {rows} * {count} + {within})"

    def integer(self, name: str) -> str:
        """Ask for an integer argument, which the plan supplies."""
        self.writer.argument(name, "i64" if self.variant.wide_offsets else "i32")
        return name

    def arange(self, count: int) -> str:
        return f"tl.arange(0, {count}).to({self.index_type})"

    def unravel(self, index: str, inner_sizes: Sequence[str]) -> list[str]:
        indices: list[str] = []
        for size in reversed(inner_sizes):
            indices.insert(0, self.writer.let(f"{index} % ({size})", "index"))
            index = self.writer.let(f"{index} // ({size})", "index")
        return [index, *indices]

    def round_to_vector(self, value: str, *, up: bool = False) -> str:
        vector_width = self.variant.vector_width
        return (
            f"(({value}{f' + {vector_width - 1}' if up else ''}) >> {vector_width.bit_length() - 1}) * {vector_width}"
        )

    def offset(self, operand: int, indices: dict[int, str]) -> str:
        """Return an operand's offset in elements, from the indices of some dimensions."""
        strides = self.variant.operands[operand].strides
        terms = [
            index if strides[dimension] else f"{index} * {self.integer(f'stride{operand}_{dimension}')}"
            for dimension, index in indices.items()
            if strides[dimension] != 0
        ]
        return " + ".join(terms) or "0"

    def pointers(self, operand: int, columns: Sequence[str] = (), along: tuple[str, str] | None = None) -> str:
        """Return pointers into an operand. `columns` index the last dimensions.

        `along` splits the last of those into a number and a range.
        The range is added last, so that a thread needs only one address for all its accesses.
        """
        variant, access = self.variant, self.variant.operands[operand]
        indices = dict(enumerate(self.indices)) | dict(enumerate(columns, len(access.strides) - len(columns)))
        if variant.across and variant.is_vectorized(access):
            row = indices.pop(variant.outer - 1)
            return f"operand{operand} + ({self.round_to_vector(self.offset(operand, indices))} + {row})"
        if along is None or len(columns) > 1 or not (access.pair or access.strides[-1] == 1):
            return f"operand{operand} + ({self.offset(operand, indices)})"
        offset = self.offset(operand, dict(enumerate(self.indices)))
        offset = self.round_to_vector(offset, up=variant.ragged) if variant.is_vectorized(access) else offset
        return f"operand{operand} + ({offset} + {along[0]}) + {along[1]}"

    def mask(self, access: OperandAccess) -> str | None:
        return None if access.strides[self.variant.outer - 1] == 0 else self.in_bounds

    def load(self, operand: int) -> str:
        """Load an operand that has one value for each row."""
        return self.writer.let(f"tl.load({self.pointers(operand)}, {self.mask(self.variant.operands[operand])})")

    def store(self, operand: int, value: str, chunk: str) -> None:
        """Store one value for each row, or for each chunk of it if the operand sums its columns."""
        sums = self.variant.operands[operand].sums_columns
        pointers = f"{self.pointers(operand, [chunk] if sums else [])} + tl.full([{self.count}, 1], 0, tl.int32)"
        is_first = f"{chunk} == tl.full([1, 1], 0, tl.int32)" if self.variant.chunked and not sums else None
        self.writer.do(f"tl.store({pointers}, {value}, {all_of(self.in_bounds, is_first)})")


class Tile:
    """One piece of one chunk of some rows. `in_bounds` marks the columns inside the row, and is None if all are."""

    is_stored: str | None = None  # a condition for all its stores

    def __init__(self, rows: RowGroup, chunk: str, piece: int | str) -> None:
        self.rows, self.writer, self.variant = rows, rows.writer, rows.variant
        variant, let = self.variant, self.writer.let
        self.columns, self._shift = variant.columns, f"{piece} * {variant.columns}"
        self.origin = let(f"{chunk} * {variant.width}", "origin")
        self.head, self.end = "0", rows.integer("length")  # the elements before the first whole access, and after them
        if variant.ragged:
            leading = next(index for index, access in enumerate(variant.operands) if variant.is_vectorized(access))
            self.head = let(
                f"(0 - ({rows.offset(leading, dict(enumerate(rows.indices)))})) & {variant.vector_width - 1}", "head"
            )
            self.end = f"tl.maximum({self.end} - {self.head}, 0)"
        self.end = self.end if variant.across else let(rows.round_to_vector(self.end), "end")
        is_full = not (variant.chunked or variant.ragged) and (piece != variant.pieces - 1 or variant.exact_fit)
        position = let(" + ".join(self._along(1)), "position")
        self.in_bounds = None if is_full else let(f"{position} < {self.end}", "in_bounds")
        self.column = let(f"{position} + {self.head}", "column") if variant.ragged else position
        inner = range(variant.outer + 1, len(variant.operands[0].strides))
        self.indices = rows.unravel(self.column, [rows.integer(f"size{d}") for d in inner])

    def _along(self, step: int) -> tuple[str, str]:
        """Return the chunk's offset, and the range within it. Interleaved pairs have a step of 2."""
        vector_width = f"({self.rows.arange(step * self.columns)} + {step} * {self._shift})[None, :]"
        return f"{step} * {self.origin}", vector_width

    def _pointers(self, operand: int) -> str:
        return self.rows.pointers(operand, self.indices, self._along(2 if self.variant.operands[operand].pair else 1))

    def _shape(self, step: int = 1) -> str:
        return f"[{self.rows.count}, {step * self.columns}]"

    def _has_columns(self, access: OperandAccess) -> bool:
        return any(step != 0 for step in access.strides[self.variant.outer :])

    def _mask(self, access: OperandAccess) -> str | None:
        """Return an operand's mask. One that is broadcast along the columns needs none for them."""
        columns = f"{' + '.join(self._along(2))} < 2 * {self.end}" if access.pair else self.in_bounds
        return all_of(self.rows.in_bounds, columns) if self._has_columns(access) else self.rows.mask(access)

    def load(self, operand: int, eviction: str) -> str:
        access, pointers = self.variant.operands[operand], self._pointers(operand)
        if self._has_columns(access):  # a single row, for all to share, would be passed round in shared memory
            pointers = f"tl.broadcast_to({pointers}, {self._shape(2 if access.pair else 1)})"
        return self.writer.let(f"tl.load({pointers}, {self._mask(access)}, eviction_policy={eviction!r})")

    def load_pair(self, even: int) -> tuple[str, str]:
        both = self.load(even, "")
        halves = self.writer.let(f"tl.split(tl.reshape({both}, [{self.rows.count}, {self.columns}, 2]))")
        return f"{halves}[0]", f"{halves}[1]"

    def store(self, operand: int, value: str) -> None:
        mask = all_of(self._mask(self.variant.operands[operand]), self.is_stored)
        self.writer.do(f"tl.store({self._pointers(operand)}, {value}, {mask})")

    def store_pair(self, even: int, *values: str) -> None:
        joined = f"tl.join({', '.join(f'tl.broadcast_to({value}, {self._shape()})' for value in values)})"
        self.store(even, f"tl.reshape({joined}, {self._shape(2)})")


class EdgeTile(Tile):
    """The elements at both ends of ragged rows, which move one at a time. They belong to the first chunk."""

    def __init__(self, rows: RowGroup, chunk: str) -> None:
        super().__init__(rows, chunk, 0)
        # With fewer elements than threads, Triton might have every thread compute them all.
        self.columns, let = max(2 * self.variant.vector_width, self.variant.warps * WARP // rows.count), self.writer.let
        lane = let(f"{rows.arange(self.columns)}[None, :]", "lane")
        self.column = let(f"tl.where({lane} < {self.head}, {lane}, {lane} + {self.end})", "column")
        self.in_bounds = let(f"{self.column} < tl.where({chunk} == 0, {rows.integer('length')}, 0)", "in_bounds")

    def _pointers(self, operand: int) -> str:
        return self.rows.pointers(operand, [self.column])


def tiles_of(rows: RowGroup, chunk: str) -> list[Tile]:
    pieces = [Tile(rows, chunk, piece) for piece in range(rows.variant.pieces)]
    return [*pieces, EdgeTile(rows, chunk)] if rows.variant.ragged else pieces
