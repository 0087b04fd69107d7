"""The passes over one row. A language supplies its loops, and how it reads and writes an entry."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from nonlin.graph.node import Node, walk
from nonlin.graph.ops import length, position
from nonlin.graph.schedule import Loop, Pass, schedule_of
from nonlin.targets.emitter import pending
from nonlin.targets.source.dialect import Expression
from nonlin.targets.source.printer import Printer, Routine
from nonlin.targets.source.scope import Scope
from nonlin.targets.source.simplify import simplify
from nonlin.targets.source.text import Names


class Reduction(NamedTuple):
    is_sum: bool  # or a maximum
    name: str  # of its result
    partial: str  # of its state during the pass
    term: str


class RowPasses(ABC):
    stashes: ClassVar[bool] = True  # whether the output row holds a costly value between passes

    def __init__(self, printer: Printer, routine: Routine, names: Names, constants: Mapping[Node, str]) -> None:
        """`constants` spells the inputs that do not change along a row."""
        self.printer, self.program = printer, routine.program
        graph = simplify(self.program.outputs, printer.machine)
        (self.output,), per_row = graph.roots, self.program.per_row
        self.schedule = schedule_of(graph.roots, per_row, stash_room=self.stashes)
        if not self.schedule.can_stash_in_output:
            self.schedule = schedule_of(graph.roots, per_row)
        known = {node: Expression(text) for node, text in constants.items()}
        self.scope = Scope(printer, names, {length(): "entries", position(): "place"} | graph.names, known)

    @abstractmethod
    def as_real(self, op: str) -> str:
        """The row's `length`, or the current `position`."""

    @abstractmethod
    def variable(self, name: str, value: str) -> str:
        """Declare a number that will change."""

    @abstractmethod
    def repeat(self, before_test: list[str], test: str, body: list[str]) -> list[str]:
        """Loop until the test fails."""

    @abstractmethod
    def read(self, node: Node | None) -> str:
        """The current entry of an input, or of the output if `node` is None."""

    @abstractmethod
    def write(self, value: str) -> str:
        """Store the current entry of the output."""

    @abstractmethod
    def write_row(self, value: str) -> list[str]:
        """Store the one result of this row."""

    @abstractmethod
    def loop(self, body: list[str]) -> list[str]:
        """Visit each entry."""

    @abstractmethod
    def reduce(self, body: list[str], reductions: Sequence[Reduction]) -> list[str]:
        """Visit each entry, and declare the result of each reduction."""

    def statements(self) -> list[str]:
        lines = []
        if length() in set(walk([self.output])):
            lines.append(self.printer.declare(self.scope.name(length()), self.as_real("length")))
        for step in self.schedule.steps:
            lines += self._loop(step) if isinstance(step, Loop) else self._pass(step)
        if self.program.reduces:
            body, (result,) = self.scope.evaluate([self.output])
            lines += [*body, *self.write_row(result)]
        return lines

    def stash(self, value: str) -> str:
        return self.write(value)

    def recall(self, node: Node, scope: Scope) -> list[str]:
        """Declare the value that was stashed for this entry."""
        return [self.printer.declare(scope.name(node), self.read(None))]

    def _pass(self, each: Pass) -> list[str]:
        lines = self._ahead_of_loop(each.roots)
        scope, count = self.scope.inner(), len(each.reductions)
        body = [line for node in each.recalled for line in self.recall(node, scope)]
        computed, values = self.entry(scope, [*each.roots, *each.stashed], each.stashed)
        body += [*computed, *map(self.write if each.writes else self.stash, values[count:])]
        if not count:
            return [*lines, *self.loop(body)]
        names = [self.scope.name(node) for node in each.reductions]
        reductions = [
            Reduction(node.op == "row_sum", name, self.scope.names.claim(f"partial_{name}"), term)
            for node, name, term in zip(each.reductions, names, values, strict=False)
        ]
        return [*lines, *self.reduce(body, reductions)]

    def entry(self, scope: Scope, roots: Sequence[Node], stored: Sequence[Node] = ()) -> tuple[list[str], list[str]]:
        """The statements for one entry, and an expression for each root."""
        reads = []
        for node in scope.pending(roots):
            if node.op in ("input", "position"):
                value = self.read(node) if node.op == "input" else self.as_real(node.op)
                reads.append(self.printer.declare(scope.name(node), value, logical=node.is_logical))
        lines, values = scope.evaluate(roots, stored)
        return [*reads, *lines], values

    def _loop(self, loop: Loop) -> list[str]:
        (states, first, following, test, results), outer = loop.parts, self.scope
        lines = self._ahead_of_loop([*following, test])
        started, values = outer.evaluate(first)
        names = [outer.name(result) for result in results]
        lines += [*started, *map(self.variable, names, values)]
        self.scope = outer.inner()
        self.scope.known |= dict(zip(states, map(Expression, names), strict=True))
        tested, (goes_on,) = self.scope.evaluate([test], [test])
        body = [line for each in loop.passes for line in self._pass(each)]
        stepped, values = self.scope.evaluate(following, following)
        self.scope = outer
        moves = [f"{name} = {value};" for name, value in zip(names, values, strict=True)]
        return [*lines, *self.repeat(tested, goes_on, [*body, *stepped, *moves])]

    def _ahead_of_loop(self, roots: Sequence[Node]) -> list[str]:
        """Declare what a loop needs that does not change within it."""
        nodes, varying = pending(roots, self.scope.known), set[Node]()
        for node in nodes:
            if node.per_element or node.op == "state" or not varying.isdisjoint(node.args):
                varying.add(node)
        used = {*roots, *(arg for node in varying for arg in node.args)}
        fixed = [node for node in nodes if node in used and node not in varying and node.args]
        return self.scope.evaluate(fixed, stored=fixed)[0]
