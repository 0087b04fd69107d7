"""Run a row program over chunks of its rows. A back end says how to run one on each chunk, and on whole arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from nonlin.graph.primitive import Precision
from nonlin.graph.program import Program
from nonlin.graph.stages import stages_of

A = TypeVar("A")


class Chunks(ABC, Generic[A]):
    """The three operations that the stages of `graph.stages` need, on arrays of type A."""

    @abstractmethod
    def reduce(self, program: Program, operands: Sequence[A]) -> Sequence[A]:
        """Run a program on each chunk. The outputs have the working type, and one entry for each chunk."""

    @abstractmethod
    def merge(self, program: Program, partials: Sequence[A]) -> Sequence[A]:
        """Run a program on whole rows of partial results. The outputs have the working type."""

    @abstractmethod
    def finish(self, program: Program, operands: Sequence[A], outputs: Sequence[int]) -> Sequence[A]:
        """Compute those outputs of the call, by an elementwise program."""

    def run(self, program: Program, precision: Precision, inputs: Sequence[A], length: A) -> list[A]:
        stages, epilogues = stages_of(program, precision)
        values = [*inputs, length]
        for stage in stages:
            values += self.merge(stage.merge, self.reduce(stage.reduce, values))
        results: dict[int, A] = {}
        for epilogue, reads, outputs in epilogues:
            results.update(
                zip(outputs, self.finish(epilogue, [values[index] for index in reads], outputs), strict=True)
            )
        return [results[index] for index in sorted(results)]
