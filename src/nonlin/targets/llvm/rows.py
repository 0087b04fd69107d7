"""The loops of a row's schedule: along one row, along a few rows abreast, or across rows.

All add a row up in the same order, so they give the same bits. With L lanes, entry j belongs to way j mod L. Each way
adds `BLOCK` of its entries plainly, and adds those sums with compensation. The ways then fold in halves.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from nonlin.graph.node import REDUCTIONS, Node, walk
from nonlin.graph.ops import length, position
from nonlin.graph.schedule import Loop, Pass
from nonlin.targets.emitter import NUMBER
from nonlin.targets.llvm.accumulators import Accumulator, accumulator_for, term_of
from nonlin.targets.llvm.branches import in_any_lane
from nonlin.targets.llvm.builder import Slot, Word
from nonlin.targets.llvm.kernel import Kernel, Traversal
from nonlin.targets.llvm.memory import Access, Span, Stream, fold_lanes, live_lanes
from nonlin.targets.llvm.vectors import Known

BLOCK = 4  # also the number of vectors in an unrolled step
_SHORT = 1024  # entries; such a row is done before memory can answer


def rows_at_once(traversal: Traversal, lanes: int) -> int:
    """The most rows that a kernel works on together."""
    return {"abreast": BLOCK, "across": BLOCK * lanes}.get(traversal, 1)


class _Rows(ABC):
    """Some rows that are worked on together. `origins` has a span for each, or for each vector of them."""

    def __init__(self, kernel: Kernel, streams: list[Stream], origins: list[Span]) -> None:
        self.kernel, self.vectors, self.function = kernel, kernel.vectors, kernel.function
        self.streams, self.origins, self.schedule = streams, origins, kernel.schedule
        self.uses = {node.op for node in kernel.nodes}
        self.registers = len(origins)  # that hold one value of every row

    @abstractmethod
    def sweep(self, each: Pass, known: Known) -> list[list[str]]:
        """Visit every entry. Gives the result of each reduction."""

    def packed(self, known: Known) -> Known:
        """Values of rows, from a register for each origin to the form in which they are worked on."""
        return known

    def unpacked(self, roots: Sequence[Node], known: Known) -> Known:
        """The reverse, for those that `roots` need."""
        return known

    def run(self, known: Known) -> None:
        kernel = self.kernel
        shared = [node for node in kernel.nodes if node.op in ("input", "leftover") and not node.per_element]
        known = self.packed(kernel.compute(shared, known, self.streams, self.origins))
        if "length" in self.uses:
            known[length()] = [self._as_floats(kernel.length)]
        for step in self.schedule.steps:
            self._repeat(step, known) if isinstance(step, Loop) else self._pass(step, known)
        outputs = [y for y, flag in zip(kernel.outputs, kernel.per_row, strict=True) if flag]
        self.vectors.evaluate(outputs, known)
        kernel.write(self.unpacked(outputs, known), self.streams, self.origins, per_row=True)

    def _hoist(self, each: Pass, known: Known) -> None:
        self.vectors.evaluate([*map(term_of, each.reductions), *each.writes], known)

    def _pass(self, each: Pass, known: Known) -> None:
        self._hoist(each, known)
        known.update(zip(each.reductions, self.sweep(each, self.unpacked(each.roots, known)), strict=True))

    def _repeat(self, loop: Loop, known: Known) -> None:
        vectors, (states, first, following, test, results) = self.vectors, loop.parts
        for each in loop.passes:
            self._hoist(each, known)
        vectors.evaluate([*first, *following], known)
        slots = [[Slot(self.function, vectors.floats, value) for value in self._each(known[node])] for node in first]
        with self.function.repeat() as leave_if:
            inside = known | {state: [slot.get() for slot in row] for state, row in zip(states, slots, strict=True)}
            vectors.evaluate([test], inside)
            leave_if(in_any_lane(vectors, inside[test]) == 0)
            for each in loop.passes:
                self._pass(each, inside)
            vectors.evaluate(following, inside)
            for row, node in zip(slots, following, strict=True):
                for slot, value in zip(row, self._each(inside[node]), strict=True):
                    slot.set(value)
        known |= {result: [slot.get() for slot in row] for result, row in zip(results, slots, strict=True)}

    def _each(self, values: list[str], count: int = 0) -> list[str]:
        return values * ((count or self.registers) // len(values))

    def _as_floats(self, count: Word) -> str:
        vectors = self.vectors
        return vectors.splat(vectors.element, vectors.emit(f"sitofp i64 {count} to {vectors.element}"))

    def positions_from(self, start: Word, copies: int) -> list[str]:
        """Of consecutive vectors along a row."""
        if "position" not in self.uses:
            return []
        vectors, first = self.vectors, self._as_floats(start)
        steps = [range(copy * vectors.lanes, (copy + 1) * vectors.lanes) for copy in range(copies)]
        return [vectors.apply("add", first, vectors.sequence(vectors.element, map(float, step))) for step in steps]  # type: ignore[arg-type]

    def _stash(
        self, node: Node, streams: Sequence[Stream], spans: list[Span], slots: list[Word]
    ) -> tuple[Stream, list[Span]]:
        """Where a stashed value lies. `slots` count elements in the scratch memory of one value."""
        if self.kernel.scratch is None:
            return streams[-1], spans
        stash, access = self.schedule.stash, Access(f"float{self.vectors.precision.width}", 1)
        shift = [each is node for each in stash].index(True) * self.vectors.lanes
        return Stream(self.vectors, access, self.kernel.scratch), [Span(slot * len(stash) + shift) for slot in slots]

    def recall(
        self,
        each: Pass,
        known: Known,
        streams: list[Stream],
        spans: list[Span],
        slots: list[Word],
        positions: list[str],
    ) -> Known:
        """What a pass starts from at some entries."""
        known = known | {position(): positions}
        for node in each.recalled:
            stash, places = self._stash(node, streams, spans, slots)
            known[node] = [stash.load(place) for place in places]
        return known

    def visit(
        self, each: Pass, known: Known, streams: list[Stream], spans: list[Span], slots: list[Word]
    ) -> list[list[str]]:
        """Do a pass at some entries. Gives the term of each reduction at each span."""
        terms = [term_of(node) for node in each.reductions]
        known = self.kernel.compute([*terms, *each.stashed, *each.writes], known, streams, spans)
        for node in each.stashed:
            stash, places = self._stash(node, streams, spans, slots)
            for place, value in zip(places, self._each(known[node], len(spans)), strict=True):
                stash.store(place, value)
        if each.writes:
            self.kernel.write(known, streams, spans)
        return [self._each(known[term], len(spans)) for term in terms]

    def prefetch(self, each: Pass, spans: list[Span], at_once: int) -> None:
        """Memory is idle during the longest pass, so that pass fetches the rows to come."""
        passes = [step for step in self.schedule.steps if isinstance(step, Pass)]
        if len(passes) > 1 and each is max(passes, key=lambda step: len(step.work)):
            rows_ahead = self.function.choose(self.kernel.length < _SHORT, 3 * at_once, at_once)
            for stream, access in zip(self.streams, self.kernel.variant.operands, strict=True):
                for span in spans if access.step == 1 and not access.summed and stream.bypasses_cache is None else ():
                    stream.prefetch(span._replace(row=(span.row or self.function.constant(0)) + rows_ahead))


def _first_lane(kernel: Kernel) -> Span:
    return Span(kernel.function.constant(0), kernel.function.constant(1))


class Along(_Rows):
    def __init__(self, kernel: Kernel, streams: list[Stream], count: Word, unroll: int = BLOCK) -> None:
        super().__init__(kernel, streams, [_first_lane(kernel)])
        self.count, self.unroll = count, unroll

    def _whole_steps(self, start: Node, stop: Node, known: Known) -> tuple[Word, Word]:
        """A window of positions, widened to whole unrolled steps, so that the sums keep their bits."""
        vectors, size = self.vectors, self.unroll * self.vectors.lanes

        def as_position(node: Node) -> Word:
            above_zero = vectors.apply("max", vectors.constant(0), known[node][0])  # a NaN becomes zero too
            inside = vectors.apply("min", above_zero, self._as_floats(self.count))
            scalar = vectors.emit(f"extractelement {vectors.floats} {inside}, i32 0")
            return self.function.word(f"fptosi {vectors.element} {scalar} to i64")

        end = self.function.min((as_position(stop) + size) & -size, self.count)
        return self.function.min(as_position(start), end) & -size, end

    def sweep(self, each: Pass, known: Known) -> list[list[str]]:
        accumulators = [accumulator_for(self.vectors, node) for node in each.reductions]

        def step(spans: list[Span]) -> None:
            self.prefetch(each, spans[:: 64 // self.kernel.variant.isa.vector_bytes], 1)
            slots, positions = [span.start for span in spans], self.positions_from(spans[0].start, len(spans))
            inside, count = self.recall(each, known, self.streams, spans, slots, positions), spans[0].room
            skipping: AbstractContextManager[object] = nullcontext()
            if count is None and each.window is None and (test := each.filter) is not None:
                inside = self.kernel.compute([test], inside, self.streams, spans)
                skipping = self.function.when(in_any_lane(self.vectors, inside[test]))
            with skipping:
                terms = self.visit(each, inside, self.streams, spans, slots)
                for accumulator, values in zip(accumulators, terms, strict=True):
                    if count is None:
                        accumulator.take_block(values)
                    else:
                        accumulator.take(values[0], live_lanes(self.vectors, count))

        first, stop = (0, self.count) if each.window is None else self._whole_steps(*each.window, known)
        self.kernel.sweep(stop, self.unroll, step, first)
        for accumulator in accumulators:
            accumulator.end_block()
        return [[accumulator.fold_lanes()] for accumulator in accumulators]


class _Abreast(_Rows):
    """In a short row each step waits for the last, so BLOCK rows take their steps together.

    Between passes they share a register, in which each has a group of lanes.
    """

    def __init__(self, kernel: Kernel, streams: list[Stream], origins: list[Span]) -> None:
        super().__init__(kernel, streams, origins)
        self.registers, self.group = max(BLOCK // self.vectors.lanes, 1), max(self.vectors.lanes // BLOCK, 1)
        self.varying = {node for node in kernel.nodes if node.op in (*REDUCTIONS, "state", "result")}

    def _joined(self, values: list[str], op: str = "", element: str = "") -> list[str]:
        """Each row's lanes are folded in halves by `op`. With none, half are dropped."""
        vectors, distance = self.vectors, self.vectors.lanes
        while (distance := distance // 2) >= self.group:
            picks = [[lane for lane in range(2 * vectors.lanes) if lane & distance == half] for half in (0, distance)]
            pairs = zip(values[::2], values[1::2], strict=True)
            halves = [[vectors.shuffle(element or vectors.element, *pair, half) for half in picks] for pair in pairs]
            values = [vectors.apply(op, low, high) if op else low for low, high in halves]
        return [fold_lanes(vectors, op, value, self.group) for value in values] if op else values

    def packed(self, known: Known) -> Known:
        own = {node: self._joined(x, element="i1" * node.is_logical) for node, x in known.items() if len(x) == BLOCK}
        for node in self.kernel.nodes:
            if node in own or not self.varying.isdisjoint(node.args):
                self.varying.add(node)
        return known | own

    def unpacked(self, roots: Sequence[Node], known: Known) -> Known:
        vectors, spread = self.vectors, dict(known)
        for node in walk(roots, lambda node: () if node in known else node.args):
            if node in known and node in self.varying:
                spread[node] = [
                    vectors.shuffle("i1" if node.is_logical else vectors.element, x, "poison", [lane] * vectors.lanes)
                    for x in self._each(known[node])
                    for lane in range(0, vectors.lanes, self.group)
                ]
        return spread

    def sweep(self, each: Pass, known: Known) -> list[list[str]]:
        function, lanes, count = self.function, self.vectors.lanes, self.kernel.length
        accumulators = [[accumulator_for(self.vectors, node) for _ in self.origins] for node in each.reductions]
        every = [accumulator for copies in accumulators for accumulator in copies]

        def step(start: Word, room: Word | None) -> None:
            spans = [origin._replace(start=start, room=room) for origin in self.origins]
            self.prefetch(each, spans, BLOCK)
            slots = [start * BLOCK + copy * lanes for copy in range(BLOCK)]
            inside = self.recall(each, known, self.streams, spans, slots, self.positions_from(start, 1))
            terms = self.visit(each, inside, self.streams, spans, slots)
            live = None if room is None else live_lanes(self.vectors, room)
            for accumulator, term in zip(every, (term for copies in terms for term in copies), strict=True):
                accumulator.take(term, live)

        def end_block() -> None:
            for accumulator in every:
                accumulator.end_block()

        whole = count & -lanes
        with function.loop(0, whole, lanes) as start:
            step(start, None)
            if any(node.op == "row_sum" for node in each.reductions):
                with function.when((start + lanes) % (BLOCK * lanes) == 0):
                    end_block()
        with function.when(whole < count):
            step(whole, count - whole)
        results = {accumulator: Slot(function, self.vectors.floats, accumulator.first_block()) for accumulator in every}
        with function.when(count >= BLOCK * lanes):
            end_block()
            for accumulator, result in results.items():
                result.set(accumulator.result())
        return [self._joined([results[own].get() for own in copies], copies[0].op) for copies in accumulators]


class _Across(_Rows):
    def __init__(self, kernel: Kernel, origins: list[Span]) -> None:
        super().__init__(kernel, kernel.streams([0] * len(kernel.strides), kernel.row_strides), origins)

    def _visit_entry(self, each: Pass, known: Known, entry: Word) -> list[list[str]]:
        kernel, copies = self.kernel, len(self.origins)
        streams = kernel.streams([entry * stride for stride in kernel.strides], kernel.row_strides)
        slots = [(entry * copies + copy) * self.vectors.lanes for copy in range(copies)]
        positions = [self._as_floats(entry)] if "position" in self.uses else []
        known = self.recall(each, known, streams, self.origins, slots, positions)
        return self.visit(each, known, streams, self.origins, slots)

    def sweep(self, each: Pass, known: Known) -> list[list[str]]:
        function, vectors, lanes, count = self.function, self.vectors, self.vectors.lanes, self.kernel.length
        if not each.reductions:
            with function.loop(0, count) as entry:
                self._visit_entry(each, known, entry)
            return []
        accumulators = [[accumulator_for(vectors, node) for _ in self.origins] for node in each.reductions]
        every = [accumulator for copies in accumulators for accumulator in copies]
        ways = {accumulator: function.reserve(f"[{lanes} x {vectors.floats}]") for accumulator in every}

        def way_of(accumulator: Accumulator, way: Word | int) -> str:
            return function.emit(f"getelementptr {vectors.floats}, ptr {ways[accumulator]}, i64 {way}")

        for accumulator in every:
            for unused in range(lanes):
                function.do(f"store {vectors.floats} {accumulator.neutral}, ptr {way_of(accumulator, unused)}")
        with function.loop(0, function.min(count, lanes)) as way:
            for accumulator in every:
                accumulator.reset()
            with function.loop(0, count + 1, BLOCK * lanes) as block:
                with function.loop(block + way, function.min(block + BLOCK * lanes, count), lanes) as entry:
                    terms = self._visit_entry(each, known, entry)
                    for accumulator, term in zip(every, (term for copies in terms for term in copies), strict=True):
                        accumulator.take(term)
                for accumulator in every:
                    accumulator.end_block()
            for accumulator in every:
                function.do(f"store {vectors.floats} {accumulator.result()}, ptr {way_of(accumulator, way)}")

        def folded(accumulator: Accumulator) -> str:
            places = [way_of(accumulator, way) for way in range(lanes)]
            return accumulator.fold([function.emit(f"load {vectors.floats}, ptr {place}") for place in places])

        return [[folded(accumulator) for accumulator in copies] for copies in accumulators]


def print_along(kernel: Kernel) -> None:
    with kernel.function.loop(0, kernel.rows) as row:
        streams = kernel.row_streams(row)
        Along(kernel, streams, kernel.length).run(kernel.shared_inputs(streams, lambda access: access.step == 0))


def print_abreast(kernel: Kernel) -> None:
    function = kernel.function
    with function.loop(0, kernel.rows, BLOCK) as first:
        streams, last = kernel.row_streams(first), kernel.rows - first - 1
        origins = [
            _first_lane(kernel)._replace(row=function.min(last, copy), is_spare=last < copy) for copy in range(BLOCK)
        ]
        _Abreast(kernel, streams, origins).run(kernel.shared_inputs(streams, lambda access: access.format == NUMBER))


def print_across(kernel: Kernel) -> None:
    def some_rows(spans: list[Span]) -> None:
        rows = _Across(kernel, spans)
        rows.run(kernel.shared_inputs(rows.streams, lambda access: access.format == NUMBER))

    # Each reduction keeps a vector for each way on the stack, which may be small.
    reductions = sum(len(each.reductions) for each in kernel.schedule.passes)
    kernel.sweep(kernel.rows, BLOCK if reductions <= 6 else 1, some_rows)
