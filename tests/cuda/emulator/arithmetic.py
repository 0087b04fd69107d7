"""PTX's number types and its arithmetic, on NumPy arrays that hold one value for each thread."""

import ctypes
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any

BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
TYPES = {
    **{f"{kind}{8 * size}": dtype for kind in "bu" for size, dtype in BITS.items()},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in BITS},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "pred": np.dtype(bool),
    "bf16": BITS[2],
    "bf16x2": BITS[4],
    "f16x2": BITS[4],
}
_NAN = np.uint32(0x7FFFFFFF).view(np.float32)  # the only NaN that float32 arithmetic gives
_fma = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", ctypes.CDLL("libm.so.6")))


def decode(bits: Array, kind: str) -> Array:
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.view(TYPES[kind])


def _round_to_odd(near: Array, error: Array) -> Array:
    """From a rounded value and its error, the value rounded to odd, which a second rounding cannot spoil."""
    bits = near.view(f"i{near.itemsize}")
    step = np.where((error > 0) != np.signbit(near), 1, -1) * ((abs(error) > 0) & (bits & 1 == 0) & np.isfinite(near))
    return (bits + step.astype(bits.dtype)).view(near.dtype)


def encode(x: Array, kind: str) -> Array:
    """Round to the nearest value of a PTX type."""
    if kind == "bf16":
        near = x.astype(np.float32)
        bits = (near if x.dtype == np.float32 else _round_to_odd(near, x - near)).view(np.uint32)
        return np.where(x != x, 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    y = x.astype(TYPES[kind])
    if kind != "f64":
        y[y != y] = _NAN
    return y


def fused(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float64:
        return np.frompyfunc(_fma, 3, 1)(a, b, c).astype(np.float64)
    product = a.astype(np.float64) * b
    total = product + c
    if (total.view(np.uint64) & 0xFFFFFFF).all():  # none can be a tie
        return total
    part = total - product
    return _round_to_odd(total, (product - (total - part)) + (c - part))


def flushed(x: Array) -> Array:
    return np.where(abs(x) < 2.0**-126, x * 0, x)


def _approximate(function: Callable[..., Array], ulps: float) -> Callable[..., Array]:
    """Off by up to `ulps` once rounded, as a fixed function of the exact result. Powers of two stay exact."""

    def approximate(*args: Array) -> Array:
        exact = function(*(x.astype(np.float64) for x in args))
        noise = (exact.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64) / 2.0**63
        fraction, exponent = np.frexp(exact)
        return np.where(abs(fraction) > 0.5, exact + np.ldexp(noise * (ulps - 0.5), exponent - 24), exact)

    return approximate


def _extreme(a: Array, b: Array, *, is_max: bool, keeps_nan: bool) -> Array:
    """Minus zero is less than zero."""
    smaller, larger = (np.minimum, np.maximum) if keeps_nan else (np.fmin, np.fmax)
    pick = larger if is_max else smaller
    return np.where(a == b, np.where(np.signbit(a) == is_max, b, a), pick(a, b))


def _quotient(a: Array, b: Array) -> Array:
    if not b.all():
        return np.where(b == 0, np.array(-1).astype(a.dtype), _quotient(a, np.where(b == 0, 1, b)))  # unspecified
    return (a - np.fmod(a, b)) // b


def _field(a: Array, start: Array, length: Array) -> Array:
    width = 8 * a.itemsize
    start, length = (start & 255).astype(np.int64), (length & 255).astype(np.int64)
    end = np.minimum(start + length, width)
    top = a << (width - end).astype(a.dtype)
    return np.where(length == 0, 0, top >> (width - end + np.minimum(start, width)).astype(a.dtype))


def _insert(a: Array, b: Array, start: Array, length: Array) -> Array:
    start, one = (start & 255).astype(a.dtype), a.dtype.type(1)
    mask = ((one << (length & 255).astype(a.dtype)) - one) << start
    return b & ~mask | (a << start) & mask


def _joined(low: Array, high: Array) -> Array:
    return high.astype(np.uint64) << 32 | low


def _permute(a: Array, b: Array, selectors: Array) -> Array:
    both, result = _joined(a, b), np.uint64(0)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = both >> 8 * (selector & 7) & 255
        result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _amount(a: Array, count: Array) -> Array:
    return np.minimum(count, 8 * a.itemsize).astype(a.dtype)


def widened(a: Array) -> Array:
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}" if a.itemsize < 8 else object)


FLOAT_OPERATIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": fused,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "neg": np.negative,
    "rcp": np.reciprocal,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "min": partial(_extreme, is_max=False, keeps_nan=False),
    "max": partial(_extreme, is_max=True, keeps_nan=False),
    "min.NaN": partial(_extreme, is_max=False, keeps_nan=True),
    "max.NaN": partial(_extreme, is_max=True, keeps_nan=True),
    "ex2.approx": _approximate(np.exp2, 2),
    "lg2.approx": _approximate(np.log2, 2),
    "tanh.approx": _approximate(np.tanh, 2**12),
    "rcp.approx": _approximate(np.reciprocal, 1),
    "div.full": _approximate(np.divide, 2),
    "div.approx": _approximate(lambda a, b: a / np.where(abs(b) > 2.0**126, b * np.inf, b), 2),
    "sqrt.approx": _approximate(np.sqrt, 1),
    "rsqrt.approx": _approximate(lambda x: 1 / np.sqrt(x), 2),
}
# With the types of the result and operands: t is the instruction's, w twice as wide, u is u32, and p a predicate.
INTEGER_OPERATIONS: dict[str, tuple[str, Callable[..., Array]]] = {
    "add": ("ttt", np.add),
    "sub": ("ttt", np.subtract),
    "mul.lo": ("ttt", np.multiply),
    "div": ("ttt", _quotient),
    "rem": ("ttt", np.fmod),
    "abs": ("tt", np.abs),
    "neg": ("tt", np.negative),
    "min": ("ttt", np.minimum),
    "max": ("ttt", np.maximum),
    "and": ("ttt", operator.and_),
    "or": ("ttt", operator.or_),
    "xor": ("ttt", operator.xor),
    "not": ("tt", np.invert),
    "bfe": ("ttuu", _field),
    "bfi": ("tttuu", _insert),
    "prmt": ("tttt", _permute),
    "popc": ("ut", np.bitwise_count),
    "mov": ("tt", lambda a: a),
    "selp": ("tttp", lambda a, b, test: np.where(test, a, b)),
    "shl": ("ttu", lambda a, count: a << _amount(a, count)),
    "shr": ("ttu", lambda a, count: a >> _amount(a, count)),
    "shf.l.wrap": ("tttu", lambda a, b, count: _joined(a, b) << (count & 31) >> 32),
    "shf.r.wrap": ("tttu", lambda a, b, count: _joined(a, b) >> (count & 31)),
    "mad.lo": ("tttt", lambda a, b, c: a * b + c),
    "mul.hi": ("ttt", lambda a, b: widened(a) * widened(b) >> 8 * a.itemsize),
    "mul.wide": ("wtt", lambda a, b: widened(a) * b),
    "mad.wide": ("wttw", lambda a, b, c: widened(a) * b + c),
}
COMPARISONS: dict[str, Callable[..., Array]] = {
    name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")
}
COMPARISONS |= {"ne": lambda a, b: (a < b) | (a > b), "nan": lambda a, b: (a != a) | (b != b)}
COMPARISONS |= {
    f"{name}u": lambda a, b, test=test: test(a, b) | (a != a) | (b != b) for name, test in COMPARISONS.items()
}
COMPARISONS |= {"num": lambda a, b: (a == a) & (b == b)}
COMPARISONS |= {alias: COMPARISONS[name] for alias, name in (("lo", "lt"), ("ls", "le"), ("hi", "gt"), ("hs", "ge"))}
ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
