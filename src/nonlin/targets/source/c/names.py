"""The names that C and C++ keep for themselves."""

import re

KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class co_await
co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do
double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace
new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile wchar_t while xor xor_eq
"""

# Common macros, types and namespaces, and the functions that compilers build in or that programs often include.
RESERVED = """
BUFSIZ EOF INFINITY NAN NULL assert complex errno far i386 imaginary linux main max_align_t mips near noreturn nullptr_t
offsetof ptrdiff_t size_t small std stderr stdin stdout sun unix unreachable
abort abs alloca bcmp bcopy bzero calloc clock div exit ffs free getchar index labs ldiv llabs malloc printf putchar
puts rand random read realloc remove rename rindex scanf select signal snprintf sprintf system time write
"""

# The mathematical functions, each also for other types, and the patterns of the other standard names.
_MATHEMATICS = """
c?(a?(cos|sin|tan)h?|exp|log|log10|pow|sqrt) atan2 c(abs|arg|imag|onj|proj|real) cbrt ceil copysign drem erfc? exp(2|10)
expm1 f(abs|dim|ma|max|min|mod) finite floor fpclassify frexp [lt]?gamma hypot i?logb is(finite|inf|nan|normal)
ldexp log(1p|2) l?l?(rint|round) modf nan nearbyint next(after|toward) pow10 remainder remquo roundeven scalb(l?n)?
signbit significand sincos trunc [jy][01n]
"""
STANDARD = re.compile(
    f"({'|'.join(_MATHEMATICS.split())})[fl]?"
    r"|u?int(_least|_fast)?(\d+|ptr|max)_t|(FLT|L?DBL|FP)_[A-Z_]+|(U?INT[A-Z\d]*|SIZE)_(MAX|MIN|C)"
    r"|mem(chr|cmp|cpy|move|set)|strn?(cat|chr|cmp|cpy|dup|len|str)"
    r"|is(alnum|alpha|blank|cntrl|digit|graph|lower|print|punct|space|upper|xdigit)|to(lower|upper)"
)
