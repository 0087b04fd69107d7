//! The end of a small classifier: GELU in place, then softmax.
//!
//!     nonlin export gelu softmax -o activations.zig
//!     zig run classify.zig

const std = @import("std");
const nl = @import("activations.zig");

pub fn main() void {
    // One function serves every float type, and vectors of any length.
    std.debug.print("f64: gelu(-6) = {e}\n", .{nl.gelu(@as(f64, -6))});
    std.debug.print("slopes: {any}\n", .{nl.geluDerivative(@Vector(3, f32){ -1, 0, 1 })});

    var scores = [_]f32{ -6, -0.5, 1, 3 };
    nl.geluSlice(f32, &scores, &scores);
    nl.softmax(f32, &scores, &scores, 1, scores.len);
    for (scores, 0..) |probability, i| std.debug.print("class {d}: {d:.4}\n", .{ i, probability });
}
