"""Symbolic integers with guards, as in `torch.compile`, so that one plan serves every layout that would get the same.

Each has the value of the call that is being planned. Arithmetic gives more of them. A comparison gives a plain bool,
and records a guard that holds later calls to that answer. They have no `__index__` and no hash, so that nothing can
read a value without a guard.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}


def _arithmetic(sign: str, *, swap: bool = False) -> Callable[["SymbolicInt", Any], Any]:
    return lambda self, other: self.tracer.apply(sign, *((other, self) if swap else (self, other)))


class SymbolicInt:
    def __init__(self, tracer: "GuardTracer", name: str, value: int, parts: tuple[Any, ...] = ()) -> None:
        self.tracer, self.name, self.value, self.parts = tracer, name, value, parts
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
        return self.tracer.is_less(self, other)

    def __gt__(self, other: Any) -> bool:
        return self.tracer.is_less(other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: object) -> bool:
        return self.tracer.is_equal(self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __str__(self) -> str:
        return self.name if self.same is None else str(self.same)


def _canonical(x: Any) -> Any:
    return _canonical(x.same) if isinstance(x, SymbolicInt) and x.same is not None else x


def concrete_value(x: Any) -> int:
    return int(x.value if isinstance(x, SymbolicInt) else x)


class GuardTracer:
    def __init__(self) -> None:
        self._symbols: dict[str, SymbolicInt] = {}  # by expression, each after its parts
        self._guards: dict[str, tuple[Any, ...]] = {}  # with the terms of each

    def leaf(self, name: str, value: int) -> Any:
        self._symbols[name] = SymbolicInt(self, name, value)
        return self._symbols[name]

    def apply(self, sign: str, a: Any, b: Any) -> Any:
        a, b = _canonical(a), _canonical(b)
        value = _ARITHMETIC[sign](concrete_value(a), concrete_value(b))
        if isinstance(b, SymbolicInt) and type(a) is int and sign in "+*":
            a, b = b, a
        if not (isinstance(a, SymbolicInt) or isinstance(b, SymbolicInt)) or (sign, str(b)) in (("*", "0"), ("%", "1")):
            return value
        if (sign, str(b)) in (("+", "0"), ("-", "0"), ("*", "1"), ("//", "1")):
            return a
        name = f"t{len(self._symbols)}"
        fresh = SymbolicInt(self, name, value, (a, b))
        return self._symbols.setdefault(f"{a} {sign} {b}", fresh)

    def is_less(self, a: Any, b: Any) -> bool:
        a, b = _canonical(a), _canonical(b)
        holds = concrete_value(a) < concrete_value(b)
        low, high, gap = (a, b, 1) if holds else (b, a, 0)
        if isinstance(a, SymbolicInt) and isinstance(b, SymbolicInt):
            if not holds and self._guards.pop(f"{a} <= {b}", ()):
                self.is_equal(a, b)
            elif a is not b:
                self._guards[f"{low} {'<' if holds else '<='} {high}"] = a, b
        elif isinstance(low, SymbolicInt):
            low.high = min(low.high, high - gap)
        elif isinstance(high, SymbolicInt):
            high.low = max(high.low, low + gap)
        return holds

    def is_equal(self, a: Any, b: Any) -> bool:
        """A size is taken to stay on the side of a constant where it is, which saves a guard for each constant."""
        a, b = _canonical(a), _canonical(b)
        if concrete_value(a) != concrete_value(b):
            if isinstance(a, SymbolicInt) and isinstance(b, SymbolicInt):
                self._guards[f"{a} != {b}"] = a, b
            else:
                self.is_less(*((a, b) if concrete_value(a) < concrete_value(b) else (b, a)))
            return False
        if not isinstance(a, SymbolicInt) or (isinstance(b, SymbolicInt) and len(b.parts) > len(a.parts)):
            a, b = b, a
        if isinstance(a, SymbolicInt) and a is not b:
            self._guards[f"{a} == {b}"] = a, b
            a.same = b
        return True

    def source(self, wanted: Iterable[Any]) -> tuple[list[str], list[str]]:
        """Return the Python statements that compute the wanted terms and those of the guards, and then the guards."""
        guards = dict(self._guards)
        for x in self._symbols.values():
            if type(_canonical(x)) is not int and (x.low, x.high) != (-math.inf, math.inf):
                low = f"{x.low} <= " if x.low > -math.inf else ""
                high = f" <= {x.high}" if x.high < math.inf else ""
                guards[f"{low}{x.name}{high}"] = (x,)
        terms = [*(x for each in guards.values() for x in each), *map(_canonical, wanted)]
        names, statements = {x.name for x in terms if isinstance(x, SymbolicInt)}, []
        for expression, x in reversed(self._symbols.items()):
            if x.name in names and x.parts:
                names.update(part.name for part in x.parts if isinstance(part, SymbolicInt))
                statements.append(f"{x.name} = {expression}")
        return statements[::-1], list(guards)
