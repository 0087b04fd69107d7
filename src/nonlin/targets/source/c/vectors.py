"""The fixed parts of a C header that work on vectors.

A vector is a `vector_size` type under gcc and clang, on processors with a vector unit. Anywhere else it is one plain
number, so the same loops and recipes serve both. The builtins are spelled out, since the headers of intrinsics are slow
to compile and need a hosted library.
"""

from nonlin.graph.primitive import Precision

_SPELLINGS = {
    "int": ("int", "long long"),
    "bytes": ("4", "8"),
    "int_letter": ("d", "q"),
    "lane_bits": ("uint16_t", "uint8_t"),
    "letter": ("s", "d"),
    "neon": ("4s", "2d"),
    "neon_mode": ("v4sf", "v2df"),
    "wasm": ("f32x4", "f64x2"),
    "vfp_sqrt": ('"vsqrt.f32 %0, %0" : "+t"', '"vsqrt.f64 %P0, %P0" : "+w"'),
}

VECTOR_SNIPPETS = {
    "VECTOR_BYTES": """
/* The width of the vectors, or 0 for one lane. Define $ONE_LANE to do without them. */
#if defined($ONE_LANE) || defined(__INTEL_COMPILER) || defined(__NVCOMPILER) || defined(__CUDACC__)
#  define $VECTOR_BYTES 0
#elif !(defined(__clang__) && __clang_major__ >= 9) && !(defined(__GNUC__) && __GNUC__ >= 7)
#  define $VECTOR_BYTES 0
#elif defined(__AVX512DQ__)
#  define $VECTOR_BYTES 64
#  define $AVX512(operation) __builtin_ia32_##operation##p${letter}512_mask
#elif defined(__AVX2__)
#  define $VECTOR_BYTES 32
#  define $X86(operation) __builtin_ia32_##operation##p${letter}256
#elif defined(__SSE2__)
#  define $VECTOR_BYTES 16
#  define $X86(operation) __builtin_ia32_##operation##p$letter
#elif (defined(__aarch64__) && defined(__ARM_NEON)) || defined(__wasm_simd128__)
#  define $VECTOR_BYTES 16
#else
#  define $VECTOR_BYTES 0
#endif
""",
    **dict.fromkeys(("ONE_LANE", "PAIR", "FOUR", "X86", "AVX512", "mask", "vector_bits", "LANES"), ""),
    "vector": """
#if $VECTOR_BYTES
#  define $LANES ($VECTOR_BYTES / $bytes)
typedef $real $vector __attribute__((vector_size($VECTOR_BYTES)));
typedef $int $mask __attribute__((vector_size($VECTOR_BYTES))); /* all ones in the lanes where a test holds */
typedef $uint $vector_bits __attribute__((vector_size($VECTOR_BYTES)));
#else
#  define $LANES 1
typedef $real $vector;
typedef int $mask;
typedef $uint $vector_bits;
#endif
""",
    "GATHER": """
/* The vector of x[lane index] for each lane: an index of `* 2` takes every other entry. */
#define $PAIR(x, index, lane) ($real)x[(lane) index], ($real)x[(lane + 1) index]
#define $FOUR(x, index, lane) $PAIR(x, index, lane), $PAIR(x, index, lane + 2)
#if $LANES == 16
#  define $GATHER(x, index) {$FOUR(x, index, 0), $FOUR(x, index, 4), $FOUR(x, index, 8), $FOUR(x, index, 12)}
#elif $LANES == 8
#  define $GATHER(x, index) {$FOUR(x, index, 0), $FOUR(x, index, 4)}
#elif $LANES == 4
#  define $GATHER(x, index) {$FOUR(x, index, 0)}
#elif $LANES == 2
#  define $GATHER(x, index) {$PAIR(x, index, 0)}
#endif
""",
    "EACH_VECTOR": """
/* Runs a block for each vector from start up to stop. The vector is at i, and holds `count` entries. The last, partial
 * one gets a copy of the block, so that the loop over the whole ones has no test for it. */
#if $LANES > 1
#  define $EACH_VECTOR(i, count, start, stop, ...) if (start < stop) { \\
    size_t i = start; \\
    for (size_t left = (stop - start) / $LANES; left; left--, i += $LANES) { \\
        const size_t count = $LANES; __VA_ARGS__ } \\
    if ((stop - start) % $LANES) do { const size_t count = (stop - start) % $LANES; __VA_ARGS__ } while (0); }
#else
#  define $EACH_VECTOR(i, count, start, stop, ...) \\
    for (size_t i = start; i < stop; i++) { const size_t count = 1; __VA_ARGS__ }
#endif
""",
    "to_place": """
/* The first index that is not below a place in a row. NaN gives 0. */
$INLINE size_t $to_place($real place, size_t cols) {
    if (place >= ($real)(ptrdiff_t)cols) return cols;
    const ptrdiff_t whole = place > 0 ? (ptrdiff_t)place : 0;
    return (size_t)whole + (($real)whole < place);
}
""",
    "ALWAYS_INLINE": """
/* Even when optimising for size, since a call would keep a running sum in memory. */
#if defined(__GNUC__) && defined(__OPTIMIZE_SIZE__)
#  define $ALWAYS_INLINE $INLINE __attribute__((always_inline))
#else
#  define $ALWAYS_INLINE $INLINE
#endif
""",
    "RARELY": """
#if defined(__GNUC__)
#  define $RARELY(test) __builtin_expect((test), 0)
#else
#  define $RARELY(test) (test)
#endif
""",
    "SQRT": """
/* Replaces x by its square root, if the processor has an instruction. The builtin would call libm to set errno. */
#if $VECTOR_BYTES == 64
#  define $SQRT(x) __asm__("vsqrtp$letter %0, %0" : "+v"(x))
#elif $VECTOR_BYTES && defined(__AVX__)
#  define $SQRT(x) __asm__("vsqrtp$letter %0, %0" : "+x"(x))
#elif $VECTOR_BYTES && defined(__SSE2__)
#  define $SQRT(x) __asm__("sqrtp$letter %0, %0" : "+x"(x))
#elif $VECTOR_BYTES && defined(__aarch64__)
#  define $SQRT(x) __asm__("fsqrt %0.$neon, %0.$neon" : "+w"(x))
#elif $VECTOR_BYTES
#  define $SQRT(x) (x = __builtin_wasm_sqrt_$wasm(x))
#elif defined(__GNUC__) && defined(__aarch64__) && defined(__ARM_FP)
#  define $SQRT(x) __asm__("fsqrt %${letter}0, %${letter}0" : "+w"(x))
#elif defined(__GNUC__) && defined(__arm__) && defined(__ARM_FP) && (__ARM_FP & $bytes)
#  define $SQRT(x) __asm__($vfp_sqrt(x))
#elif defined(__GNUC__) && defined(__riscv_fsqrt) && __riscv_flen >= 8 * $bytes
#  define $SQRT(x) __asm__("fsqrt.$letter %0, %0" : "+f"(x))
#endif
""",
    "splat": """
$INLINE $vector $splat($real x) {
#if $LANES > 1
    const $real one[1] = {x};
    const $vector all = $GATHER(one, * 0);
    return all;
#else
    return x;
#endif
}
""",
    "first": """
$INLINE $real $first($vector x) {
#if $LANES > 1
    return x[0];
#else
    return x;
#endif
}
""",
    "to_bits_v": """
$INLINE $vector_bits $to_bits_v($vector x) {
    $vector_bits bits;
    $MEMCPY(&bits, &x, sizeof bits);
    return bits;
}
""",
    "from_bits_v": """
$INLINE $vector $from_bits_v($vector_bits bits) {
    $vector x;
    $MEMCPY(&x, &bits, sizeof x);
    return x;
}
""",
    "not_v": "$INLINE $mask $not_v($mask test) { return test == 0; }",
    "any": """
/* Whether the test holds in any lane. */
$INLINE int $any($mask test) {
#if defined($AVX512)
    return __builtin_ia32_cvt${int_letter}2mask512(test) != 0;
#elif defined($X86)
    return $X86(movmsk)(($vector)test) != 0;
#elif $LANES > 1
    uint64_t halves[2];
    $MEMCPY(halves, &test, sizeof test);
    return (halves[0] | halves[1]) != 0;
#else
    return test;
#endif
}
""",
    "where_v": """
$INLINE $vector $where_v($mask test, $vector a, $vector b) {
#if $LANES > 1
    return ($vector)((($mask)a & test) | (($mask)b & ~test));
#else
    return test ? a : b;
#endif
}
""",
    "max_v": """
/* The larger of the two. A NaN x stays NaN. */
$INLINE $vector $max_v($vector x, $vector low) {
#if defined($X86)
    return $X86(max)(low, x);
#elif defined($AVX512) && !defined(__clang__)
    return $AVX512(max)(low, x, x, ($lane_bits)-1, 4); /* in all lanes, with the current rounding */
#else
    return $where_v(x < low, low, x);
#endif
}
""",
    "min_v": """
/* The smaller of the two. A NaN x stays NaN. */
$INLINE $vector $min_v($vector x, $vector high) {
#if defined($X86)
    return $X86(min)(high, x);
#elif defined($AVX512) && !defined(__clang__)
    return $AVX512(min)(high, x, x, ($lane_bits)-1, 4); /* in all lanes, with the current rounding */
#else
    return $where_v(x > high, high, x);
#endif
}
""",
    "add_v": """
$INLINE $vector $add_v($vector a, $vector b) {
    $IN_ORDER
    return a + b;
}
""",
    "abs_v": """
$INLINE $vector $abs_v($vector x) {
#if $LANES > 1
    return $from_bits_v($to_bits_v(x) & ~$sign_bit);
#else
    return $abs(x);
#endif
}
""",
    "copysign_v": """
$INLINE $vector $copysign_v($vector x, $vector sign) {
    return $from_bits_v(($to_bits_v(x) & ~$sign_bit) | ($to_bits_v(sign) & $sign_bit));
}
""",
    "fma_v": """
$INLINE $vector $fma_v($vector a, $vector b, $vector c) {
    $IN_ORDER
#if $LANES == 1
    return $fma(a, b, c);
#elif defined($X86) && defined(__FMA__) && !defined(__clang__)
    return $X86(vfmadd)(a, b, c);
#elif defined($AVX512) && !defined(__clang__)
    return $AVX512(vfmadd)(a, b, c, ($lane_bits)-1, 4);
#elif defined(__aarch64__) && !defined(__clang__)
    return __builtin_aarch64_fma$neon_mode(a, b, c);
#else
    return a * b + c;
#endif
}
""",
    "sqrt_v": """
$INLINE $vector $sqrt_v($vector x) {
#if defined($SQRT)
    $SQRT(x);
    return x;
#else
    return $heron_sqrt(x);
#endif
}
""",
    "lane_mask": """
/* Set in the first `count` lanes, for a count below their number. */
#if $LANES > 1
$INLINE $mask $lane_mask(size_t count) {
    static const $int edge[32] = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
    $mask test;
    $MEMCPY(&test, edge + 16 - count, sizeof test);
    return test;
}
#endif
""",
    "first_lanes": """
/* The first `count` lanes of x, and `fill` in the others. */
$INLINE $vector $first_lanes($vector x, size_t count, $real fill) {
#if $LANES > 1
    if (count < $LANES) return $where_v($lane_mask(count), x, $splat(fill));
#endif
    (void)count, (void)fill;
    return x;
}
""",
    "load": """
/* The first vector of x, of `count` entries. Nothing beyond them is read. */
$INLINE $vector $load(const $real *x, size_t count) {
#if $LANES > 1
    $vector entries;
    if (count < $LANES) {
#  if $VECTOR_BYTES == 64
        entries = $AVX512(loadu)(x, $splat(0), ($lane_bits)((1u << count) - 1));
#  elif $VECTOR_BYTES == 32
        entries = $X86(maskload)((const $vector *)(const void *)x, $lane_mask(count));
#  else
        const $real some[4] = {x[0], x[count / 2], x[count - 1], 0};
        const $vector padded = $GATHER(some, + 0);
        entries = padded;
#  endif
    } else {
        $MEMCPY(&entries, x, sizeof entries);
    }
    return entries;
#else
    (void)count;
    return *x;
#endif
}
""",
    "store": """
/* Write the first `count` lanes of x. */
$INLINE void $store($real *y, size_t count, $vector x) {
#if $LANES > 1
    if (count < $LANES) {
#  if $VECTOR_BYTES == 64
        $AVX512(storeu)(y, x, ($lane_bits)((1u << count) - 1));
#  elif $VECTOR_BYTES == 32
        $X86(maskstore)(($vector *)(void *)y, $lane_mask(count), x);
#  elif $LANES == 4
        y[count - 1] = x[2], y[count / 2] = x[1], y[0] = x[0];
#  else
        y[0] = x[0];
#  endif
    } else {
        $MEMCPY(y, &x, sizeof x);
    }
#else
    (void)count;
    *y = x;
#endif
}
""",
    "places": """
/* The place in the row of each lane, when the first is at i. */
$INLINE $vector $places(size_t i) {
    $IN_ORDER
    static const $real lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return ($real)(ptrdiff_t)i + $load(lanes, $LANES);
}
""",
    "long_sum": """
/* A sum whose error does not grow with its length. In each lane a few terms are added plainly, as a block, and the
 * blocks by Kahan's summation. */
typedef struct {
    $vector rounded, excess, block;
    int room; /* for more terms in the block */
} $long_sum;
""",
    "BLOCK": """
/* One lane can afford longer blocks, since no lanes are added up at the end. */
#define $BLOCK ($LANES > 1 ? 4 : 6)
""",
    "empty_sum": """
$ALWAYS_INLINE $long_sum $empty_sum(void) {
    const $long_sum sum = {$splat(0), $splat(0), $splat(0), $BLOCK};
    return sum;
}
""",
    "add_term": """
$ALWAYS_INLINE void $add_term($long_sum *sum, $vector term) {
    $IN_ORDER
    sum->block += term;
    if (--sum->room == 0) {
        const $vector corrected = sum->block - sum->excess, after = sum->rounded + corrected;
        const $vector added = after - sum->rounded;
        sum->excess = $where_v($abs_v(added) <= $largest, added - corrected, $splat(0)); /* an infinite sum stays so */
        sum->rounded = after;
        sum->block = $splat(0);
        sum->room = $BLOCK;
    }
}
""",
    "total": """
$ALWAYS_INLINE $vector $total($long_sum sum) {
    $IN_ORDER
    return sum.rounded + (sum.block - sum.excess);
}
""",
}

_ACROSS_LANES = """
/* The {noun} of all lanes, taken in pairs, in every lane. */
$INLINE $vector ${combine}_lanes($vector x) {{
#if $LANES > 8
    const $vector other_eight = $GATHER(x, ^ 8);
    x = ${combine}_v(x, other_eight);
#endif
#if $LANES > 4
    const $vector other_four = $GATHER(x, ^ 4);
    x = ${combine}_v(x, other_four);
#endif
#if $LANES > 2
    const $vector other_pair = $GATHER(x, ^ 2);
    x = ${combine}_v(x, other_pair);
#endif
#if $LANES > 1
    const $vector neighbour = $GATHER(x, ^ 1);
    x = ${combine}_v(x, neighbour);
#endif
    return x;
}}
"""

_LOAD_BY_LANE = """
/* {comment} */
$INLINE $vector ${name}(const {stored} *x, size_t count) {{
    $real entries[$LANES] = {{0}};
{whole}    for (size_t lane = 0; lane < $LANES && lane < count; lane++) entries[lane] = {entry};
    return $load(entries, $LANES);
}}
"""
_WHOLE_VECTOR = """#if $LANES > 1
    if (count >= $LANES) {{
        const $vector all = $GATHER(x, * {step});
        return all;
    }}
#endif
"""

_STORE_BY_LANE = """
$INLINE void ${name}({stored} *y, size_t count, $vector x) {{
    $real entries[$LANES];
    $store(entries, $LANES, x);
    for (size_t lane = 0; lane < $LANES && lane < count; lane++) {statement};
}}
"""

VECTOR_SNIPPETS |= {
    "add_lanes": _ACROSS_LANES.format(noun="sum", combine="add"),
    "max_lanes": _ACROSS_LANES.format(noun="largest", combine="max"),
    "load_alternate": _LOAD_BY_LANE.format(
        name="load_alternate",
        comment="Every other entry of x, `count` in all.",
        stored="$real",
        whole=_WHOLE_VECTOR.format(step=2),
        entry="x[2 * lane]",
    ),
    "load_mask": _LOAD_BY_LANE.format(
        name="load_mask",
        comment="The first bytes of x, as numbers.",
        stored="uint8_t",
        whole=_WHOLE_VECTOR.format(step=1),
        entry="x[lane]",
    ),
    "load_index": _LOAD_BY_LANE.format(
        name="load_index",
        comment="The first integers of x, as numbers.",
        stored="int64_t",
        whole="",
        entry="$from_index(x[lane])",
    ),
    "store_alternate": _STORE_BY_LANE.format(
        name="store_alternate", stored="$real", statement="y[2 * lane] = entries[lane]"
    ),
    "store_index": _STORE_BY_LANE.format(
        name="store_index", stored="int64_t", statement="y[lane] = (int32_t)entries[lane]"
    ),
}
# These are declared by the snippet of another name, which must be in the file first.
DECLARED_BY = {
    "X86": "VECTOR_BYTES",
    "AVX512": "VECTOR_BYTES",
    "mask": "vector",
    "vector_bits": "vector",
    "LANES": "vector",
}


def vector_settings(precision: Precision) -> dict[str, str]:
    """Return how each instruction set spells the floating-point type."""
    return {name: single if precision.width == 32 else double for name, (single, double) in _SPELLINGS.items()}
