"""Every target keeps a gate that underflows before its product, and the sine of a huge angle."""

import ctypes
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from cuda.checking import to_numpy, to_torch
from cuda.routing import route_through_emulator
from numpy.testing import assert_allclose

import nonlin as nl
import nonlin.webgpu
from nonlin import accuracy

wave = nl.activation(lambda gate, up: np.sin(up) * np.cos(gate * up), name="wave")
curves = nl.activation(
    lambda gate, up: np.exp2(np.round(gate / 9)) + np.log2(np.cosh(gate / 9) + abs(np.arcsinh(up))), name="curves"
)
FUNCTIONS = [nl.swiglu, nl.geglu, wave, curves]

# A long stretch of ordinary values, which takes no branch, and then rare ones among them.
GATE, UP = np.random.default_rng(0).uniform(-4, 4, (2, 700)).astype(np.float32)
GATE[600::9], UP[600::9] = [-105, -120, -16, -17.5] * 3, np.geomspace(1e27, 1e35, 12)
GATE[601], UP[601] = 0.5, 1e8


def check(evaluate, *, within_bounds=True):
    for f in FUNCTIONS:
        got = np.asarray(evaluate(f))
        want = np.sin(UP.astype(float)) * np.cos((GATE * UP).astype(float)) if f is wave else f(GATE.astype(float), UP)
        assert_allclose(got, want, rtol=2e-6 if within_bounds else 1e-4, atol=1e-35, err_msg=f.__name__)
        if within_bounds and f.definition.ulp:
            assert accuracy.measure(f, GATE, UP, got=got).passes


def from_library(path):
    def evaluate(f):
        y = np.empty_like(GATE)
        getattr(ctypes.CDLL(str(path)), f"run_{f.__name__}")(GATE.ctypes, UP.ctypes, y.ctypes)
        return y

    return evaluate


def test_c(tmp_path):
    entry = "void run_{0}(float *gate, float *up, float *y) {{ nl_{0}_array(gate, up, y, {1}); }}"
    entries = [entry.format(f.__name__, GATE.size) for f in FUNCTIONS]
    (tmp_path / "all.c").write_text("\n".join([nl.export(FUNCTIONS, "c"), *entries]))
    subprocess.run(["gcc", "-O1", "-shared", "-fPIC", "all.c", "-o", "all.so"], cwd=tmp_path, check=True)
    check(from_library(tmp_path / "all.so"))


def test_zig(tmp_path):
    entry = "export fn run_{0}(a: *[{1}]f32, b: *[{1}]f32, y: *[{1}]f32) void {{ nl.{0}Slice(f32, a, b, y); }}"
    (tmp_path / "nl.zig").write_text(nl.export(FUNCTIONS, "zig"))
    entries = [entry.format(f.__name__, GATE.size) for f in FUNCTIONS]
    (tmp_path / "all.zig").write_text("\n".join(['const nl = @import("nl.zig");', *entries]))
    command = [sys.executable, "-m", "ziglang", "build-lib", "-dynamic", "-OReleaseSmall", "all.zig"]
    subprocess.run([*command, "-femit-bin=all.so"], cwd=tmp_path, check=True)
    check(from_library(tmp_path / "all.so"))


def test_webgpu():
    check(lambda f: nonlin.webgpu.apply(f, GATE, UP), within_bounds=False)


def test_jax():
    check(lambda f: jax.jit(f)(GATE, UP), within_bounds=False)
    slope = jax.jit(jax.vmap(jax.grad(nl.geglu)))(GATE[600::9], UP[600::9])
    assert_allclose(slope, nl.geglu.vjp(np.ones(12), GATE[600::9], UP[600::9])[0], rtol=1e-4, atol=1e-35)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_triton(dtype, monkeypatch):
    launched = route_through_emulator(monkeypatch)
    if dtype == "float32":
        check(lambda f: f(torch.from_numpy(GATE), torch.from_numpy(UP)).numpy())
    gate, up = GATE.astype(dtype), UP.astype(dtype)
    slope = nl.swiglu.vjp(*(to_torch(x, "cpu") for x in (np.ones_like(gate), gate, up)))[0]
    assert accuracy.measure(nl.swiglu, gate, up, order=1, got=to_numpy(slope)).passes
    assert launched
