"""The parts of a C header that keep it right under -ffast-math and similar flags, or else stop the build.

Such flags would undo the recipes: (x + c) - c would no longer round. Each compiler needs its own remedy.

- clang obeys `float_control` only on some processors, and a `clang fp` pragma at file scope would reach the user's
  code. So each function that does arithmetic also begins with `$IN_ORDER`.
- Whatever the pragmas, clang 17 and later take every float argument and result to be finite if a flag says so. A finite
  input may overflow on the way, so that build stops. No macro tells of -fno-honor-nans alone, but a warning does.
- gcc gives inlined code the flags of its caller, so it inlines ours only if forced. We do not force it, and give the
  caller's loops vector clones. `#pragma GCC optimize` would undefine __FAST_MATH__ for the rest of the file.
"""

OPENING = """
#if defined(__FLT_EVAL_METHOD__) && (__FLT_EVAL_METHOD__ == 2 || (__FLT_EVAL_METHOD__ < 0 && !defined(__clang__)))
#  error "These functions give wrong results in x87 arithmetic. Compile this file with -msse2 -mfpmath=sse."
#endif
#if defined(__GNUC__) || defined(__clang__)
#  pragma GCC diagnostic push
#  pragma GCC diagnostic ignored "-Wfloat-equal"
#  pragma GCC diagnostic ignored "-Wsign-conversion" /* gcc declares some masks of AVX-512 as signed */
#  ifdef __cplusplus
#    pragma GCC diagnostic ignored "-Wold-style-cast"
#  endif
#endif

/* These functions opt out of -ffast-math and its parts. The code around them keeps its flags. */
#if defined(__clang__) && __clang_major__ >= 11 + 2 * defined(__apple_build_version__)
#  if defined(__x86_64__) || defined(__i386__) || (defined(__aarch64__) && __clang_major__ >= 16)
#    define $PRECISE
#  elif __clang_major__ >= 18
#    define $IN_ORDER _Pragma("clang fp reassociate(off) reciprocal(off)")
#  else
#    define $IN_ORDER _Pragma("clang fp reassociate(off)")
#  endif
#  if __FINITE_MATH_ONLY__ && (!defined($PRECISE) || __clang_major__ + defined(__apple_build_version__) >= 17)
#    error "This clang would assume that nothing in these functions is infinite or NaN. Add -fno-finite-math-only."
#  elif __has_warning("-Wnan-infinity-disabled")
#    pragma clang diagnostic error "-Wnan-infinity-disabled"
$STATIC int $needs_infinity_and_nan(float x) { return __builtin_isinf(x) || __builtin_isnan(x); }
#  endif
#elif defined(__GCC_IEC_559) && __GCC_IEC_559 == 0 && !defined(__INTEL_COMPILER) && !defined(__NVCOMPILER)
#  define $EXEMPT optimize("no-fast-math,no-unsafe-math-optimizations,no-associative-math", \\
                             "no-reciprocal-math,no-finite-math-only,signed-zeros")
#elif defined(__FAST_MATH__) || defined(_M_FP_FAST) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#  error "With this compiler these functions are wrong under -ffast-math or /fp:fast. Compile this file without it."
#endif
#ifdef $PRECISE
#  pragma float_control(precise, on, push)
#endif
#ifndef $IN_ORDER
#  define $IN_ORDER
#endif

/* Loops are fast only if all that they call is inlined, or has a vector form. */
#if defined($EXEMPT) && defined(__SSE2__)
#  define $INLINE $STATIC __attribute__(($EXEMPT, target("ieee-fp"), flatten))
#elif defined($EXEMPT) && !defined(__OPTIMIZE_SIZE__)
#  define $INLINE $STATIC __attribute__(($EXEMPT, flatten))
#elif defined($EXEMPT)
#  define $INLINE $STATIC __attribute__(($EXEMPT))
#elif defined(__GNUC__) && defined(__OPTIMIZE__) && !defined(__OPTIMIZE_SIZE__)
#  define $INLINE $STATIC __attribute__((always_inline))
#else
#  define $INLINE $STATIC
#endif
#if defined($EXEMPT) && (defined(__SSE2__) || (defined(__aarch64__) && __GNUC__ >= 9))
#  define $PUBLIC $INLINE __attribute__((const, simd("notinbranch")))
#else
#  define $PUBLIC $INLINE
#endif
"""
DEFINED = ("PRECISE", "IN_ORDER", "EXEMPT", "INLINE", "PUBLIC", "needs_infinity_and_nan")  # by the opening

CLOSING = """
#ifdef $PRECISE
#  pragma float_control(pop)
#endif
#if defined(__GNUC__) || defined(__clang__)
#  pragma GCC diagnostic pop
#endif
"""
