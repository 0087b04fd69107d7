"""Running reductions, one in each lane of a vector."""

import math
from collections.abc import Sequence

from nonlin.graph.node import REDUCTIONS, Node
from nonlin.targets.llvm.builder import Slot
from nonlin.targets.llvm.memory import fold_lanes
from nonlin.targets.llvm.vectors import Vectors


class Accumulator:
    """One vector of running sums or maxima."""

    def __init__(self, vectors: Vectors, reduction: Node) -> None:
        self.vectors = vectors
        identity, self.op = REDUCTIONS[reduction.op]
        self.neutral = vectors.constant(identity)
        self.block, self.total, self.error = (Slot(vectors.function, vectors.floats) for _ in range(3))
        self.reset()

    def reset(self) -> None:
        self.block.set(self.neutral)
        self.total.set(self.neutral)
        self.error.set(self.vectors.constant(0))

    def take(self, value: str, live: str | None = None) -> None:
        value = value if live is None else self.vectors.select(live, value, self.neutral)
        self.block.set(self.vectors.apply(self.op, self.block.get(), value))

    def take_block(self, values: Sequence[str]) -> None:
        self.block.set(values[0])
        for value in values[1:]:
            self.take(value)
        self.end_block()

    def end_block(self) -> None:
        """What each addition loses is summed apart, so the total itself takes infinities as a plain sum does."""
        apply, total, block = self.vectors.apply, self.total.get(), self.block.get()
        self.total.set(rounded := apply(self.op, total, block))
        if self.op == "add":
            self.error.set(apply("add", self.error.get(), apply("sub", block, apply("sub", rounded, total))))
        self.block.set(self.neutral)

    def first_block(self) -> str:
        """The result, if no block has ended."""
        return self.block.get()

    def result(self) -> str:
        vectors, total, error = self.vectors, self.total.get(), self.error.get()
        if self.op != "add":
            return total
        is_finite = vectors.apply("lt", vectors.apply("abs", error), vectors.constant(math.inf))
        return vectors.select(is_finite, vectors.apply("add", total, error), total)

    def fold_lanes(self) -> str:
        return fold_lanes(self.vectors, self.op, self.result())

    def fold(self, values: Sequence[str]) -> str:
        while half := len(values) // 2:
            values = [self.vectors.apply(self.op, a, b) for a, b in zip(values[:half], values[half:], strict=True)]
        return values[0]


class _Counter(Accumulator):
    """A sum of zeros and ones. It takes conditions and counts in integers, which need no compensation."""

    def __init__(self, vectors: Vectors, reduction: Node) -> None:
        self.count = Slot(vectors.function, vectors.integers)
        super().__init__(vectors, reduction)

    def reset(self) -> None:
        self.count.set("zeroinitializer")

    def take(self, value: str, live: str | None = None) -> None:
        vectors = self.vectors
        counted = value if live is None else vectors.apply("and", value, live)
        minus_one = vectors.emit(f"sext {vectors.truths} {counted} to {vectors.integers}")
        self.count.set(vectors.emit(f"sub {vectors.integers} {self.count.get()}, {minus_one}"))

    def take_block(self, values: Sequence[str]) -> None:
        for value in values:
            self.take(value)

    def end_block(self) -> None:
        pass

    def first_block(self) -> str:
        return self.result()

    def result(self) -> str:
        vectors = self.vectors
        count = vectors.cast("trunc", self.count.get(), f"i{vectors.precision.width}", "i32")  # AVX2 converts no wider
        return vectors.cast("sitofp", count, "i32", vectors.element)


def term_of(reduction: Node) -> Node:
    """What the accumulator of a reduction takes for each entry."""
    (term,) = reduction.args
    is_count = reduction.op == "row_sum" and term.op == "where" and term.args[1].equals(1) and term.args[2].equals(0)
    return term.args[0] if is_count else term


def accumulator_for(vectors: Vectors, reduction: Node) -> Accumulator:
    return (_Counter if term_of(reduction).is_logical else Accumulator)(vectors, reduction)
