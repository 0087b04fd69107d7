"""Random formulas, and their derivatives, give the same results on every target."""

import ctypes
import subprocess
import sys

import jax
import numpy as np
import pytest
import random_formulas
import random_rows
import torch
from numpy.testing import assert_allclose

import nonlin as nl
import nonlin.webgpu

if sys.platform == "linux":  # not later, since importing Triton crashes once Mesa has loaded its own LLVM
    from cuda.routing import route_through_emulator

X = np.random.default_rng(0).normal(size=77).astype(np.float32)


def draw(count):
    """Between them they use every step. Each formula is followed by its derivative, as a formula of its own."""
    random, steps = np.random.default_rng(1), random_formulas.STEPS
    for index, chosen in enumerate(np.array_split(random.permutation(len(steps)), count)):
        f = nl.activation(random_formulas.build([(steps[i], 0, random.integers(9)) for i in chosen]), name=f"f{index}")
        yield f
        yield nl.activation(lambda x: f.derivative(x), name=f"g{index}")  # noqa: B023 (it is traced at once)


FORMULAS = list(draw(5))
ROWS = [f for f, _ in random_rows.draw(6, seed=0)]


def assert_rows_agree(path):
    """Each function of the library takes seven rows of eleven."""
    x, library = X.reshape(7, 11), ctypes.CDLL(str(path))
    for f in ROWS:
        want = f(x.astype(np.float64))
        y, dx = np.empty(want.shape, np.float32), np.empty_like(x)
        getattr(library, f"run_{f.__name__}")(x.ctypes, y.ctypes, dx.ctypes)
        assert_allclose(y, want, rtol=1e-4, atol=1e-5, err_msg=f.__name__)
        assert_allclose(dx, f.vjp(want, x.astype(np.float64)), rtol=1e-3, atol=1e-4, err_msg=f.__name__)


def assert_agrees(evaluate):
    for f in FORMULAS:
        assert_allclose(evaluate(f), f(X.astype(np.float64)), rtol=1e-4, atol=1e-5, err_msg=f.__name__)


def from_library(path):
    def evaluate(f):
        y = np.empty_like(X)
        getattr(ctypes.CDLL(str(path)), f"run_{f.__name__}")(X.ctypes, y.ctypes)
        return y

    return evaluate


def test_derivatives_match_differences():
    x, step = X.astype(np.float64), 1e-6
    for f in FORMULAS:
        assert_allclose(f.derivative(x), (f(x + step) - f(x - step)) / (2 * step), rtol=1e-6, atol=1e-8)


def test_c(tmp_path):
    entries = [
        f"void run_{f.__name__}(float *x, float *y) {{ nl_{f.__name__}_array(x, y, {X.size}); }}" for f in FORMULAS
    ]
    entry = "void run_{0}(float *x, float *y, float *dx) {{ nl_{0}(x, y, 7, 11); nl_{0}_vjp(y, x, dx, 7, 11); }}"
    entries += [entry.format(f.__name__) for f in ROWS]
    (tmp_path / "all.c").write_text("\n".join([nl.export(FORMULAS + ROWS, "c"), *entries]))
    subprocess.run(["gcc", "-O1", "-shared", "-fPIC", "all.c", "-o", "all.so"], cwd=tmp_path, check=True)
    assert_agrees(from_library(tmp_path / "all.so"))
    assert_rows_agree(tmp_path / "all.so")


def test_zig(tmp_path):
    entry = "export fn run_{0}(x: [*]const f32, y: [*]f32) void {{ for (0..{1}) |i| y[i] = nl.{0}(x[i]); }}"
    of_rows = """export fn run_{0}(x: [*]const f32, y: [*]f32, dx: [*]f32) void {{
        nl.{0}(f32, x[0..77], y[0..{1}], 7, 11);
        nl.{0}Vjp(f32, y[0..{1}], x[0..77], dx[0..77], 7, 11);
    }}"""
    entries = [entry.format(f.__name__, X.size) for f in FORMULAS]
    entries += [of_rows.format(f.__name__, f(X.reshape(7, 11)).size) for f in ROWS]
    (tmp_path / "nl.zig").write_text(nl.export(FORMULAS + ROWS, "zig"))
    (tmp_path / "all.zig").write_text("\n".join(['const nl = @import("nl.zig");', *entries]))
    command = [sys.executable, "-m", "ziglang", "build-lib", "-dynamic", "-OReleaseSmall", "all.zig"]
    command.append("-femit-bin=liball.so")  # by this name on a Mac too
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_agrees(from_library(tmp_path / "liball.so"))
    assert_rows_agree(tmp_path / "liball.so")


def test_webgpu():
    assert_agrees(lambda f: nonlin.webgpu.apply(f, X))


def test_jax():
    assert_agrees(lambda f: jax.jit(f)(X))


@pytest.mark.parametrize("in_triton", [False, pytest.param(True, marks=[pytest.mark.linux, pytest.mark.slow])])
def test_tensors(in_triton, monkeypatch):
    launched = route_through_emulator(monkeypatch) if in_triton else None
    assert_agrees(lambda f: f(torch.from_numpy(X)).numpy())
    assert launched is None or len(launched) == len(FORMULAS)
