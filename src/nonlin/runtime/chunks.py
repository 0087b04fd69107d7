"""Run a row program over chunks of its rows. A back end says how to run one on each chunk, and on whole arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from nonlin.graph.primitive import Precision
from nonlin.graph.program import Program
from nonlin.graph.stages import stages_of

A = TypeVar("A")


class Chunks(ABC, Generic[A]):
    @abstractmethod
    def reduce(self, program: Program, operands: Sequence[A]) -> Sequence[A]:
        """The outputs in the working type, with one entry along the row for each chunk."""

    @abstractmethod
    def merge(self, program: Program, partials: Sequence[A]) -> Sequence[A]:
        """The outputs in the working type, on whole rows."""

    @abstractmethod
    def finish(self, program: Program, operands: Sequence[A], outputs: Sequence[int]) -> Sequence[A]:
        """Those outputs of the call, from an elementwise program."""

    def run(self, program: Program, precision: Precision, inputs: Sequence[A], length: A) -> list[A]:
        stages, endings = stages_of(program, precision)
        known = [*inputs, length]
        for stage in stages:
            known += self.merge(stage.merge, self.reduce(stage.reduce, known))
        results: dict[int, A] = {}
        for ending, reads, outputs in endings:
            results.update(zip(outputs, self.finish(ending, [known[index] for index in reads], outputs), strict=True))
        return [results[index] for index in sorted(results)]
