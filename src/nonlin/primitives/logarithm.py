"""log, log1p and softplus.

With s = f / (2 + f), log(1 + f) = 2·atanh(s) = f − s·(f − s²·P(s²)) for f in [−0.3, 1]. The rounding errors of s fall
on the small second term, so the result is within 1.5 ULP.
"""

import math
import struct

from nonlin.graph.node import Node, Operand, number
from nonlin.graph.ops import at_least, bits, fma, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.arithmetic import fitted, polynomial
from nonlin.primitives.exponential import decay, ln2_parts
from nonlin.primitives.logistic import logistic


@Primitive
def bounded_log1p(machine: Machine, f: Node) -> Node:
    """log(1 + f) for f in [-0.3, 1]."""
    s = (f / (2 + f)).named("s")
    square = (s * s).named("square")
    return fma(s, fma(square, polynomial(square, fitted(machine, "log")), -f), f)


def _pattern(machine: Machine, value: float) -> int:
    return int.from_bytes(struct.pack(">f" if machine.precision.width == 32 else ">d", value))


def _log_of_normal(machine: Machine, x: Node, offset: Operand = 0) -> Node:
    """log(x) − offset·ln 2, from x = 2ⁿ·m with m within a factor of √2 of 1."""
    fraction, bias = machine.precision.fraction_bits, machine.precision.exponent_bias
    root = _pattern(machine, math.sqrt(0.5))
    centre = ("+", _pattern(machine, 1) - root)
    m = bits(x, centre, ("&", (1 << fraction) - 1), ("+", root)).named("m")
    field = bits(x, centre, (">>", fraction), ("|", _pattern(machine, 2.0**fraction))).named("field")
    n = (field - (number(offset) + (2.0**fraction + bias))).named("n")
    high, low = ln2_parts(machine)
    return fma(n, high, fma(n, low, bounded_log1p(m - 1))).named("result")


@Primitive
def log(machine: Machine, x: Node) -> Node:
    """log(x)."""
    fraction, subnormal = machine.precision.fraction_bits, x < 2.0 ** (1 - machine.precision.exponent_bias)
    result = _log_of_normal(
        machine, where(subnormal, x * 2.0**fraction, x).named("normal"), where(subnormal, fraction, 0)
    )
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x <= machine.precision.largest), result, special)


@Primitive
def log1p_of_sum(machine: Machine, x: Node) -> Node:
    """log(1 + x) for a finite x >= 0. The second term puts back what 1 + x lost."""
    if machine.reorders:
        return log1p(x)
    u = (1 + x).named("u")
    return _log_of_normal(machine, u) + (x - (u - 1)) / u


@Primitive
def log1p(machine: Machine, x: Node) -> Node:
    """log(1 + x)."""
    near = (x > -0.29) & (x <= 1)
    return where(near, bounded_log1p(x), log(1 + x))


@Primitive
def log1p_exp(machine: Machine, x: Node) -> Node:
    """log(1 + exp(x)), as max(x, 0) + log1p(exp(-|x|))."""
    return at_least(x, 0) + bounded_log1p(decay(-abs(x)))


log.slopes(lambda x: 1 / x)
log1p.slopes(lambda x: 1 / (1 + x))
log1p_exp.slopes(logistic)
