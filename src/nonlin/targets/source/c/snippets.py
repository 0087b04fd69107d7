"""The fixed parts of a C header."""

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
/* test ? a : b, with no branch for the compiler to move arithmetic into. */
$INLINE $real $where(int test, $real a, $real b) {
    const $uint bit = test != 0, mask = 0 - bit;
    return $from_bits(($to_bits(a) & mask) | ($to_bits(b) & ~mask));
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
    "abs": "$INLINE $real $abs($real x) { return $from_bits($to_bits(x) & ~$sign_bit); }",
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
    "to_real": """
$INLINE $real $to_real(size_t count) {
#ifdef __cplusplus
    return static_cast<$real>(count);
#else
    return ($real)count;
#endif
}
""",
    "LANES": """
/* A row is reduced in this many independent lanes, so that its loops vectorise. */
#define $LANES 32
""",
    "lane_count": """
/* How many lanes have work when this many entries remain. */
$INLINE size_t $lane_count(size_t remaining) { return remaining < $LANES ? remaining : $LANES; }
""",
    "fill_lanes": """
$INLINE void $fill_lanes($real *lanes, $real value) {
    for (size_t lane = 0; lane < $LANES; lane++) lanes[lane] = value;
}
""",
    "max_of_lanes": """
$INLINE $real $max_of_lanes($real *lanes) {
    for (size_t half = $LANES / 2; half > 0; half /= 2)
        for (size_t lane = 0; lane < half; lane++) lanes[lane] = $max(lanes[lane], lanes[half + lane]);
    return lanes[0];
}
""",
    "lane_sums": """
/* Kahan's summation in each lane, whose error does not grow with the length of the row. */
typedef struct {
    $real sum[$LANES], excess[$LANES];
} $lane_sums;
""",
    "add_to_lane": """
$INLINE void $add_to_lane($lane_sums *lanes, size_t lane, $real term) {
    $IN_ORDER
    const $real before = lanes->sum[lane], corrected = term - lanes->excess[lane];
    const $real after = before + corrected;
    const $real excess = (after - before) - corrected;
    lanes->excess[lane] = $where($abs(excess) < $INFINITY, excess, 0); /* an infinite sum stays so */
    lanes->sum[lane] = after;
}
""",
    "clear_lanes": """
$INLINE void $clear_lanes($lane_sums *lanes) {
    $fill_lanes(lanes->sum, 0);
    $fill_lanes(lanes->excess, 0);
}
""",
    "sum_of_lanes": """
$INLINE $real $sum_of_lanes($lane_sums *lanes) {
    $IN_ORDER
    for (size_t half = $LANES / 2; half > 0; half /= 2)
        for (size_t lane = 0; lane < half; lane++) lanes->sum[lane] += lanes->sum[half + lane];
    return lanes->sum[0];
}
""",
}
