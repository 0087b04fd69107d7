"""From a program to the text of a Triton kernel."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from nonlin.graph.node import REDUCTIONS, Node, make, substitute, walk
from nonlin.graph.program import Program
from nonlin.graph.rare import is_rare, usual_args
from nonlin.targets.emitter import NUMBER, pending
from nonlin.targets.triton.arithmetic import Known
from nonlin.targets.triton.branches import without_rare_sides
from nonlin.targets.triton.meeting import Meetings
from nonlin.targets.triton.outputs import Outputs
from nonlin.targets.triton.source import Printed
from nonlin.targets.triton.steps import Stage, chunks_of, follow, position_comparisons, steps_of
from nonlin.targets.triton.tiles import Edge, Rows, Tile, all_of, tiles_of
from nonlin.targets.triton.values import Block, Span, Values, spans_of
from nonlin.targets.triton.variant import FORMATS, Variant, alignment

_MOST_TURNS = 8


class _Kernel:
    """It has a method for each `Method`."""

    def __init__(self, program: Program, variant: Variant) -> None:
        self.program, self.variant, self.block = program, variant, Block(program.inputs, variant)
        self.source, self.let = self.block.source, self.block.let
        for operand, (format, *_) in enumerate(variant.operands):
            if format != NUMBER:
                self.source.argument(f"operand{operand}", f"*{FORMATS[format][0]}")
        self.work = steps_of(program, self.block.arithmetic.machine, chunked=variant.chunked)
        self.needed = set(walk(self.work.outputs))
        self.group = Rows(self.source, variant)
        self.outputs = Outputs(self.block, self.group, program.per_row)
        self.rows = self.group.at(self.group.group)
        operands = zip(program.inputs, variant.operands, strict=False)
        self.shared = {x for x, access in operands if x.per_element and access.steps[variant.outer - 1] == 0}
        # In each piece, what all the rows of a walk share.
        self.held: list[Known] = [{} for _ in range(variant.pieces + variant.ragged)]

    def _of_rows(self) -> Values:
        return Values(self.block, [self.block.of_rows(self.rows, self.needed)], [Span(1)])

    def _read(self, tiles: Sequence[Tile], roots: Sequence[Node], known: Known, eviction: str = "") -> Values:
        values = Values(self.block, [known | held for held in self.held], spans_of(tiles))
        return self._read_more(values, tiles, roots, eviction)

    def _read_more(self, values: Values, tiles: Sequence[Tile], roots: Sequence[Node], eviction: str = "") -> Values:
        needed = set(pending(roots, values.pieces[0]))
        for known, tile in zip(values.pieces, tiles, strict=True):
            known |= self.block.of_tile(tile, needed, eviction)
        return values

    def _first_read(self) -> list[Node]:
        """What all rows share is in the cache. So it is read last, unless a reduction needs it."""
        nodes = walk(self.work.outputs)
        own = [x for x in nodes if (x.args[0] if x.op == "leftover" else x) in set(self.program.inputs) - self.shared]
        return [*own, *(x for x in nodes if x.op in REDUCTIONS)] if self.work.steps else self.work.outputs

    def _write(self, chunk: str, known: Known, eviction: str = "") -> None:
        tiles, roots = tiles_of(self.rows, chunk), self.work.outputs
        self.outputs.write(self._read(tiles, roots, known, eviction).compute(roots), self.rows, chunk, tiles)

    @contextmanager
    def _each_turn(self) -> Iterator[None]:
        variant, group = self.variant, self.group
        if not variant.walks:
            yield
            return
        needed = {x for x in self.needed if (x.args[0] if x.op == "leftover" else x) in self.shared}
        self.held = [self.block.of_tile(tile, needed) for tile in tiles_of(self.rows, group.chunk)]
        tiles, groups = group.integer("tiles"), group.integer("groups")
        with self.source.loop(group.group, tiles, groups, f"num_stages={variant.walks}") as tile:
            self.rows = group.at(tile)
            yield
        self.outputs.close()

    def _start_again_if(self, test: Node) -> None:
        """Where a rare side is needed, read the tile again in small pieces.

        Then the rare sides take no registers from the usual ones, and blocks enough fit to keep the memory busy.
        """
        block, rows, variant, known = self.block, self.rows, self.variant, self._of_rows().of_rows
        tiles, usual = tiles_of(rows, rows.chunk), without_rare_sides([test, *self.work.outputs])
        tests, *values = self._read(tiles, usual, known).compute(usual)

        def write_in_full(tile: Tile) -> None:
            found = block.arithmetic.evaluate_all(self.work.outputs, known | block.of_tile(tile, self.needed))
            self.outputs.write([[value] for value in found], rows, rows.chunk, [tile])

        flags = [block.anywhere(each, rows.live, tile.live) for each, tile in zip(tests, tiles, strict=True)]
        is_needed = self.let(" | ".join(flags), "is_needed")
        for tile in tiles:  # in a branch, the stores would draw half the work after them, and its values would wait
            tile.is_stored = f"tl.full([1, 1], 0, tl.int32) == {is_needed}.to(tl.int32)"
        self.outputs.write(values, rows, rows.chunk, tiles)
        with self.source.block(f"if {is_needed}"):
            turns = min(_MOST_TURNS, variant.width)
            with self.source.loop(rows.zero, str(turns)) as turn:
                write_in_full(Tile(rows.in_pieces(turns), rows.chunk, turn))
            if variant.ragged:
                write_in_full(Edge(rows, rows.chunk))

    def whole(self) -> None:
        roots, is_summed = self.work.outputs, any(x.sums_rows or x.sums_columns for x in self.variant.operands)
        tests = [node.args[0] for node in walk(roots, usual_args) if is_rare(node)]
        if tests and not (self.program.spans_rows or is_summed or self.variant.walks):
            self._start_again_if(reduce(operator.or_, dict.fromkeys(tests)))
            return
        with self._each_turn():
            chunk = self.rows.chunk
            values = self._read(tiles := tiles_of(self.rows, chunk), self._first_read(), self._of_rows().of_rows)
            follow(self.work.steps, values, lambda stage, values: values.compute_rows(chunks_of(stage)), self.rows.live)
            self.outputs.write(self._read_more(values, tiles, roots).compute(roots), self.rows, chunk, tiles)

    def _seats(self, count: str, first: str = "0") -> tuple[str, str]:
        seat = self.let(f"{first} + {self.rows.arange(self.variant.seats)}[None, :]", "seat")
        return seat, self.let(f"{seat} < {count}", "live")

    def _merge(self, stage: Stage, seated: Sequence[str], live: str) -> list[str]:
        slots = {partial.slot: values for partial, values in zip(stage, seated, strict=True)}
        # Every method must give the same bits. Along a row each thread has one seat, which settles the order of a sum.
        # Across rows Triton picks the order, so the sum is taken in float64, and then rounded once.
        span = Span(self.variant.seats, live, in_double=self.variant.across)
        return Values(self.block, [slots], [span]).compute_rows([each.merged for each in stage])

    def met(self) -> None:
        """The other blocks may not be running. A block that waits too long does their sums too, with the same bits."""
        rows, roots, known = self.rows, self.work.outputs, self._of_rows()
        values = self._read(tiles := tiles_of(self.rows, rows.chunk), self._first_read(), known.of_rows)
        meetings = Meetings(self.block, rows, max(map(len, self.work.stages)))
        seat, live = self._seats(rows.integer("chunks"))

        def sweep(stage: Stage, values: Values) -> list[str]:
            return self._merge(stage, meetings.exchange(values.compute_rows(chunks_of(stage)), seat, live), live)

        follow(self.work.steps, values, sweep, rows.live, meetings.together)
        with self.source.block(f"if {meetings.together}"):
            self.outputs.write(self._read_more(values, tiles, roots).compute(roots), rows, rows.chunk, tiles)
        with self.source.block("else"):
            follow(self.work.steps, known, self._walk_row, rows.live, has_entries=False)
            # That id is 0. Unable to see so, the compiler keeps none of the first reading's addresses for this one.
            self._write(self.let(f"{rows.chunk} + tl.program_id(1)", "chunk"), known.of_rows)

    def _walk_row(self, stage: Stage, values: Values) -> list[str]:
        """Partial results wait in their seats and merge once, so no rounding error builds up from chunk to chunk.

        Only a search has more chunks than seats, and its partial results merge as they are.
        """
        block, rows, seats, roots = self.block, self.rows, self.variant.seats, chunks_of(stage)
        seat, live = self._seats(chunks := rows.integer("chunks"))
        seated = [self.let(f"tl.full([{rows.count}, {seats}], 0, {block.arithmetic.float})", "seated") for _ in stage]
        # Addresses that were hoisted out of this loop would be spilled.
        with self.source.loop(rows.zero, chunks, options="disable_licm=True") as chunk:
            found = self._read(tiles_of(self.rows, chunk), roots, values.of_rows).compute_rows(roots)
            for node, old, new in zip(roots, seated, found, strict=True):
                both = f"tl.where({chunk} < {seats}, {new}, {block.combined(node.op, old, new)})"
                self.source.do(f"{old} = tl.where({seat} == {chunk} % {seats}, {both}, {old})")
        return self._merge(stage, seated, live)

    def looped(self) -> None:
        rows, known = self.rows, self._of_rows()
        follow(self.work.steps, known, self._walk_row, rows.live, has_entries=False)
        with self.source.loop(rows.zero, "1" if self.program.reduces else rows.integer("chunks")) as chunk:
            self._write(chunk, known.of_rows, "evict_first")

    def _place(self, table: str, slot: int, chunk: str, count: str) -> str:
        self.source.argument("workspace", f"*fp{self.variant.precision.width}")
        return f"workspace + ({self.rows.integer(table)} + {self.rows.cell(str(slot), chunk, count)})"

    def _read_partials(self, stage: Stage, table: str, first: str = "0") -> list[str]:
        seat, live = self._seats(count := self.rows.integer("count"), first)
        places = [self._place(table, slot, seat, count) for slot in range(len(stage))]
        seated = [self.let(f"tl.load({place}, {all_of(self.rows.live, live)})") for place in places]
        return self._merge(stage, seated, live)

    def _write_partials(self, values: Sequence[str]) -> None:
        for slot, value in enumerate(values):
            place = self._place("target", slot, self.rows.chunk, self.rows.integer("chunks"))
            self.source.do(f"tl.store({place} + tl.full([1, 1], 0, tl.int32), {value}, {self.rows.live})")

    def _read_stages(self, count: int) -> Known:
        known = self._of_rows()
        for number, stage in enumerate(self.work.stages[:count]):
            known.learn(zip(chunks_of(stage), self._read_partials(stage, f"table{number}"), strict=True))
        return known.of_rows

    def _partials(self, roots: Sequence[Node], values: Values, tile: Tile) -> list[str]:
        """Most chunks need no mask, and hold no position that the graph compares with. They take a faster branch."""
        block, variant = self.block, self.variant
        tests = [f"{tile.origin} + {variant.width} > {tile.end}", *[f"{tile.origin} == 0"] * variant.ragged]
        comparisons = position_comparisons(roots, values.of_rows)
        for place in values.compute_rows(list(comparisons.values())):
            begin = f"({tile.origin} + {tile.head}).to({block.arithmetic.float})"
            tests.append(f"({place} >= {begin}) & ({place} <= {begin} + {variant.width})")
        is_special = " | ".join([block.anywhere(test, self.rows.live) for test in tests])
        plain = Values(block, values.pieces[: variant.pieces], [Span(variant.columns)] * variant.pieces)
        usual = {node: make("truth", attr=node.op == "ne") for node in comparisons} | {x: x for x in values.of_rows}
        partials = [block.for_each_row(block.arithmetic.constant(0)) for _ in roots]
        for header, known, nodes in ((f"if {is_special}", values, roots), ("else", plain, substitute(roots, usual))):
            with self.source.block(header):
                for name, value in zip(partials, known.copy().compute_rows(nodes), strict=True):
                    self.source.do(f"{name} = {block.for_each_row(value)}")
        return partials

    def reduce(self) -> None:
        roots, tiles = chunks_of(self.work.stages[self.variant.stage]), tiles_of(self.rows, self.rows.chunk)
        values = self._read(tiles, roots, self._read_stages(self.variant.stage))
        self._write_partials(self._partials(roots, values, tiles[0]))

    def fold(self) -> None:
        first = f"{self.rows.chunk} * {self.variant.seats}"
        self._write_partials(self._read_partials(self.work.stages[self.variant.stage], "source", first))

    def finish(self) -> None:
        with self._each_turn():
            self._write(self.rows.chunk, self._read_stages(len(self.work.stages)))


def print_kernel(program: Program, variant: Variant) -> Printed:
    kernel = _Kernel(program, variant)
    getattr(kernel, variant.method)()
    alignments = {
        f"operand{operand}": alignment(access.format, variant.lanes)
        for operand, access in enumerate(variant.operands)
        if variant.is_wide(access) and access.pair != "odd"
    }
    return kernel.source.printed(
        program.name, variant.method, alignments, num_warps=variant.warps, maxnreg=variant.registers
    )
