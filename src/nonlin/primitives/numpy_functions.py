"""What NumPy's functions and `**` mean inside a formula. Slopes at ties are PyTorch's."""

import operator
from collections.abc import Callable
from typing import Any

from nonlin.graph.derivatives import sign
from nonlin.graph.node import NUMPY_FUNCTIONS, FormulaError, Node, Operand, condition, make, number
from nonlin.graph.ops import at_least, at_most, copysign, frozen, is_nan, sqrt, twin, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.exponential import exp, exp2, expm1
from nonlin.primitives.hyperbolic import arcsinh, arctanh, cosh, sinh
from nonlin.primitives.logarithm import log, log1p, log1p_exp, log2
from nonlin.primitives.logistic import logistic, tanh
from nonlin.primitives.normal import erf
from nonlin.primitives.power import power
from nonlin.primitives.rounding import ceil, floor, rint
from nonlin.primitives.trigonometric import arctan, cos, sin


def _or_nan(result: Node, other: Node) -> Node:
    return where(is_nan(other), other, result)


def _extreme(a: Node, b: Node, pick: Callable[[Node, Node], Node]) -> Node:
    a, b = (b, a) if a.op in ("const", "filled") else (a, b)
    # At a tie each side has half the slope, so that max(x, 0) + log1p(exp(-|x|)) has slope 1/2 at zero.
    return twin(_or_nan(pick(a, b), b), where(a == b, 0.5 * a + 0.5 * b, pick(a, b)))


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Node:
    result = number(x)
    for bound, apply in ((a_min, at_least), (min, at_least), (a_max, at_most), (max, at_most)):
        if bound is not None:
            result = _or_nan(apply(result, bound), number(bound))
    return result


def _where(test: Any, *branches: Any) -> Node:
    if len(branches) != 2:
        raise FormulaError("np.where needs both branches in a formula: write np.where(condition, a, b)")
    return where(test, *branches)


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


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Node]:
    return lambda *args: function(*map(number, args))


def _filled(value: Operand) -> Callable[..., Node]:
    return lambda like: make("filled", number(value), number(like))


_NUMERIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": operator.pos,
    "absolute": abs,
    "fabs": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "isnan": is_nan,
    "power": power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "sign": lambda x: frozen(sign(x)),
    "copysign": copysign,
    "maximum": lambda a, b: _extreme(a, b, at_least),
    "minimum": lambda a, b: _extreme(a, b, at_most),
    "floor": floor,
    "ceil": ceil,
    **{function.name: function for function in (rint, exp, exp2, expm1, log, log2, log1p, logaddexp, erf)},
    **{function.name: function for function in (sin, cos, arctan, sinh, cosh, tanh, arcsinh, arctanh)},
}

NUMPY_FUNCTIONS.update(
    {name: _on_numbers(function) for name, function in _NUMERIC.items()},
    clip=_clip,
    round=_round,
    where=_where,
    zeros_like=_filled(0),
    ones_like=_filled(1),
    logical_and=lambda a, b: condition(a) & b,
    logical_or=lambda a, b: condition(a) | b,
    logical_not=lambda a: ~condition(a),
)
