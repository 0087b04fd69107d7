"""As much of the GPU benchmark as runs without a GPU."""

import runpy
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="module")
def benchmark():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu.py"))


def test_the_contenders_agree(benchmark, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--smoke"])
    benchmark["main"]()
    assert capsys.readouterr().out.count("agree") == 2 * len(list(benchmark["cases"]()))


def test_bandwidth_counts_passes_over_memory(benchmark):
    cases = {case.name: case for case in benchmark["cases"]()}
    assert cases["swiglu and backward"].passes == 8
    seconds = {"nonlin": 3e-4, "copy": 1.9e-4, "eager": 6e-4, "compile": 3.3e-4}
    row = benchmark["report"](cases["swiglu"], torch.bfloat16, seconds)
    assert row == "| swiglu | 8192 × 14336 | bfloat16 | 300.0 | 2.35 | 95% | 2.00× | 1.10× |  | met |"
    for miss in ({"copy": 1.8e-4}, {"liger": 2.9e-4}):
        assert benchmark["report"](cases["swiglu"], torch.bfloat16, seconds | miss).endswith("missed |")
