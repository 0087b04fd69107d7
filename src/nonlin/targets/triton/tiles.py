"""Which elements a block works on, and how it loads and stores them.

Triton moves 16 bytes at once only where it can prove that addresses and masks keep to such a grid. So offsets and
lengths are rounded to the grid in the kernel's own text, which changes nothing when the plan is right.

A ragged row begins `skew` elements into an access. Its loads take whole aligned accesses, and drop the elements of its
neighbours; its stores write the elements at each end one at a time.
"""

from collections.abc import Sequence

from nonlin.targets.triton.source import Source
from nonlin.targets.triton.variant import Access, Variant


def all_of(*conditions: str | None) -> str | None:
    return " & ".join(f"({condition})" for condition in conditions if condition) or None


class Rows:
    """The rows of this block."""

    def __init__(self, source: Source, variant: Variant, *, chunked: bool) -> None:
        self.source, self.variant = source, variant
        self.index_type = "tl.int64" if variant.far else "tl.int32"
        block = source.let(f"tl.program_id(0).to({self.index_type})", "block")
        self.chunk, self.row, self.live = block, "0", None
        self.indices: list[str] = []
        if not variant.outer:
            return
        self.chunk = "0"
        if chunked:
            block, self.chunk = self.unravel(block, [self.integer("chunks")])
        count, outside = self.integer(f"size{variant.outer - 1}"), None
        if variant.outer > 1:
            outside, block = self.unravel(block, [f"({count} + {variant.rows - 1}) // {variant.rows}"])
            self.indices = self.unravel(outside, [self.integer(f"size{d}") for d in range(1, variant.outer - 1)])
        if variant.rows > 1:
            block = source.let(f"{block} * {variant.rows} + {self.arange(variant.rows)}[:, None]", "row")
            self.live = source.let(f"{block} < {self.on_grid(count) if variant.across else count}", "live_rows")
        self.indices.append(block)
        self.row = f"({outside} * {count} + {block})" if outside else block  # counted over all outer dimensions

    def integer(self, name: str) -> str:
        """An argument that the plan supplies."""
        self.source.argument(name, "i64" if self.variant.far else "i32")
        return f"{name}.to(tl.int64)" if self.variant.far else name  # the interpreter types integers by their value

    def arange(self, count: int) -> str:
        return f"tl.arange(0, {count}).to({self.index_type})"

    def unravel(self, index: str, inner_sizes: Sequence[str]) -> list[str]:
        indices: list[str] = []
        for size in reversed(inner_sizes):
            indices.insert(0, self.source.let(f"{index} % ({size})", "index"))
            index = self.source.let(f"{index} // ({size})", "index")
        return [index, *indices]

    def on_grid(self, value: str, *, up: bool = False) -> str:
        lanes = self.variant.lanes
        return f"(({value}{f' + {lanes - 1}' if up else ''}) >> {lanes.bit_length() - 1}) * {lanes}"

    def offset(self, operand: int, indices: dict[int, str]) -> str:
        """In elements, from the indices of some dimensions."""
        steps = self.variant.operands[operand].steps
        terms = [
            index if steps[dimension] else f"{index} * {self.integer(f'stride{operand}_{dimension}')}"
            for dimension, index in indices.items()
            if steps[dimension] != 0
        ]
        return " + ".join(terms) or "0"


class Tile:
    """One chunk of the block's rows."""

    def __init__(self, rows: Rows, chunk: str) -> None:
        self.rows, self.source, self.variant = rows, rows.source, rows.variant
        variant, let = self.variant, self.source.let
        self.shape = f"[{variant.rows}, {variant.columns}]"
        self.pair_shape = f"[{variant.rows}, {2 * variant.columns}]"
        self.start = let(f"{chunk} * {variant.columns}", "start")
        self.position = column = let(f"{self.start} + {rows.arange(variant.columns)}[None, :]", "position")
        self.skew, self.end = "0", rows.integer("length")
        if variant.ragged:
            lead = next(index for index, access in enumerate(variant.operands) if variant.is_wide(access))
            self.skew = let(f"({rows.offset(lead, dict(enumerate(rows.indices)))}) & {variant.lanes - 1}", "skew")
            self.end, column = let(f"{self.end} + {self.skew}", "end"), let(f"{column} - {self.skew}", "column")
            self.live = let(f"({self.position} >= {self.skew}) & ({self.position} < {self.end})", "live")
        else:
            self.live = let(f"{column} < {self.end if variant.across else rows.on_grid(self.end)}", "live")
        self.column = column
        inner = range(variant.outer + 1, len(variant.operands[0].steps))
        self.indices = [*rows.indices, *rows.unravel(column, [rows.integer(f"size{d}") for d in inner])]

    def _pointers(self, operand: int) -> str:
        variant, rows, indices = self.variant, self.rows, dict(enumerate(self.indices))
        access = variant.operands[operand]
        pointer = f"operand{operand}"
        if not variant.is_wide(access):
            return f"{pointer} + ({rows.offset(operand, indices)})"
        lane = indices.pop(variant.outer - variant.across)
        if not variant.across:
            lane = self._pair_position() if access.pair else self.position
        return f"{pointer} + ({rows.on_grid(rows.offset(operand, indices))} + {lane})"

    def _pair_position(self) -> str:
        return f"(2 * {self.start} + {self.rows.arange(2 * self.variant.columns)}[None, :])"

    def _has_columns(self, access: Access) -> bool:
        return any(step != 0 for step in access.steps[self.variant.outer :])

    def _mask(self, access: Access, columns: str) -> str | None:
        """An operand that is broadcast along the columns needs no mask for them."""
        if access.pair:
            columns = f"{self._pair_position()} < 2 * {self.rows.on_grid(self.end)}"
        if self._has_columns(access):
            return all_of(self.rows.live, columns)
        return None if access.steps[self.variant.outer - 1] == 0 else self.rows.live

    def load(self, operand: int, eviction: str) -> str:
        variant, access = self.variant, self.variant.operands[operand]
        is_ragged = variant.ragged and variant.is_wide(access)
        columns = f"{self.position} < {self.rows.on_grid(self.end, up=True)}" if is_ragged else self.live
        pointers = self._pointers(operand)
        if self._has_columns(access):  # a single row, for all to share, would be passed round in shared memory
            pointers = f"tl.broadcast_to({pointers}, {self.pair_shape if access.pair else self.shape})"
        return self.source.let(f"tl.load({pointers}, {self._mask(access, columns)}, eviction_policy={eviction!r})")

    def load_pair(self, even: int) -> tuple[str, str]:
        both = self.load(even, "")
        halves = self.source.let(f"tl.split(tl.reshape({both}, [{self.variant.rows}, {self.variant.columns}, 2]))")
        return f"{halves}[0]", f"{halves}[1]"

    def store(self, operand: int, value: str) -> None:
        variant, rows, access = self.variant, self.rows, self.variant.operands[operand]
        if not self._has_columns(access):  # one value for each row
            pointers = f"{self._pointers(operand)} + tl.full([{variant.rows}, 1], 0, tl.int32)"
            self.source.do(f"tl.store({pointers}, {value}, {rows.live})")
        elif variant.ragged and variant.is_wide(access):
            first, last = rows.on_grid(self.skew, up=True), rows.on_grid(self.end)
            inside = self.source.let(f"({self.position} >= {first}) & ({self.position} < {last})", "inside")
            self._store(operand, value, inside)
            at_an_end = f"{self.start} + {variant.columns} > {rows.on_grid(rows.integer('length'))}"
            with self.source.block(f"if ({self.start} == 0) | ({at_an_end})"):
                self._store(operand, value, f"{self.live} & ({inside} == 0)")
        else:
            self._store(operand, value, self.live)

    def _store(self, operand: int, value: str, columns: str) -> None:
        self.source.do(
            f"tl.store({self._pointers(operand)}, {value}, {self._mask(self.variant.operands[operand], columns)})"
        )

    def store_pair(self, even: int, *values: str) -> None:
        joined = f"tl.join({', '.join(f'tl.broadcast_to({value}, {self.shape})' for value in values)})"
        self._store(even, f"tl.reshape({joined}, {self.pair_shape})", self.live)
