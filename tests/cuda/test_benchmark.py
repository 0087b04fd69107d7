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


@pytest.mark.slow
def test_the_contenders_agree(benchmark, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--smoke"])
    benchmark.main()
    assert capsys.readouterr().out.count("agree") == len({case.title for case, _ in benchmark.cases()})


@pytest.mark.parametrize(("ours", "our_peak", "is_met"), [(2e-3, 39, True), (2.4e-3, 39, False), (2e-3, 41, False)])
def test_measuring_takes_each_contenders_median_and_judges_it(benchmark, monkeypatch, ours, our_peak, is_met):
    """The last layer must come within 1.15 times its three products, in 0.4 of torch.compile's memory."""
    case = next(case for case, _ in benchmark.cases() if case.floor)
    seconds = {"nonlin": ours, "copy": 1.8e-3, "eager": 6e-3, "compile": 3e-3}
    peaks = {"nonlin": our_peak, "copy": 0, "eager": 500, "compile": 100}
    disturbances = {name: iter([1, 7, 1, 0.9]) for name in seconds}  # the first timing only sizes the bursts
    monkeypatch.setattr(benchmark, "calls_of", lambda *_, smoke: {name: name for name in seconds})
    monkeypatch.setattr(benchmark, "device_seconds", lambda name, count: seconds[name] * next(disturbances[name]))
    monkeypatch.setattr(benchmark, "peak_bytes", peaks.get)
    found = benchmark.measure(case, torch.bfloat16, {})
    assert (found["seconds"], found["peak_bytes"], found["met"]) == (seconds, peaks, is_met)
    assert found["of_copy"] == pytest.approx(1.8e-3 / ours)
    assert found["speedups"] == pytest.approx({"eager": 6e-3 / ours, "compile": 3e-3 / ours})


def test_bandwidth_counts_passes_over_memory(benchmark):
    def row(seconds):
        return benchmark.table_row(benchmark.record(swiglu, torch.bfloat16, seconds, {"nonlin": 2**28}))

    swiglu = next(case for case, _ in benchmark.cases() if case.title == "swiglu")
    seconds = {"nonlin": 3e-4, "copy": 1.9e-4, "eager": 6e-4, "compile": 2.97e-4}
    assert row(seconds) == "| swiglu | 8192 × 14336 | bfloat16 | 300.0 | 95% | 2.00× | 0.99× |  |  | 256 | met |"
    for miss in ({"copy": 1.8e-4}, {"liger": 2.9e-4}):
        assert row(seconds | miss).endswith("missed |")
