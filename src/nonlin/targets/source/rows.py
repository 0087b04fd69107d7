"""The passes over one row. A language supplies its loops, and how it reads and writes an entry."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from nonlin.graph.node import REDUCTIONS, Node, walk
from nonlin.graph.passes import map_of, reduction_passes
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
        (self.output,), self._kept = graph.roots, graph.kept
        self.scope = Scope(printer, names, graph.names, {node: Expression(text) for node, text in constants.items()})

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
        passes = reduction_passes([self.output])
        stashed = self._stashed(passes[-1])
        lines = []
        for group in passes:
            terms = [node.args[0] for node in group]
            lines += self._ahead_of_loop(terms)
            extra = [stashed] if stashed is not None and group is passes[-1] else []
            body, values = self._entry([*terms, *extra], stored=extra)
            if extra:
                body.append(self.stash(values.pop()))
            results = [self.scope.name(node) for node in group]
            reductions = [
                Reduction(node.op == "row_sum", name, self.scope.names.claim(f"partial_{name}"), term)
                for node, name, term in zip(group, results, values, strict=True)
            ]
            lines += self.reduce(body, reductions)
        if self.program.reduces:
            body, (result,) = self.scope.evaluate([self.output])
            return [*lines, *body, *self.write_row(result)]
        return [*lines, *self._ahead_of_loop([self.output]), *self.last_pass(stashed)]

    def stash(self, value: str) -> str:
        return self.write(value)

    def last_pass(self, stashed: Node | None) -> list[str]:
        body, (result,) = self._entry([self.output], stashed=stashed)
        return self.loop([*body, self.write(result)])

    def _stashed(self, last_reductions: list[Node]) -> Node | None:
        """A kept value from which the output follows. No input is read after it, since the output may be one."""
        computed = set(map_of([node.args[0] for node in last_reductions]))
        for kept in self._kept if self.stashes and not self.program.reduces else ():
            if kept in computed and not _reads_input(self.output, beside=kept):
                return kept
        return None

    def _ahead_of_loop(self, roots: Sequence[Node]) -> list[str]:
        """Declare what a pass needs that is the same along the row."""
        nodes, varying = self.scope.pending(roots), set[Node]()
        for node in nodes:
            if node.op == "input" or not varying.isdisjoint(node.args):
                varying.add(node)
        used = {*roots, *(arg for node in varying for arg in node.args)}
        fixed = [node for node in nodes if node in used and node not in varying and node.args]
        return self.scope.evaluate(fixed, stored=fixed)[0]

    def _entry(
        self, roots: Sequence[Node], stored: Sequence[Node] = (), stashed: Node | None = None
    ) -> tuple[list[str], list[str]]:
        scope, reads = self.scope.inner(), []
        if stashed is not None:
            reads.append(self.printer.declare(scope.name(stashed), self.read(None)))
        for node in scope.pending(roots):
            if node.op == "input":
                reads.append(self.printer.declare(scope.name(node), self.read(node), logical=node.is_logical))
        lines, values = scope.evaluate(roots, stored)
        return [*reads, *lines], values


def _reads_input(root: Node, beside: Node) -> bool:
    nodes = walk([root], lambda node: () if node is beside or node.op in REDUCTIONS else node.args)
    return any(node.op == "input" for node in nodes)
