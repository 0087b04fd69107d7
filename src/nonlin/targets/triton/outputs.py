"""Store a block's results. Those that are summed are first added up over its columns, its rows, or both."""

from collections.abc import Sequence

from nonlin.targets.triton.tiles import RowGroup, Tile, tiles_of
from nonlin.targets.triton.values import BlockContext, spans_of


class OutputWriter:
    """Stores outputs. Build it before a grid-stride loop, whose running sums wait in registers until `close`."""

    def __init__(self, block: BlockContext, group: RowGroup, per_row: Sequence[bool]) -> None:
        self.block, self.group, variant = block, group, block.variant
        self._per_row = dict(enumerate(per_row, len(block.inputs)))
        self._totals: dict[int, list[str]] = {}
        for operand in self._per_row:
            if variant.pipeline_stages and variant.operands[operand].sums_rows:
                count, columns = (1, 1) if self._per_row[operand] else (variant.pieces, variant.columns)
                zeros = f"tl.full([{variant.rows}, {columns}], 0, {block.arithmetic.float})"
                self._totals[operand] = [block.let(zeros, "total") for _ in range(count)]

    def _has_one_column(self, operand: int) -> bool:
        return self._per_row[operand] or self.block.variant.operands[operand].sums_columns

    def write(self, values: Sequence[list[str]], rows: RowGroup, chunk: str, tiles: Sequence[Tile]) -> None:
        """Store the outputs, or add them to their running sums. `values` holds each output in each piece."""
        block, variant = self.block, self.block.variant
        for operand, pieces in zip(self._per_row, values, strict=True):
            access = variant.operands[operand]
            if access.pair == "even":
                for tile, *pair in zip(tiles, pieces, values[operand + 1 - len(block.inputs)], strict=True):
                    tile.store_pair(operand, *(block.arithmetic.encode(value, access.format) for value in pair))
            if access.pair:
                continue
            pieces = pieces[:1] if self._per_row[operand] else pieces
            if operand in self._totals:
                for total, piece in zip(self._totals[operand], pieces, strict=True):
                    block.writer.do(f"{total} = {total} + {self._inside(rows, piece)}")
                continue
            if access.sums_columns:
                pieces = [self._sum_of_columns(pieces, tiles)]
            if access.sums_rows:
                self._store_sum(operand, [self._inside(rows, piece) for piece in pieces], chunk)
            else:
                self._store(operand, pieces, rows, chunk, tiles)

    def close(self) -> None:
        """Store the running totals. Their columns are added only now, so the loop needs no barrier for them."""
        for operand, totals in self._totals.items():
            if self.block.variant.operands[operand].sums_columns:
                totals = [self._sum_of_columns(totals, tiles_of(self.group, self.group.chunk))]
            self._store_sum(operand, totals, self.group.chunk)

    def _inside(self, rows: RowGroup, terms: str) -> str:
        """Return the terms, with zeros in the rows beyond the end."""
        return f"tl.where({rows.in_bounds}, {terms}, {self.block.arithmetic.constant(0)})" if rows.in_bounds else terms

    def _sum_of_columns(self, pieces: Sequence[str], tiles: Sequence[Tile]) -> str:
        shares = [self.block.reduced_in_threads("row_sum", *each) for each in zip(pieces, spans_of(tiles), strict=True)]
        return self.block.reduced_in_block("row_sum", shares)

    def _store_sum(self, operand: int, terms: Sequence[str], chunk: str) -> None:
        variant, has_one_column = self.block.variant, self._has_one_column(operand)
        shape = f"[{variant.rows}, {1 if has_one_column else variant.columns}]"
        sums = [self.block.let(f"tl.sum(tl.broadcast_to({term}, {shape}), 0, keep_dims=True)") for term in terms]
        tiles = [] if has_one_column else tiles_of(self.group, chunk)
        self._store(operand, sums, self.group, chunk, tiles)

    def _store(self, operand: int, pieces: Sequence[str], rows: RowGroup, chunk: str, tiles: Sequence[Tile]) -> None:
        encoded = [self.block.arithmetic.encode(piece, self.block.variant.operands[operand].format) for piece in pieces]
        if self._has_one_column(operand):
            rows.store(operand, encoded[0], chunk)
        else:
            for tile, value in zip(tiles, encoded, strict=True):
                tile.store(operand, value)
