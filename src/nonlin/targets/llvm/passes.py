"""Print a row's schedule: its passes, its searches, and what one pass stashes for another.

Subclasses in `rows.py` and `batches.py` supply the loops over the entries.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from nonlin.graph.node import Node
from nonlin.graph.ops import length
from nonlin.graph.schedule import Loop, Pass
from nonlin.targets.llvm.accumulators import term_of
from nonlin.targets.llvm.builder import Slot, Word, WordLike, assign
from nonlin.targets.llvm.evaluation import evaluate
from nonlin.targets.llvm.formats import item_size
from nonlin.targets.llvm.kernel import Kernel, rows_at_once
from nonlin.targets.llvm.memory import Access, Stream, VectorSpan
from nonlin.targets.llvm.vectors import Registers, repeated

_WORTH_PREFETCHING = 10  # operations in a pass; a shorter one keeps memory busy by itself
_SHORT_BATCH = 1024  # entries; so few are done before memory can answer a prefetch


class RowVisitor:
    """Does the work of a pass at the entries of some rows. `origins` has a span for each row, or each vector of them.

    `stashed_before` counts the entries of other rows that come first in the scratch memory.
    """

    def __init__(
        self, kernel: Kernel, streams: list[Stream], origins: list[VectorSpan], stashed_before: WordLike = 0
    ) -> None:
        self.kernel, self.vectors, self.function = kernel, kernel.vectors, kernel.function
        self.streams, self.origins, self.schedule = streams, origins, kernel.schedule
        self.stashed_before = stashed_before
        self.used_ops = {node.op for node in kernel.nodes}

    def as_floats(self, count: Word) -> str:
        vectors = self.vectors
        return vectors.splat(vectors.element, vectors.emit(f"sitofp i64 {count} to {vectors.element}"))

    def positions_from(self, start: Word, copies: int) -> list[str]:
        """The positions of consecutive vectors along a row, if the program needs them."""
        if "position" not in self.used_ops:
            return []
        vectors, first, lanes = self.vectors, self.as_floats(start), self.vectors.lanes
        offsets = [[float(copy * lanes + lane) for lane in range(lanes)] for copy in range(copies)]
        return [vectors.apply("add", first, vectors.sequence(vectors.element, each)) for each in offsets]

    def _stash(
        self, node: Node, streams: Sequence[Stream], spans: list[VectorSpan], indices: list[Word]
    ) -> tuple[Stream, list[VectorSpan]]:
        """Where a stashed value lies. `indices` count elements as if the scratch memory held only that value."""
        if self.kernel.scratch is None:
            return streams[-1], spans  # the output
        stash, access = self.schedule.stash, Access(f"float{self.vectors.precision.width}", 1)
        shift = next(number for number, each in enumerate(stash) if each is node) * self.vectors.lanes
        places = [VectorSpan(index * len(stash) + shift) for index in indices]
        scratch = self.kernel.scratch + self.stashed_before * (len(stash) * item_size(access.format))
        return Stream(self.vectors, access, scratch), places

    def load_stashed(
        self, row_pass: Pass, known: Registers, streams: list[Stream], spans: list[VectorSpan], indices: list[Word]
    ) -> Registers:
        """`known`, with what earlier passes stashed for these entries."""
        known = dict(known)
        for node in row_pass.recalled:
            stash, places = self._stash(node, streams, spans, indices)
            known[node] = [stash.load(place) for place in places]
        return known

    def visit(
        self, row_pass: Pass, known: Registers, streams: list[Stream], spans: list[VectorSpan], indices: list[Word]
    ) -> list[list[str]]:
        """Do the work of a pass at some entries, and give the term of each reduction at each span."""
        terms = [term_of(node) for node in row_pass.reductions]
        known = self.kernel.compute([*terms, *row_pass.stashed, *row_pass.writes], known, streams, spans)
        for node in row_pass.stashed:
            stash, places = self._stash(node, streams, spans, indices)
            for place, value in zip(places, repeated(known[node], len(spans)), strict=True):
                stash.store(place, value)
        if row_pass.writes:
            self.kernel.write(known, streams, spans)
        return [repeated(known[term], len(spans)) for term in terms]

    def streams_ahead(self, row_pass: Pass) -> list[Stream]:
        """What to fetch during this pass, when memory would be idle: the next rows' inputs, or these rows' outputs."""
        kernel, inputs = self.kernel, len(self.kernel.inputs)
        passes = [step for step in self.schedule.steps if isinstance(step, Pass) and step.guard is None]
        longest = max(passes, key=lambda step: len(step.work), default=None)
        if longest is None or len(passes) < 2 or len(longest.work) < _WORTH_PREFETCHING:
            return []
        fetches_outputs = row_pass is (passes[-2] if longest is passes[-1] else longest)
        size = rows_at_once(kernel.variant)
        rows_ahead = self.function.choose(kernel.length * size < _SHORT_BATCH, 3 * size, size)
        ahead = []
        for index, (stream, access) in enumerate(zip(self.streams, kernel.variant.operands, strict=True)):
            if access.step != 1 or access.rows == "shared" or access.summed or stream.bypasses_cache is not None:
                continue
            if index < inputs and row_pass is longest:
                base = stream.base + rows_ahead * stream.row_stride
                ahead.append(Stream(self.vectors, access, base, row_stride=stream.row_stride))
            elif index >= inputs and fetches_outputs:
                ahead.append(stream)
        return ahead

    def prefetch(self, streams: Sequence[Stream], spans: list[VectorSpan]) -> None:
        for stream in streams:
            for span in spans:
                self.function.prefetch(stream.at(span))


class RowGroup(RowVisitor, ABC):
    """Some rows that go through the schedule together."""

    @property
    def register_count(self) -> int:
        """The registers that hold one value of every row."""
        return len(self.origins)

    @abstractmethod
    def print_pass(self, row_pass: Pass, known: Registers) -> list[list[str]]:
        """Visit every entry, and give the result of each reduction."""

    def load_row_inputs(self, nodes: Sequence[Node], known: Registers) -> Registers:
        return self.kernel.compute(nodes, known, self.streams, self.origins)

    def write_row_outputs(self, outputs: Sequence[Node], known: Registers) -> None:
        self.kernel.write(known, self.streams, self.origins, per_row=True)

    def run(self, known: Registers) -> None:
        """Print the whole schedule. `known` holds the inputs that have been loaded already."""
        kernel = self.kernel
        row_inputs = [node for node in kernel.nodes if node.op in ("input", "leftover") and not node.per_element]
        known = self.load_row_inputs(row_inputs, known)
        if "length" in self.used_ops:
            known[length()] = [self.as_floats(kernel.length)]
        for step in self.schedule.steps:
            if isinstance(step, Loop):
                self._run_loop(step, known)
            elif step.guard is not None:
                self._run_guarded_pass(step, step.guard, known)
            else:
                self._run_pass(step, known)
        outputs = [y for y, is_per_row in zip(kernel.outputs, kernel.per_row, strict=True) if is_per_row]
        evaluate(self.vectors, outputs, known)
        self.write_row_outputs(outputs, known)

    def _hoist(self, row_pass: Pass, known: Registers) -> None:
        """Compute what is the same for every entry, before the loop."""
        evaluate(self.vectors, [*map(term_of, row_pass.reductions), *row_pass.writes], known)

    def _run_pass(self, row_pass: Pass, known: Registers) -> None:
        self._hoist(row_pass, known)
        results = self.print_pass(row_pass, known)
        known.update(zip(row_pass.reductions, results, strict=True))

    def _run_guarded_pass(self, row_pass: Pass, guard: Node, known: Registers) -> None:
        """Run the pass if any of the rows needs it. Otherwise its results are zeros, which nothing selects."""
        evaluate(self.vectors, [guard], known)
        results = [self._slots([self.vectors.constant(0)]) for _ in row_pass.reductions]
        with self.function.when(self.vectors.in_any_lane(known[guard])):
            self._run_pass(row_pass, inside := dict(known))
            for slots, node in zip(results, row_pass.reductions, strict=True):
                assign(slots, repeated(inside[node], self.register_count))
        known |= _read(row_pass.reductions, results)

    def _slots(self, values: list[str]) -> list[Slot]:
        return [Slot(self.function, self.vectors.floats, value) for value in repeated(values, self.register_count)]

    def _run_loop(self, loop: Loop, known: Registers) -> None:
        vectors, (states, first, following, test, results) = self.vectors, loop.parts
        for row_pass in loop.passes:
            self._hoist(row_pass, known)
        evaluate(vectors, [*first, *following], known)
        variables = [self._slots(known[node]) for node in first]
        with self.function.repeat() as leave_if:
            inside = known | _read(states, variables)
            evaluate(vectors, [test], inside)
            leave_if(vectors.in_any_lane(inside[test]) == 0)
            for row_pass in loop.passes:
                self._run_pass(row_pass, inside)
            evaluate(vectors, following, inside)
            for slots, node in zip(variables, following, strict=True):
                assign(slots, repeated(inside[node], self.register_count))
        known |= _read(results, variables)


def _read(nodes: Sequence[Node], variables: Sequence[Sequence[Slot]]) -> Registers:
    return {node: [slot.get() for slot in slots] for node, slots in zip(nodes, variables, strict=True)}
