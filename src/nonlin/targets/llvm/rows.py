"""The three ways to loop over rows: along one row, along a group of short rows, or across rows with one in each lane.

All add a row up in the same order, so they give the same bits. With L lanes, entry j goes to partial sum j mod L. Each
partial sum adds `BLOCK` of its entries plainly, and adds those blocks with compensation. The partial sums are then
combined in halves.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain

from nonlin.graph.node import Node
from nonlin.graph.ops import position
from nonlin.graph.schedule import Pass
from nonlin.targets.emitter import NUMBER
from nonlin.targets.llvm.accumulators import Accumulator, accumulator_for
from nonlin.targets.llvm.builder import Slot, Word, WordLike
from nonlin.targets.llvm.kernel import BLOCK, Kernel
from nonlin.targets.llvm.memory import CACHE_LINE, Stream, VectorSpan
from nonlin.targets.llvm.passes import RowGroup, RowVisitor
from nonlin.targets.llvm.vectors import Registers
from nonlin.targets.llvm.versions import Versions

_MOST_UNROLLED_REDUCTIONS = 6  # across rows, each keeps L vectors on the stack for each copy


def first_lane(kernel: Kernel) -> VectorSpan:
    return VectorSpan(kernel.function.constant(0), kernel.function.constant(1), is_partial=True)


class Along(RowGroup):
    """One row, or `count` elements of it. Lanes run along the row."""

    def __init__(self, kernel: Kernel, streams: list[Stream], count: Word, unroll: int = BLOCK) -> None:
        super().__init__(kernel, streams, [first_lane(kernel)])
        self.count, self.unroll = count, unroll

    def _whole_steps(self, start: Node, stop: Node, known: Registers) -> tuple[Word, Word]:
        """Widen a window of positions to whole unrolled steps, so that the sums keep their bits."""
        vectors, size = self.vectors, self.unroll * self.vectors.lanes

        def as_position(node: Node) -> Word:
            above_zero = vectors.apply("max", vectors.constant(0), known[node][0])  # a NaN becomes zero too
            inside = vectors.apply("min", above_zero, self.as_floats(self.count))
            scalar = vectors.emit(f"extractelement {vectors.floats} {inside}, i32 0")
            return self.function.word(f"fptosi {vectors.element} {scalar} to i64")

        end = self.function.min((as_position(stop) + size) & -size, self.count)
        return self.function.min(as_position(start), end) & -size, end

    def print_pass(self, row_pass: Pass, known: Registers) -> list[list[str]]:
        vectors = self.vectors
        accumulators = [accumulator_for(vectors, node) for node in row_pass.reductions]
        ahead = self.streams_ahead(row_pass)

        def step(spans: list[VectorSpan]) -> None:
            self.prefetch(ahead, spans[:: CACHE_LINE // vectors.isa.vector_bytes])
            indices, room = [span.start for span in spans], spans[0].room
            inside = known | {position(): self.positions_from(spans[0].start, len(spans))}
            inside = self.load_stashed(row_pass, inside, self.streams, spans, indices)
            unless_filtered: AbstractContextManager[object] = nullcontext()
            if room is None and row_pass.window is None and (test := row_pass.filter) is not None:
                inside = self.kernel.compute([test], inside, self.streams, spans)
                unless_filtered = self.function.when(vectors.in_any_lane(inside[test]))
            with unless_filtered:
                terms = self.visit(row_pass, inside, self.streams, spans, indices)
                for accumulator, values in zip(accumulators, terms, strict=True):
                    if room is None:
                        accumulator.add_block(values)
                    else:
                        accumulator.add_term(values[0], vectors.lanes_below(room))

        first, stop = (0, self.count) if row_pass.window is None else self._whole_steps(*row_pass.window, known)
        self.kernel.loop_over_vectors(stop, self.unroll, step, first)
        for accumulator in accumulators:
            accumulator.end_block()
        return [[vectors.fold_lanes(accumulator.op, accumulator.result())] for accumulator in accumulators]


class Interleaved(RowVisitor):
    """BLOCK short rows, whose instructions are interleaved, since in one short row each waits for the last."""

    def print_partials(self, row_pass: Pass, known: Registers) -> list[list[str]]:
        """Visit every entry, and give each reduction's registers of partial results, one for each row."""
        function, vectors, lanes, count = self.function, self.vectors, self.vectors.lanes, self.kernel.length
        by_reduction = [[accumulator_for(vectors, node) for _ in self.origins] for node in row_pass.reductions]
        accumulators, ahead = list(chain(*by_reduction)), self.streams_ahead(row_pass)

        def step(start: Word, room: Word | None) -> None:
            spans = [origin._replace(start=start, room=room, is_partial=True) for origin in self.origins]
            self.prefetch(ahead, spans)
            indices = [start * BLOCK + row * lanes for row in range(BLOCK)]
            inside = known | {position(): self.positions_from(start, 1)}
            inside = self.load_stashed(row_pass, inside, self.streams, spans, indices)
            terms = self.visit(row_pass, inside, self.streams, spans, indices)
            live_lanes = None if room is None else vectors.lanes_below(room)
            for accumulator, term in zip(accumulators, chain(*terms), strict=True):
                accumulator.add_term(term, live_lanes)

        def end_block() -> None:
            for accumulator in accumulators:
                accumulator.end_block()

        whole = count & -lanes
        with function.loop(0, whole, lanes) as start:
            step(start, None)
            if any(accumulator.depends_on_blocks for accumulator in accumulators):
                with function.when((start + lanes) % (BLOCK * lanes) == 0):
                    end_block()
        with function.when(whole < count):
            step(whole, count - whole)
        results = {each: Slot(function, vectors.floats, each.first_block()) for each in accumulators}
        with function.when(count >= BLOCK * lanes):
            end_block()
            for accumulator, result in results.items():
                result.set(accumulator.result())
        return [[results[x].get() for x in rows] for rows in by_reduction]


class _Across(RowGroup):
    """One row in each lane. The L partial sums of a row are taken one after another, and wait on the stack."""

    def __init__(self, kernel: Kernel, origins: list[VectorSpan]) -> None:
        super().__init__(kernel, kernel.streams([0] * len(kernel.strides), kernel.row_strides), origins)

    def _visit_entry(self, row_pass: Pass, known: Registers, entry: Word) -> list[list[str]]:
        kernel, copies = self.kernel, len(self.origins)
        streams = kernel.streams([entry * stride for stride in kernel.strides], kernel.row_strides)
        indices = [(entry * copies + copy) * self.vectors.lanes for copy in range(copies)]
        inside = known | {position(): [self.as_floats(entry)] if "position" in self.used_ops else []}
        inside = self.load_stashed(row_pass, inside, streams, self.origins, indices)
        return self.visit(row_pass, inside, streams, self.origins, indices)

    def print_pass(self, row_pass: Pass, known: Registers) -> list[list[str]]:
        function, vectors, lanes, count = self.function, self.vectors, self.vectors.lanes, self.kernel.length
        if not row_pass.reductions:
            with function.loop(0, count) as entry:
                self._visit_entry(row_pass, known, entry)
            return []
        by_reduction = [[accumulator_for(vectors, node) for _ in self.origins] for node in row_pass.reductions]
        accumulators = list(chain(*by_reduction))
        kind = f"[{lanes} x {vectors.floats}]"
        arrays = {accumulator: function.reserve(kind, shared_as=i) for i, accumulator in enumerate(accumulators)}

        def partial_at(accumulator: Accumulator, index: WordLike) -> str:
            return function.emit(f"getelementptr {vectors.floats}, ptr {arrays[accumulator]}, i64 {index}")

        for accumulator in accumulators:
            for unused in range(lanes):
                function.do(f"store {vectors.floats} {accumulator.identity}, ptr {partial_at(accumulator, unused)}")
        with function.loop(0, function.min(count, lanes)) as index:
            for accumulator in accumulators:
                accumulator.reset()
            with function.loop(0, count + 1, BLOCK * lanes) as block:
                with function.loop(block + index, function.min(block + BLOCK * lanes, count), lanes) as entry:
                    terms = self._visit_entry(row_pass, known, entry)
                    for accumulator, term in zip(accumulators, chain(*terms), strict=True):
                        accumulator.add_term(term)
                for accumulator in accumulators:
                    accumulator.end_block()
            for accumulator in accumulators:
                function.do(f"store {vectors.floats} {accumulator.result()}, ptr {partial_at(accumulator, index)}")

        def folded(accumulator: Accumulator) -> str:
            places = [partial_at(accumulator, index) for index in range(lanes)]
            return accumulator.fold([function.emit(f"load {vectors.floats}, ptr {place}") for place in places])

        return [list(map(folded, copies)) for copies in by_reduction]


def print_along(versions: Versions) -> None:
    def print_row(kernel: Kernel) -> None:
        streams = kernel.row_streams(row)
        Along(kernel, streams, kernel.length).run(kernel.shared_inputs(streams, lambda access: access.step == 0))

    with versions.kernel.function.loop(0, versions.kernel.rows) as row:
        versions.print_work(print_row, versions.kernel.length)


def print_across(versions: Versions) -> None:
    def print_rows(spans: list[VectorSpan], kernel: Kernel) -> None:
        rows = _Across(kernel, spans)
        rows.run(kernel.shared_inputs(rows.streams, lambda access: access.format == NUMBER))

    def print_step(spans: list[VectorSpan]) -> None:
        versions.print_work(partial(print_rows, spans), len(spans) * kernel.vectors.lanes * kernel.length)

    kernel = versions.kernel
    reductions = sum(len(row_pass.reductions) for row_pass in kernel.schedule.usual_passes)
    kernel.loop_over_vectors(kernel.rows, BLOCK if reductions <= _MOST_UNROLLED_REDUCTIONS else 1, print_step)
