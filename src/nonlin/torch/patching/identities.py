"""Prove that traced arithmetic spells out a built-in, which is faster and does not cancel in the tails.

Both are multiplied out into a polynomial in x and in calls of functions. They are the same function if the polynomials
have the same terms, with coefficients that are equal but for their rounding. No value of either is ever sampled.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, reduce
from operator import mul
from typing import Any

import torch

from nonlin.api.base import Activation
from nonlin.catalogue import saturating, smooth
from nonlin.torch.patching.terms import Term

_FUNCTIONS = ("erf", "exp", "log", "log1p", "sigmoid", "softplus", "sqrt", "tanh")
_MAX_TERMS = 8


class _NoNormalForm(Exception):
    pass


class _Polynomial:
    """A sum of terms. Each is a sorted tuple of factors with a coefficient, and a factor is (function, argument)."""

    def __init__(self, terms: list[tuple[tuple[Any, ...], float]]) -> None:
        # Like terms are never merged: code such as (x + 1e8) - 1e8 means to round.
        if len(dict(terms)) < len(terms) or len(terms) > _MAX_TERMS:
            raise _NoNormalForm
        self.terms = tuple(sorted(terms))

    def __add__(self, other: Any) -> _Polynomial:
        return _Polynomial([*self.terms, *_polynomial(other).terms])

    def __mul__(self, other: Any) -> _Polynomial:
        others = _polynomial(other).terms
        return _Polynomial([(tuple(sorted(f + g)), a * b) for f, a in self.terms for g, b in others])

    __radd__, __rmul__ = __add__, __mul__


def _polynomial(value: Any) -> _Polynomial:
    return value if isinstance(value, _Polynomial) else _Polynomial([((), float(value))])


def _call(function: str, argument: Any) -> _Polynomial:
    return _Polynomial([(((function, _polynomial(argument).terms),), 1.0)])


_X = _call("x", 0)


def _expanded(term: Any, known: dict[Term, _Polynomial]) -> _Polynomial:
    if type(term) is not Term:
        return _polynomial(term)
    if term not in known:
        known[term] = _expanded_step(term, lambda operand: _expanded(operand, known))
    return known[term]


def _expanded_step(term: Term, expand: Callable[[Any], _Polynomial]) -> _Polynomial:
    if term.options:
        raise _NoNormalForm
    match term.op, *term.args:
        case "to", x, _:
            return expand(x)
        case "neg", x:
            return -1 * expand(x)
        case "add", x, y:
            return expand(x) + expand(y)
        case ("sub", x, y) | ("rsub", y, x):
            return expand(x) + -1 * expand(y)
        case "mul", x, y:
            return expand(x) * expand(y)
        case "div", x, int() | float() as divisor if divisor:
            return expand(x) * (1 / divisor)
        case "div", x, y:
            return expand(x) * _call("reciprocal", expand(y))
        case "pow", x, 2 | 3 as power:
            return reduce(mul, [expand(x)] * int(power))
        case "square", x:
            return expand(x) * expand(x)
        case function, x if function in _FUNCTIONS:
            return _call(function, expand(x))
    raise _NoNormalForm


@cache
def _spellings(*, is_float64: bool) -> list[tuple[Activation, _Polynomial]]:
    x = _X

    def normal_cdf(z: _Polynomial) -> _Polynomial:
        return 0.5 * (1 + _call("erf", z * math.sqrt(0.5)))

    def sigmoids(z: _Polynomial) -> list[_Polynomial]:
        return [_call("sigmoid", z), _call("reciprocal", 1 + _call("exp", -1 * z)), 0.5 * (1 + _call("tanh", 0.5 * z))]

    # PyTorch's softplus is x above 20. Under a square root, float64 can tell that from the true one.
    softpluses = [_call("log1p", _call("exp", x)), _call("log", 1 + _call("exp", x)), _call("softplus", x)]
    laplace = saturating.laplace.definition.defaults
    spellings = {
        smooth.gelu: [x * normal_cdf(x)],
        smooth.gelu_tanh: [x * gate for gate in sigmoids(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))],
        smooth.silu: [x * gate for gate in sigmoids(x)],
        smooth.quick_gelu: [x * gate for gate in sigmoids(smooth.QUICK_GELU_BETA * x)],
        smooth.mish: [x * _call("tanh", softplus) for softplus in softpluses],
        smooth.sqrt_softplus: [_call("sqrt", softplus) for softplus in (softpluses[:2] if is_float64 else softpluses)],
        saturating.laplace: [normal_cdf((x + -laplace["mu"]) * (1 / laplace["sigma"]))],
    }
    return [(built_in, form) for built_in, forms in spellings.items() for form in forms]


def _agree(a: Any, b: Any, tolerance: float) -> bool:
    """Whether two nested tuples are equal, but for a relative difference in their floats."""
    if isinstance(a, tuple):
        return len(a) == len(b) and all(_agree(x, y, tolerance) for x, y in zip(a, b, strict=True))
    return math.isclose(a, b, rel_tol=tolerance) if isinstance(a, float) else bool(a == b)


def spelled_out_built_in(result: Term, source: Term) -> Activation | None:
    """Return the built-in that `result` provably is, as a function of `source`, or None."""
    try:
        found = _expanded(result, {source: _X})
    except _NoNormalForm:
        return None
    # Multiplying out rounds a few times in float64. In narrower types, a constant is rounded to float32 anyway.
    is_float64 = source.dtype is torch.float64
    tolerance = 2.0**-50 if is_float64 else 2.0**-24
    for built_in, spelling in _spellings(is_float64=is_float64):
        if _agree(found.terms, spelling.terms, tolerance):
            return built_in
    return None
