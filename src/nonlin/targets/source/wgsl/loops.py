"""The loops of a WGSL entry point that gives each row a workgroup. Each invocation of the workgroup is one lane."""

from collections.abc import Sequence

from nonlin.targets.source.printer import Printer
from nonlin.targets.source.routine import Argument, ArgumentSlot, Routine
from nonlin.targets.source.rows import Accumulator, RowPasses
from nonlin.targets.source.text import braced, words_in
from nonlin.targets.source.wgsl.bindings import Bindings

_ACCUMULATORS = {
    "add": Accumulator(
        "var {name} = $LongSum();",
        "$add_term(&{name}, {term});",
        "{name}.blocks + {name}.block",
        "$workgroup_add({lane}, {name})",
    ),
    "max": Accumulator(
        "var {name} = {identity};", "{name} = $larger({name}, {term});", "{name}", "$workgroup_max({lane}, {name})"
    ),
}


class WgslLoops(RowPasses):
    """The loops of one entry point.

    WGSL cannot add floats atomically. So a sum over the rows is split among as many workgroups as its output has room
    for, and each writes its own partial sum.
    """

    stashes = False  # on a GPU, arithmetic is cheaper than a second trip through memory
    accumulators = _ACCUMULATORS
    own_names = ("group", "groups", "lane", "part", "parts")

    def __init__(self, printer: Printer, routine: Routine, bindings: Bindings) -> None:
        super().__init__(printer, routine)
        self._bindings, self._fill = bindings, printer.fill
        self.cols, self.lane = bindings.cols, self.own["lane"]
        sliced = [x for x in routine.arguments if x.span == "element"]
        self._starts = {id(x): self.names.claim(f"{self.name(x)}_start") for x in sliced}
        self._workgroup = self.own["part"] if routine.sums_rows else self.row

    def _row_count(self, arrays: Sequence[Argument]) -> str:
        """Count the rows of the first array with whole rows, if any has them: padding adds a value to one of f16."""
        return self._bindings.row_count(next((x for x in arrays if x.varies_along_row), arrays[0]))

    def statements(self) -> list[str]:
        group, groups = self.own["group"], self.own["groups"]
        count = self.own["parts" if self.routine.sums_rows else "rows"]
        return [
            f"let {self._workgroup} = {group}.y * {groups}.x + {group}.x;",
            f"let {count} = {self._row_count(self.routine.outputs)};",
            *braced(f"if {self._workgroup} >= {count}", ["return;"]),
            *super().statements(),
        ]

    def each_row(self, body: list[str]) -> list[str]:
        bindings, row, starts, used = self._bindings, self.row, [], words_in(body)
        for x in self.routine.arguments:
            if (start := self._starts.get(id(x))) in used:
                own_row = row if self.is_output(x) else bindings.wrapped(row, bindings.row_count(x))
                starts.append(f"let {start} = {own_row} * {x.values_in_row(self.cols)};")
        if not self.routine.sums_rows:
            return [*starts, *body]
        rows = self._row_count([x for x in self.routine.inputs if x.varies_across_rows])
        head = f"for (var {row} = {self._workgroup}; {row} < {rows}; {row} += {self.own['parts']})"
        return braced(head, [*starts, *body])

    def loop(self, body: list[str], start: str, stop: str) -> list[str]:
        i = self.i  # the machine has no windows, so a loop starts at 0
        return braced(self._fill(f"for (var {i} = {self.lane}; {i} < {stop}; {i} += $ROW_LANES)"), body)

    def repeat(self, before_test: list[str], test: str, body: list[str]) -> list[str]:
        return braced("loop", [*before_test, *braced(f"if !{test}", ["break;"]), *body])

    def as_real(self, op: str) -> str:
        return f"f32({self.cols if op == 'length' else self.i})"

    def _index(self, slot: ArgumentSlot) -> str:
        x = slot.argument
        if x.span == "element":
            return f"{self._starts[id(x)]} + {slot.offset(self.i, self.cols)}"
        if x.span == "column":
            return f"{self._workgroup} * {self.cols} + {self.i}" if self.is_output(x) else self.i
        return self.row if x.span == "row" else self._workgroup

    def read(self, slot: ArgumentSlot) -> str:
        return self._bindings.read(slot.argument, self._index(slot))

    def write(self, slot: ArgumentSlot, value: str) -> list[str]:
        store = [self._bindings.write(slot.argument, self._index(slot), value)]
        return store if slot.argument.varies_along_row else braced(f"if {self.lane} == 0u", store)

    def within_row(self, term: str, identity: float) -> str:
        return term  # a lane beyond the row's end takes no step
