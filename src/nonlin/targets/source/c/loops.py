"""The loops of a C function of arrays. Each step takes one vector, which may have a single lane."""

from collections.abc import Callable, Sequence

from nonlin.targets.source.dialect import Expression
from nonlin.targets.source.printer import Printer
from nonlin.targets.source.routine import Argument, ArgumentSlot, Routine
from nonlin.targets.source.rows import Accumulator, RowPasses
from nonlin.targets.source.text import braced

_TYPES = {"real": "$real", "index": "int64_t", "mask": "uint8_t"}
_LOAD_SUFFIXES = {"real": "", "index": "_index", "mask": "_mask"}
_ACCUMULATORS = {
    "add": Accumulator(
        "$long_sum {name} = $empty_sum();", "$add_term(&{name}, {term});", "$total({name})", "$add_lanes({name})"
    ),
    "max": Accumulator(
        "$vector {name} = {identity};", "{name} = $max_v({name}, {term});", "{name}", "$max_lanes({name})"
    ),
}


class CLoops(RowPasses):
    accumulators = _ACCUMULATORS
    own_names = ("count", "can_stash", "left")  # the last is declared by a macro

    def __init__(self, printer: Printer, routine: Routine, number: Callable[[float], Expression]) -> None:
        """`number` prints a constant that is not a vector."""
        super().__init__(printer, routine)
        self._number, self._fill, self._count = number, printer.fill, self.own["count"]

    def parameters(self) -> dict[str, str]:
        """Return the declaration of each parameter of the function, by its name."""
        declared = {}
        for x in self.routine.inputs:
            pattern = "{} {}" if x.span == "scalar" else "const {} *{}"
            declared[self.name(x)] = pattern.format(self._fill(_TYPES[x.kind]), self.name(x))
        declared |= {self.name(y): f"{self._fill(_TYPES[y.kind])} *{self.name(y)}" for y in self.routine.outputs}
        sizes = (self.own["rows"], self.cols) if self.routine.has_rows else (self.cols,)
        return declared | {size: f"size_t {size}" for size in sizes}

    def each_row(self, body: list[str]) -> list[str]:
        if not self.routine.has_rows:
            return body
        moving = [x for x in self.routine.arguments if x.varies_across_rows]
        steps = [f"{self.row}++", *(f"{self.name(x)} += {x.values_in_row(self.cols)}" for x in moving)]
        return braced(f"for (size_t {self.row} = 0; {self.row} < {self.own['rows']}; {', '.join(steps)})", body)

    def loop(self, body: list[str], start: str, stop: str) -> list[str]:
        return braced(self._fill(f"$EACH_VECTOR({self.i}, {self._count}, {start}, {stop},"), body, ")")

    def as_index(self, name: str, place: str) -> str:
        return self._fill(f"const size_t {name} = $to_place($first({place}), {self.cols});")

    def repeat(self, before_test: list[str], test: str, body: list[str]) -> list[str]:
        return braced("for (;;)", [*before_test, self._fill(f"if (!$any({test})) break;"), *body])

    def skip_unless(self, test: str) -> list[str]:
        return [self._fill(f"if (!$any({test})) continue;")]

    def as_real(self, op: str) -> str:
        return self._fill(f"$splat(($real)(ptrdiff_t){self.cols})" if op == "length" else f"$places({self.i})")

    def _access(self, verb: str, slot: ArgumentSlot) -> str:
        """Return the start of a call that loads or stores the current entries, up to its last argument."""
        suffix = "_alternate" if slot.is_interleaved else _LOAD_SUFFIXES[slot.argument.kind]
        address = f"{self.name(slot.argument)} + {slot.offset(self.i, self.cols)}"
        return f"{self.printer.use(verb + suffix)}({address}, {self._count}"

    def read(self, slot: ArgumentSlot) -> str:
        x = slot.argument
        if x.varies_along_row:
            value = self._access("load", slot) + ")"
        else:
            value = self.name(x) if x.span == "scalar" else f"*{self.name(x)}"
            value = self._fill(f"$splat($from_index({value}))" if x.kind == "index" else f"$splat({value})")
        return f"{value} != 0" if x.kind == "mask" else value

    def write(self, slot: ArgumentSlot, value: str) -> list[str]:
        y = slot.argument
        if y.varies_along_row:
            return [f"{self._access('store', slot)}, {value});"]
        cast = "(int32_t)" if y.kind == "index" else ""
        return [self._fill(f"*{self.name(y)} = {cast}$first({value});")]

    def within_row(self, term: str, identity: float) -> str:
        return self._fill(f"$first_lanes({term}, {self._count}, {self._number(identity).text})")

    def stash_test(self, output: Argument, inputs: Sequence[Argument]) -> tuple[str, str] | None:
        if not inputs:
            return None
        flag, tests = self.own["can_stash"], [f"{self.name(output)} != {self.name(x)}" for x in inputs]
        return flag, f"const int {flag} = {' && '.join(tests)};"

    def either(self, name: str, flag: str, value: str, lines: list[str], otherwise: str) -> list[str]:
        branches = [
            *braced(f"if ({flag})", [f"{name} = {value};"])[:-1],
            *braced("} else", [*lines, f"{name} = {otherwise};"]),
        ]
        return [self._fill(f"$vector {name};"), *branches]
