"""The fixed parts of a WGSL module."""

KEYWORDS = """
alias break case const const_assert continue continuing default diagnostic discard else enable false fn for if let loop
override requires return struct switch true var while
"""

# The specification's reserved words, and the names that the printed code relies on.
RESERVED = """
NULL Self abstract active alignas alignof as asm asm_fragment async attribute auto await become binding_array cast catch
class co_await co_return co_yield coherent column_major common compile compile_fragment concept const_cast consteval
constexpr constinit crate debugger decltype delete demote demote_to_helper do dynamic_cast enum explicit export extends
extern external fallthrough filter final finally friend from fxgroup get goto groupshared highp impl implements import
inline instanceof interface layout lowp macro macro_rules match mediump meta mod module move mut mutable namespace new
nil noexcept noinline nointerpolation non_coherent noncoherent noperspective null nullptr of operator package packoffset
partition pass patch pixelfragment precise precision premerge priv protected pub public readonly ref regardless register
reinterpret_cast require resource restrict self set shared sizeof smooth snorm static static_assert static_cast std
subroutine super target template this thread_local throw trait try type typedef typeid typename typeof union unless
unorm unsafe unsized use using varying virtual volatile wgsl where with writeonly yield
abs array arrayLength bitcast bool f16 f32 fma max min read read_write round select sqrt storage u32 uniform vec3
workgroup workgroupBarrier workgroupUniformLoad groups id so_far index count function ptr i32
"""

_ACROSS_WORKGROUP = """
// The {noun} of one value from each invocation of the workgroup, taken in pairs.
fn ${name}(lane: u32, value: f32) -> f32 {{
    $scratch[lane] = value;
    for (var half = $ROW_LANES / 2u; half > 0u; half /= 2u) {{
        workgroupBarrier();
        if lane < half {{
            $scratch[lane] = {combined};
        }}
    }}
    return workgroupUniformLoad(&$scratch[0]);
}}
"""

SNIPPETS = {
    "from_bits": """
// WGSL refuses a constant infinity or NaN, so they are made at run time.
fn $from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}
""",
    "infinity": """
fn $infinity() -> f32 {
    return $from_bits(0x7f800000u);
}
""",
    "nan": """
fn $nan() -> f32 {
    return $from_bits(0x7fc00000u);
}
""",
    "is_nan": """
// A compiler may assume that x != x is false, so this looks at the bits.
fn $is_nan(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}
""",
    "max": """
// The larger of the two. Unlike with the built-in, a NaN x stays NaN.
fn $max(x: f32, low: f32) -> f32 {
    return select(max(x, low), x, $is_nan(x));
}
""",
    "min": """
// The smaller of the two. Unlike with the built-in, a NaN x stays NaN.
fn $min(x: f32, high: f32) -> f32 {
    return select(min(x, high), x, $is_nan(x));
}
""",
    "larger": """
// The larger of the two. A NaN x is passed over.
fn $larger(so_far: f32, x: f32) -> f32 {
    return select(so_far, x, x > so_far);
}
""",
    "copysign": """
fn $copysign(x: f32, signed: f32) -> f32 {
    return bitcast<f32>((bitcast<u32>(x) & 0x7fffffffu) | (bitcast<u32>(signed) & 0x80000000u));
}
""",
    "wrapped": """
// The index into an input of `count` values, which repeats if it is shorter than the output.
fn $wrapped(index: u32, count: u32) -> u32 {
    if index < count {
        return index;
    }
    return index % max(count, 1u);
}
""",
    "ROW_LANES": """
// The invocations that share one row.
const $ROW_LANES = ${row_lanes}u;
""",
    "LongSum": """
// A sum that is taken block by block, which keeps its error small even where the compiler reorders.
struct $LongSum {
    blocks: f32,
    block: f32,
    terms: u32,
}
""",
    "add_term": """
fn $add_term(sum: ptr<function, $LongSum>, term: f32) {
    (*sum).block += term;
    (*sum).terms += 1u;
    if (*sum).terms == 64u {
        *sum = $LongSum((*sum).blocks + (*sum).block, 0.0, 0u);
    }
}
""",
    "scratch": "var<workgroup> $scratch: array<f32, $ROW_LANES>;",
    "workgroup_add": _ACROSS_WORKGROUP.format(
        name="workgroup_add", noun="sum", combined="$scratch[lane] + $scratch[lane + half]"
    ),
    "workgroup_max": _ACROSS_WORKGROUP.format(
        name="workgroup_max", noun="largest", combined="max($scratch[lane], $scratch[lane + half])"
    ),
}
