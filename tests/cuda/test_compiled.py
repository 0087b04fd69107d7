"""Kernels compile for real GPUs, move 16 bytes at a time, and keep to registers."""

import re

import numpy as np
import pytest
import torch

import nonlin as nl
from nonlin.targets.triton.printer import print_kernel
from nonlin.targets.triton.variant import WARP

from .compiling import SMALL_DEVICE, backward, empty, forward
from .pairs import all_pairs

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
BIG = (8192, 14336)


def interleaved():
    x = empty(8192, 28672)
    return [x[:, ::2], x[:, 1::2]]


WIDE = {
    "gelu": forward(nl.gelu, empty(*BIG)),
    "gelu_float64": forward(nl.gelu, empty(*BIG, dtype=F64)),
    "swiglu_backward": backward(nl.swiglu, empty(*BIG, dtype=F32), empty(*BIG, dtype=F32), beta=1.5),
    "halves": forward(nl.geglu_tanh, *empty(8192, 28672, dtype=F16).chunk(2, -1)),
    "interleaved_backward": backward(nl.clamped_swiglu, *interleaved(), offset=0.1)._replace(given=interleaved()),
    "broadcast": forward(nl.prelu, empty(*BIG), empty(14336)),
    "far": forward(nl.silu, empty(524_416, 4096)),
    "short_rows": forward(nl.softmax, empty(4096, 128), axis=1),
    "row_on_chip": forward(nl.softmax, empty(4096, 32_000, dtype=F32), axis=1),
    "backward_on_chip": backward(nl.log_softmax, empty(4096, 8192, dtype=F32), axis=1),
}
WIDE_BUT_FOR_ENDS = {
    "tail": forward(nl.mish, empty(100_001)),
    "sums": backward(nl.rms_norm, empty(4096, 4096), empty(4096), saved=True),
    "ragged_rows": forward(nl.softmax, empty(4096, 8191), axis=1),
    "masked": forward(nl.softmax, empty(64, 512, 512), axis=2, scale=0.1, where=empty(512, 512, dtype=torch.bool)),
    "few_rows": forward(nl.softmax, empty(4, 128_256), axis=1),
    "across": forward(nl.logsumexp, empty(10_000, 4096, dtype=F32), axis=0),
    "transposed": forward(nl.swiglu, empty(*BIG), empty(*BIG[::-1]).T),
}


def each_gpu(cases, *quick_on_ampere):
    quick = [*((case, 90) for case in cases), *((case, 80) for case in quick_on_ampere)]
    return pytest.mark.parametrize(("case", "capability"), all_pairs(cases, [90, 80], quick))


@each_gpu(WIDE, "gelu", "short_rows")
def test_every_usual_access_is_16_bytes(case, capability):
    (binary,) = WIDE[case].binaries(capability)
    for access in ("LDG", "STG"):  # a tile that needs a rare side starts again, in small pieces
        assert binary.usual(rf"{access}.*\.128") == binary.usual(access) > 0
    assert not binary.usual("STL|LDL")


@each_gpu(WIDE_BUT_FOR_ENDS, "masked")
def test_the_bulk_moves_16_bytes_at_a_time(case, capability):
    found = WIDE_BUT_FOR_ENDS[case].binaries(capability)
    assert found[0].count(r"LDG.*\.128")
    assert WIDE_BUT_FOR_ENDS[case].program.reduces or any(binary.count(r"STG.*\.128") for binary in found)
    assert not any(binary.local_bytes for binary in found)


@pytest.mark.parametrize(
    "case",
    [forward(nl.softmax, empty(2048, 50_257)), backward(nl.softmax, empty(1024, 151_936), saved=True)],
    ids=["forward", "backward"],
)
def test_a_single_pass_reads_once_and_spills_nothing_in_under_40_instructions_a_value(case):
    (binary,) = case.binaries()
    assert binary.variant.strategy == "single_pass" and binary.per_value < 40 and not binary.usual("STL|LDL")
    assert binary.usual(r"LDG.*\.128") * 16 * WARP * binary.variant.warps == 16 * 1024


@pytest.mark.parametrize("f", [nl.silu, nl.gelu, nl.gelu_tanh, nl.tanh, nl.mish, nl.softplus], ids=lambda f: f.__name__)
def test_bfloat16_takes_under_40_instructions_a_value(f):
    (binary,) = forward(f, empty(*BIG)).binaries()
    assert binary.per_value < 40


def test_only_16_bit_results_use_approximate_instructions():
    (half,) = forward(nl.silu, empty(*BIG)).binaries()
    assert "ex2.approx" in half.ptx and "rcp.approx" in half.ptx
    for dtype in (F32, F64):
        (full,) = forward(nl.sqrt_softplus, empty(*BIG, dtype=dtype)).binaries()
        assert not re.search(r"approx|\.ftz|div\.full", full.ptx)
        assert not re.search(r"\b(mul|add|sub)\.f(32|64)", full.ptx)  # without .rn, ptxas may fuse them


@pytest.mark.parametrize("dtype", [F32, F64], ids=["single_pass", "looped"])
def test_a_search_of_a_long_row_compiles(dtype):
    (binary,) = forward(nl.sparsemax, empty(512, 520, dtype=dtype)).binaries(80, SMALL_DEVICE)
    assert binary.variant.strategy == ("single_pass" if dtype is F32 else "looped")


def test_parameters_are_float32():
    (binary,) = forward(nl.soft_shrink, empty(*BIG, dtype=F32), lambd=0.1).binaries()
    assert "f64" not in binary.ptx


def test_sizes_fall_into_few_classes():
    def variants(calls):
        return {step.variant for call in calls for step in call.plan().launches}

    sizes = [int(1.3**power) for power in range(3, 50)]
    assert len(variants(forward(nl.swiglu, empty(n, 14336), empty(n, 14336)) for n in [1, *sizes[:40]])) == 1
    assert len(variants(forward(nl.silu, empty(n)) for n in sizes)) <= 2
    assert len(variants(forward(nl.softmax, empty(n, 1024), axis=1) for n in [1, *sizes])) == 1
    assert len(variants(forward(nl.softmax, empty(2, 32_768 + 8 * n), axis=1) for n in sizes)) <= 3


@pytest.mark.parametrize(
    ("formula", "is_safe"),
    [
        (lambda x: x / (2 + np.clip(x, 0, 5)), True),
        (lambda x: x / (1 + np.exp(-abs(x))), True),
        (lambda x: x / (1 + abs(x)), False),  # the reciprocal of 3e38 is subnormal
        (lambda x: x / (1 + np.exp(x)), False),
        (lambda x: x / np.exp(-abs(x)), False),
        (lambda x: x / (2 - np.clip(x, 0, 5)), False),
    ],
)
def test_the_reciprocal_needs_a_divisor_in_the_normal_range(formula, is_safe):
    (step,) = forward(nl.activation(formula), empty(64)).plan().launches
    assert ("rcp.approx" in print_kernel(step.program, step.variant).text) == is_safe
