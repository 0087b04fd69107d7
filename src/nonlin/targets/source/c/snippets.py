"""The fixed parts of a C header that work on single numbers."""

from nonlin.targets.source.c.flags import DEFINED

INCLUDES = "#include <float.h>\n#include <stddef.h>\n#include <stdint.h>"

SNIPPETS = {
    **dict.fromkeys(DEFINED, ""),
    "STATIC": """
#if defined(__GNUC__)
#define $STATIC static inline __attribute__((unused))
#else
#define $STATIC static inline
#endif
""",
    "MEMCPY": """
#if defined(__GNUC__)
#define $MEMCPY __builtin_memcpy
#else
#include <string.h>
#define $MEMCPY memcpy
#endif
""",
    "to_bits": """
$INLINE $uint $to_bits($real x) {
    $uint bits;
    $MEMCPY(&bits, &x, sizeof bits);
    return bits;
}
""",
    "from_bits": """
$INLINE $real $from_bits($uint bits) {
    $real x;
    $MEMCPY(&x, &bits, sizeof x);
    return x;
}
""",
    "INFINITY": "#define $INFINITY $from_bits($infinity_bits)",
    "NAN": "#define $NAN $from_bits($nan_bits)",
    "where": """
$INLINE $real $where(int test, $real a, $real b) {
#if $VECTOR_BYTES
    /* With no branch for the compiler to move arithmetic into, it can vectorise the caller's loop. */
    const $uint bit = test != 0, all_bits = 0 - bit;
    return $from_bits(($to_bits(a) & all_bits) | ($to_bits(b) & ~all_bits));
#else
    return test ? a : b;
#endif
}
""",
    "max": """
/* The larger of the two. A NaN x stays NaN. */
$INLINE $real $max($real x, $real low) { return $where(x < low, low, x); }
""",
    "min": """
/* The smaller of the two. A NaN x stays NaN. */
$INLINE $real $min($real x, $real high) { return $where(x > high, high, x); }
""",
    "abs": """
$INLINE $real $abs($real x) {
#if defined(__GNUC__)
    return $builtin_abs(x);
#else
    return $from_bits($to_bits(x) & ~$sign_bit);
#endif
}
""",
    "copysign": """
$INLINE $real $copysign($real x, $real sign) {
    return $from_bits(($to_bits(x) & ~$sign_bit) | ($to_bits(sign) & $sign_bit));
}
""",
    "fma": """
/* a * b + c, in one instruction where there is one. The error bounds hold either way. */
$INLINE $real $fma($real a, $real b, $real c) {
    $IN_ORDER
#if defined($fast_fma) && defined(__GNUC__) && defined(__OPTIMIZE__) && !defined(__clang__)
    return $builtin_fma(a, b, c);
#else
    return a * b + c; /* clang fuses this by itself, and its builtin may call libm */
#endif
}
""",
    "sqrt": """
/* An instruction would keep a compiler from vectorising the caller's loop, so it serves only one lane. */
$INLINE $real $sqrt($real x) {
#if $VECTOR_BYTES == 0 && defined($SQRT)
    $SQRT(x);
    return x;
#else
    return $heron_sqrt(x);
#endif
}
""",
    "from_index": """
/* An index beyond 32 bits is out of any range. Narrowing it first spares a small chip a library call. */
$INLINE $real $from_index(int64_t index) {
    return ($real)(int32_t)(index < -INT32_MAX ? -INT32_MAX : index > INT32_MAX ? INT32_MAX : index);
}
""",
}
