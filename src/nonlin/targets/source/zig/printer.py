"""Print routines as the text of a Zig file. A file is a namespace in Zig, so names take no prefix."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from nonlin.graph.node import Node
from nonlin.graph.primitive import DOUBLE, SINGLE, Machine
from nonlin.targets.source.dialect import Expression, bitwise, call, integer_operand
from nonlin.targets.source.printer import ON_A_CPU, Printer
from nonlin.targets.source.routine import Routine
from nonlin.targets.source.text import braced, comment_lines, decimal, words_in
from nonlin.targets.source.zig.generic import merge
from nonlin.targets.source.zig.loops import ZigLoops
from nonlin.targets.source.zig.snippets import KEYWORDS, RESERVED, SNIPPETS, ZIG_VERSION

_USAGE = (
    f"For Zig {ZIG_VERSION}. Each function takes f16, f32 or f64, or a @Vector of them. An f16 result is within 1 ULP. "
    "An output slice may be one of the inputs of the same length, but may not overlap one in any other way."
)
_BUILTINS = {"abs": "@abs", "sqrt": "@sqrt"}
_SHORT_BODY = 12  # lines
_SHIFTS = {"<<": "shl", ">>": "shr"}
_WORD = re.compile(r'//.*|".*?"|struct {.*}|\.\.|[.@$]?\w+')  # of these, only a bare word can be a variable


def _with_quota(body: list[str]) -> list[str]:
    """Raise the compiler's limit for a long function: by default it stops after a thousand compile-time branches."""
    return [f"@setEvalBranchQuota({1000 * len(body)});", *body] if len(body) > _SHORT_BODY else body


class ZigPrinter(Printer):
    language = "Zig"
    keywords, reserved, snippets = frozenset(KEYWORDS.split()), frozenset(RESERVED.split()), SNIPPETS

    def __init__(self, prefix: str) -> None:
        super().__init__(ON_A_CPU, prefix, {})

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
        return _WORD.sub(
            lambda word: f"{word[0]}_" if word[0] in self.all_globals else word[0], super().snippet_text(snippet)
        )

    def comment(self, paragraphs: Sequence[str]) -> list[str]:
        return [f"/// {line}" for line in comment_lines(paragraphs)]

    def scalar(self, value: float) -> str:
        precision, sign = self.machine.precision, "-" if value < 0 else ""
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

    def variable(self, name: str, value: str) -> str:
        return f"var {name} = {value};"

    def rarely(self, name: str, test: str, lines: list[str], slow: str, fast: str) -> list[str]:
        chosen = call(self.use("where"), test, slow, name).text
        return [self.variable(name, fast), *self.if_rarely(test, [*lines, f"{name} = {chosen};"])]

    def if_rarely(self, test: str, body: list[str]) -> list[str]:
        return super().if_rarely(call(self.use("any"), test).text, ["@branchHint(.unlikely);", *body])

    def truth(self, value: bool) -> Expression:
        return Expression(f"({self.literal(int(value)).text} != {self.literal(0).text})")

    def suffixes(self, routine: Routine) -> Sequence[str]:
        return ("", "_slice") if routine.has_function else ("",)

    def _generic(self, statements: Callable[[], list[str]]) -> list[str]:
        """Return the statements for f32 and for f64, as one body."""
        before, forms = self.machine, []
        for precision in (SINGLE, DOUBLE):
            self.machine = replace(ON_A_CPU, precision=precision)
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
        if "T" in words_in(lines):
            lines.insert(0, f"const T = @TypeOf({first});")
        listed = ", ".join([f"{first}: anytype", *(f"{other}: @TypeOf({first})" for other in others)])
        return braced(f"{'pub ' if is_public else ''}fn {name}({listed}) @TypeOf({first})", _with_quota(lines))

    def definitions(self, routine: Routine) -> list[str]:
        name = self.published[routine.name]
        if not routine.has_function:
            return [self._slice_function(name, routine)]
        scalar = self.scalar_function(routine)
        return [scalar, self._slice_function(self.published[f"{routine.name}_slice"], routine.calling(name))]

    def _slice_function(self, name: str, routine: Routine) -> str:
        lines = self._generic(lambda: ZigLoops(self, routine, self.scalar).statements())
        loops = ZigLoops(self, routine, self.scalar)
        vector_type = [self.fill("const T = $Native(F);")] if "T" in words_in(lines) else []
        head = f"pub fn {name}({', '.join(loops.parameters())}) void"
        comment = self.comment([*routine.comment, routine.describe_lengths(list(map(loops.name, routine.arguments)))])
        return "\n".join([*comment, *braced(head, _with_quota([*vector_type, *loops.prologue(), *lines]))])
