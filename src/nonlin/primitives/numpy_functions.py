"""What NumPy's and SciPy's elementwise functions mean inside a formula. Slopes at ties are PyTorch's."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from nonlin.graph.derivatives import sign
from nonlin.graph.node import (
    NUMPY_FUNCTIONS,
    FormulaError,
    Node,
    binary,
    condition,
    const,
    is_integer,
    is_truth,
    make,
    number,
)
from nonlin.graph.ops import at_least, at_most, copysign, depending_on, frozen, integer, is_nan, sqrt, twin, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.exponential import exp, exp2, expm1
from nonlin.primitives.hyperbolic import arcsinh, arctanh, cosh, sinh
from nonlin.primitives.logarithm import log, log1p, log1p_exp, log2
from nonlin.primitives.logistic import logistic, tanh
from nonlin.primitives.normal import erf
from nonlin.primitives.power import log10, power
from nonlin.primitives.rounding import ceil, floor, rint
from nonlin.primitives.scaling import inverse_binade
from nonlin.primitives.trigonometric import arctan, cos, sin


def _or_nan(result: Node, other: Node) -> Node:
    return where(is_nan(other), other, result)


def _typed_like(result: Node, *choices: Any) -> Node:
    """The result of choosing among some values. It is a truth value or an integer if all of those are."""
    if all(map(is_truth, choices)):
        return condition(result)
    has_index = any(isinstance(x, Node) and is_integer(x) for x in choices)
    return integer(result) if has_index and all(map(is_integer, choices)) else result


def _shaped_like(result: Node, *args: Any) -> Node:
    """A result that has been simplified, as `x ** 0` is, still has the shape of its arguments."""
    for x in args:
        if isinstance(x, Node) and x.op != "const":
            result = depending_on(result, x)
    return result


def _power(base: Node, exponent: Node) -> Node:
    return _shaped_like(const(1), base) if exponent.equals(0) else power(base, exponent)


def _pairwise(pick: Callable[[Node, Node], Node], first: Any, second: Any, /) -> Node:
    """np.maximum or np.minimum."""
    a, b = number(first), number(second)
    a, b = (b, a) if a.op in ("const", "filled") else (a, b)
    # At a tie each side has half the slope, so that max(x, 0) + log1p(exp(-|x|)) has slope 1/2 at zero.
    result = twin(_or_nan(pick(a, b), b), where(a == b, 0.5 * a + 0.5 * b, pick(a, b)))
    return _typed_like(result, first, second)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Node:
    result, bounds = number(x), []
    for bound, apply in ((a_min, at_least), (min, at_least), (a_max, at_most), (max, at_most)):
        if bound is not None:
            result = _or_nan(apply(result, bound), number(bound))
            bounds.append(bound)
    return _typed_like(result, x, *bounds)


def _where(test: Any, /, *branches: Any) -> Node:
    if len(branches) != 2:
        raise FormulaError("np.where needs both branches in a formula: write np.where(condition, a, b)")
    result, given = where(test, *branches), (condition(test), *map(number, branches))
    is_simplified = list(map(id, result.args)) != list(map(id, given))
    return _typed_like(_shaped_like(result, test, *branches) if is_simplified else result, *branches)


def _round(a: Any, decimals: Any = 0) -> Node:
    if isinstance(decimals, Node):
        raise FormulaError("np.round takes a fixed count of decimals in a formula: write np.round(x * scale) / scale")
    x, scale = number(a), 10.0 ** abs(operator.index(decimals))
    return rint(x * scale) / scale if decimals >= 0 else rint(x / scale) * scale


def _difference(a: Node, b: Node) -> Node:
    """a − b, and zero for equal infinities."""
    return twin(where(a == b, 0, a - b), a - b)


@Primitive
def logaddexp(machine: Machine, a: Node, b: Node) -> Node:
    """log(exp(a) + exp(b))."""
    return at_least(a, b) + log1p_exp(-abs(_difference(a, b)))


logaddexp.slopes(lambda a, b: (logistic(_difference(a, b)), logistic(_difference(b, a))))


def _hypot(a: Node, b: Node) -> Node:
    """Both are first brought near 1 by a power of two, so no square leaves the range. The slope at the origin is 0."""
    unit = frozen(inverse_binade(at_least(abs(a), abs(b))))
    scaled_a, scaled_b = a * unit, b * unit
    size = sqrt(scaled_a * scaled_a + scaled_b * scaled_b) / unit
    is_infinite = (abs(a) == math.inf) | (abs(b) == math.inf)  # which wins over NaN
    return where(is_infinite, math.inf, where((a == 0) & (b == 0), 0, size))


def _xlogy(x: Node, y: Node) -> Node:
    """x·log(y), and 0 where x is 0. Wherever the logarithm is finite, it is the slope by x."""
    return where((x == 0) & ((y <= 0) | (y == math.inf)), 0, x * log(y))


def _entr(x: Node) -> Node:
    return where(x == 0, 0, where(x < 0, -math.inf, -x * log(x)))


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Node]:
    """The function with its arguments taken as numbers, so that a truth value counts as 0 or 1."""
    return lambda *args: function(*map(number, args))


def _filled(value: float) -> Callable[..., Node]:
    return lambda like: _typed_like(make("filled", number(value), number(like)), like)


def _as_node(x: Any) -> Node:
    return x if isinstance(x, Node) else number(x)


_NUMERIC: dict[str, Callable[..., Any]] = {
    "divide": operator.truediv,
    "fabs": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "isnan": is_nan,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "power": _power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "hypot": _hypot,
    "sign": lambda x: frozen(sign(x)),
    "copysign": copysign,
    "floor": floor,
    "ceil": ceil,
    "xlogy": _xlogy,
    "entr": _entr,
    **{function.name: function for function in (rint, exp, exp2, expm1, log, log2, log10, log1p, logaddexp, erf)},
    **{function.name: function for function in (sin, cos, arctan, sinh, cosh, tanh, arcsinh, arctanh)},
}

NUMPY_FUNCTIONS.update(
    {name: _on_numbers(function) for name, function in _NUMERIC.items()},
    add=partial(binary, "add"),
    subtract=partial(binary, "sub"),
    multiply=partial(binary, "mul"),
    bitwise_and=partial(binary, "and"),
    bitwise_or=partial(binary, "or"),
    invert=lambda x: ~_as_node(x),
    negative=lambda x: -_as_node(x),
    positive=_as_node,
    absolute=lambda x: abs(_as_node(x)),
    maximum=partial(_pairwise, at_least),
    minimum=partial(_pairwise, at_most),
    clip=_clip,
    round=_round,
    where=_where,
    zeros_like=_filled(0),
    ones_like=_filled(1),
    logical_and=lambda a, b: condition(a) & condition(b),
    logical_or=lambda a, b: condition(a) | condition(b),
    logical_not=lambda a: ~condition(a),
)
