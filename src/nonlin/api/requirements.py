"""Refuse meaningless parameters. Values on a device or in a tracer go unchecked, since reading them would stall it."""

import operator
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from nonlin.api.definition import Definition
from nonlin.graph.primitive import SINGLE

_RELATIONS = {"!=": operator.ne, ">": operator.gt, ">=": operator.ge, "<=": operator.le}
_NUMBERS = (float, int, np.floating, np.integer)
_LARGEST, _SMALLEST = SINGLE.largest, 2.0**-126


@lru_cache(maxsize=64)
def _is_boolean(dtype: Any) -> bool:
    return str(dtype).endswith("bool")


def _readable(value: Any) -> Any:
    """A number or an ndarray, or None."""
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, np.ndarray | list | tuple):
        return np.asarray(value)
    if type(value).__name__ in ("Tensor", "Parameter") and getattr(value, "is_cpu", False):
        try:
            return np.asarray(value.detach().double().tolist())
        except RuntimeError:  # under a transform it has no values
            return None
    return None


def _check_value(definition: Definition, name: str, value: Any) -> None:
    if isinstance(value, _NUMBERS):
        if not abs(size := float(value)) <= _LARGEST:
            if size != size:
                raise ValueError(f"{definition.name}: {name} is NaN")
            if definition.ulp is not None and name not in definition.unbounded:
                raise ValueError(f"{definition.name}: {name} must be finite in float32, but it is {value!r}")
    elif isinstance(value, str | bytes | complex) or value is None:
        raise TypeError(f"{definition.name}, argument {name}: expected real numbers, not {value!r}")
    elif name == "bias" and definition.program.spans_rows and _is_boolean(getattr(value, "dtype", None)):
        raise TypeError(f"{definition.name} adds bias to the logits, so it cannot be boolean: pass a mask as where")


def check_parameters(definition: Definition, given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        _check_value(definition, name, value)
    for requirement in definition.requires:
        left, relation, right = requirement.split()
        a, b = (_readable(given.get(side, definition.defaults.get(side, 0))) for side in (left, right))
        if a is None or b is None:
            continue
        holds = _RELATIONS[relation](a, b)
        if relation in ("!=", ">"):  # a divisor must not vanish in float32
            holds &= abs(a - b) >= _SMALLEST
        if holds is not True and not np.all(holds):
            values = " and ".join(f"{name}={value}" for name, value in ((left, a), (right, b)) if name != "0")
            raise ValueError(f"{definition.name} needs {requirement} in float32, but got {values}")
