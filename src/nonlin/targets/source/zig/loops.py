"""The loops of a Zig function of slices. Each step takes one vector of the processor's own width."""

from collections.abc import Callable, Sequence

from nonlin.targets.source.printer import Printer
from nonlin.targets.source.routine import Argument, ArgumentSlot, Routine
from nonlin.targets.source.rows import Accumulator, RowPasses
from nonlin.targets.source.text import braced, words_in

_ACCUMULATORS = {
    "add": Accumulator(
        "var {name}: $Sum(T) = .{{}};", "$add_term(T, &{name}, {term});", "$sum_total(T, {name})", "$add_lanes({name})"
    ),
    "max": Accumulator("var {name} = {identity};", "{name} = $max({name}, {term});", "{name}", "$max_lanes({name})"),
}


def _from(array: str, start: str) -> str:
    """Return a slice to the end of an array, spaced as `zig fmt` wants it."""
    return f"{array}[{start} ..]" if " " in start else f"{array}[{start}..]"


class ZigLoops(RowPasses):
    accumulators = _ACCUMULATORS
    own_names = ("steps", "count", "is_whole", "can_stash")

    def __init__(self, printer: Printer, routine: Routine, number: Callable[[float], str]) -> None:
        """`number` prints a constant that is not a vector."""
        super().__init__(printer, routine)
        self._number, self._fill = number, printer.fill
        sliced = [x for x in routine.arguments if x.span == "element" and routine.has_rows]
        self._row_views = {id(x): self.names.claim(f"{self.name(x)}_row") for x in sliced}

    def _is_number(self, argument: Argument) -> bool:
        return argument.span == "scalar" and not self.is_output(argument)

    def _type(self, argument: Argument) -> str:
        """Return the type of one value. f16 would lose most of a small parameter, or of a long sum."""
        if argument.kind != "real":
            return "i64" if argument.kind == "index" else "bool"
        is_wide = self._is_number(argument) or (self.is_output(argument) and self.routine.sums_rows)
        return self._fill("$Working(F)") if is_wide else "F"

    def parameters(self) -> list[str]:
        declared = ["comptime F: type"]
        for x in self.routine.arguments:
            container = "" if self._is_number(x) else "[]" if self.is_output(x) else "[]const "
            declared.append(f"{self.name(x)}: {container}{self._type(x)}")
        return [*declared, f"{self.own['rows']}: usize", f"{self.cols}: usize"] if self.routine.has_rows else declared

    def prologue(self) -> list[str]:
        """Return the statements that find the size, check each slice's length, and discard the unread numbers."""
        routine, lines = self.routine, list[str]()
        slices = [x for x in routine.arguments if not self._is_number(x)]
        if not routine.has_rows:
            measured = next(x for x in reversed(slices) if x.span == "element")
            lines.append(f"const {self.cols} = {self.name(measured)}.len;")
            slices = [x for x in slices if x is not measured]
        rows = self.own["rows"] if routine.has_rows else None
        if lengths := [f"{self.name(x)}.len == {x.length(rows, self.cols)}" for x in slices]:
            lines.append(self._fill(f"$std.debug.assert({' and '.join(lengths)});"))
        return lines + [f"_ = {self.name(x)};" for x in routine.inputs if self._is_number(x) and not self.is_read(x)]

    def each_row(self, body: list[str]) -> list[str]:
        if not self.routine.has_rows:
            return body
        views, used = [], words_in(body)
        for x in self.routine.arguments:
            if (view := self._row_views.get(id(x))) in used:
                width = x.values_in_row(self.cols)
                stop = f"0 .. {width}" if x.layout else f"0..{width}"
                views.append(f"const {view} = {_from(self.name(x), f'{self.row} * {width}')}[{stop}];")
        row = self.row if self.row in words_in([*views, *body]) else "_"
        return braced(f"for (0..{self.own['rows']}) |{row}|", [*views, *body])

    def statements(self) -> list[str]:
        lines = super().statements()
        return [f"var {self.i}: usize = undefined;", *lines] if self.i in words_in(lines) else lines

    def loop(self, body: list[str], start: str, stop: str) -> list[str]:
        """The last, partial vector gets a copy of the body, so that the loop over whole ones has no test for it."""
        i, count, is_whole = self.i, self.own["count"], self.own["is_whole"]
        steps, entries = self.own["steps"], stop if start == "0" else f"{stop} -| {start}"
        split = self._fill(f"const {steps}, const {count} = $steps_over(F, {is_whole}, {entries});")
        loop = braced(f"for (0..{steps}) |_|", [f"defer {i} += {count};", *body])
        return [f"{i} = {start};", *braced(f"inline for (.{{ true, false }}) |{is_whole}|", [split, *loop])]

    def as_index(self, name: str, place: str) -> str:
        return self._fill(f"const {name} = $to_place(({place})[0], {self.cols});")

    def repeat(self, before_test: list[str], test: str, body: list[str]) -> list[str]:
        return braced("while (true)", [*before_test, self._fill(f"if (!$any({test})) break;"), *body])

    def skip_unless(self, test: str) -> list[str]:
        return [self._fill(f"if (!$any({test})) continue;")]

    def as_real(self, op: str) -> str:
        first = f"$splat(T, @floatFromInt({self.cols if op == 'length' else self.i}))"
        return self._fill(first if op == "length" else f"{first} + $std.simd.iota($Scalar(T), $lanes(F))")

    def _rest(self, slot: ArgumentSlot) -> str:
        """Return the slice that holds the current entries of an argument."""
        x = slot.argument
        rest = _from(self._row_views.get(id(x), self.name(x)), slot.offset(self.i, self.cols))
        return rest if slot.is_interleaved else f"{rest}[0..{self.own['count']}]"

    def read(self, slot: ArgumentSlot) -> str:
        x = slot.argument
        if not x.varies_along_row:
            number = self.name(x) if x.span == "scalar" else f"{self.name(x)}[{self.row}]"
            value = f"$splat(T, {number})" if x.kind == "real" else f"$splat(T, $to_float(F, {number}))"
        elif slot.is_interleaved or x.kind != "real":
            value = f"$gather(F, {2 if slot.is_interleaved else 1}, {self._rest(slot)})"
        else:
            value = f"$load({self._type(x)}, {self._rest(slot)})"
        return self._fill(f"{value} != $splat(T, 0)" if x.kind == "mask" else value)

    def write(self, slot: ArgumentSlot, value: str) -> list[str]:
        y = slot.argument
        if not y.varies_along_row:
            cast = "@intFromFloat" if y.kind == "index" else "@floatCast"
            return [f"{self.name(y)}[{self.row if y.span == 'row' else 0}] = {cast}(({value})[0]);"]
        if slot.is_interleaved or y.kind != "real":
            return [self._fill(f"$scatter({2 if slot.is_interleaved else 1}, {self._rest(slot)}, {value});")]
        return [self._fill(f"$store({self._type(y)}, {self._rest(slot)}, {value});")]

    def within_row(self, term: str, identity: float) -> str:
        return self._fill(f"$first_lanes({term}, {self.own['count']}, {self._number(identity)})")

    def stash_test(self, output: Argument, inputs: Sequence[Argument]) -> tuple[str, str]:
        """Also, f16 is too narrow to keep a value."""
        flag, tests = self.own["can_stash"], [f"{self.name(output)}.ptr != {self.name(x)}.ptr" for x in inputs]
        return flag, f"const {flag} = {' and '.join(['F != f16', *tests])};"

    def either(self, name: str, flag: str, value: str, lines: list[str], otherwise: str) -> list[str]:
        afresh = "\n".join(braced("afresh:", [*lines, f"break :afresh {otherwise};"]))
        return [self.printer.declare(name, f"if ({flag}) {value} else {afresh}")]
