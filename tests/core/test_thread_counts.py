"""Any number of threads gives the same bits, and generated code stays inside its stack arrays and its workspace."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.linux
HERE = Path(__file__).parent


def run(*arguments):
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}  # 128 spinning threads would starve a small machine
    return subprocess.run([sys.executable, *arguments], cwd=HERE, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("library", "seed", "counts"),
    [
        ("numpy", 0, (1, 2, 5, 16, 128)),
        ("torch", 1, (1, 4, 12, 16, 128)),
        ("jax", 2, (1, 128)),
        pytest.param("numpy", 3, (1, 3, 4, 7, 8, 12, 24, 33, 64, 96, 127), marks=pytest.mark.slow),
        pytest.param("torch", 4, (1, 2, 3, 5, 6, 8, 24, 33, 64, 96, 127), marks=pytest.mark.slow),
        pytest.param("jax", 5, (1, 3, 12, 64), marks=pytest.mark.slow),
    ],
)
def test_random_calls_repeat_their_bits(library, seed, counts):
    result = run("thread_scenarios.py", library, str(seed), *map(str, counts))
    assert result.returncode == 0, result.stderr[-3000:]


ONE_WRITE = """
import ctypes, sys
import checked_build
from nonlin.runtime.cpu import executor, jit
from nonlin.targets.llvm.builder import Function, module

checked_build.install()
function, (memory, words, index) = Function("write", 0), sys.argv[1:]
if memory == "stack":
    function.stack(int(words))[int(index)] = 0
else:
    block, heap = executor._borrow(function, function.constant(8 * int(words)))
    block[int(index)] = 0
    executor._give_back(function, heap)
code = jit.Code(module(function), "write")
ctypes.CFUNCTYPE(None)(code.addresses[0])()
"""


@pytest.mark.parametrize(
    ("memory", "words", "index", "outcome"),
    [
        ("stack", 5, 4, 0),
        ("stack", 5, 5, -signal.SIGABRT),
        ("stack", 5, -1, -signal.SIGABRT),
        ("stack", 48, 81, -signal.SIGSEGV),  # a fifth thread's word, in a job with room for two
        ("workspace", 5000, 4999, 0),
        ("workspace", 5000, 5000, -signal.SIGSEGV),
    ],
)
def test_the_checked_build_catches_a_stray_write(memory, words, index, outcome):
    assert run("-c", ONE_WRITE, memory, str(words), str(index)).returncode == outcome
