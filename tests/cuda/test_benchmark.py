"""As much of the GPU benchmark as runs without a GPU."""

import importlib
import sys
from dataclasses import replace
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


def test_measuring_on_a_stand_in_for_the_clock(benchmark, monkeypatch):
    case = replace(next(case for case, _ in benchmark.cases() if case.floor), shape=(8, 8, 8))
    monkeypatch.setattr(benchmark, "calls_of", lambda *args, smoke, of=benchmark.calls_of: of(*args, smoke=True))
    monkeypatch.setattr(benchmark, "device_seconds", lambda call, count: (call(), 1e-3)[1])
    monkeypatch.setattr(benchmark, "peak_bytes", lambda call: 1)
    found = benchmark.measure(case, torch.bfloat16, benchmark.contenders(case, smoke=True))
    assert (found["of_copy"], found["speedups"], found["met"]) == (1, {"eager": 1}, True)


def test_bandwidth_counts_passes_over_memory(benchmark):
    def row(seconds):
        return benchmark.table_row(benchmark.record(swiglu, torch.bfloat16, seconds, {"nonlin": 2**28}))

    swiglu = next(case for case, _ in benchmark.cases() if case.title == "swiglu")
    seconds = {"nonlin": 3e-4, "copy": 1.9e-4, "eager": 6e-4, "compile": 2.97e-4}
    assert row(seconds) == "| swiglu | 8192 × 14336 | bfloat16 | 300.0 | 95% | 2.00× | 0.99× |  |  | 256 | met |"
    for miss in ({"copy": 1.8e-4}, {"liger": 2.9e-4}):
        assert row(seconds | miss).endswith("missed |")
