"""The kernels of a program with reductions: lanes run along a row, or each lane holds a row of its own.

Both add a row up in the same order, so they give the same bits. With L lanes, entry j belongs to way j mod L. Each way
adds `BLOCK` of its entries plainly, and adds those sums with Kahan's compensation. The ways then fold in halves.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nonlin.graph.node import Node, walk
from nonlin.graph.passes import map_of, reduction_passes
from nonlin.targets.llvm.builder import Slot, Word
from nonlin.targets.llvm.formats import NUMBER
from nonlin.targets.llvm.kernel import Kernel
from nonlin.targets.llvm.memory import Access, Span, Stream, live_lanes
from nonlin.targets.llvm.vectors import Known, Vectors

BLOCK = 4  # also the number of vectors in an unrolled step
_GROUP_ELEMENTS = 2048  # the rows of a group stay in the first-level cache


class _Accumulator:
    """One vector of running sums or maxima."""

    def __init__(self, vectors: Vectors, reduction: Node) -> None:
        self.vectors = vectors
        self.op = "add" if reduction.op == "row_sum" else "max"
        self.neutral = vectors.constant(-0.0 if self.op == "add" else -math.inf)
        self.block, self.total, self.error = (Slot(vectors.function, vectors.floats) for _ in range(3))
        self.reset()

    def reset(self) -> None:
        self.block.set(self.neutral)
        self.total.set(self.neutral)
        self.error.set(self.vectors.constant(0))

    def take(self, value: str) -> None:
        self.block.set(self.vectors.apply(self.op, self.block.get(), value))

    def take_block(self, values: Sequence[str]) -> None:
        self.block.set(values[0])
        for value in values[1:]:
            self.take(value)
        self.end_block()

    def end_block(self) -> None:
        apply, total = self.vectors.apply, self.total.get()
        if self.op == "add":
            term = apply("sub", self.block.get(), self.error.get())
            self.total.set(rounded := apply("add", total, term))
            self.error.set(apply("sub", apply("sub", rounded, total), term))
        else:
            self.total.set(apply("max", total, self.block.get()))
        self.block.set(self.neutral)

    def fold_lanes(self) -> str:
        vectors, value = self.vectors, self.total.get()
        distance = vectors.lanes
        while distance := distance // 2:
            partners = [lane ^ distance for lane in range(vectors.lanes)]
            value = vectors.apply(self.op, value, vectors.shuffle(vectors.element, value, "poison", partners))
        return value

    def fold(self, values: Sequence[str]) -> str:
        while half := len(values) // 2:
            values = [self.vectors.apply(self.op, a, b) for a, b in zip(values[:half], values[half:], strict=True)]
        return values[0]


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
        roots = [node.args[0] for node in group]
        values = self.kernel.compute(roots, known, streams, spans)
        if self.kept is not None and group is self.reductions[-1]:
            stash, places = self.stash(streams, spans, offsets)
            for copy, place in enumerate(places):
                stash.store(place, values[self.kept][copy % len(values[self.kept])])
        return [[values[root][copy % len(values[root])] for copy in range(len(spans))] for root in roots]

    def finish(self, known: Known, streams: Sequence[Stream], spans: list[Span], offsets: list[Word]) -> None:
        if self.kept is not None:
            stash, places = self.stash(streams, spans, offsets)
            known = {**known, self.kept: [stash.load(place) for place in places]}
        self.kernel.write(self.kernel.compute(self.kernel.outputs, known, streams, spans), streams, spans)


def print_along(kernel: Kernel, *, reduces: bool) -> None:
    """Short rows go through each pass a group at a time. That overlaps their latencies, and lets the arithmetic on
    their reductions run once, with a row in each lane."""
    function, vectors, lanes = kernel.function, kernel.vectors, kernel.vectors.lanes
    group_size = function.min(function.max(_GROUP_ELEMENTS // kernel.length, 1), lanes)
    pitch = (kernel.length | (lanes - 1)) + 1
    passes = _Passes(kernel, group_size * pitch)
    by_lane: Known = {}
    tables: dict[Node, str] = {}

    def table_of(node: Node) -> str:
        return tables.get(node) or tables.setdefault(node, function.reserve(f"{vectors.floats}, align 64"))

    def entry_of(node: Node, member: Word) -> str:
        return function.emit(f"getelementptr {vectors.element}, ptr {table_of(node)}, i64 {member}")

    @contextmanager
    def each_row(first: Word, roots: Sequence[Node]) -> Iterator[tuple[Word, list[Stream], Known]]:
        vectors.evaluate(roots, by_lane)
        numbers = {node: values for node, values in by_lane.items() if node.args and not node.is_logical}
        needed = [node for node in walk(roots, lambda node: () if node in numbers else node.args) if node in numbers]
        for node in needed:
            function.do(f"store {vectors.floats} {by_lane[node][0]}, ptr {table_of(node)}")
        with function.loop(0, function.min(group_size, kernel.rows - first)) as member:
            streams = kernel.row_streams(first + member)
            known = kernel.shared_inputs(streams, lambda access: access.step == 0)
            for node in needed:
                scalar = function.emit(f"load {vectors.element}, ptr {entry_of(node, member)}")
                known[node] = [vectors.splat(vectors.element, scalar)]
            vectors.evaluate(roots, known)
            yield member, streams, known

    def reduce(first: Word, group: list[Node]) -> None:
        with each_row(first, [node.args[0] for node in group]) as (member, streams, known):
            accumulators = [_Accumulator(vectors, node) for node in group]

            def step(spans: list[Span]) -> None:
                terms = passes.terms(group, known, streams, spans, [member * pitch + span.start for span in spans])
                for accumulator, values in zip(accumulators, terms, strict=True):
                    if (count := spans[0].room) is None:
                        accumulator.take_block(values)
                    else:
                        accumulator.take(vectors.select(live_lanes(vectors, count), values[0], accumulator.neutral))

            kernel.sweep(kernel.length, BLOCK, step)
            for node, accumulator in zip(group, accumulators, strict=True):
                accumulator.end_block()
                scalar = function.emit(f"extractelement {vectors.floats} {accumulator.fold_lanes()}, i32 0")
                function.do(f"store {vectors.element} {scalar}, ptr {entry_of(node, member)}")
        by_lane.update({node: [function.emit(f"load {vectors.floats}, ptr {table_of(node)}")] for node in group})

    for group in passes.reductions:
        for node in group:  # lanes with no row must not hold slow values
            function.do(f"store {vectors.floats} {vectors.constant(1)}, ptr {table_of(node)}")
    with function.loop(0, kernel.rows, group_size) as first:
        for group in passes.reductions:
            reduce(first, group)
        with each_row(first, kernel.outputs) as (member, streams, known):

            def finish(spans: list[Span]) -> None:
                passes.finish(known, streams, spans, [member * pitch + span.start for span in spans])

            if reduces:
                kernel.write(known, streams, [Span(function.constant(0), function.constant(1))])
            else:
                kernel.sweep(kernel.length, BLOCK, finish)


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
            accumulators = [[_Accumulator(vectors, node) for _ in spans] for node in group]
            each = [accumulator for copies in accumulators for accumulator in copies]
            ways = {accumulator: function.reserve(f"[{lanes} x {vectors.floats}]") for accumulator in each}

            def way_of(accumulator: _Accumulator, way: Word | int) -> str:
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
                    function.do(f"store {vectors.floats} {accumulator.total.get()}, ptr {way_of(accumulator, way)}")

            def folded(accumulator: _Accumulator) -> str:
                places = [way_of(accumulator, way) for way in range(lanes)]
                return accumulator.fold([function.emit(f"load {vectors.floats}, ptr {place}") for place in places])

            return [[folded(accumulator) for accumulator in copies] for copies in accumulators]

        for group in passes.reductions:
            vectors.evaluate([node.args[0] for node in group], known)
            known.update(zip(group, reduce(group), strict=True))
        vectors.evaluate(kernel.outputs, known)
        if reduces:
            kernel.write(known, first, spans)
        else:
            with function.loop(0, kernel.length) as entry:
                passes.finish(known, streams_at(entry), spans, offsets(entry))

    kernel.sweep(kernel.rows, BLOCK, some_rows)
