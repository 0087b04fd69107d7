"""Threads, processes, signals and long runs. Each scenario has a process of its own, so that a hang or crash shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCENARIOS = [
    pytest.param(path, name, id=name, marks=marks)
    for file, marks in (("load_scenarios.py", ()), ("linux_scenarios.py", pytest.mark.linux))
    for path in [Path(__file__).with_name(file)]
    for name in re.findall(r"^def ([a-z]\w*)", path.read_text(), re.MULTILINE)
]


@pytest.mark.slow
@pytest.mark.parametrize(("path", "name"), SCENARIOS)
def test_scenario(path, name):
    defaults = {key: value for key, value in os.environ.items() if key not in ("NONLIN_NUM_THREADS", "OMP_NUM_THREADS")}
    result = subprocess.run([sys.executable, path, name], env=defaults, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout.strip()) == (0, "finished"), result.stderr[-3000:]
