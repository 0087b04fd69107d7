"""log, log2, log1p and softplus.

With s = f / (2 + f), log(1 + f) = 2·atanh(s) = f − s·(f − s²·P(s²)) for f in [−0.5, 1]. The rounding errors of s fall
on the small second term, so the result is within 1.5 ULP.
"""

import math
import struct

from nonlin.graph.node import Node, Operand, number
from nonlin.graph.ops import at_least, bits, copysign, fma, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.arithmetic import fitted_coefficients, linear_near_zero, polynomial, without_subnormals
from nonlin.primitives.exponential import LN2, decay, ln2_parts
from nonlin.primitives.logistic import logistic

_ROOT_HALF = math.sqrt(0.5)


@Primitive
def bounded_log1p(machine: Machine, f: Node) -> Node:
    """log(1 + f) for f in [-0.5, 1]."""

    def series(f: Node) -> Node:
        s = (f / (2 + f)).named("s")
        square = (s * s).named("square")
        return fma(s, fma(square, polynomial(square, fitted_coefficients(machine, "log")), -f), f)

    return without_subnormals(machine, series, f)


def _pattern(machine: Machine, value: float) -> int:
    return int.from_bytes(struct.pack(">f" if machine.precision.width == 32 else ">d", value))


def _reduced(machine: Machine, x: Node, offset: Operand = 0, least: float = _ROOT_HALF) -> tuple[Node, Node]:
    """Return n − offset and f, where a normal x is 2ⁿ·(1 + f), and 1 + f lies between `least` and twice that."""
    fraction, bias = machine.precision.fraction_bits, machine.precision.exponent_bias
    start = _pattern(machine, least)
    centre = ("+", _pattern(machine, 1) - start)
    m = bits(x, centre, ("&", (1 << fraction) - 1), ("+", start)).named("m")
    field = bits(x, centre, (">>", fraction), ("|", _pattern(machine, 2.0**fraction))).named("field")
    return (field - (number(offset) + (2.0**fraction + bias))).named("n"), m - 1


def exponent_and_fraction(machine: Machine, x: Node, least: float = _ROOT_HALF) -> tuple[Node, Node]:
    """Return n and f, where a positive x, even a subnormal, is 2ⁿ·(1 + f), and 1 + f is at least `least`."""
    fraction, is_subnormal = machine.precision.fraction_bits, x < 2.0 ** (1 - machine.precision.exponent_bias)
    normal = where(is_subnormal, x * 2.0**fraction, x).named("normal")
    return _reduced(machine, normal, where(is_subnormal, fraction, 0), least)


def _combined_log(machine: Machine, n: Node, f: Node) -> Node:
    """n·ln 2 + log(1 + f)."""
    high, low = ln2_parts(machine)
    return fma(n, high, fma(n, low, bounded_log1p(f))).named("result")


def _with_special_values(machine: Machine, x: Node, result: Node) -> Node:
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x <= machine.precision.largest), result, special)


@Primitive
def log(machine: Machine, x: Node) -> Node:
    """log(x)."""
    return _with_special_values(machine, x, _combined_log(machine, *exponent_and_fraction(machine, x)))


@Primitive
def log2(machine: Machine, x: Node) -> Node:
    """log2(x)."""
    n, f = exponent_and_fraction(machine, x)
    return _with_special_values(machine, x, fma(bounded_log1p(f), 1 / LN2, n))


@Primitive
def log_either(machine: Machine, excess: Node, x: Node) -> Node:
    """log(1 + excess) if excess is in (-0.5, 1]. Otherwise log(x)."""
    near, (n, f) = (excess > -0.5) & (excess <= 1), exponent_and_fraction(machine, x)
    result = _combined_log(machine, where(near, 0, n), where(near, excess, f))
    return _with_special_values(machine, where(near, 1, x), result)


@Primitive
def positive_log(machine: Machine, excess: Node, x: Node) -> Node:
    """log(x) for a normal x up to 2, given also as 1 + excess. It has none of the tests for special values."""
    is_far, (n, f) = excess <= -0.5, _reduced(machine, x)
    return _combined_log(machine, where(is_far, n, 0), where(is_far, f, excess))


@Primitive
def log1p_of_sum(machine: Machine, x: Node) -> Node:
    """log(1 + x) for a finite x >= 0. The second term puts back what 1 + x lost."""
    if machine.reorders:
        return log1p(x)
    u = (1 + x).named("u")
    return _combined_log(machine, *_reduced(machine, u)) + (x - (u - 1)) / u


@Primitive
def log1p(machine: Machine, x: Node) -> Node:
    """log(1 + x)."""
    return copysign(log_either(x, 1 + x), x)


@Primitive
def log1p_exp(machine: Machine, x: Node) -> Node:
    """log(1 + exp(x)), as max(x, 0) + log1p(exp(-|x|))."""
    return at_least(x, 0) + bounded_log1p(decay(-abs(x)))


log.slopes(lambda x: 1 / x)
positive_log.slopes(lambda excess, x: (0, 1 / x))
log2.slopes(lambda x: (1 / LN2) / x)
log1p.slopes(lambda x: 1 / (1 + x))
log1p_exp.slopes(logistic)
log1p_exp.unfolded = lambda x: where(x < -50, decay(x), log1p_exp(x))
log_either.unfolded = lambda excess, x: where(abs(excess) < 2.0**-60, excess, log_either(excess, x))
linear_near_zero(log1p)
linear_near_zero(bounded_log1p)
