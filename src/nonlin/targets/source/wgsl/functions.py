"""Bare WGSL functions. They call no built-in transcendental function, since those fail in the tails."""

import math
from collections.abc import Callable, Sequence

from nonlin.graph.node import Node
from nonlin.graph.primitive import SINGLE, Machine
from nonlin.targets.source.dialect import Expression, Precedence, bitwise, call, integer_operand, signed
from nonlin.targets.source.printer import Printer
from nonlin.targets.source.text import braced, decimal
from nonlin.targets.source.wgsl.snippets import KEYWORDS, RESERVED, SNIPPETS

MACHINE = Machine(SINGLE, fused=False, reorders=True, branches="by vector")
_BUILTINS = ("abs", "sqrt", "round", "fma")
_LARGEST = "3.4028234e38"  # the shortest digits lie just above the largest f32, and browsers refuse them
_INFINITY_BITS = {math.inf: "0x7f800000u", -math.inf: "0xff800000u"}


class WgslFunctions(Printer):
    language = "WGSL"
    keywords, reserved, snippets = frozenset(KEYWORDS.split()), frozenset(RESERVED.split()), SNIPPETS

    def literal(self, value: float) -> Expression:
        sign = "-" if value < 0 else ""
        if not math.isfinite(value):
            return signed(f"{sign}{self.use('nan' if math.isnan(value) else 'infinity')}()")
        return signed(sign + _LARGEST if abs(value) == SINGLE.largest else decimal(value, 32))

    def operation(self, node: Node, args: Sequence[Expression]) -> Expression:
        """Tests for NaN and infinity read the bits, since a compiler may assume that neither occurs."""
        if node.op == "ne" and node.args[0] is node.args[1]:
            return call(self.use("is_nan"), args[0])
        if node.op == "eq" and node.args[1].op == "const" and node.args[1].attr in _INFINITY_BITS:
            pattern = call("bitcast<u32>", args[0]).text
            return Expression(f"{pattern} == {_INFINITY_BITS[node.args[1].attr]}", Precedence.COMPARISON)
        return super().operation(node, args)

    def function(self, node: Node, args: Sequence[Expression]) -> Expression:
        if node.op in _BUILTINS:
            return call(node.op, *args)
        if node.op == "where":
            return call("select", *reversed(args))
        if node.op != "bits":
            return super().function(node, args)
        pattern = call("bitcast<u32>", *args)
        for symbol, operand in node.attr:
            pattern = bitwise(pattern, symbol, Expression(f"{integer_operand(symbol, operand)}u"))
        return call("bitcast<f32>", pattern)

    def polynomial(self, name: str, variable: Expression, coefficients: Sequence[float]) -> list[str]:
        first, *rest = map(self.literal, coefficients)
        return [f"var {name} = {first.text};", *(f"{name} = {call('fma', name, variable, c).text};" for c in rest)]

    def declare(self, name: str, value: str, *, logical: bool = False) -> str:
        return f"let {name} = {value};"

    def variable(self, name: str, value: str) -> str:
        return f"var {name}: f32 = {value};"

    def rarely(self, name: str, test: str, lines: list[str], slow: str, fast: str) -> list[str]:
        return [f"var {name} = {fast};", *braced(f"if {test}", [*lines, f"{name} = {slow};"])]

    def define(self, name: str, inputs: Sequence[Node], build: Callable[[Machine], Node]) -> list[str]:
        arguments, lines = self.body(inputs, build(self.machine))
        listed = [f"{x}: {'bool' if node.is_logical else 'f32'}" for x, node in zip(arguments, inputs, strict=True)]
        return braced(f"fn {name}({', '.join(listed)}) -> f32", lines)
