"""The power function, within 1 ULP, and so exact whenever the true result is a float.

|x|ᵖ is 2^(p·log₂|x|). The exponential multiplies the error of its argument by up to 700, so the logarithm and the
product are each held in two floats.

With |x| = 2ⁿ·c·m, where c is 1 or 3/4, and s = (m − 1) / (m + 1), log₂ m = 2 / (3·ln 2)·s·(3 + s² + 3s⁴/5 + ...).
Since |s| < 0.102, only the first two terms need both floats.
"""

import math
from typing import NamedTuple

from nonlin.graph.exponents import round_product, times_power
from nonlin.graph.node import Node, const
from nonlin.graph.ops import bits, clip, copysign, fma, sqrt, times, twin, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.arithmetic import polynomial, split_constant
from nonlin.primitives.coefficients import LN2_TAIL, LOG2_SERIES_FACTOR, LOG2_THREE_QUARTERS
from nonlin.primitives.exponential import LN2
from nonlin.primitives.logarithm import exponent_and_fraction, log
from nonlin.primitives.rounding import rint

_LARGEST_UNROLLED = 64
_LOG10_OF_TWO = 0.3010299956639812, -2.8037281277851704e-18  # and what float64 loses of it
_CENTRE_BOUNDARY = math.sqrt(0.75)  # a mantissa below this is nearer to 3/4 than to 1
_SERIES_TERMS = {32: (3, 7), 64: (8, 13)}  # by width: of the logarithm after s², and of the exponential after t


class _Pair(NamedTuple):
    """The number high + low. `high` is a result of `_head`, so that `_product` is exact."""

    high: Node
    low: Node


def _head_bits(machine: Machine) -> int:
    digits = machine.precision.fraction_bits + 1
    return digits if machine.fused else digits // 2


def _head(machine: Machine, x: Node) -> Node:
    """`x` itself with FMA. Without FMA, `x` rounded to half its digits, so that the product of two heads is exact.

    Those machines have compilers that may fuse or reorder arithmetic, and neither can see through a change of bits.
    """
    dropped = machine.precision.fraction_bits + 1 - _head_bits(machine)
    if not dropped:
        return x
    return bits(x, ("+", 1 << (dropped - 1)), ("&", (1 << machine.precision.width) - (1 << dropped))).named("head")


def _disguised(machine: Machine, head: Node) -> Node:
    """The same head, which a compiler that reorders cannot factor out of a sum of exact products, as Mesa would."""
    return _head(machine, head) if machine.reorders else head


def _constant(machine: Machine, value: float, tail: float) -> _Pair:
    unit = 2.0 ** (math.frexp(value)[1] - _head_bits(machine))
    high = round(value / unit) * unit
    return _Pair(const(high), const((value - high) + tail))


def _pair(machine: Machine, x: Node) -> _Pair:
    high = _head(machine, x)
    return _Pair(high, const(0) if high is x else x - high)


def _plus_product(a: Node, b: Node, c: Node) -> Node:
    """a·b + c, without the work for a term that is the constant zero."""
    if a.equals(0) or b.equals(0):
        return c
    return a * b if c.equals(0) else fma(a, b, c)


def _product(machine: Machine, a: _Pair, b: _Pair) -> tuple[Node, Node]:
    """a·b as a large part and a small one."""
    large = a.high * b.high
    small = fma(a.high, b.high, -large) if machine.fused else _plus_product(a.low, b.low, const(0))
    return large, _plus_product(a.high, b.low, _plus_product(a.low, b.high, small))


def _normalised(machine: Machine, large: Node, small: Node) -> _Pair:
    high = _head(machine, large + small)
    return _Pair(high, small - (high - large))


def _multiply(machine: Machine, a: _Pair, b: _Pair) -> _Pair:
    large, small = _product(machine, a, b)
    return _Pair(large, small) if machine.fused else _normalised(machine, large, small)


def _sum(machine: Machine, first: Node, second: Node, small: Node) -> _Pair:
    """first + second + small, where `first` is a head, and is zero or the largest."""
    high = _head(machine, (first + second) + small)
    return _Pair(high, ((first - high) + second) + small)


def _log2(machine: Machine, x: Node) -> _Pair:
    """For a finite x above zero."""
    n, fraction = exponent_and_fraction(machine, x, least=_CENTRE_BOUNDARY * math.sqrt(0.5))
    is_low = fraction < _CENTRE_BOUNDARY - 1
    offset, twice_centre = where(is_low, fraction + 0.25, fraction).named("offset"), where(is_low, 1.5, 2)

    # s = offset / (2c + offset). The remainder of that division gives its low part.
    reciprocal = (1 / (twice_centre + offset)).named("reciprocal")
    quotient, offset_parts = _head(machine, offset * reciprocal), _pair(machine, offset)
    remainder = fma(-_disguised(machine, quotient), offset_parts.high, fma(-quotient, twice_centre, offset))
    remainder = _plus_product(-_disguised(machine, _disguised(machine, quotient)), offset_parts.low, remainder)
    s = _Pair(quotient, (remainder * reciprocal).named("s_low"))

    square, square_error = _product(machine, s, s)
    whole_square = (square + square_error).named("square")
    coefficients = [3 / (2 * k + 5) for k in range(_SERIES_TERMS[machine.precision.width][0])]
    tail = fma(whole_square * whole_square, polynomial(whole_square, coefficients), square_error)
    series = _multiply(machine, s, _sum(machine, const(3), square, tail))
    large, small = _product(machine, series, _constant(machine, *LOG2_SERIES_FACTOR))

    centre_high, centre_low = split_constant(machine, *LOG2_THREE_QUARTERS, spare_bits=13)  # adding n to it is exact
    return _sum(machine, n + where(is_low, centre_high, 0), large, small + where(is_low, centre_low, 0))


def _exp2(machine: Machine, large: Node, small: Node) -> Node:
    """2^(large + small), as 2ⁿ·(1 + t + t²·P(t)). Only the last addition rounds by as much as half an ULP."""
    reach = 1.5 * machine.precision.exponent_bias  # beyond this the result is zero or infinite
    large, small = clip(large, -reach, reach).named("clipped"), clip(small, -0.25, 0.25)
    n, _ = round_product(machine, large + small, 1)
    reduced = _normalised(machine, large - n, small)
    t, t_error = _multiply(machine, reduced, _constant(machine, LN2, LN2_TAIL))
    whole = (t + t_error).named("t")
    coefficients = [1 / math.factorial(k + 2) for k in range(_SERIES_TERMS[machine.precision.width][1])]
    curve = fma(whole * whole, polynomial(whole, coefficients), t_error)
    linear = _normalised(machine, const(1), t)
    return times_power(machine, (linear.high + (linear.low + curve)).named("series"), const(1), n)


@Primitive
def general_power(machine: Machine, base: Node, exponent: Node) -> Node:
    """base ** exponent, as 2^(exponent * log2|base|), with a sign when the exponent is an odd integer."""
    size, limit = abs(base).named("size"), 2.0 ** (machine.precision.fraction_bits + 14)
    held = clip(exponent, -limit, limit)  # such a power of any number but 1 is zero or infinite already
    ordinary = _exp2(machine, *_product(machine, _pair(machine, held), _log2(machine, size)))
    extreme = where(exponent < 0, 1 / size, where(exponent > 0, size, exponent))
    magnitude = where((size > 0) & (size < math.inf), ordinary, extreme).named("magnitude")
    is_whole, half = rint(exponent) == exponent, 0.5 * exponent
    is_odd = is_whole & (rint(half) != half)
    is_complex = (base < 0) & (base > -math.inf) & ~is_whole
    signed = where(is_complex, math.nan, where(is_odd, copysign(magnitude, base), magnitude))
    return where((exponent == 0) | (base == 1), 1, signed)


@general_power.slopes
def _power_slopes(base: Node, exponent: Node) -> tuple[Node, Node]:
    return times(exponent, general_power(base, exponent - 1)), times(general_power(base, exponent), log(base))


@Primitive
def whole_power(machine: Machine, base: Node, exponent: Node) -> Node:
    """base ** exponent for a constant whole exponent above 1, by repeated squaring in two floats."""
    result = factor = _pair(machine, base)
    for digit in f"{int(exponent.attr):b}"[1:]:
        result = _multiply(machine, result, result)
        if digit == "1":
            result = _multiply(machine, result, factor)
    total = (result.high + result.low).named("total")
    # The low part is NaN after an overflow, and loses the sign of a zero.
    return where((abs(total) > 0) & (abs(total) < math.inf), total, _multiplied_out(base, int(exponent.attr)))


whole_power.slopes(lambda base, exponent: (exponent * power(base, const(exponent.attr - 1)), 0))


@Primitive
def log10(machine: Machine, x: Node) -> Node:
    """log2(x) * log10(2), in two floats, so that a power of ten gives a whole number."""
    large, small = _product(machine, _log2(machine, x), _constant(machine, *_LOG10_OF_TWO))
    return where((x > 0) & (x < math.inf), large + small, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


log10.slopes(lambda x: math.log10(math.e) / x)


def _multiplied_out(base: Node, count: int) -> Node:
    if count == 1:
        return base
    root = _multiplied_out(base, count // 2)
    return root * root * base if count % 2 else root * root


def power(base: Node, exponent: Node) -> Node:
    """base ** exponent. The small constant powers that take two roundings at most are written out, as PyTorch does."""
    match exponent.attr if exponent.op == "const" else None:
        case 0:
            return const(1)
        case 1 | 2 | 3 | 4:
            return _multiplied_out(base, int(exponent.attr))
        case -1 | -2:
            return _multiplied_out(1 / base, -int(exponent.attr))
        case 0.5:
            return sqrt(base)
        case -0.5:
            return 1 / sqrt(base)
        case 1.5:
            return twin(base * sqrt(base), general_power(base, exponent))
        case float(count) if count.is_integer() and 0 < count <= _LARGEST_UNROLLED:
            return whole_power(base, exponent)
    return general_power(base, exponent)
