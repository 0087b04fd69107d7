"""The syntax of single operations. The base class prints plain mathematics, and each language overrides parts."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from nonlin.graph.node import Node
from nonlin.targets.source.text import braced


class Precedence(IntEnum):
    """How tightly an operator binds."""

    BITWISE = 0
    COMPARISON = 1
    SUM = 2
    PRODUCT = 3
    UNARY = 4
    ATOM = 5


class Expression(NamedTuple):
    text: str
    precedence: Precedence = Precedence.ATOM

    def within(self, precedence: int) -> str:
        """Return the text, in parentheses unless it binds at least this tightly."""
        return self.text if self.precedence >= precedence else f"({self.text})"


_ARITHMETIC = {
    "add": ("+", Precedence.SUM),
    "sub": ("-", Precedence.SUM),
    "mul": ("*", Precedence.PRODUCT),
    "div": ("/", Precedence.PRODUCT),
}
_COMPARISONS = {"lt": ("<", ">"), "le": ("<=", ">="), "eq": ("==", "=="), "ne": ("!=", "!=")}  # and mirrored
_UNARY = {"neg": "-", "not": "!"}
_LOGIC = {"and": "&", "or": "|"}  # these never branch, which keeps loops fit for vectors


def call(function: str, *args: Expression | str) -> Expression:
    return Expression(f"{function}({', '.join(arg if isinstance(arg, str) else arg.text for arg in args)})")


def signed(text: str) -> Expression:
    return Expression(text, Precedence.UNARY if text.startswith("-") else Precedence.ATOM)


def bitwise(left: Expression, symbol: str, right: Expression) -> Expression:
    return Expression(f"{left.within(Precedence.UNARY)} {symbol} {right.within(Precedence.UNARY)}", Precedence.BITWISE)


def integer_operand(symbol: str, operand: int) -> str:
    """Return the right side of a step of a `bits` node."""
    return str(operand) if symbol in ("<<", ">>") else hex(operand)


class Dialect:
    """The syntax of one language. Parentheses follow the graph, since floating-point arithmetic is not associative."""

    def literal(self, value: float) -> Expression:
        return signed(f"{value:.10g}")

    def truth(self, value: bool) -> Expression:
        return Expression(str(value).lower())

    def function(self, node: Node, args: Sequence[Expression]) -> Expression:
        """Print an operation that has no operator."""
        return call(node.attr.name if node.op == "call" else node.op, *args)

    def polynomial(self, name: str, variable: Expression, coefficients: Sequence[float]) -> list[str]:
        """Return the statements that declare `name` as a polynomial. The highest power comes first."""
        return [self.declare(name, call("polyval", str(list(coefficients)), variable).text)]

    def declare(self, name: str, value: str, *, logical: bool = False) -> str:
        return f"{name} = {value};"

    def variable(self, name: str, value: str) -> str:
        """Declare a number that will change."""
        return self.declare(name, value)

    def if_rarely(self, test: str, body: list[str]) -> list[str]:
        """Run statements if a test holds in any lane, which it seldom does."""
        return braced(f"if ({test})", body)

    def rarely(self, name: str, test: str, lines: list[str], slow: str, fast: str) -> list[str]:
        """Declare `name` as `fast`, or as `slow` where the test holds. `lines` compute what only `slow` needs."""
        return [self.declare(name, fast)]

    def operation(self, node: Node, args: Sequence[Expression]) -> Expression:
        if node.op == "const":
            return self.literal(node.attr)
        if node.op == "truth":
            return self.truth(node.attr)
        if node.op in _ARITHMETIC:
            symbol, precedence = _ARITHMETIC[node.op]
            return Expression(f"{args[0].within(precedence)} {symbol} {args[1].within(precedence + 1)}", precedence)
        if node.op in _COMPARISONS:
            mirrored = node.args[0].op == "const"  # x > 0 reads better than 0 < x
            left, right = (arg.within(Precedence.SUM) for arg in (args[::-1] if mirrored else args))
            symbol, mirror_image = _COMPARISONS[node.op]
            return Expression(f"{left} {mirror_image if mirrored else symbol} {right}", Precedence.COMPARISON)
        if node.op in _UNARY:
            return Expression(_UNARY[node.op] + args[0].within(Precedence.ATOM), Precedence.UNARY)
        if node.op in _LOGIC:
            return bitwise(args[0], _LOGIC[node.op], args[1])
        return self.function(node, args)
