"""The fixed parts of a Zig file."""

ZIG_VERSION = "0.17"

KEYWORDS = """
addrspace align allowzero and anyframe anytype asm async await break callconv catch comptime const continue defer else
enum errdefer error export extern fn for if inline linksection noalias noinline nosuspend opaque or orelse packed pub
resume return struct suspend switch test threadlocal try union unreachable usingnamespace var volatile while
"""

# The primitive values and types, apart from the integers of each width, and the names that every function may use.
RESERVED = """
anyerror anyopaque bool c_char c_int c_long c_longdouble c_longlong c_short c_uint c_ulong c_ulonglong c_ushort
comptime_float comptime_int f16 f32 f64 f80 f128 false isize noreturn null true type undefined usize void T F
"""

_ACROSS_LANES = """
/// The {noun} of all lanes, taken in pairs, in every lane.
fn ${name}(x: anytype) @TypeOf(x) {{
    var result = x;
    comptime var distance = @typeInfo(@TypeOf(x)).vector.len / 2;
    inline while (distance > 0) : (distance /= 2) {{
        const other = $std.simd.rotateElementsLeft(result, distance);
        result = {combined};
    }}
    return result;
}}
"""

SNIPPETS = {
    "std": 'const $std = @import("std");',
    "Scalar": """
/// The element type of a vector, or the type itself.
fn $Scalar(comptime T: type) type {
    return if (@typeInfo(T) == .vector) @typeInfo(T).vector.child else T;
}
""",
    "Like": """
/// The shape of T, with elements of type F.
fn $Like(comptime T: type, comptime F: type) type {
    return if (@typeInfo(T) == .vector) @Vector(@typeInfo(T).vector.len, F) else F;
}
""",
    "Working": """
/// The type that arithmetic is done in. An f16 result is computed in f32 and rounded once.
fn $Working(comptime T: type) type {
    return switch ($Scalar(T)) {
        f16 => $Like(T, f32),
        f32, f64 => T,
        else => @compileError("expected f16, f32, f64 or a vector of them, found " ++ @typeName(T)),
    };
}
""",
    "Bits": """
fn $Bits(comptime T: type) type {
    return $Like(T, if ($Scalar(T) == f32) u32 else u64);
}
""",
    "widen": """
fn $widen(x: anytype) $Working(@TypeOf(x)) {
    return @floatCast(x);
}
""",
    "splat": """
fn $splat(comptime T: type, x: $Scalar(T)) T {
    return if (@typeInfo(T) == .vector) @splat(x) else x;
}
""",
    "to_bits": """
fn $to_bits(x: anytype) $Bits(@TypeOf(x)) {
    return @bitCast(x);
}
""",
    "from_bits": """
fn $from_bits(comptime T: type, x: $Bits(T)) T {
    return @bitCast(x);
}
""",
    "where": """
inline fn $where(condition: anytype, a: anytype, b: @TypeOf(a)) @TypeOf(a) {
    if (@TypeOf(condition) == bool) return if (condition) a else b;
    return @select($Scalar(@TypeOf(a)), condition, a, b);
}
""",
    "any": """
inline fn $any(condition: anytype) bool {
    return if (@TypeOf(condition) == bool) condition else @reduce(.Or, condition);
}
""",
    "max": """
/// The larger of the two. Unlike with @max, a NaN x stays NaN.
fn $max(x: anytype, low: @TypeOf(x)) @TypeOf(x) {
    return $where(x < low, low, x);
}
""",
    "min": """
/// The smaller of the two. Unlike with @min, a NaN x stays NaN.
fn $min(x: anytype, high: @TypeOf(x)) @TypeOf(x) {
    return $where(x > high, high, x);
}
""",
    "copysign": """
fn $copysign(x: anytype, sign: @TypeOf(x)) @TypeOf(x) {
    const T = @TypeOf(x);
    return $from_bits(T, $to_bits(@abs(x)) | ($to_bits(sign) & $to_bits($splat(T, -0.0))));
}
""",
    "fma": """
/// a * b + c, in one instruction where there is one. The error bounds hold either way.
fn $fma(a: anytype, b: @TypeOf(a), c: @TypeOf(a)) @TypeOf(a) {
    const cpu = @import("builtin").cpu;
    const is_fused = comptime cpu.arch.isAARCH64() or cpu.has(.x86, .fma);
    return if (is_fused) @mulAdd(@TypeOf(a), a, b, c) else a * b + c;
}
""",
    "polynomial": """
/// Horner's rule. The highest power comes first.
fn $polynomial(x: anytype, comptime coefficients: []const $Scalar(@TypeOf(x))) @TypeOf(x) {
    const T = @TypeOf(x);
    var result = $splat(T, coefficients[0]);
    inline for (coefficients[1..]) |term| result = $fma(result, x, $splat(T, term));
    return result;
}
""",
    "lanes": """
/// How many elements of a slice are handled at once: the native vector width.
fn $lanes(comptime F: type) comptime_int {
    return $std.simd.suggestVectorLength($Working(F)) orelse 1;
}
""",
    "Native": """
fn $Native(comptime F: type) type {
    return @Vector($lanes(F), $Working(F));
}
""",
    "steps_over": """
/// The number of steps and the entries in each: for the whole vectors, or else for the last few.
inline fn $steps_over(comptime F: type, comptime is_whole: bool, entries: usize) [2]usize {
    const rest = entries % $lanes(F);
    return if (is_whole) .{ entries / $lanes(F), $lanes(F) } else .{ @intFromBool(rest > 0), rest };
}
""",
    "to_place": """
/// The first index that is not below a place in a row. NaN gives 0.
fn $to_place(place: anytype, cols: usize) usize {
    const whole = @min($std.math.lossyCast(usize, place), cols);
    return whole + @intFromBool(whole < cols and @as(@TypeOf(place), @floatFromInt(whole)) < place);
}
""",
    "to_float": """
/// A float, an integer or a bool, in the type that arithmetic on F is done in.
inline fn $to_float(comptime F: type, x: anytype) $Working(F) {
    return switch (@TypeOf(x)) {
        bool => @floatFromInt(@intFromBool(x)),
        i64 => @floatFromInt(x),
        else => x,
    };
}
""",
    "gather": """
/// The first vector of every step-th entry of x, with zeros past its end.
fn $gather(comptime F: type, comptime step: usize, x: anytype) $Native(F) {
    var result: $Native(F) = @splat(0);
    inline for (0..$lanes(F)) |lane| {
        if (lane * step >= x.len) break;
        result[lane] = $to_float(F, x[lane * step]);
    }
    return result;
}
""",
    "scatter": """
/// Write a vector to every step-th entry of y, as far as y has room.
fn $scatter(comptime step: usize, y: anytype, x: anytype) void {
    inline for (0..@typeInfo(@TypeOf(x)).vector.len) |lane| {
        if (lane * step >= y.len) break;
        y[lane * step] = if (@TypeOf(y[0]) == i64) @intFromFloat(x[lane]) else @floatCast(x[lane]);
    }
}
""",
    "load": """
/// The first vector of x, with zeros past its end.
inline fn $load(comptime F: type, x: []const F) $Native(F) {
    if (x.len < $lanes(F)) return $gather(F, 1, x);
    return $widen(@as(@Vector($lanes(F), F), x[0..$lanes(F)].*));
}
""",
    "store": """
/// Write as much of a vector as y has room for.
inline fn $store(comptime F: type, y: []F, x: $Native(F)) void {
    if (y.len < $lanes(F)) return $scatter(1, y, x);
    y[0..$lanes(F)].* = @bitCast(@as(@Vector($lanes(F), F), @floatCast(x)));
}
""",
    "first_lanes": """
/// The first `count` lanes of x, and `fill` in the others.
inline fn $first_lanes(x: anytype, count: usize, fill: $Scalar(@TypeOf(x))) @TypeOf(x) {
    const T = @TypeOf(x);
    if (count >= @typeInfo(T).vector.len) return x;
    const places = $std.simd.iota($Scalar(T), @typeInfo(T).vector.len);
    return $where(places < $splat(T, @floatFromInt(count)), x, $splat(T, fill));
}
""",
    "Sum": """
/// A sum whose error does not grow with its length. In each lane four terms are added plainly, as
/// a block, and the blocks by Kahan's summation.
fn $Sum(comptime T: type) type {
    return struct { rounded: T = @splat(0), excess: T = @splat(0), block: T = @splat(0), terms: u2 = 0 };
}
""",
    "add_term": """
inline fn $add_term(comptime T: type, state: *$Sum(T), term: T) void {
    state.block += term;
    state.terms +%= 1;
    if (state.terms != 0) return;
    const corrected = state.block - state.excess;
    const after = state.rounded + corrected;
    const added = after - state.rounded;
    const is_finite = @abs(added) < $splat(T, $std.math.inf($Scalar(T)));
    state.excess = $where(is_finite, added - corrected, $splat(T, 0)); // an infinite sum stays so
    state.rounded = after;
    state.block = @splat(0);
}
""",
    "sum_total": """
inline fn $sum_total(comptime T: type, state: $Sum(T)) T {
    return state.rounded + (state.block - state.excess);
}
""",
    "add_lanes": _ACROSS_LANES.format(noun="sum", name="add_lanes", combined="result + other"),
    "max_lanes": _ACROSS_LANES.format(noun="largest", name="max_lanes", combined="$max(result, other)"),
}
