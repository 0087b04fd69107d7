"""Print routines as the text of a C header."""

import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from nonlin.graph.node import COMPARISONS, Node
from nonlin.graph.primitive import Machine, Precision
from nonlin.targets.source.c.flags import CLOSING, OPENING
from nonlin.targets.source.c.loops import CLoops
from nonlin.targets.source.c.names import KEYWORDS, RESERVED, STANDARD
from nonlin.targets.source.c.recipes import RECIPES
from nonlin.targets.source.c.snippets import INCLUDES, SNIPPETS
from nonlin.targets.source.c.vectors import DECLARED_BY, VECTOR_SNIPPETS, vector_settings
from nonlin.targets.source.dialect import Expression, bitwise, call, integer_operand, signed
from nonlin.targets.source.printer import ON_A_CPU, Printer
from nonlin.targets.source.routine import Routine
from nonlin.targets.source.text import braced, comment_lines, decimal, words_in

_USAGE = (
    "C99, and valid as C++. It needs no heap and no libm. An output array may be one of the inputs of the same length, "
    "but may not overlap one in any other way."
)
_VECTOR = "_v"  # ends the name of each helper that takes vectors
_INFIX = ("add", "sub", "mul", "div", *COMPARISONS)


def _settings(precision: Precision) -> dict[str, str]:
    width, single = precision.width, precision.width == 32
    infinity = (2 * precision.exponent_bias + 1) << precision.fraction_bits
    return vector_settings(precision) | {
        "real": "float" if single else "double",
        "uint": f"uint{width}_t",
        "largest": "FLT_MAX" if single else "DBL_MAX",
        "sign_bit": f"{1 << width - 1:#x}u",
        "infinity_bits": f"{infinity:#x}u",
        "nan_bits": f"{infinity | 1 << precision.fraction_bits - 1:#x}u",
        "fast_fma": "__FP_FAST_FMAF" if single else "__FP_FAST_FMA",
        "builtin_fma": "__builtin_fmaf" if single else "__builtin_fma",
        "builtin_abs": "__builtin_fabsf" if single else "__builtin_fabs",
    }


class CPrinter(Printer):
    """Prints each recipe on numbers for the functions of numbers, and on vectors for the functions of arrays."""

    language = "C or C++"
    keywords, reserved = frozenset(KEYWORDS.split()), frozenset(RESERVED.split())
    snippets = SNIPPETS | VECTOR_SNIPPETS

    def __init__(self, precision: Precision, prefix: str) -> None:
        machine = replace(ON_A_CPU, precision=precision, branches="by block")
        super().__init__(machine, prefix, _settings(precision))

    @contextmanager
    def _printing(self, overload: str) -> Iterator[None]:
        """Switch to numbers or to vectors. A caller may vectorise a function of numbers, so it has fewer branches."""
        before = self.overload, self.machine
        self.overload, self.machine = overload, replace(self.machine, branches="by vector" if overload else "by block")
        yield
        self.overload, self.machine = before

    def use(self, snippet: str) -> str:
        if snippet in RECIPES:
            with self._printing(""):
                return self.use_recipe(RECIPES[snippet])
        if snippet in DECLARED_BY:
            super().use(DECLARED_BY[snippet])
        return super().use(snippet)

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

    def number(self, value: float) -> Expression:
        """Return a constant that is not a vector."""
        precision, sign = self.machine.precision, "-" if value < 0 else ""
        if not math.isfinite(value):
            return signed(sign + self.use("NAN" if math.isnan(value) else "INFINITY"))
        if abs(value) == precision.largest:
            return signed(sign + self.fill("$largest"))
        return signed(decimal(value, precision.width) + ("f" if precision.width == 32 else ""))

    def literal(self, value: float) -> Expression:
        return call(self.use("splat"), self.number(value)) if self.overload else self.number(value)

    def truth(self, value: bool) -> Expression:
        return Expression(f"({self.literal(int(value)).text} != 0)")

    def operation(self, node: Node, args: Sequence[Expression]) -> Expression:
        if self.overload and node.op == "not":  # C has no ! for vectors
            return self.function(node, args)
        if node.op in _INFIX:  # an operator spreads a number over the lanes by itself
            pairs = zip(node.args, args, strict=True)
            args = [self.number(arg.attr) if arg.op == "const" else text for arg, text in pairs]
        return super().operation(node, args)

    def function(self, node: Node, args: Sequence[Expression]) -> Expression:
        if node.op != "bits":
            return super().function(node, args)
        pattern = call(self.use(f"to_bits{self.overload}"), *args)
        for symbol, operand in node.attr:
            pattern = bitwise(pattern, symbol, Expression(f"{integer_operand(symbol, operand)}u"))
        return call(self.use(f"from_bits{self.overload}"), pattern)

    def polynomial(self, name: str, variable: Expression, coefficients: Sequence[float]) -> list[str]:
        first, *rest = map(self.literal, coefficients)
        steps = [f"{name} = {call(self.use(f'fma{self.overload}'), name, variable, term).text};" for term in rest]
        return [self.variable(name, first.text), *steps]

    def _type(self, *, logical: bool = False) -> str:
        if self.overload:
            return self.use("mask" if logical else "vector")
        return "int" if logical else self.fill("$real")

    def declare(self, name: str, value: str, *, logical: bool = False) -> str:
        return f"const {self._type(logical=logical)} {name} = {value};"

    def variable(self, name: str, value: str) -> str:
        return f"{self._type()} {name} = {value};"

    def rarely(self, name: str, test: str, lines: list[str], slow: str, fast: str) -> list[str]:
        chosen = self.fill(f"$where_v({test}, {slow}, {name})") if self.overload else slow
        return [self.variable(name, fast), *self.if_rarely(test, [*lines, f"{name} = {chosen};"])]

    def if_rarely(self, test: str, body: list[str]) -> list[str]:
        return super().if_rarely(self.fill(f"$RARELY($any({test}))") if self.overload else test, body)

    def suffixes(self, routine: Routine) -> Sequence[str]:
        return ("", "_array") if routine.has_function else ("",)

    def function_text(self, head: str, arguments: Sequence[str], lines: Sequence[str]) -> list[str]:
        """Return a whole function, which starts with what compilers need in order to build it right and quietly."""
        used = words_in(lines)
        start = [f"(void){argument};" for argument in arguments if argument not in used]
        if re.search(r" [-+*/]=? ", "\n".join(lines)):
            start.insert(0, self.use("IN_ORDER"))
        return braced(head, [*start, *lines])

    def define(self, name: str, inputs: Sequence[Node], build: Callable[[Machine], Node]) -> list[str]:
        arguments, lines = self.body(inputs, build(self.machine))
        types = [self._type(logical=node.is_logical) for node in inputs]
        listed = ", ".join(f"{kind} {argument}" for kind, argument in zip(types, arguments, strict=True))
        linkage = self.use("PUBLIC" if name in self.published.values() else "INLINE")
        return self.function_text(f"{linkage} {self._type()} {name}({listed})", arguments, lines)

    def definitions(self, routine: Routine) -> list[str]:
        if not routine.has_function:
            return [self._array_function(self.published[routine.name], routine)]

        def define(name: str) -> str:
            return "\n".join(self.define(name, routine.input_nodes, lambda _: routine.output_nodes[0]))

        scalar = self.scalar_function(routine)
        with self._printing(_VECTOR):
            on_vectors = self.once((routine.name, _VECTOR), routine.name + _VECTOR, define)
        return [scalar, self._array_function(self.published[f"{routine.name}_array"], routine.calling(on_vectors))]

    def _array_function(self, name: str, routine: Routine) -> str:
        with self._printing(_VECTOR):
            loops = CLoops(self, routine, self.number)
            lines = loops.statements()
        parameters, names = loops.parameters(), list(map(loops.name, routine.arguments))
        head = f"{self.use('INLINE')} void {name}({', '.join(parameters.values())})"
        comment = self.comment([*routine.comment, routine.describe_lengths(names)])
        return "\n".join([*comment, *self.function_text(head, list(parameters), lines)])
