"""Spell one operation. The base class spells plain mathematics, and each language overrides what it must."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from nonlin.graph.node import Node


class Binding(IntEnum):
    """How tightly an expression holds together."""

    BITWISE = 0
    COMPARISON = 1
    SUM = 2
    PRODUCT = 3
    UNARY = 4
    ATOM = 5


class Expression(NamedTuple):
    text: str
    binding: Binding = Binding.ATOM

    def within(self, binding: int) -> str:
        """The text, in parentheses unless it binds at least this tightly."""
        return self.text if self.binding >= binding else f"({self.text})"


_ARITHMETIC = {
    "add": ("+", Binding.SUM),
    "sub": ("-", Binding.SUM),
    "mul": ("*", Binding.PRODUCT),
    "div": ("/", Binding.PRODUCT),
}
_COMPARISONS = {"lt": ("<", ">"), "le": ("<=", ">="), "eq": ("==", "=="), "ne": ("!=", "!=")}  # and turned around
_UNARY = {"neg": "-", "not": "!"}
_LOGIC = {"and": "&", "or": "|"}  # these never branch, which keeps loops fit for vectors


def call(function: str, *args: Expression | str) -> Expression:
    return Expression(f"{function}({', '.join(arg if isinstance(arg, str) else arg.text for arg in args)})")


def signed(text: str) -> Expression:
    return Expression(text, Binding.UNARY if text.startswith("-") else Binding.ATOM)


def bitwise(left: Expression, symbol: str, right: Expression) -> Expression:
    return Expression(f"{left.within(Binding.UNARY)} {symbol} {right.within(Binding.UNARY)}", Binding.BITWISE)


def integer_operand(symbol: str, operand: int) -> str:
    """The right side of a step of a `bits` node."""
    return str(operand) if symbol in ("<<", ">>") else hex(operand)


class Dialect:
    """Parentheses follow the graph exactly, since floating-point arithmetic is not associative."""

    def literal(self, value: float) -> Expression:
        return signed(f"{value:.10g}")

    def truth(self, value: bool) -> Expression:
        return Expression(str(value).lower())

    def function(self, node: Node, args: Sequence[Expression]) -> Expression:
        """An operation that has no operator."""
        return call(node.attr.name if node.op == "call" else node.op, *args)

    def polynomial(self, name: str, variable: Expression, coefficients: Sequence[float]) -> list[str]:
        """The statements that declare `name` as a polynomial. The highest power comes first."""
        return [self.declare(name, call("polyval", str(list(coefficients)), variable).text)]

    def declare(self, name: str, value: str, *, logical: bool = False) -> str:
        return f"{name} = {value};"

    def rarely(self, name: str, test: str, lines: list[str], slow: str, fast: str) -> list[str]:
        """Declare `name`. Only if the test holds do `lines` run, which lead to `slow`. Mathematics needs no such."""
        return [self.declare(name, fast)]

    def operation(self, node: Node, args: Sequence[Expression]) -> Expression:
        if node.op == "const":
            return self.literal(node.attr)
        if node.op == "truth":
            return self.truth(node.attr)
        if node.op in _ARITHMETIC:
            symbol, binding = _ARITHMETIC[node.op]
            return Expression(f"{args[0].within(binding)} {symbol} {args[1].within(binding + 1)}", binding)
        if node.op in _COMPARISONS:
            turned = node.args[0].op == "const"  # x > 0 reads better than 0 < x
            left, right = (arg.within(Binding.SUM) for arg in (args[::-1] if turned else args))
            return Expression(f"{left} {_COMPARISONS[node.op][turned]} {right}", Binding.COMPARISON)
        if node.op in _UNARY:
            return Expression(_UNARY[node.op] + args[0].within(Binding.ATOM), Binding.UNARY)
        if node.op in _LOGIC:
            return bitwise(args[0], _LOGIC[node.op], args[1])
        return self.function(node, args)
