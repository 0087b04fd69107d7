"""The emulator gets plain Triton kernels right, and catches broken ones."""

import ctypes
import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from cuda.emulator.arithmetic import encode, fused
from cuda.emulator.kernel import Kernel, Schedule
from cuda.emulator.machine import AMPERE
from cuda.emulator.memory import Fault
from torch.testing import assert_close


@triton.jit
def softmax(x, y, length, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    offsets = tl.program_id(0) * length + columns
    values = tl.load(x + offsets, columns < length, -float("inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values, 0))
    tl.store(y + offsets, weights / tl.sum(weights, 0), columns < length)


@triton.jit
def transpose(x, y, WIDTH: tl.constexpr):
    offsets = tl.arange(0, WIDTH)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(y + offsets, tl.trans(tl.load(x + offsets)))


@triton.jit
def square(x, y, WIDTH: tl.constexpr):
    offsets = tl.arange(0, WIDTH)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(y + offsets, tl.dot(tl.load(x + offsets), tl.load(x + offsets)))


@triton.jit
def column_sums(x, y, rows, WIDTH: tl.constexpr):
    columns, total = tl.arange(0, WIDTH), tl.zeros([WIDTH], tl.float32)
    for row in tl.range(0, rows, num_stages=3):
        total += tl.load(x + row * WIDTH + columns).to(tl.float32)
    tl.store(y + columns, total)


@triton.jit
def integers(a, b, y, WIDTH: tl.constexpr):
    offsets = tl.arange(0, WIDTH)
    u, v = tl.load(a + offsets), tl.load(b + offsets)
    tl.store(y + offsets, (u // v) * 3 + (u % v ^ (u >> 3)) + ((u << 5) & 0xFF00) + u // 7 + tl.maximum(u, v))


@pytest.fixture
def run(machine):
    def run(kernel, blocks, *arguments, edit=lambda ptx: ptx):
        machine.executes = False
        with machine.launching(*arguments):
            kernel[(blocks,)](*arguments)
            module, launch, *_ = machine.records[-1]
            Kernel(edit(module.ptx)).run(launch, Schedule(groups=4))

    yield run
    for kernel in (softmax, transpose, square, column_sums, integers):
        kernel.device_caches.clear()  # Triton's finaliser fails noisily at exit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_reductions_transposes_and_asynchronous_copies(run, dtype):
    x, y = torch.randn(2, 5, 1000).to(dtype)
    run(softmax, 5, x, y, 1000, 1024)
    assert_close(y, x.double().softmax(-1).to(dtype))
    x, y = torch.randn(2, 64, 64).to(dtype)
    run(transpose, 1, x, y, 64)
    assert torch.equal(y, x.T)
    x, y = torch.randn(9, 1024).to(dtype), torch.empty(1024)
    run(column_sums, 1, x, y, 9, 1024)
    assert_close(y, x.float().sum(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_matrix_products(machine, run, dtype):
    machine.device, x, y = AMPERE, torch.randn(64, 64).to(dtype), torch.empty(64, 64)
    run(square, 1, x, y, 64)
    assert "mma.sync" in machine.records[-1].module.ptx
    assert_close(y, (x.double() @ x.double()).float())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integers(run, dtype):
    u, v, y = (torch.randint(low, high, (512,), dtype=dtype) for low, high in [(-(10**6), 10**6), (1, 999), (0, 1)])
    run(integers, 1, u, v, y, 512)
    quotient, seventh = (torch.div(u, divisor, rounding_mode="trunc") for divisor in (v, 7))
    assert torch.equal(y, quotient * 3 + (torch.fmod(u, v) ^ (u >> 3)) + ((u << 5) & 0xFF00) + seventh + u.maximum(v))


def test_faults_are_caught(run):
    x, y = torch.randn(5, 1000), torch.empty(5, 1000)
    divergent = "{ .reg .pred some; setp.lt.u32 some, %tid.x, 64; @some bar.sync 0; } ret;"
    with pytest.raises(Fault, match="race"):
        run(softmax, 5, x, y, 1000, 1024, edit=lambda ptx: re.sub(r"bar.sync\s+0;", "", ptx, count=1))
    with pytest.raises(Fault, match="outside every allocation"):
        run(softmax, 6, x, y, 1000, 1024)
    with pytest.raises(Fault, match="barrier"):
        run(softmax, 5, x, y, 1000, 1024, edit=lambda ptx: ptx.replace("ret;", divergent))
    with pytest.raises(NotImplementedError, match="unknown instruction"):
        run(softmax, 5, x, y, 1000, 1024, edit=lambda ptx: ptx.replace("ex2.approx", "sin.approx"))
    with pytest.raises(Fault, match="misaligned"):
        run(transpose, 1, x, y, 64, edit=lambda ptx: re.sub(r"(ld\.global.*?\[ %rd\d+ \+) 0", r"\1 4", ptx))


def test_a_copy_that_is_not_waited_for_gives_poison(run):
    x, y = torch.randn(9, 1024), torch.empty(1024)
    run(column_sums, 1, x, y, 9, 1024, edit=lambda ptx: re.sub(r"wait_group\s+\d", "wait_group 9", ptx))
    assert (y > 1e30).all()


@np.errstate(all="ignore")
def test_fma_rounds_as_libm_does_and_bfloat16_as_pytorch_does():
    fmaf = ctypes.CFUNCTYPE(*[ctypes.c_float] * 4)(("fmaf", ctypes.CDLL("libm.so.6")))
    random, count = np.random.default_rng(0), 20_000
    anything = random.integers(0, 2**32, (3, count), dtype=np.uint32).view(np.float32)
    odd = random.integers(1, 2**11, (2, count)) * 2 + 1
    near_ties = np.array([*(1 + odd * 2.0**-12), random.choice([-1, 1], count) * 2.0**-70], np.float32)
    for a, b, c in (anything, near_ties):
        np.testing.assert_array_equal(encode(fused(a, b, c), "f32"), np.array(list(map(fmaf, a, b, c)), np.float32))
    values = anything[~np.isnan(anything)]
    np.testing.assert_array_equal(encode(values, "bf16"), torch.from_numpy(values).bfloat16().view(torch.uint16))
