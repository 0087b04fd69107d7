"""From routines to the text of a C header."""

import math
import re
import zlib
from collections.abc import Callable, Sequence

from nonlin.graph.node import Node
from nonlin.graph.primitive import Machine, Precision
from nonlin.graph.rare import without_branches
from nonlin.targets.source.c.flags import CLOSING, OPENING
from nonlin.targets.source.c.names import KEYWORDS, RESERVED, STANDARD
from nonlin.targets.source.c.recipes import RECIPES
from nonlin.targets.source.c.snippets import INCLUDES, SNIPPETS
from nonlin.targets.source.dialect import Expression, bitwise, call, integer_operand, signed
from nonlin.targets.source.printer import Printer, Routine
from nonlin.targets.source.rows import Reduction, RowPasses
from nonlin.targets.source.simplify import simplify
from nonlin.targets.source.text import braced, comment_lines, decimal

_BLOCK = 512  # elements that share one decision whether to branch
_USAGE = (
    "C99, and valid as C++. It needs no heap and no libm. An output array may be one of the inputs, but may not "
    "overlap one in any other way. Build with -O3 for vector loops."
)


def _settings(precision: Precision) -> dict[str, str]:
    width, single = precision.width, precision.width == 32
    infinity = (2 * precision.exponent_bias + 1) << precision.fraction_bits
    return {
        "real": "float" if single else "double",
        "uint": f"uint{width}_t",
        "sign_bit": f"{1 << width - 1:#x}u",
        "infinity_bits": f"{infinity:#x}u",
        "nan_bits": f"{infinity | 1 << precision.fraction_bits - 1:#x}u",
        "fast_fma": "__FP_FAST_FMAF" if single else "__FP_FAST_FMA",
        "builtin_fma": "__builtin_fmaf" if single else "__builtin_fma",
    }


class CPrinter(Printer):
    language = "C or C++"
    keywords, reserved, snippets = frozenset(KEYWORDS.split()), frozenset(RESERVED.split()), SNIPPETS

    def __init__(self, precision: Precision, prefix: str) -> None:
        super().__init__(Machine(precision, fused=False, branches="by block"), prefix, _settings(precision))
        self.real = self.fill("$real")

    def file(self, routines: Sequence[Routine], preamble: Sequence[str]) -> str:
        return self.header([*preamble, _USAGE], [INCLUDES, *self.publish(routines), self.fill(CLOSING.strip())])

    def opening(self) -> list[str]:
        return [self.fill(OPENING.strip())]

    def is_reserved(self, name: str) -> bool:
        return super().is_reserved(name) or bool(STANDARD.fullmatch(name))

    def header(self, preamble: Sequence[str], parts: Sequence[str]) -> str:
        # The checksum keeps one export from silently hiding another that has the same prefix.
        guard = self.helper_name(f"ACTIVATIONS_{zlib.crc32(''.join(parts).encode()):08X}_H")
        top = "\n".join([*self.comment(preamble), f"#ifndef {guard}", f"#define {guard}"])
        return "\n\n".join([top, *parts, f"#endif /* {guard} */"]) + "\n"

    def comment(self, paragraphs: Sequence[str]) -> list[str]:
        # A space goes inside each comment marker and trigraph, and no backslash is left to splice two lines.
        safe = [re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text) for text in paragraphs]
        lines = [f"{line} ." if line.endswith("\\") else line for line in comment_lines(safe)]
        if len(lines) < 2:
            return [f"/* {line} */" for line in lines]
        return ["/*", *(f" * {line}" for line in lines), " */"]

    def literal(self, value: float) -> Expression:
        precision, sign = self.machine.precision, "-" * (value < 0)
        if not math.isfinite(value):
            return signed(sign + self.use("NAN" if math.isnan(value) else "INFINITY"))
        if abs(value) == precision.largest:
            return signed(sign + ("FLT_MAX" if precision.width == 32 else "DBL_MAX"))
        return signed(decimal(value, precision.width) + "f" * (precision.width == 32))

    def truth(self, value: bool) -> Expression:
        return Expression(str(int(value)))

    def function(self, node: Node, args: Sequence[Expression]) -> Expression:
        if node.op in RECIPES:
            return call(self.use_recipe(RECIPES[node.op]), *args)
        if node.op != "bits":
            return super().function(node, args)
        pattern = call(self.use("to_bits"), *args)
        for symbol, operand in node.attr:
            pattern = bitwise(pattern, symbol, Expression(f"{integer_operand(symbol, operand)}u"))
        return call(self.use("from_bits"), pattern)

    def polynomial(self, name: str, variable: Expression, coefficients: Sequence[float]) -> list[str]:
        first, *rest = map(self.literal, coefficients)
        steps = [f"{name} = {call(self.use('fma'), name, variable, term).text};" for term in rest]
        return [f"{self.real} {name} = {first.text};", *steps]

    def declare(self, name: str, value: str, *, logical: bool = False) -> str:
        return f"const {'int' if logical else self.real} {name} = {value};"

    def rarely(self, name: str, test: str, lines: list[str], slow: str, fast: str) -> list[str]:
        return [f"{self.real} {name} = {fast};", *braced(f"if ({test})", [*lines, f"{name} = {slow};"])]

    def suffixes(self, routine: Routine) -> Sequence[str]:
        return ("",) if routine.program.spans_rows else ("", "_array")

    def define(self, name: str, inputs: Sequence[Node], build: Callable[[Machine], Node]) -> list[str]:
        arguments, lines = self.body(inputs, build(self.machine))
        words = set(re.findall(r"\w+", "\n".join(lines)))
        unused = [f"(void){argument};" for argument in arguments if argument not in words]
        in_order = [self.use("IN_ORDER")] * bool(re.search(r" [-+*/] ", "\n".join(lines)))
        listed = ", ".join(f"{self.real} {argument}" for argument in arguments)
        linkage = self.use("PUBLIC" if name in self.published.values() else "INLINE")
        return braced(f"{linkage} {self.real} {name}({listed})", [*in_order, *unused, *lines])

    def array_head(self, name: str, inputs: Sequence[str], output: str, *sizes: str) -> str:
        arguments = [*(f"const {self.real} *{x}" for x in inputs), f"{self.real} *{output}"]
        arguments += [f"size_t {size}" for size in sizes]
        return f"{self.use('INLINE')} void {self.published[name]}({', '.join(arguments)})"

    def elementwise(self, routine: Routine) -> list[str]:
        """A loop over a function that branches would not vectorise. So a whole block of an array takes one side."""
        scalar, names = self.scalar_function(routine), self.local_names()
        inputs = self.arguments(routine.program.inputs, names)
        y, n, i = map(names.claim, (routine.result, "n", "i"))

        def each(function: str, first: str = "0", stop: str = n, statement: str = f"{y}[{i}] = {{}}") -> list[str]:
            value = call(function, *(f"{x}[{i}]" for x in inputs)).text
            return [f"for (size_t {i} = {first}; {i} < {stop}; {i}++) {statement.format(value)};"]

        def helper(suffix: str, result: Node) -> str:
            def define(name: str) -> str:
                return "\n".join(self.define(name, routine.program.inputs, lambda _: result))

            return self.once((routine.name, suffix), f"{routine.name}_{suffix}", define)

        lines = each(self.published[routine.name])
        if parts := without_branches(simplify(routine.program.outputs, self.machine).roots[0], self.machine):
            is_rare, whole, usual = map(helper, ("is_rare", "whole", "usual"), parts)
            start, stop, rare = map(names.claim, ("start", "stop", "rare"))
            block = [
                f"const size_t {stop} = {n} - {start} < {_BLOCK} ? {n} : {start} + {_BLOCK};",
                f"{self.fill('$uint')} {rare} = 0;",
                *each(is_rare, start, stop, f"{rare} |= {self.use('to_bits')}({{}})"),
                *braced(f"if ({rare})", each(whole, start, stop)),
                *braced("else", each(usual, start, stop)),
            ]
            lines = braced(f"for (size_t {start} = 0; {start} < {n}; {start} += {_BLOCK})", block)
        return [scalar, "\n".join(braced(self.array_head(f"{routine.name}_array", inputs, y, n), lines))]

    def rows(self, routine: Routine) -> list[str]:
        passes = _Passes(self, routine)
        moves = [
            *(f"{x} += {1 if node in routine.per_row else 'cols'}" for node, x in passes.inputs.items()),
            f"{passes.y} += {1 if routine.program.reduces else 'cols'}",
        ]
        loop = braced(f"for (size_t row = 0; row < rows; row++, {', '.join(moves)})", passes.statements())
        head = self.array_head(routine.name, list(passes.inputs.values()), passes.y, "rows", "cols")
        return ["\n".join([*self.comment(routine.comment), *braced(head, [self.use("IN_ORDER"), *loop])])]


class _Passes(RowPasses):
    def __init__(self, printer: CPrinter, routine: Routine) -> None:
        names = printer.local_names()
        names.claimed |= {"rows", "cols", "row", "start", "count", "lane", "i"}
        self.inputs = dict(zip(routine.program.inputs, printer.arguments(routine.program.inputs, names), strict=True))
        self.y = names.claim(routine.result)
        super().__init__(printer, routine, names, {node: f"{self.inputs[node]}[0]" for node in routine.per_row})

    def as_real(self, op: str) -> str:
        return self.printer.fill(f"$to_real({'cols' if op == 'length' else 'i'})")

    def variable(self, name: str, value: str) -> str:
        return self.printer.fill(f"$real {name} = {value};")

    def repeat(self, before_test: list[str], test: str, body: list[str]) -> list[str]:
        return braced("for (;;)", [*before_test, f"if (!{test}) break;", *body])

    def read(self, node: Node | None) -> str:
        return f"{self.y if node is None else self.inputs[node]}[i]"

    def write(self, value: str) -> str:
        return f"{self.y}[i] = {value};"

    def write_row(self, value: str) -> list[str]:
        return [f"*{self.y} = {value};"]

    def loop(self, body: list[str]) -> list[str]:
        return braced("for (size_t i = 0; i < cols; i++)", body)

    def reduce(self, body: list[str], reductions: Sequence[Reduction]) -> list[str]:
        fill, declare = self.printer.fill, self.printer.declare
        before, steps, after = [], [], []
        for is_sum, name, partial, term in reductions:
            if is_sum:
                before += [fill(f"$lane_sums {partial};"), fill(f"$clear_lanes(&{partial});")]
                steps.append(fill(f"$add_to_lane(&{partial}, lane, {term});"))
                after.append(declare(name, fill(f"$sum_of_lanes(&{partial})")))
            else:
                before += [fill(f"$real {partial}[$LANES];"), fill(f"$fill_lanes({partial}, -$INFINITY);")]
                steps.append(fill(f"{partial}[lane] = $max({partial}[lane], {term});"))
                after.append(declare(name, fill(f"$max_of_lanes({partial})")))
        lanes = braced("for (size_t lane = 0; lane < count; lane++)", ["const size_t i = start + lane;", *body, *steps])
        block = [fill("const size_t count = $lane_count(cols - start);"), *lanes]
        return [*before, *braced(fill("for (size_t start = 0; start < cols; start += $LANES)"), block), *after]
