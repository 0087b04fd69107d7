"""As much of the GPU benchmark as runs without a GPU."""

import importlib
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("gpu")


def test_the_contenders_agree(benchmark, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--smoke"])
    benchmark.main()
    assert capsys.readouterr().out.count("agree") == len({case.title for case, _ in benchmark.cases()})


def test_bandwidth_counts_passes_over_memory(benchmark):
    def row(seconds):
        return benchmark.table_row(benchmark.record(swiglu, torch.bfloat16, seconds))

    swiglu = next(case for case, _ in benchmark.cases() if case.title == "swiglu")
    seconds = {"nonlin": 3e-4, "copy": 1.9e-4, "eager": 6e-4, "compile": 2.97e-4}
    assert row(seconds) == "| swiglu | 8192 × 14336 | bfloat16 | 300.0 | 95% | 2.00× | 0.99× |  |  | met |"
    for miss in ({"copy": 1.8e-4}, {"liger": 2.9e-4}):
        assert row(seconds | miss).endswith("missed |")
