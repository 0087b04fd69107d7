"""What must hold on every Python and NumPy, with no optional library. `make test-versions` runs this."""

import os
import pickle
import re
import runpy
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import threadpoolctl

import nonlin as nl

ROOT = Path(__file__).parents[2]


def test_nonlin_leaves_the_gil_as_the_build_has_it():
    """A free-threaded Python turns its GIL back on when it imports an extension that is not marked safe."""
    script = "import sys, nonlin; nonlin.softmax([1.0] * 10**6); print(getattr(sys, '_is_gil_enabled', lambda: True)())"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == str(not sysconfig.get_config_var("Py_GIL_DISABLED"))


def test_threads_call_with_more_shapes_than_the_caches_hold():
    x = np.random.default_rng(0).normal(size=(40, 40))

    def count_wrong(seed):
        shapes = np.random.default_rng(seed).integers(1, 41, (1500, 2))
        return sum(not np.array_equal(nl.relu(x[:a, :b]), np.maximum(x[:a, :b], 0)) for a, b in shapes)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count_wrong, range(8))) == [0] * 8


def test_a_formula_is_traced_differentiated_and_pickled():
    f = pickle.loads(pickle.dumps(nl.activation(lambda x, beta=2.0: x * np.tanh(beta * x))))
    x = np.linspace(-2, 2, 9)
    np.testing.assert_allclose(f(x), x * np.tanh(2 * x))
    np.testing.assert_allclose(f.derivative(x), np.tanh(2 * x) + 2 * x / np.cosh(2 * x) ** 2)


def test_threadpoolctl_limits_the_threads(thread_count):
    thread_count(4)
    nl.relu(np.ones(10**6))
    with threadpoolctl.threadpool_limits(1, user_api="nonlin"):
        assert nl.get_num_threads() == 1
    assert nl.get_num_threads() == 4


def test_the_command_line_starts():
    variables = os.environ | {"PYTHONUTF8": "1"}
    assert b"Phi(x)" in subprocess.check_output([sys.executable, "-m", "nonlin", "show", "gelu"], env=variables)


def test_the_version_suite_names_tests_that_exist_and_pins_each_floor():
    tool = runpy.run_path(str(ROOT / "tools/test_versions.py"))
    for environment in tool["ENVIRONMENTS"].values():
        for test in environment.tests:
            path, _, name = test.partition("::")
            assert (ROOT / path).exists(), test
            assert not name or f"def {name.partition('[')[0]}(" in (ROOT / path).read_text(encoding="utf-8"), test
    bounds = re.findall(r'"([\w-]+)[\w\[\]]*>=', (ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert [pin.partition("==")[0] for pin in tool["floors"]()] == bounds
