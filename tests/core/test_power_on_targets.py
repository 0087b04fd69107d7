"""`**` keeps its bound on every target, whatever that target's compiler fuses or reorders."""

import ctypes
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from power_cases import exact_powers, hard_powers, ulps_from
from routes import route_as_a_device

import nonlin as nl
import nonlin.webgpu

if sys.platform == "linux":  # not later, since importing Triton crashes once Mesa has loaded its own LLVM
    from cuda.routing import route_through_emulator

POWER = nl.activation(lambda x, p: x**p, name="power")
each_type = pytest.mark.parametrize("dtype", ["float32", "float64"])


def check(evaluate, dtype):
    (x, p), (exact_x, exact_p, want) = hard_powers(dtype, 5000), exact_powers(dtype)
    got = np.asarray(evaluate(np.concatenate([x, exact_x]), np.concatenate([p, exact_p])))
    assert ulps_from(got[: len(x)], x, p).max() < 1
    assert_array_equal(got[len(x) :], want)


def on_tensors(f):
    return lambda x, p: f(torch.from_numpy(x), torch.from_numpy(p))


def from_library(path):
    def evaluate(x, p):
        ctypes.CDLL(str(path)).run(x.ctypes, p.ctypes, (y := np.empty_like(x)).ctypes, ctypes.c_size_t(len(x)))
        return y

    return evaluate


@each_type
def test_c_with_fused_operations(dtype, tmp_path):
    real = "float" if dtype == "float32" else "double"
    entry = f"void run({real} *x, {real} *p, {real} *y, size_t n) {{ nl_power_array(x, p, y, n); }}\n"
    (tmp_path / "power.c").write_text(nl.export([POWER], "c", dtype=dtype) + entry)
    command = ["gcc", "-O2", "-march=native", "-shared", "-fPIC", "power.c", "-o", "power.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    check(from_library(tmp_path / "power.so"), dtype)


@pytest.mark.slow
def test_zig(tmp_path):
    (tmp_path / "nl.zig").write_text(nl.export([POWER], "zig"))
    (tmp_path / "power.zig").write_text("""const nl = @import("nl.zig");
        export fn run(x: [*]const f32, p: [*]const f32, y: [*]f32, n: usize) void {
            for (0..n) |i| y[i] = nl.power(x[i], p[i]);
        }""")
    command = [sys.executable, "-m", "ziglang", "build-lib", "-dynamic", "-OReleaseSmall", "power.zig"]
    subprocess.run([*command, "-femit-bin=libpower.so"], cwd=tmp_path, check=True)
    check(from_library(tmp_path / "libpower.so"), "float32")


def test_webgpu():
    check(lambda x, p: nonlin.webgpu.apply(POWER, x, p), "float32")


@each_type
def test_jax(dtype):
    with jax.enable_x64(dtype == "float64"):
        check(jax.jit(POWER), dtype)


@each_type
def test_aten(dtype, monkeypatch):
    route_as_a_device(monkeypatch, has_kernels=False)
    check(on_tensors(POWER), dtype)


@each_type
@pytest.mark.linux
def test_triton(dtype, monkeypatch):
    launched = route_through_emulator(monkeypatch)
    check(on_tensors(POWER), dtype)
    assert launched


@pytest.mark.slow
@each_type
def test_onnx(dtype):
    class Model(torch.nn.Module):
        def forward(self, x, p):
            return POWER(x, p)

    check(on_tensors(lambda x, p: torch.onnx.export(Model().eval(), (x, p), dynamo=True)(x, p)[0]), dtype)
