"""Running reductions, with one partial result in each lane of a vector."""

import math
from collections.abc import Sequence

from nonlin.graph.node import REDUCTIONS, Node
from nonlin.targets.llvm.builder import Slot
from nonlin.targets.llvm.vectors import Vectors


class Accumulator:
    """A reduction that never rounds, such as a maximum. Terms are combined in a block, and blocks in the total."""

    depends_on_blocks = False  # whether the result depends on where the blocks end

    def __init__(self, vectors: Vectors, reduction: Node) -> None:
        self.vectors = vectors
        self.op = REDUCTIONS[reduction.op].combine
        self.identity = vectors.constant(REDUCTIONS[reduction.op].identity)
        self.reset()

    def reset(self) -> None:
        self.block, self.total = (Slot(self.vectors.function, self.vectors.floats, self.identity) for _ in range(2))

    def add_term(self, value: str, live_lanes: str | None = None) -> None:
        value = value if live_lanes is None else self.vectors.select(live_lanes, value, self.identity)
        self.block.set(self.vectors.apply(self.op, self.block.get(), value))

    def add_block(self, values: Sequence[str]) -> None:
        self.block.set(values[0])
        for value in values[1:]:
            self.add_term(value)
        self.end_block()

    def end_block(self) -> None:
        self.total.set(self.vectors.apply(self.op, self.total.get(), self.block.get()))
        self.block.set(self.identity)

    def first_block(self) -> str:
        """The result in each lane, if no block has ended."""
        return self.block.get()

    def result(self) -> str:
        """The result in each lane, after the last block has ended."""
        return self.total.get()

    def fold(self, values: Sequence[str]) -> str:
        """Combine a power of two of vectors in halves, the order in which `Vectors.fold_lanes` combines lanes."""
        while half := len(values) // 2:
            values = [self.vectors.apply(self.op, a, b) for a, b in zip(values[:half], values[half:], strict=True)]
        return values[0]


class _CompensatedSum(Accumulator):
    """A sum whose rounding errors are summed apart, so that the total itself takes infinities as a plain sum does."""

    depends_on_blocks = True

    def reset(self) -> None:
        super().reset()
        self.error = Slot(self.vectors.function, self.vectors.floats, self.identity)

    def end_block(self) -> None:
        apply, before, block = self.vectors.apply, self.total.get(), self.block.get()
        super().end_block()
        lost = apply("sub", block, apply("sub", self.total.get(), before))
        self.error.set(apply("add", self.error.get(), lost))

    def result(self) -> str:
        vectors, total, error = self.vectors, self.total.get(), self.error.get()
        is_finite = vectors.apply("lt", vectors.apply("abs", error), vectors.constant(math.inf))
        return vectors.select(is_finite, vectors.apply("add", total, error), total)


class _Counter(Accumulator):
    """A sum of zeros and ones. It takes conditions and counts in integers, which need no compensation."""

    def reset(self) -> None:
        self.count = Slot(self.vectors.function, self.vectors.integers, "zeroinitializer")

    def add_term(self, value: str, live_lanes: str | None = None) -> None:
        vectors = self.vectors
        counted = value if live_lanes is None else vectors.apply("and", value, live_lanes)
        minus_one = vectors.emit(f"sext {vectors.truths} {counted} to {vectors.integers}")
        self.count.set(vectors.emit(f"sub {vectors.integers} {self.count.get()}, {minus_one}"))

    def add_block(self, values: Sequence[str]) -> None:
        for value in values:
            self.add_term(value)

    def end_block(self) -> None:
        pass

    def first_block(self) -> str:
        return self.result()

    def result(self) -> str:
        vectors = self.vectors
        count = vectors.cast("trunc", self.count.get(), vectors.integer, "i32")  # AVX2 converts no wider integer
        return vectors.cast("sitofp", count, "i32", vectors.element)


# By the operation with which a reduction combines its terms.
_ACCUMULATORS: dict[str, type[Accumulator]] = {"add": _CompensatedSum, "max": Accumulator}


def term_of(reduction: Node) -> Node:
    """What the accumulator of a reduction takes for each entry. For a count, that is the condition itself."""
    (term,) = reduction.args
    is_zero_or_one = term.op == "where" and term.args[1].equals(1) and term.args[2].equals(0)
    return term.args[0] if is_zero_or_one and REDUCTIONS[reduction.op].combine == "add" else term


def accumulator_for(vectors: Vectors, reduction: Node) -> Accumulator:
    kind = _Counter if term_of(reduction).is_logical else _ACCUMULATORS[REDUCTIONS[reduction.op].combine]
    return kind(vectors, reduction)
