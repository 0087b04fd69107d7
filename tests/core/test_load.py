"""Threads, processes, signals and long runs. Each scenario has a process of its own, so that a hang or crash shows."""

import subprocess
import sys
from pathlib import Path

import pytest

SCENARIOS = Path(__file__).with_name("load_scenarios.py")
NAMES = [
    line[4:].split("(")[0] for line in SCENARIOS.read_text().splitlines() if line.startswith("def ") and line[4] != "_"
]


@pytest.mark.parametrize("name", NAMES)
def test_scenario(name):
    result = subprocess.run([sys.executable, SCENARIOS, name], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout.strip()) == (0, "finished"), result.stderr[-3000:]
