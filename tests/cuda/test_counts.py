"""The kernels of the GPU benchmark spill nothing, read their inputs once, and take few instructions."""

import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import gpu
import gpu_counts

CASES = {f"{case.title}-{'x'.join(map(str, case.shape))}-{dtype}": (case, dtype) for case, dtype in gpu.cases()}
QUICK = ["softmax-8x128256-torch.bfloat16", "softmax-2048x50257-torch.bfloat16"]
SLOW = [name for name, (case, _) in CASES.items() if case.group in ("norms", "loss") or "log_softmax" in name]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_targets(name):
    found = list(gpu_counts.counts_of(*CASES[name]))
    assert found and not any(counts.misses() for counts in found), found


def test_the_counts_of_a_plain_kernel_are_those_known_by_arithmetic():
    (counts,) = gpu_counts.counts_of(*CASES[f"relu-8192x14336-{torch.float32}"])
    assert (counts.moved, counts.reads, counts.written, counts.values) == (1, 1, 4, 8192 * 14336)


def test_merging_the_chunks_of_few_rows_spills_nothing_in_float32():
    """Triton 3.6 spills a thousand bytes here unless each thread has a slot for a partial result."""
    (counts,) = gpu_counts.counts_of(*CASES["softmax-8x128256-torch.float32"])
    assert counts.kernels == ["reduce", "finish"] and counts.spilled == 0 and counts.registers <= 64


def counts_named(name):
    return list(gpu_counts.counts_of(*next(found for key, found in CASES.items() if key.startswith(name))))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["entropy", "kl_divergence", "js_divergence"])
def test_each_pass_of_an_objective_reads_its_inputs_once(name):
    assert [counts.reads for counts in counts_named(name)] == pytest.approx([1, 1], abs=0.01)


@pytest.mark.slow
def test_sampling_writes_no_array_of_the_rows_size():
    (counts,) = counts_named("sample-")
    assert counts.written < 0.25


def test_a_residual_add_and_its_norm_take_one_launch():
    (counts,) = counts_named("residual add")
    assert counts.kernels == ["whole"] and counts.moved == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_the_mean_kl_of_two_last_layers_takes_four_products():
    assert {counts.products for counts in counts_named("mean KL")} == {4}
