"""Integers that write down what is done with them, so that one plan serves every layout that would get the same.

A symbol has the value of the call that is being planned. Arithmetic gives more symbols. A comparison gives a plain
bool, and leaves a guard that holds it to that answer. A symbol is no index and has no hash, so nothing reads it unseen.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}


def _arithmetic(sign: str, *, swap: bool = False) -> Callable[["Symbol", Any], Any]:
    return lambda self, other: self.trace.apply(sign, *((other, self) if swap else (self, other)))


class Symbol:
    def __init__(self, trace: "Trace", name: str, value: int, parts: tuple[Any, ...] = ()) -> None:
        self.trace, self.name, self.value, self.parts = trace, name, value, parts
        self.same: Any = None  # what a guard has found it equal to
        self.low, self.high = -math.inf, math.inf

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", swap=True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", swap=True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", swap=True)
    __mod__ = _arithmetic("%")

    def __neg__(self) -> Any:
        return 0 - self

    def __lt__(self, other: Any) -> bool:
        return self.trace.is_less(self, other)

    def __gt__(self, other: Any) -> bool:
        return self.trace.is_less(other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        return self.trace.is_equal(self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __str__(self) -> str:
        return self.name if self.same is None else str(self.same)


def _settled(x: Any) -> Any:
    return _settled(x.same) if isinstance(x, Symbol) and x.same is not None else x


def value_of(x: Any) -> int:
    return int(x.value if isinstance(x, Symbol) else x)


class Trace:
    def __init__(self) -> None:
        self._symbols: dict[str, Symbol] = {}  # by expression, each after its parts
        self._guards: dict[str, tuple[Any, ...]] = {}  # with the terms of each

    def leaf(self, name: str, value: int) -> Any:
        self._symbols[name] = Symbol(self, name, value)
        return self._symbols[name]

    def apply(self, sign: str, a: Any, b: Any) -> Any:
        a, b = _settled(a), _settled(b)
        value = _ARITHMETIC[sign](value_of(a), value_of(b))
        if isinstance(b, Symbol) and type(a) is int and sign in "+*":
            a, b = b, a
        if not (isinstance(a, Symbol) or isinstance(b, Symbol)) or (sign, str(b)) in (("*", "0"), ("%", "1")):
            return value
        if (sign, str(b)) in (("+", "0"), ("-", "0"), ("*", "1"), ("//", "1")):
            return a
        name = f"t{len(self._symbols)}"
        fresh = Symbol(self, name, value, (a, b))
        return self._symbols.setdefault(f"{a} {sign} {b}", fresh)

    def is_less(self, a: Any, b: Any) -> bool:
        a, b = _settled(a), _settled(b)
        holds = value_of(a) < value_of(b)
        low, high, gap = (a, b, 1) if holds else (b, a, 0)
        if isinstance(a, Symbol) and isinstance(b, Symbol):
            if not holds and self._guards.pop(f"{a} <= {b}", ()):
                self.is_equal(a, b)
            elif a is not b:
                self._guards[f"{low} {'<' if holds else '<='} {high}"] = a, b
        elif isinstance(low, Symbol):
            low.high = min(low.high, high - gap)
        elif isinstance(high, Symbol):
            high.low = max(high.low, low + gap)
        return holds

    def is_equal(self, a: Any, b: Any) -> bool:
        """A size is taken to stay on the side of a constant where it is, which saves a guard for each constant."""
        a, b = _settled(a), _settled(b)
        if value_of(a) != value_of(b):
            if isinstance(a, Symbol) and isinstance(b, Symbol):
                self._guards[f"{a} != {b}"] = a, b
            else:
                self.is_less(*((a, b) if value_of(a) < value_of(b) else (b, a)))
            return False
        if not isinstance(a, Symbol) or (isinstance(b, Symbol) and len(b.parts) > len(a.parts)):
            a, b = b, a
        if isinstance(a, Symbol) and a is not b:
            self._guards[f"{a} == {b}"] = a, b
            a.same = b
        return True

    def source(self, wanted: Iterable[Any]) -> tuple[list[str], list[str]]:
        """The statements that compute these terms and those of the guards; and the guards."""
        guards = dict(self._guards)
        for x in self._symbols.values():
            if type(_settled(x)) is not int and (x.low, x.high) != (-math.inf, math.inf):
                low, high = f"{x.low} <= " * (x.low > -math.inf), f" <= {x.high}" * (x.high < math.inf)
                guards[f"{low}{x.name}{high}"] = (x,)
        terms = [*(x for each in guards.values() for x in each), *map(_settled, wanted)]
        names, statements = {x.name for x in terms if isinstance(x, Symbol)}, []
        for expression, x in reversed(self._symbols.items()):
            if x.name in names and x.parts:
                names.update(part.name for part in x.parts if isinstance(part, Symbol))
                statements.append(f"{x.name} = {expression}")
        return statements[::-1], list(guards)
