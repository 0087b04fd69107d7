"""Convert between the formats in memory and the type that a kernel works in, in registers."""

from typing import Literal, NamedTuple

from nonlin.targets.emitter import NUMBER
from nonlin.targets.llvm.vectors import Vectors

SWAPPED = ">"  # a prefix for the other byte order

_FLOATS = {"float32": "float", "float64": "double", NUMBER: "double"}
_INTEGER_SIZES = {f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)}
_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, NUMBER: 8, "bool": 1, **_INTEGER_SIZES}


class Rounding(NamedTuple):
    """The parts of rounding to bfloat16, which is done in integers, that a value needs."""

    ties: Literal["even", "away", "exact"]
    any_nan: bool  # false if no NaN can have low bits set, as after bfloat16 inputs


def item_size(format: str) -> int:
    return _SIZES[format.removeprefix(SWAPPED)]


def raw_type(format: str) -> str:
    """The LLVM type in which an element is loaded and stored."""
    return _FLOATS.get(format, f"i{8 * item_size(format)}")


def _swap_bytes(vectors: Vectors, value: str, format: str) -> str:
    kind = vectors.of(raw_type(format))
    return vectors.function.intrinsic(f"bswap.{vectors.suffix(raw_type(format))}", kind, (kind, value))


def _resize(vectors: Vectors, value: str, source: str) -> str:
    return vectors.cast("fpext" if source == "float" else "fptrunc", value, source, vectors.element)


def is_true(vectors: Vectors, raw: str, format: str) -> str:
    return vectors.emit(f"icmp ne {vectors.of(raw_type(format))} {raw}, zeroinitializer")


def decode(vectors: Vectors, raw: str, format: str) -> str:
    if format.startswith(SWAPPED):
        native = format.removeprefix(SWAPPED)
        swapped = vectors.cast("bitcast", _swap_bytes(vectors, raw, format), raw_type(format), raw_type(native))
        return decode(vectors, swapped, native)
    if format in _FLOATS:
        return _resize(vectors, raw, _FLOATS[format])
    if format == "bool":
        return vectors.select(is_true(vectors, raw, format), vectors.constant(1), vectors.constant(0))
    if format in _INTEGER_SIZES:
        return vectors.cast("uitofp" if format[0] == "u" else "sitofp", raw, raw_type(format), vectors.element)
    if format == "float16" and vectors.isa.converts_float16:
        return vectors.cast("fpext", vectors.cast("bitcast", raw, "i16", "half"), "half", vectors.element)
    wide = vectors.cast("zext", raw, "i16", "i32")
    pattern = vectors.integer_steps(wide, "i32", ("<<", 16)) if format == "bfloat16" else _from_float16(vectors, wide)
    return _resize(vectors, vectors.cast("bitcast", pattern, "i32", "float"), "float")


def encode(vectors: Vectors, value: str, format: str, rounding: Rounding) -> str:
    if format.startswith(SWAPPED):
        native = format.removeprefix(SWAPPED)
        raw = vectors.cast("bitcast", encode(vectors, value, native, rounding), raw_type(native), raw_type(format))
        return _swap_bytes(vectors, raw, format)
    if format in _FLOATS:
        return vectors.cast("fpext" if format == "float64" else "fptrunc", value, vectors.element, _FLOATS[format])
    if format == "int64":  # an index, which the graph holds as a finite whole number
        return vectors.cast("fptosi", value, vectors.element, "i64")
    if format == "float16" and vectors.isa.converts_float16:
        return vectors.cast("bitcast", vectors.cast("fptrunc", value, "float", "half"), "half", "i16")
    if format == "float16":
        return vectors.cast("trunc", _to_float16(vectors, value), "i32", "i16")
    rounded = vectors.integer_steps(_round_to_bfloat16(vectors, value, rounding), "i32", (">>", 16))
    return vectors.cast("trunc", rounded, "i32", "i16")


def _round_to_bfloat16(vectors: Vectors, value: str, rounding: Rounding) -> str:
    """Integers whose upper halves are the result. x86's own instruction would flush subnormals."""
    if rounding.any_nan:  # the carry could turn a NaN into an infinity or a zero
        value = vectors.select(vectors.apply("ne", value, value), vectors.constant(float("nan")), value)
    pattern = vectors.cast("bitcast", value, "float", "i32")
    if rounding.ties == "even":
        return vectors.integer_steps(pattern, "i32", (">>", 16), ("&", 1), ("+", 0x7FFF), ("+", pattern))
    return pattern if rounding.ties == "exact" else vectors.integer_steps(pattern, "i32", ("+", 0x8000))


def decode_pairs(vectors: Vectors, words: str) -> list[str]:
    """The even and the odd bfloat16 elements of a vector of 32-bit words. No element changes lane."""
    halves = (vectors.integer_steps(words, "i32", step) for step in (("<<", 16), ("&", 0xFFFF0000)))
    return [vectors.cast("bitcast", half, "i32", "float") for half in halves]


def encode_pairs(vectors: Vectors, even: str, odd: str, rounding: Rounding) -> str:
    low = vectors.integer_steps(_round_to_bfloat16(vectors, even, rounding), "i32", (">>", 16))
    return vectors.integer_steps(_round_to_bfloat16(vectors, odd, rounding), "i32", ("&", 0xFFFF0000), ("|", low))


def _above(vectors: Vectors, pattern: str, limit: int) -> str:
    return vectors.emit(f"icmp sgt {vectors.of('i32')} {pattern}, splat (i32 {limit})")


def _from_float16(vectors: Vectors, wide: str) -> str:
    """The float32 bit pattern of a float16, for a processor with no instruction for it."""
    size = vectors.integer_steps(wide, "i32", ("&", 0x7FFF))
    normal = vectors.integer_steps(size, "i32", ("<<", 13), ("+", 112 << 23))
    special = vectors.integer_steps(normal, "i32", ("|", 0x7F800000))
    count = vectors.cast("sitofp", size, "i32", "float")
    tiny = vectors.emit(f"fmul {vectors.of('float')} {count}, splat (float 0x3E70000000000000)")  # 2⁻²⁴
    finite = vectors.select(_above(vectors, size, 0x3FF), normal, vectors.cast("bitcast", tiny, "float", "i32"), "i32")
    unsigned = vectors.select(_above(vectors, size, 0x7BFF), special, finite, "i32")
    return vectors.integer_steps(wide, "i32", ("&", 0x8000), ("<<", 16), ("|", unsigned))


def _to_float16(vectors: Vectors, value: str) -> str:
    size = vectors.apply("min", vectors.apply("abs", value), vectors.constant(65536))
    pattern = vectors.cast("bitcast", size, "float", "i32")
    normal = vectors.integer_steps(
        pattern, "i32", (">>", 13), ("&", 1), ("+", 0xFFF - (112 << 23)), ("+", pattern), (">>", 13)
    )
    aligned = vectors.apply("add", size, vectors.constant(0.5))  # its last bit is worth the smallest float16
    tiny = vectors.integer_steps(vectors.cast("bitcast", aligned, "float", "i32"), "i32", ("&", 0xFFFF))
    unsigned = vectors.select(vectors.apply("lt", size, vectors.constant(2.0**-14)), tiny, normal, "i32")
    unsigned = vectors.select(vectors.apply("ne", value, value), "splat (i32 32256)", unsigned, "i32")  # a quiet NaN
    signed = vectors.cast("bitcast", value, "float", "i32")
    return vectors.integer_steps(signed, "i32", (">>", 16), ("&", 0x8000), ("|", unsigned))
