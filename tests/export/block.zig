//! One block of a Llama on a whole prompt, for the test driver. sizes.zig gives the model's sizes.

const nl = @import("nl.zig");
const size = @import("sizes.zig");

pub const panic = @import("std").debug.no_panic;

const queries = size.heads * size.head_size;
const keys = size.key_heads * size.head_size;
const group = size.heads / size.key_heads;

var normed: [size.tokens * size.width]f32 = undefined;
var q: [size.tokens * queries]f32 = undefined;
var k: [size.tokens * keys]f32 = undefined;
var v: [size.tokens * keys]f32 = undefined;
var scores: [size.heads * size.tokens * size.tokens]f32 = undefined;
var causal: [size.tokens * size.tokens]bool = undefined;
var mixed: [size.tokens * queries]f32 = undefined;
var gate: [size.tokens * size.hidden]f32 = undefined;
var up: [size.tokens * size.hidden]f32 = undefined;

fn dot(a: []const f32, b: [*]const f32) f32 {
    var sum: f32 = 0;
    for (a, b) |first, second| sum += first * second;
    return sum;
}

/// y = x times the transposed weight, added to y if it is the residual.
fn linear(x: []const f32, weight: [*]const f32, y: []f32, is_residual: bool) void {
    const inputs = x.len / size.tokens;
    const outputs = y.len / size.tokens;
    for (y, 0..) |*result, i| {
        const product = dot(x[i / outputs * inputs ..][0..inputs], weight + i % outputs * inputs);
        result.* = if (is_residual) result.* + product else product;
    }
}

fn rotate(x: []f32, angles: [*]const f32) void {
    const half = size.head_size / 2;
    for (0..x.len / 2) |pair| {
        const angle = angles[pair / (x.len / size.tokens / 2) * half + pair % half];
        const i = pair / half * size.head_size + pair % half;
        const first = x[i];
        x[i] = first * @cos(angle) - x[i + half] * @sin(angle);
        x[i + half] = first * @sin(angle) + x[i + half] * @cos(angle);
    }
}

/// The operands are x, the angles, the nine weights, eps and the scale, and the output.
export fn kernel0(at: *const [13][*]f32) void {
    const x, const angles, const norm, const wq, const wk, const wv, const wo = at[0..7].*;
    const mlp_norm, const w_gate, const w_up, const w_down, const constants, const output = at[7..].*;
    const y = output[0..normed.len];
    @memcpy(y, x);

    nl.rmsNorm(f32, y, norm[0..size.width], constants[0], &normed, size.tokens, size.width);
    linear(&normed, wq, &q, false);
    linear(&normed, wk, &k, false);
    linear(&normed, wv, &v, false);
    rotate(&q, angles);
    rotate(&k, angles);
    for (&causal, 0..) |*is_seen, i| is_seen.* = i % size.tokens <= i / size.tokens;
    for (0..size.heads) |h| {
        const own = scores[h * causal.len ..][0..causal.len];
        const shared = h / group * size.head_size;
        for (own, 0..) |*score, i| {
            const query = q[i / size.tokens * queries + h * size.head_size ..][0..size.head_size];
            score.* = dot(query, k[i % size.tokens * keys + shared ..].ptr);
        }
        nl.softmax(f32, own, constants[1], &causal, own, size.tokens, size.tokens);
        for (0..size.tokens) |t| for (0..size.head_size) |i| {
            var sum: f32 = 0;
            for (0..size.tokens) |s| sum += own[t * size.tokens + s] * v[s * keys + shared + i];
            mixed[t * queries + h * size.head_size + i] = sum;
        };
    }
    linear(&mixed, wo, y, true);

    nl.rmsNorm(f32, y, mlp_norm[0..size.width], constants[0], &normed, size.tokens, size.width);
    linear(&normed, w_gate, &gate, false);
    linear(&normed, w_up, &up, false);
    nl.swigluSlice(f32, &gate, &up, &gate);
    linear(&gate, w_down, y, true);
}
