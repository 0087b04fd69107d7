"""The kernels of a program with reductions: along one row, along a few rows abreast, or across rows.

All add a row up in the same order, so they give the same bits. With L lanes, entry j belongs to way j mod L. Each way
adds `BLOCK` of its entries plainly, and adds those sums with Kahan's compensation. The ways then fold in halves.
"""

from collections.abc import Callable, Sequence

from nonlin.graph.node import Node
from nonlin.graph.passes import map_of, reduction_passes
from nonlin.targets.llvm.accumulators import Accumulator, accumulator_for, term_of
from nonlin.targets.llvm.builder import Word
from nonlin.targets.llvm.formats import NUMBER
from nonlin.targets.llvm.kernel import Kernel
from nonlin.targets.llvm.memory import Access, Span, Stream, live_lanes
from nonlin.targets.llvm.vectors import Known

BLOCK = 4  # also the number of vectors in an unrolled step


class _Passes:
    """The passes over a row, and the one value that the last reduction leaves for the output pass."""

    def __init__(self, kernel: Kernel, stack_elements: Word) -> None:
        self.kernel, self.vectors, self.function = kernel, kernel.vectors, kernel.function
        self.reductions = reduction_passes(kernel.outputs)
        earlier = set(map_of([node.args[0] for node in self.reductions[-1]]))
        worth_keeping = [node for node in map_of(kernel.outputs) if node.op == "kept" and node in earlier]
        self.kept = worth_keeping[0] if worth_keeping and kernel.variant.stash != "nowhere" else None
        self.on_stack = self.kept is not None and kernel.variant.stash == "stack"
        self.item_size = kernel.variant.precision.width // 8
        self.stack = self.function.stack(stack_elements * self.item_size // 8 if self.on_stack else 1)

    def stash(self, streams: Sequence[Stream], spans: list[Span], offsets: list[Word]) -> tuple[Stream, list[Span]]:
        """Where the kept values of `spans` lie. `offsets` count elements on the stack."""
        if not self.on_stack:
            return streams[-1], spans
        return Stream(self.vectors, Access(f"float{8 * self.item_size}", 1), self.stack), [Span(at) for at in offsets]

    def terms(
        self, group: list[Node], known: Known, streams: Sequence[Stream], spans: list[Span], offsets: list[Word]
    ) -> list[list[str]]:
        """For each reduction of a pass, its term at each span."""
        roots = [term_of(node) for node in group]
        values = self.kernel.compute(roots, known, streams, spans)
        if self.kept is not None and group is self.reductions[-1]:
            stash, places = self.stash(streams, spans, offsets)
            for copy, place in enumerate(places):
                stash.store(place, values[self.kept][copy % len(values[self.kept])])
        return [[values[root][copy % len(values[root])] for copy in range(len(spans))] for root in roots]

    def prefetch(self, group: list[Node], streams: Sequence[Stream], spans: list[Span], rows_ahead: int) -> None:
        """Memory is idle during the pass with the exponential, so that pass fetches the rows to come."""
        for stream in streams if group is self.reductions[-1] else ():
            for span in spans if stream.step == 1 and spans[0].room is None else ():
                stream.prefetch(span._replace(row=(span.row or self.function.constant(0)) + rows_ahead))

    def run(self, known: Known, reduce: Callable[[list[Node]], list[list[str]]]) -> None:
        """Add to `known` the reductions, and all else that is the same along the row."""
        for group in self.reductions:
            self.vectors.evaluate([term_of(node) for node in group], known)
            known.update(zip(group, reduce(group), strict=True))
        self.vectors.evaluate(self.kernel.outputs, known)

    def finish(self, known: Known, streams: Sequence[Stream], spans: list[Span], offsets: list[Word]) -> None:
        if self.kept is not None:
            stash, places = self.stash(streams, spans, offsets)
            known = {**known, self.kept: [stash.load(place) for place in places]}
        self.kernel.write(self.kernel.compute(self.kernel.outputs, known, streams, spans), streams, spans)


def print_along(kernel: Kernel, *, reduces: bool) -> None:
    function, vectors = kernel.function, kernel.vectors
    passes = _Passes(kernel, kernel.length + vectors.lanes)
    with function.loop(0, kernel.rows) as row:
        streams = kernel.row_streams(row)
        known = kernel.shared_inputs(streams, lambda access: access.step == 0)

        def reduce(group: list[Node]) -> list[list[str]]:
            accumulators = [accumulator_for(vectors, node) for node in group]

            def step(spans: list[Span]) -> None:
                passes.prefetch(group, streams, spans[:: 64 // kernel.variant.isa.vector_bytes], 1)
                terms = passes.terms(group, known, streams, spans, [span.start for span in spans])
                for accumulator, values in zip(accumulators, terms, strict=True):
                    if (count := spans[0].room) is None:
                        accumulator.take_block(values)
                    else:
                        accumulator.take(values[0], live_lanes(vectors, count))

            kernel.sweep(kernel.length, BLOCK, step)
            for accumulator in accumulators:
                accumulator.end_block()
            return [[accumulator.fold_lanes()] for accumulator in accumulators]

        def finish(spans: list[Span]) -> None:
            passes.finish(known, streams, spans, [span.start for span in spans])

        passes.run(known, reduce)
        if reduces:
            kernel.write(known, streams, [Span(function.constant(0), function.constant(1))])
        else:
            kernel.sweep(kernel.length, BLOCK, finish)


def print_abreast(kernel: Kernel, *, reduces: bool) -> None:
    """In a short row each step waits for the last, so BLOCK rows take their steps together."""
    function, vectors, lanes = kernel.function, kernel.vectors, kernel.vectors.lanes
    passes = _Passes(kernel, (kernel.length + lanes) * BLOCK)
    with function.loop(0, kernel.rows, BLOCK) as first:
        streams = kernel.row_streams(first)
        known = kernel.shared_inputs(streams, lambda access: access.format == NUMBER)
        rows = [function.min(kernel.rows - first - 1, copy) for copy in range(BLOCK)]  # spares repeat the last row

        def places(start: Word, room: Word | None) -> tuple[list[Span], list[Word]]:
            return [Span(start, room, row) for row in rows], [start * BLOCK + copy * lanes for copy in range(BLOCK)]

        def reduce(group: list[Node]) -> list[list[str]]:
            accumulators = [[accumulator_for(vectors, node) for _ in rows] for node in group]
            each = [accumulator for copies in accumulators for accumulator in copies]

            def step(start: Word, room: Word | None) -> None:
                spans, offsets = places(start, room)
                passes.prefetch(group, streams, spans, BLOCK)
                terms = passes.terms(group, known, streams, spans, offsets)
                live = None if room is None else live_lanes(vectors, room)
                for accumulator, term in zip(each, (term for copies in terms for term in copies), strict=True):
                    accumulator.take(term, live)

            def end_block() -> None:
                for accumulator in each:
                    accumulator.end_block()

            with function.loop(0, whole, lanes) as start:
                step(start, None)
                if any(node.op == "row_sum" for node in group):
                    with function.when((start + lanes) % (BLOCK * lanes) == 0):
                        end_block()
            with function.when(whole < kernel.length):
                step(whole, kernel.length - whole)
            end_block()
            return [[accumulator.fold_lanes() for accumulator in copies] for copies in accumulators]

        whole = kernel.length & -lanes
        passes.run(known, reduce)
        if reduces:
            kernel.write(known, streams, places(function.constant(0), function.constant(1))[0])
        else:
            with function.loop(0, whole, lanes) as start:
                passes.finish(known, streams, *places(start, None))
            with function.when(whole < kernel.length):
                passes.finish(known, streams, *places(whole, kernel.length - whole))


def print_across(kernel: Kernel, *, reduces: bool) -> None:
    function, vectors, lanes = kernel.function, kernel.vectors, kernel.vectors.lanes
    passes = _Passes(kernel, kernel.length * (BLOCK * lanes))

    def streams_at(entry: Word) -> list[Stream]:
        return kernel.streams([entry * stride for stride in kernel.strides], kernel.row_strides)

    def some_rows(spans: list[Span]) -> None:
        first = streams_at(function.constant(0))
        known = kernel.shared_inputs(first, lambda access: access.format == NUMBER)

        def offsets(entry: Word) -> list[Word]:
            return [(entry * len(spans) + copy) * lanes for copy in range(len(spans))]

        def reduce(group: list[Node]) -> list[list[str]]:
            accumulators = [[accumulator_for(vectors, node) for _ in spans] for node in group]
            each = [accumulator for copies in accumulators for accumulator in copies]
            ways = {accumulator: function.reserve(f"[{lanes} x {vectors.floats}]") for accumulator in each}

            def way_of(accumulator: Accumulator, way: Word | int) -> str:
                return function.emit(f"getelementptr {vectors.floats}, ptr {ways[accumulator]}, i64 {way}")

            for accumulator in each:
                for unused in range(lanes):
                    function.do(f"store {vectors.floats} {accumulator.neutral}, ptr {way_of(accumulator, unused)}")
            with function.loop(0, function.min(kernel.length, lanes)) as way:
                for accumulator in each:
                    accumulator.reset()
                with function.loop(0, kernel.length + 1, BLOCK * lanes) as block:
                    with function.loop(block + way, function.min(block + BLOCK * lanes, kernel.length), lanes) as entry:
                        terms = passes.terms(group, known, streams_at(entry), spans, offsets(entry))
                        for accumulator, term in zip(each, (term for copies in terms for term in copies), strict=True):
                            accumulator.take(term)
                    for accumulator in each:
                        accumulator.end_block()
                for accumulator in each:
                    function.do(f"store {vectors.floats} {accumulator.result()}, ptr {way_of(accumulator, way)}")

            def folded(accumulator: Accumulator) -> str:
                places = [way_of(accumulator, way) for way in range(lanes)]
                return accumulator.fold([function.emit(f"load {vectors.floats}, ptr {place}") for place in places])

            return [[folded(accumulator) for accumulator in copies] for copies in accumulators]

        passes.run(known, reduce)
        if reduces:
            kernel.write(known, first, spans)
        else:
            with function.loop(0, kernel.length) as entry:
                passes.finish(known, streams_at(entry), spans, offsets(entry))

    kernel.sweep(kernel.rows, BLOCK, some_rows)
