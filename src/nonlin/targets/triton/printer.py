"""From a program to the text of a Triton kernel."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from nonlin.graph.chunks import Divided, Partial, divide
from nonlin.graph.lowering import expand_rows, lower
from nonlin.graph.node import REDUCTIONS, Node
from nonlin.graph.ops import length, position
from nonlin.graph.primitive import HALF, Machine
from nonlin.graph.program import Program
from nonlin.targets.emitter import lowered, pending
from nonlin.targets.triton.arithmetic import Arithmetic, Known
from nonlin.targets.triton.source import Source
from nonlin.targets.triton.tiles import Rows, Tile, all_of
from nonlin.targets.triton.variant import FORMATS, NUMBER, WARP, Variant, alignment


class Printed(NamedTuple):
    """The arguments are the operands; the workspace, if the method has one; the leftovers; and the integers."""

    name: str
    text: str
    signature: dict[str, str]
    alignments: dict[str, int]  # in bytes, of the pointers that the plan has found to be aligned
    leftovers: list[int]  # the Python numbers whose rounding errors are passed too
    integers: list[str]


def divided(program: Program, machine: Machine) -> Divided:
    def build() -> Divided:
        stages, outputs = divide(expand_rows(program.outputs, machine), machine.precision)
        return Divided(
            [[Partial(*lower(each, machine)) for each in stage] for stage in stages], lower(outputs, machine)
        )

    return program.cached(("divided", machine), build)


class _Kernel:
    def __init__(self, program: Program, variant: Variant) -> None:
        self.program, self.variant, self.source = program, variant, Source()
        self.arithmetic = Arithmetic(self.source, variant)
        machine = self.arithmetic.machine
        self.stages, self.outputs = (
            ([], lowered(program, machine)) if variant.method == "whole" else divided(program, machine)
        )
        self.scalar = f"fp{variant.precision.width}"
        self.rows = Rows(self.source, variant, chunked=not program.spans_rows or self.has_workspace)
        self.known: Known = {}  # the reductions that are complete

    @property
    def has_workspace(self) -> bool:
        return self.variant.method not in ("whole", "looped")

    def _leftover(self, operand: int, raw: str, rounded: str) -> str:
        format = self.variant.operands[operand].format
        if format == NUMBER:
            return self.source.let(f"tl.full([], {self.source.argument(f'leftover{operand}', 'fp32')}, tl.float32)")
        lost = f"({raw} - {rounded}.to(tl.float64)).to(tl.float32)"
        return self.source.let(lost if format == "float64" else self.arithmetic.constant(0))

    def _inputs(self, roots: Sequence[Node], tile: Tile, eviction: str) -> Known:
        """`known`, with the inputs that `roots` need."""
        known, needed, arithmetic = dict(self.known), set(pending(roots, self.known)), self.arithmetic
        leftovers = {node.args[0]: node for node in needed if node.op == "leftover"}
        raws: dict[int, str] = {}
        if position() in needed:
            known[position()] = self.source.let(f"{tile.column}.to({arithmetic.float})")
        if length() in needed:
            known[length()] = self.source.let(f"tl.full([], {self.rows.integer('length')}, {arithmetic.float})")
        for operand, (node, access) in enumerate(zip(self.program.inputs, self.variant.operands, strict=False)):
            if access.pair == "even":
                raws[operand], raws[operand + 1] = tile.load_pair(operand)
            if node not in needed:
                continue
            if access.format == NUMBER:
                raw = self.source.let(f"tl.full([], operand{operand}, {arithmetic.float})")
            else:
                raw = raws.get(operand) or tile.load(operand, eviction)
            value = arithmetic.decode(raw, access.format)
            known[node] = value
            if node.is_logical:
                known[node] = self.source.let(raw if access.format == "bool" else f"{value} != 0")
            if node in leftovers:
                known[leftovers[node]] = self._leftover(operand, raw, value)
        return known

    def _reducer(self, live: str, width: int) -> Callable[[Node, str], str]:
        variant = self.variant

        def reduce(node: Node, term: str) -> str:
            neutral = self.arithmetic.constant(REDUCTIONS[node.op].identity)
            terms = self.source.let(f"tl.broadcast_to(tl.where({live}, {term}, {neutral}), [{variant.rows}, {width}])")
            # Threads add up in a tree, but each adds its own terms in a chain, which would drop many small terms after
            # a large one. So those are first added in pairs, which moves no data.
            left, rows_a_layer = width, variant.rows if variant.across else 1
            while left > 1 and left * rows_a_layer > variant.warps * WARP * variant.lanes:
                left //= 2
                if node.op == "row_sum" and variant.precision is not HALF:
                    terms = self.source.let(f"tl.sum(tl.reshape({terms}, [{variant.rows}, 2, {left}]), 1)")
            return f"tl.{node.op.removeprefix('row_')}({terms}, 1, keep_dims=True)"

        return reduce

    def _compute(self, roots: Sequence[Node], tile: Tile, eviction: str = "") -> list[str]:
        known = self._inputs(roots, tile, eviction)
        return self.arithmetic.evaluate(roots, known, self._reducer(tile.live, self.variant.columns))

    def _write(self, chunk: str, eviction: str = "") -> None:
        tile, first = Tile(self.rows, chunk), len(self.program.inputs)
        values = self._compute(self.outputs, tile, eviction)
        accesses = self.variant.operands[first:]
        encoded = [self.arithmetic.encode(value, access.format) for value, access in zip(values, accesses, strict=True)]
        for index, access in enumerate(accesses):
            if access.pair == "even":
                tile.store_pair(first + index, *encoded[index : index + 2])
            elif not access.pair:
                tile.store(first + index, encoded[index])

    def _merge(self, stage: list[Partial], seated: list[str], live: str) -> list[str]:
        slots = {partial.slot: values for partial, values in zip(stage, seated, strict=True)}
        merged = [partial.merged for partial in stage]
        return self.arithmetic.evaluate(merged, slots, self._reducer(live, self.variant.seats))

    def _complete(self, stage: list[Partial], values: list[str]) -> None:
        self.known.update(zip([partial.chunk for partial in stage], values, strict=True))

    @contextmanager
    def _each_chunk(self, *, backwards: bool) -> Iterator[str]:
        chunks = self.rows.integer("chunks")
        done = self.source.let(f"tl.full([], 0, {self.rows.index_type})", "done")
        with self.source.block(f"while {done} < {chunks}"):  # the interpreter of Triton 3.6 fails on `range`
            yield self.source.let(f"{chunks} - 1 - {done}", "chunk") if backwards else done
            self.source.do(f"{done} = {done} + 1")

    def whole(self) -> None:
        self._write(self.rows.chunk)

    def looped(self) -> None:
        """Partial results wait in registers and merge once, so no rounding error builds up from chunk to chunk.

        Each reading starts where the last one ended, which is what the cache is most likely to hold.
        """
        seats, let = self.variant.seats, self.source.let
        seat = let(f"{self.rows.arange(seats)}[None, :]", "seat")
        for number, stage in enumerate(self.stages):
            seated = [let(f"tl.full([1, {seats}], 0, {self.arithmetic.float})", "partials") for _ in stage]
            is_last_reading = self.program.reduces and stage is self.stages[-1]
            with self._each_chunk(backwards=number % 2 == 1) as chunk:
                roots, tile = [partial.chunk for partial in stage], Tile(self.rows, chunk)
                values = self._compute(roots, tile, "" if is_last_reading else "evict_last")
                for partials, value in zip(seated, values, strict=True):
                    self.source.do(f"{partials} = tl.where({seat} == {chunk}, {value}, {partials})")
            merged = self._merge(stage, seated, f"{seat} < {self.rows.integer('chunks')}")
            # As scalars: Triton 3.6 can fail to compile a tensor that two later loops share.
            self._complete(stage, [let(f"tl.sum(tl.sum({value}, 1), 0)") for value in merged])
        if self.program.reduces:
            self._write("0")
        else:
            with self._each_chunk(backwards=len(self.stages) % 2 == 1) as chunk:
                self._write(chunk, "evict_first")

    def _place(self, table: str, slot: int, chunk: str, count: str) -> str:
        """A table in the workspace holds `count` partial results for each slot and row."""
        rows, row = self.rows.integer("all_rows"), self.rows.row
        within = f"{chunk} * {rows} + {row}" if self.variant.across else f"{row} * {count} + {chunk}"
        return f"workspace + ({self.rows.integer(table)} + {slot} * {rows} * {count} + {within})"

    def _read_partials(self, stage: list[Partial], table: str, first: str) -> list[str]:
        count, let = self.rows.integer("count"), self.source.let
        seat = let(f"{first} + {self.rows.arange(self.variant.seats)}[None, :]", "seat")
        live = let(f"{seat} < {count}", "live")
        mask = all_of(self.rows.live, live)
        seated = [let(f"tl.load({self._place(table, slot, seat, count)}, {mask})") for slot in range(len(stage))]
        return self._merge(stage, seated, live)

    def _write_partials(self, values: list[str]) -> None:
        for slot, value in enumerate(values):
            place = self._place("target", slot, self.rows.chunk, self.rows.integer("chunks"))
            self.source.do(f"tl.store({place} + tl.full([1, 1], 0, tl.int32), {value}, {self.rows.live})")

    def _read_stages(self, count: int) -> None:
        for number, stage in enumerate(self.stages[:count]):
            self._complete(stage, self._read_partials(stage, f"table{number}", "0"))

    def reduce(self) -> None:
        self._read_stages(self.variant.stage)
        roots = [partial.chunk for partial in self.stages[self.variant.stage]]
        self._write_partials(self._compute(roots, Tile(self.rows, self.rows.chunk)))

    def fold(self) -> None:
        first = f"{self.rows.chunk} * {self.variant.seats}"
        self._write_partials(self._read_partials(self.stages[self.variant.stage], "source", first))

    def finish(self) -> None:
        self._read_stages(len(self.stages))
        self._write(self.rows.chunk)


def print_kernel(program: Program, variant: Variant) -> Printed:
    kernel = _Kernel(program, variant)
    getattr(kernel, variant.method)()
    signature, alignments = {}, {}
    for operand, access in enumerate(variant.operands):
        signature[f"operand{operand}"] = kernel.scalar if access.format == NUMBER else f"*{FORMATS[access.format][0]}"
        if variant.is_wide(access) and access.pair != "odd":
            alignments[f"operand{operand}"] = alignment(access.format, variant.lanes)
    if kernel.has_workspace:
        signature["workspace"] = f"*{kernel.scalar}"
    asked = kernel.source.arguments
    leftovers = [operand for operand in range(len(program.inputs)) if f"leftover{operand}" in asked]
    integers = [name for name, kind in asked.items() if kind in ("i32", "i64")]
    signature |= {name: asked[name] for name in (*(f"leftover{operand}" for operand in leftovers), *integers)}
    name = f"nonlin_{re.sub('[^0-9A-Za-z]', '_', program.name)[:60]}_{variant.method}"
    return Printed(name, kernel.source.function(name, list(signature)), signature, alignments, leftovers, integers)
