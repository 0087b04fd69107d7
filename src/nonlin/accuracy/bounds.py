"""The bounds of docs/accuracy.md, as float64 formulas that compile like any other."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from nonlin.api.definition import Definition
from nonlin.graph.node import Node, Operand, number
from nonlin.graph.ops import at_least, bits, clip, is_nan, where

USER_ULP = 4  # what a user's formula is held to: the usual bound of a built-in
_DERIVATIVE_ULP = {1: 8, 2: 16}
# By the order of the derivative. Second derivatives have no promise: theirs is the bound that the tests hold them to.
_INPUT_ERRORS_ALLOWED = {0: 1, 1: 1, 2: 4}


class Format(NamedTuple):
    """The limits of a floating-point type."""

    epsilon: float
    smallest_normal: float
    largest: float

    @property
    def is_half(self) -> bool:
        return self.epsilon > 1e-4

    @property
    def smallest(self) -> float:
        return self.smallest_normal * self.epsilon

    @property
    def input_error(self) -> float:
        """The relative error in the input whose effect on the result is allowed."""
        return 2.0**-14 if self.is_half else 4 * self.epsilon


def _format(fraction_bits: int, bias: int) -> Format:
    return Format(2.0**-fraction_bits, 2.0 ** (1 - bias), math.ldexp(2 - 2.0**-fraction_bits, bias))


FORMATS = {
    "float64": _format(52, 1023),
    "float32": _format(23, 127),
    "float16": _format(10, 15),
    "bfloat16": _format(7, 127),
}


def allowed_ulps(definition: Definition, format: Format, order: int) -> float:
    if format.is_half:
        return 1
    return _DERIVATIVE_ULP[order] if order else definition.ulp or USER_ULP


def swept_ulps(definition: Definition) -> float:
    """The bound on a built-in's float32 values, at its defaults and with AVX2 or AVX-512, that the sweeps prove."""
    return (definition.ulp or USER_ULP) - 1


def allowed_input_error(definition: Definition, parameters: Mapping[str, Any], format: Format, order: int) -> float:
    """The relative error in the input that a function may make. The bound grows by its effect on the result."""
    return format.input_error * _INPUT_ERRORS_ALLOWED[order] if order or definition.rounds(parameters) else 0


def error_in_ulps(format: Format, got: Node, want: Node, slack: Operand) -> Node:
    """The error beyond `slack`, in units in the last place of `want`. A wrong NaN or a missed infinity is infinite.

    Near underflow 4,096 smallest subnormals pass in the wide types.
    """
    magnitude = clip(abs(want), format.smallest_normal, format.largest)
    binade = bits(magnitude, ("&", 0x7FF << 52))
    error = abs(clip(got, -format.largest, format.largest) - clip(want, -format.largest, format.largest))
    allowance = abs(number(slack))
    ulps = at_least(error - where(allowance < math.inf, allowance, 0), 0) / binade * (1 / format.epsilon)
    if not format.is_half:
        ulps = where(error <= 4096 * format.smallest, 0, ulps)
    is_wrong = is_nan(got) | ((abs(want) == math.inf) & (abs(got) < math.inf))
    return where(is_nan(want), where(is_nan(got), 0, math.inf), where(is_wrong, math.inf, ulps))
