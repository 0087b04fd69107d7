"""What the body of every kernel does, whatever its strategy: find its rows, read its inputs and write its outputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nonlin.graph.node import REDUCTIONS, Node, walk
from nonlin.graph.program import Program
from nonlin.targets.emitter import NUMBER, pending
from nonlin.targets.triton.arithmetic import Variables
from nonlin.targets.triton.block_schedule import block_schedule
from nonlin.targets.triton.outputs import OutputWriter
from nonlin.targets.triton.tiles import RowGroup, Tile, tiles_of
from nonlin.targets.triton.values import BlockContext, ChunkValues, ColumnSpan, spans_of
from nonlin.targets.triton.variant import FORMATS, Variant


def _input_of(node: Node) -> Node:
    """A `leftover` is read with the input that it belongs to."""
    return node.args[0] if node.op == "leftover" else node


class KernelBody:
    """The state of a kernel that is being printed. `rows` are those that the block works on at this point."""

    def __init__(self, program: Program, variant: Variant) -> None:
        self.program, self.variant, self.block = program, variant, BlockContext(program.inputs, variant)
        self.writer, self.let = self.block.writer, self.block.let
        for operand, access in enumerate(variant.operands):
            if access.format != NUMBER:
                self.writer.argument(f"operand{operand}", f"*{FORMATS[access.format].name}")
        self.schedule = block_schedule(program, self.block.arithmetic.machine, chunked=variant.chunked)
        self.needed = set(walk(self.schedule.outputs))
        self._group = RowGroup(self.writer, variant)
        self.outputs = OutputWriter(self.block, self._group, program.per_row)
        self.rows = self._group.at(self._group.group)
        inputs = zip(program.inputs, variant.operands, strict=False)
        # The inputs that are the same in every row, such as a norm's weight.
        self._shared = {x for x, access in inputs if x.per_element and access.strides[variant.outer - 1] == 0}
        # Their values in each piece, where they are loaded once before a grid-stride loop.
        piece_count = variant.pieces + 1 if variant.ragged else variant.pieces
        self._hoisted: list[Variables] = [{} for _ in range(piece_count)]

    def read_row_inputs(self) -> ChunkValues:
        """Load the inputs that have one value for each row."""
        return ChunkValues(self.block, [self.block.of_rows(self.rows, self.needed)], [ColumnSpan(1)])

    def read(self, tiles: Sequence[Tile], roots: Sequence[Node], known: Variables, eviction: str = "") -> ChunkValues:
        """Load what the roots need in these tiles, beyond the `known` values of the rows."""
        values = ChunkValues(self.block, [known | hoisted for hoisted in self._hoisted], spans_of(tiles))
        self._read_into(values, tiles, roots, eviction)
        return values

    def _read_into(self, values: ChunkValues, tiles: Sequence[Tile], roots: Sequence[Node], eviction: str = "") -> None:
        needed = set(pending(roots, values.pieces[0]))
        for known, tile in zip(values.pieces, tiles, strict=True):
            known |= self.block.of_tile(tile, needed, eviction)

    def early_roots(self) -> list[Node]:
        """Return what is read before the reductions. Shared inputs are in the cache, so they wait if they can."""
        if not self.schedule.steps:
            return self.schedule.outputs
        nodes, streamed = walk(self.schedule.outputs), set(self.program.inputs) - self._shared
        return [x for x in nodes if _input_of(x) in streamed] + [x for x in nodes if x.op in REDUCTIONS]

    def write(self, values: ChunkValues, tiles: Sequence[Tile], chunk: str) -> None:
        """Load what the outputs still need, compute them and store them."""
        self._read_into(values, tiles, self.schedule.outputs)
        self.outputs.write(values.compute(self.schedule.outputs), self.rows, chunk, tiles)

    def read_and_write(self, chunk: str, known: Variables, eviction: str = "") -> None:
        """Compute and store the outputs in one chunk, once the reductions of its rows are `known`."""
        tiles = tiles_of(self.rows, chunk)
        self.write(self.read(tiles, self.schedule.outputs, known, eviction), tiles, chunk)

    @contextmanager
    def for_each_tile(self) -> Iterator[None]:
        """Open the grid-stride loop over tiles of rows, if the variant has one."""
        variant, group = self.variant, self._group
        if not variant.pipeline_stages:
            yield
            return
        needed = {x for x in self.needed if _input_of(x) in self._shared}
        self._hoisted = [self.block.of_tile(tile, needed) for tile in tiles_of(self.rows, group.chunk)]
        tiles, groups = group.integer("tiles"), group.integer("groups")
        with self.writer.loop(group.group, tiles, groups, f"num_stages={variant.pipeline_stages}") as tile:
            self.rows = group.at(tile)
            yield
        self.outputs.close()
