"""Print the body of a function of arrays: the loop over its rows, and the passes over each row.

A language supplies its loops, and says how it reads and writes the entries that one step of a loop visits.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from nonlin.graph.node import REDUCTIONS, Node, const, walk
from nonlin.graph.ops import length, position
from nonlin.graph.rare import is_rare
from nonlin.graph.schedule import Loop, Pass, schedule_of
from nonlin.targets.emitter import pending
from nonlin.targets.source.dialect import Expression
from nonlin.targets.source.printer import Printer
from nonlin.targets.source.routine import Argument, ArgumentSlot, Routine, slots_of
from nonlin.targets.source.scope import Scope
from nonlin.targets.source.simplify import simplify
from nonlin.targets.source.text import variable_name


class Accumulator(NamedTuple):
    """How a language reduces by one operation. Each text is filled with `name`, and with `identity` or `term`."""

    start: str  # the statement that declares the running state
    update: str  # the statement that takes a term into it
    result: str  # its value, lane by lane
    across_lanes: str  # the value `name`, reduced over all lanes, in every lane


class RowPasses(ABC):
    accumulators: ClassVar[Mapping[str, Accumulator]]  # by the operation that combines two terms
    stashes: ClassVar[bool] = True  # whether an output holds a costly value from one pass to the next
    own_names: ClassVar[tuple[str, ...]] = ()  # of other variables that the language's loops declare

    def __init__(self, printer: Printer, routine: Routine) -> None:
        self.printer, self.routine, self.names = printer, routine, printer.local_names()
        self.own = {name: self.names.claim(name) for name in ("n", "rows", "cols", "row", "i", *self.own_names)}
        self.i, self.row, self.cols = self.own["i"], self.own["row"], self.own["cols" if routine.has_rows else "n"]
        # Arguments hold nodes, which `==` does not compare, so they are looked up by identity.
        self._spelled = {id(x): self.names.claim(variable_name(x.name)) for x in routine.arguments}
        graph = simplify(routine.output_nodes, printer.machine)
        self._inputs = {slot.node: slot for slot in slots_of(routine.inputs)}
        self._outputs = list(zip(slots_of(routine.outputs), graph.roots, strict=True))
        self._nodes = set(walk(graph.roots))
        self._hints = {length(): "entries", position(): "place"} | graph.names
        self.scope = Scope(printer, self.names, self._hints, {})
        full_rows = (ArgumentSlot(y) for y in routine.outputs if y.span == "element" and y.kind == "real")
        self._stash = next(full_rows, None) if self.stashes else None
        per_row = [not slot.argument.varies_along_row for slot, _ in self._outputs]
        self._schedule = schedule_of(graph.roots, per_row, stash_room=0 if self._stash is None else 1)
        self._can_stash: str | None = None  # the variable that says whether the stash is used, if that is in doubt

    def name(self, argument: Argument) -> str:
        return self._spelled[id(argument)]

    def is_output(self, argument: Argument) -> bool:
        return any(argument is y for y in self.routine.outputs)

    def is_read(self, argument: Argument) -> bool:
        return not self._nodes.isdisjoint(argument.nodes)

    @abstractmethod
    def each_row(self, body: list[str]) -> list[str]:
        """Run the statements for each row."""

    @abstractmethod
    def loop(self, body: list[str], start: str, stop: str) -> list[str]:
        """Visit each entry of the row, from the index `start` up to `stop`."""

    @abstractmethod
    def repeat(self, before_test: list[str], test: str, body: list[str]) -> list[str]:
        """Loop until the test fails."""

    @abstractmethod
    def as_real(self, op: str) -> str:
        """Return the row's `length`, or the current `position`."""

    @abstractmethod
    def read(self, slot: ArgumentSlot) -> str:
        """Return the current entries of an argument, or its one value for this row."""

    @abstractmethod
    def write(self, slot: ArgumentSlot, value: str) -> list[str]:
        """Store the current entries of an output, or its one value for this row."""

    @abstractmethod
    def within_row(self, term: str, identity: float) -> str:
        """Return the current terms of a reduction, with its identity in any lanes beyond the row's end."""

    def skip_unless(self, test: str) -> list[str]:
        """Go on to the next entries if the test holds for none of the current ones. A language may decline to."""
        return []

    def as_index(self, name: str, place: str) -> str:
        """Declare a place in the row as an index from 0 to the row's length. Only a machine with windows needs this."""
        raise NotImplementedError

    def stash_test(self, output: Argument, inputs: Sequence[Argument]) -> tuple[str, str] | None:
        """Return a flag and its declaration, if the output may be unfit to hold a stash.

        It is unfit if it is one of these inputs, which are still to be read. Only a language that `stashes` needs this
        method and the next.
        """
        raise NotImplementedError

    def either(self, name: str, flag: str, value: str, lines: list[str], otherwise: str) -> list[str]:
        """Declare `name` as `value` if the flag is set. If not, run `lines` and declare it as `otherwise`."""
        raise NotImplementedError

    def statements(self) -> list[str]:
        """Return the body of the function."""
        before, after, sums = self._choose_stash(), [], {}
        adder = self.accumulators["add"]
        for slot, _ in self._outputs:
            if slot.argument.span == "column":
                before += self.loop(self.write(slot, self._literal(0)), "0", self.cols)
            elif slot.argument.span == "scalar":
                name = sums[id(slot)] = self.names.claim_variable(f"total_{self.name(slot.argument)}")
                before.append(self._spell(adder.start, name))
                after += self.write(slot, self._spell(adder.result, name))
        shared = [node for node in (length(), *self._inputs) if node in self._nodes and not node.per_element]
        row = self._declare_leaves(self.scope, shared)
        for step in self._schedule.steps:
            if isinstance(step, Loop):
                row += self._search(step)
            else:
                row += self._pass(step) if step.guard is None else self._guarded_pass(step, step.guard)
        results = [(slot, node) for slot, node in self._outputs if not slot.argument.varies_along_row]
        lines, values = self.scope.evaluate([node for _, node in results])
        row += lines
        for (slot, _), value in zip(results, values, strict=True):
            row += [self._spell(adder.update, sums[id(slot)], value)] if id(slot) in sums else self.write(slot, value)
        return [*before, *self.each_row(row), *after]

    def _spell(self, pattern: str, name: str, term: str = "", identity: float = 0) -> str:
        return self.printer.fill(pattern.format(name=name, term=term, identity=self._literal(identity), **self.own))

    def _literal(self, value: float) -> str:
        return self.printer.operation(const(value), []).text

    def _choose_stash(self) -> list[str]:
        """Declare the flag for a stash that is possible only in some calls, such as those that are not in place."""
        if self._stash is None or not self._schedule.stash:
            return []
        arrays = [x for x in self.routine.inputs if x.varies_along_row and x.kind == "real" and self.is_read(x)]
        test = self.stash_test(self._stash.argument, [] if self._schedule.can_stash_in_output else arrays)
        if test is None:
            return []
        self._can_stash, declaration = test
        return [declaration]

    def _declare_leaves(self, scope: Scope, nodes: Iterable[Node]) -> list[str]:
        lines = []
        for node in nodes:
            value = self.read(self._inputs[node]) if node.op == "input" else self.as_real(node.op)
            lines.append(self.printer.declare(scope.name(node), value, logical=node.is_logical))
        return lines

    def _entry(self, scope: Scope, roots: Sequence[Node], stored: Sequence[Node] = ()) -> tuple[list[str], list[str]]:
        """Return the statements for the current entries, and an expression for each root."""
        reads = self._declare_leaves(scope, [node for node in scope.pending(roots) if node.op in ("input", "position")])
        lines, values = scope.evaluate(roots, stored)
        return [*reads, *lines], values

    def _recall(self, scope: Scope, node: Node) -> list[str]:
        """Declare a value that an earlier pass stashed, or compute it again if that pass could not."""
        assert self._stash is not None
        if self._can_stash is None:
            return [self.printer.declare(scope.name(node), self.read(self._stash))]
        afresh = scope.inner()
        name = scope.name(node)
        lines, (value,) = self._entry(afresh, [node])
        return self.either(name, self._can_stash, self.read(self._stash), lines, value)

    def _pass(self, each: Pass, *, is_search: bool = False) -> list[str]:
        ahead, bounds = self._hoist(each.roots), ["0", self.cols]
        window = each.window if self.printer.machine.has_windows else None
        if window is not None:
            lines, places = self.scope.evaluate(window)
            bounds = [self.scope.names.claim_variable(name) for name in ("start_index", "stop_index")]
            ahead += [*lines, *map(self.as_index, bounds, places)]
        terms = [node.args[0] for node in each.reductions]
        scope, body = self.scope.inner(), list[str]()
        test = each.filter if is_search and window is None else None
        if test is not None and set(walk([test])).isdisjoint(each.recalled):
            body, (passes,) = self._entry(scope, [test], [test])
            body += self.skip_unless(passes)
        for node in each.recalled:
            body += self._recall(scope, node)
        lines, values = self._entry(scope, [*terms, *each.writes, *each.stashed], each.stashed)
        body += lines
        stored = values[len(terms) :]
        if each.writes:
            slots = [slot for slot, _ in self._outputs if slot.argument.varies_along_row]
            for slot, value in zip(slots, stored, strict=False):
                body += self.write(slot, f"{self.read(slot)} + ({value})" if slot.argument.span == "column" else value)
        elif self._stash is not None and each.stashed:
            store = self.write(self._stash, stored[0])
            body += store if self._can_stash is None else [f"if ({self._can_stash}) {line}" for line in store]
        return [*ahead, *self._reduce(body, each.reductions, values[: len(terms)], bounds)]

    def _guarded_pass(self, each: Pass, guard: Node) -> list[str]:
        """Print a pass that only some rows need. In the others its results are zeros, which nothing uses."""
        outer = self.scope
        # The other rows need these values too, in their usual forms.
        shared = [node for node in outer.pending(each.roots) if is_rare(node) and not node.per_element]
        lines, (test, *_) = outer.evaluate([guard, *shared], [guard])
        lines += [self.printer.variable(outer.name(node), self._literal(0)) for node in each.reductions]
        self.scope = outer.inner()
        body = self._pass(each)
        self.scope = outer
        return [*lines, *self.printer.if_rarely(test, body)]

    def _reduce(self, body: list[str], reductions: list[Node], terms: list[str], bounds: list[str]) -> list[str]:
        """Visit each entry within the bounds, and declare the result of each reduction."""
        before, steps, after = [], [], []
        for node, term in zip(reductions, terms, strict=True):
            identity, combine = REDUCTIONS[node.op]
            is_declared = node in self.scope.known
            name = self.scope.known[node].text if is_declared else self.scope.name(node)
            partial = self.scope.names.claim_variable(f"partial_{name}")
            start, update, result, across_lanes = self.accumulators[combine]
            before.append(self._spell(start, partial, identity=identity))
            steps.append(self._spell(update, partial, self.within_row(term, identity)))
            value = self._spell(across_lanes, self._spell(result, partial))
            after.append(f"{name} = {value};" if is_declared else self.printer.declare(name, value))
        return [*before, *self.loop([*body, *steps], *bounds), *after]

    def _search(self, loop: Loop) -> list[str]:
        """Print an `iterate` node. Rows are searched one at a time, so a finished row need not be held still."""
        parts, outer = loop.parts, self.scope
        following = [_while_running(node, parts.test) for node in parts.following]
        lines = self._hoist([*following, parts.test])
        started, values = outer.evaluate(parts.first)
        for state, result, node, new in zip(parts.states, parts.results, parts.following, following, strict=True):
            name = self._hints.get(node, "state").removeprefix("next_")
            self._hints[state] = name
            self._hints.setdefault(result, name)
            if new.args:
                self._hints.setdefault(new, f"next_{name}")
        self._hints.setdefault(parts.test, "goes_on")
        names = [outer.name(result) for result in parts.results]
        lines += [*started, *map(self.printer.variable, names, values)]
        self.scope = outer.inner()
        self.scope.known |= dict(zip(parts.states, map(Expression, names), strict=True))
        tested, (goes_on,) = self.scope.evaluate([parts.test], [parts.test])
        body = [line for each in loop.passes for line in self._pass(each, is_search=True)]
        stepped, values = self.scope.evaluate(following, following)
        self.scope = outer
        moves = [f"{name} = {value};" for name, value in zip(names, values, strict=True)]
        return [*lines, *self.repeat(tested, goes_on, [*body, *stepped, *moves])]

    def _hoist(self, roots: Sequence[Node]) -> list[str]:
        """Declare the values that a loop needs and that do not change within it."""
        nodes, varying = pending(roots, self.scope.known), set[Node]()
        for node in nodes:
            if node.per_element or node.op == "state" or not varying.isdisjoint(node.args):
                varying.add(node)
        used = {*roots, *(arg for node in varying for arg in node.args)}
        fixed = [node for node in nodes if node in used and node not in varying and node.args]
        return self.scope.evaluate(fixed, stored=fixed)[0]


def _while_running(following: Node, test: Node) -> Node:
    """Return the next value of a loop's state, given that the loop's test holds."""
    if following.op == "where" and following.args[0] is test and following.args[1].op != "state":
        return following.args[1]
    return following
