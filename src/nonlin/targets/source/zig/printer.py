"""From routines to the text of a Zig file. A file is a namespace in Zig, so names take no prefix."""

import math
import re
from collections.abc import Callable, Sequence

from nonlin.graph.node import Node
from nonlin.graph.primitive import DOUBLE, SINGLE, Machine
from nonlin.targets.source.dialect import Expression, bitwise, call, integer_operand
from nonlin.targets.source.printer import Printer, Routine
from nonlin.targets.source.rows import Reduction, RowPasses
from nonlin.targets.source.scope import Scope
from nonlin.targets.source.text import braced, comment_lines, decimal
from nonlin.targets.source.zig.generic import merge
from nonlin.targets.source.zig.snippets import KEYWORDS, RESERVED, SNIPPETS, ZIG_VERSION

_USAGE = (
    f"For Zig {ZIG_VERSION}. Each function takes f16, f32 or f64, or a @Vector of them. An f16 result is within 1 ULP. "
    "An output slice may be one of the inputs, but may not overlap one in any other way."
)
_BUILTINS = {"abs": "@abs", "sqrt": "@sqrt"}
_SHIFTS = {"<<": "shl", ">>": "shr"}
_WORD = re.compile(r'//.*|".*?"|struct {.*}|\.\.|[.@$]?\w+')  # of these, only a bare word can be a variable


def _with_quota(body: list[str]) -> list[str]:
    """Zig gives up on a function that takes it more than a thousand branches to specialise."""
    return [f"@setEvalBranchQuota({1000 * len(body)});"] * (len(body) > 20) + body


class ZigPrinter(Printer):
    language = "Zig"
    keywords, reserved, snippets = frozenset(KEYWORDS.split()), frozenset(RESERVED.split()), SNIPPETS

    def __init__(self, prefix: str) -> None:
        super().__init__(Machine(SINGLE, fused=False, branches="by vector"), prefix, {})

    def file(self, routines: Sequence[Routine], preamble: Sequence[str]) -> str:
        parts = self.publish(routines)
        parts.sort(key=lambda part: not part.endswith('@import("std");'))
        return "\n\n".join(["\n".join(f"//! {line}" for line in comment_lines([*preamble, _USAGE])), *parts]) + "\n"

    def is_reserved(self, name: str) -> bool:
        return super().is_reserved(name) or bool(re.fullmatch(r"[iu]\d+", name))

    def public_name(self, name: str) -> str:
        return re.sub(r"_+(.?)", lambda found: found[1].upper(), name)

    def helper_name(self, name: str) -> str:
        return self.public_name(name)

    def snippet_text(self, snippet: str) -> str:
        """Zig lets no variable shadow a function, so one that would gets an underscore."""
        return _WORD.sub(lambda word: word[0] + "_" * (word[0] in self.all_globals), super().snippet_text(snippet))

    def comment(self, paragraphs: Sequence[str]) -> list[str]:
        return [f"/// {line}" for line in comment_lines(paragraphs)]

    def scalar(self, value: float) -> str:
        precision, sign = self.machine.precision, "-" * (value < 0)
        if math.isfinite(value) and abs(value) != precision.largest:
            return decimal(value, precision.width)
        function = "nan" if math.isnan(value) else "inf" if math.isinf(value) else "floatMax"
        return self.fill(f"{sign}$std.math.{function}($Scalar(T))")

    def literal(self, value: float) -> Expression:
        return call(self.use("splat"), "T", self.scalar(value))

    def function(self, node: Node, args: Sequence[Expression]) -> Expression:
        if node.op in _BUILTINS:
            return call(_BUILTINS[node.op], *args)
        if node.op != "bits":
            return super().function(node, args)
        pattern, kind = call(self.use("to_bits"), *args), self.fill("$Bits(T)")
        for symbol, operand in node.attr:
            digits = integer_operand(symbol, operand)
            if symbol in _SHIFTS:
                pattern = call(self.fill(f"$std.math.{_SHIFTS[symbol]}"), kind, pattern, digits)
            else:
                pattern = bitwise(pattern, symbol.replace("+", "+%"), call(self.use("splat"), kind, digits))
        return call(self.use("from_bits"), "T", pattern)

    def polynomial(self, name: str, variable: Expression, coefficients: Sequence[float]) -> list[str]:
        listed = "\n".join(["&.{", *(f"    {self.scalar(term)}," for term in coefficients), "}"])
        return [self.declare(name, call(self.use("polynomial"), variable, listed).text)]

    def declare(self, name: str, value: str, *, logical: bool = False) -> str:
        return f"const {name} = {value};"

    def rarely(self, name: str, test: str, lines: list[str], slow: str, fast: str) -> list[str]:
        chosen = f"{name} = {call(self.use('where'), test, slow, name).text};"
        return [f"var {name} = {fast};", *braced(f"if ({call(self.use('any'), test).text})", [*lines, chosen])]

    def suffixes(self, routine: Routine) -> Sequence[str]:
        return ("",) if routine.program.spans_rows else ("", "_slice")

    def _generic(self, statements: Callable[[], list[str]]) -> list[str]:
        """The statements for f32 and for f64, as one body."""
        before, forms = self.machine, []
        for precision in (SINGLE, DOUBLE):
            self.machine = Machine(precision, fused=False, branches="by vector")
            forms.append(statements())
        self.machine = before
        return merge(forms[0], forms[1], lambda: self.fill("switch ($Scalar(T))"))

    def define(self, name: str, inputs: Sequence[Node], build: Callable[[Machine], Node]) -> list[str]:
        lines = self._generic(lambda: self.body(inputs, build(self.machine))[1])
        first, *others = arguments = self.arguments(inputs, self.local_names())
        is_public = name in self.published.values()
        if is_public:
            widened = call(name, *(call(self.use("widen"), argument) for argument in arguments)).text
            lines.insert(0, f"if (T != {self.use('Working')}(T)) return @floatCast({widened});")
        if re.search(r"\bT\b", "\n".join(lines)):
            lines.insert(0, f"const T = @TypeOf({first});")
        listed = ", ".join([f"{first}: anytype", *(f"{other}: @TypeOf({first})" for other in others)])
        return braced(f"{'pub ' * is_public}fn {name}({listed}) @TypeOf({first})", _with_quota(lines))

    def slice_head(self, name: str, inputs: Sequence[str], output: str, *sizes: str) -> str:
        arguments = [*(f"{x}: []const F" for x in inputs), f"{output}: []F", *(f"{size}: usize" for size in sizes)]
        return f"pub fn {self.published[name]}(comptime F: type, {', '.join(arguments)}) void"

    def assertion(self, conditions: Sequence[str]) -> str:
        return self.fill(f"$std.debug.assert({' and '.join(conditions)});")

    def loop(self, i: str, stop: str, body: Sequence[str]) -> list[str]:
        return braced(self.fill(f"while ({i} < {stop}) : ({i} += $lanes(F))"), body)

    def elementwise(self, routine: Routine) -> list[str]:
        scalar, names = self.scalar_function(routine), self.local_names()
        inputs = self.arguments(routine.program.inputs, names)
        y, i = map(names.claim, (routine.result, "i"))
        value = call(self.published[routine.name], *(self.fill(f"$load(F, {x}[{i}..{y}.len])") for x in inputs)).text
        lines = [
            self.assertion([f"{x}.len == {y}.len" for x in inputs]),
            f"var {i}: usize = 0;",
            *self.loop(i, f"{y}.len", [self.fill(f"$store(F, {y}[{i}..], {value});")]),
        ]
        return [scalar, "\n".join(braced(self.slice_head(f"{routine.name}_slice", inputs, y), lines))]

    def rows(self, routine: Routine) -> list[str]:
        passes = _Passes(self, routine)
        entries = f"{passes.rows} * {passes.cols}"
        lengths = [f"{x}.len == {entries if x in passes.views else passes.rows}" for x in passes.slices]
        statements = self._generic(lambda: _Passes(self, routine).statements())
        loop = braced(f"for (0..{passes.rows}) |{passes.row}|", [*passes.start_of_row(), *statements])
        head = self.slice_head(routine.name, passes.slices[:-1], passes.slices[-1], passes.rows, passes.cols)
        body = _with_quota([self.fill("const T = $Native(F);"), self.assertion(lengths), *loop])
        return ["\n".join([*self.comment(routine.comment), *braced(head, body)])]


class _Passes(RowPasses):
    printer: ZigPrinter

    def __init__(self, printer: ZigPrinter, routine: Routine) -> None:
        names = printer.local_names()
        self.slices = [*printer.arguments(routine.program.inputs, names), names.claim(routine.result)]
        self.rows, self.cols, self.row, self.i = map(names.claim, ("rows", "cols", "row", "i"))
        self._slice_of = dict(zip((*routine.program.inputs, None), self.slices, strict=True))
        short = {*routine.per_row, None} if routine.program.reduces else routine.per_row
        self.views = {x: names.claim(f"{x}_row") for node, x in self._slice_of.items() if node not in short}
        constants = {node: printer.fill(f"$splat(T, {self._slice_of[node]}[{self.row}])") for node in routine.per_row}
        super().__init__(printer, routine, names, constants)
        self._is_first_loop = True

    def start_of_row(self) -> list[str]:
        return [f"const {view} = {x}[{self.row} * {self.cols} ..][0..{self.cols}];" for x, view in self.views.items()]

    def _rest_of_row(self, node: Node | None) -> str:
        return f"{self.views[self._slice_of[node]]}[{self.i}..]"

    def read(self, node: Node | None) -> str:
        return self.printer.fill(f"$load(F, {self._rest_of_row(node)})")

    def write(self, value: str) -> str:
        return self.printer.fill(f"$store(F, {self._rest_of_row(None)}, {value});")

    def stash(self, value: str) -> str:
        return f"if (F != f16) {self.write(value)}"

    def recall(self, node: Node, scope: Scope) -> list[str]:
        """f16 is too narrow to have kept the value."""
        lines, (value,) = self.entry(scope.inner(), [node])
        afresh = braced("afresh:", [*lines, f"break :afresh {value};"])
        return [self.printer.declare(scope.name(node), f"if (F != f16) {self.read(None)} else " + "\n".join(afresh))]

    def as_real(self, op: str) -> str:
        first = f"$splat(T, @floatFromInt({self.cols if op == 'length' else self.i}))"
        return self.printer.fill(first if op == "length" else f"{first} + $std.simd.iota($Scalar(T), $lanes(F))")

    def variable(self, name: str, value: str) -> str:
        return f"var {name} = {value};"

    def repeat(self, before_test: list[str], test: str, body: list[str]) -> list[str]:
        return braced("while (true)", [*before_test, f"if (!@reduce(.Or, {test})) break;", *body])

    def write_row(self, value: str) -> list[str]:
        return [self.printer.fill(f"$store(F, {self.slices[-1]}[{self.row}..][0..1], {value});")]

    def loop(self, body: list[str]) -> list[str]:
        start = f"var {self.i}: usize = 0;" if self._is_first_loop else f"{self.i} = 0;"
        self._is_first_loop = False
        return [start, *self.printer.loop(self.i, self.cols, body)]

    def reduce(self, body: list[str], reductions: Sequence[Reduction]) -> list[str]:
        fill, remaining = self.printer.fill, f"{self.cols} - {self.i}"
        before, steps, after = [], [], []
        for is_sum, name, partial, term in reductions:
            if is_sum:
                before.append(fill(f"var {partial}: $Sum(T) = .{{}};"))
                steps.append(fill(f"$add_term(T, &{partial}, $first_lanes({term}, {remaining}, 0));"))
                after.append(fill(f"const {name} = $sum_of_lanes({partial}.rounded);"))
            else:
                lowest = self.printer.scalar(-math.inf)
                before.append(fill(f"var {partial} = $splat(T, {lowest});"))
                steps.append(fill(f"{partial} = $max({partial}, $first_lanes({term}, {remaining}, {lowest}));"))
                after.append(fill(f"const {name} = $splat(T, @reduce(.Max, {partial}));"))
        return [*before, *self.loop([*body, *steps]), *after]
