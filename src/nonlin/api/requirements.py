"""What parameters must satisfy. Each test is written once, for numbers, arrays and the nodes of a graph alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nonlin.graph.primitive import SINGLE
from nonlin.runtime.checks import Check, CheckKind

# A divisor must not vanish, so these relations hold only by a normal number. The first test of each float64 one is
# for a graph that is run in float32 after all, where that margin rounds to zero.
_FLOAT32_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "!=": lambda a, b: abs(a - b) >= 2.0**-126,
    ">": lambda a, b: a - b >= 2.0**-126,
}
_FLOAT64_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "!=": lambda a, b: (a != b) & (abs(a - b) >= 2.0**-1022),
    ">": lambda a, b: (a > b) & (a - b >= 2.0**-1022),
}
_EXACT_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


class Requirement(NamedTuple):
    """A test of the named arguments. The other fields are those of `Check`."""

    names: tuple[str, ...]
    holds: Callable[..., Any]
    complaint: Callable[..., str]  # from the values that fail
    spares_arrays: bool = False
    kind: CheckKind = "range"
    in_float64: Requirement | None = None
    ignored: float | None = None


def finite_parameter(name: str, *, may_be_infinite: bool, spares_arrays: bool) -> Requirement:
    """No parameter may be NaN, and most must be finite in the type that the call computes in."""

    def requirement(holds: Callable[[Any], Any], demand: str, **fields: Any) -> Requirement:
        def complaint(value: float) -> str:
            return f"{name} is NaN" if value != value else f"{name} must be {demand}, but it is {value!r}"

        return Requirement((name,), holds, complaint, spares_arrays, **fields)

    if may_be_infinite:
        return requirement(lambda value: abs(value) <= math.inf, "a number", kind="not nan")
    in_float64 = requirement(lambda value: abs(value) < math.inf, "finite")
    return requirement(lambda value: abs(value) <= SINGLE.largest, "finite in float32", in_float64=in_float64)


def _is_number(word: str) -> bool:
    return not word.isidentifier()


def _relation(text: str) -> Requirement:
    left, relation, right = text.split()
    names, limits = ((left,), (float(right),)) if _is_number(right) else ((left, right), ())

    def requirement(test: Callable[[Any, Any], Any], demand: str, **fields: Any) -> Requirement:
        def complaint(*values: float) -> str:
            return f"it needs {demand}, but got {' and '.join(map('{}={!r}'.format, names, values))}"

        return Requirement(names, lambda *values: test(*values, *limits), complaint, **fields)

    if relation in _EXACT_RELATIONS:
        return requirement(_EXACT_RELATIONS[relation], text)
    in_float64 = requirement(_FLOAT64_RELATIONS[relation], text)
    return requirement(_FLOAT32_RELATIONS[relation], f"{text} in float32", in_float64=in_float64)


def _position(name: str, ignored: str) -> Requirement:
    """The argument is a position in the row, or else equals `ignored`: a name, a number or nothing."""
    constant = float(ignored) if ignored and _is_number(ignored) else None
    names = (name, ignored) if ignored and constant is None else (name,)

    def holds(index: Any, other: Any = constant, *, length: Any = 0) -> Any:
        is_inside = (index >= 0) & (index < length)
        return is_inside if other is None else is_inside | (index == other)

    def complaint(index: float, other: Any = constant, *, length: Any = 0) -> str:
        also = "" if other is None else f", and is not the ignored value {other:.0f}"
        return f"{name} holds {index:.0f}, which is out of range for a row of {length} entries{also}"

    return Requirement(names, holds, complaint, kind="position", ignored=constant)


def parse_requirement(text: str) -> Requirement:
    """Read one such as "alpha != 0", "low <= high", "labels in row" or "labels in row or -100"."""
    name, is_position, rest = text.partition(" in row")
    return _position(name, rest.removeprefix(" or ")) if is_position else _relation(text)


def checks_of(
    function: str, requirements: Iterable[Requirement], inputs: Sequence[str], defaults: Mapping[str, float]
) -> tuple[Check, ...]:
    """The requirements that bear on these inputs. Any other name in one has its default."""

    def check(requirement: Requirement) -> Check:
        names = requirement.names
        given = [name for name in names if name in inputs]

        def with_defaults(values: Sequence[Any]) -> list[Any]:
            known = {**defaults, **dict(zip(given, values, strict=True))}
            return [known[name] for name in names]

        def holds(*values: Any, **length: Any) -> Any:
            return requirement.holds(*with_defaults(values), **length)

        def complaint(*values: float, **length: Any) -> str:
            return f"{function}: {requirement.complaint(*with_defaults(values), **length)}"

        has_default_ignored = requirement.kind == "position" and len(names) > 1 and names[1] not in given
        return Check(
            tuple(map(inputs.index, given)),
            requirement.holds if len(given) == len(names) else holds,
            complaint,
            requirement.spares_arrays,
            requirement.kind,
            requirement.in_float64 and check(requirement.in_float64),
            defaults[names[1]] if has_default_ignored else requirement.ignored,
        )

    known = {*inputs, *defaults}
    return tuple(check(each) for each in requirements if set(each.names) <= known and set(each.names) & set(inputs))
