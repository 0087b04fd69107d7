"""What parameters must satisfy. Each test is written once, for numbers, arrays and the nodes of a graph alike."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nonlin.graph.primitive import SINGLE
from nonlin.runtime.call import Check

_SMALLEST = 2.0**-126  # a divisor must not vanish in float32
_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "!=": lambda a, b: abs(a - b) >= _SMALLEST,
    ">": lambda a, b: a - b >= _SMALLEST,
    ">=": operator.ge,
    "<=": operator.le,
}


class Requirement(NamedTuple):
    names: tuple[str, ...]
    holds: Callable[..., Any]
    complaint: Callable[..., str]  # from the values that fail
    spares_arrays: bool = False


def finite_parameter(name: str, may_be_infinite: bool, spares_arrays: bool) -> Requirement:
    def complaint(value: float) -> str:
        return f"{name} is NaN" if value != value else f"{name} must be finite in float32, but it is {value!r}"

    limit = math.inf if may_be_infinite else SINGLE.largest
    return Requirement((name,), lambda value: abs(value) <= limit, complaint, spares_arrays)


def parse_requirement(text: str) -> Requirement:
    """Such as "alpha != 0" or "low <= high"."""
    left, relation, right = text.split()
    names, limit = ((left, right), ()) if right.isidentifier() else ((left,), (float(right),))

    def complaint(*values: float) -> str:
        return f"it needs {text} in float32, but got {' and '.join(map('{}={!r}'.format, names, values))}"

    return Requirement(names, lambda *values: _RELATIONS[relation](*values, *limit), complaint)


def checks_of(
    function: str, requirements: Iterable[Requirement], inputs: Sequence[str], defaults: Mapping[str, float]
) -> tuple[Check, ...]:
    """The requirements that bear on these inputs. Any other name in one has its default."""

    def check(requirement: Requirement) -> Check:
        names, holds, complaint, spares_arrays = requirement
        given = [name for name in names if name in inputs]

        def filled(values: Sequence[Any]) -> list[Any]:
            known = {**defaults, **dict(zip(given, values, strict=True))}
            return [known[name] for name in names]

        return Check(
            tuple(map(inputs.index, given)),
            holds if len(given) == len(names) else lambda *values: holds(*filled(values)),
            lambda *values: f"{function}: {complaint(*filled(values))}",
            spares_arrays,
        )

    known = {*inputs, *defaults}
    return tuple(check(each) for each in requirements if set(each.names) <= known and set(each.names) & set(inputs))
