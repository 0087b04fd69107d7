import subprocess
import sys

import pytest

LIMITS = """
nl.set_num_threads(3)
before = psutil.Process().num_threads()
with threadpoolctl.threadpool_limits(1):
    assert nl.get_num_threads() == 1
    nl.mish(np.ones(1 << 20))
    assert psutil.Process().num_threads() == before
with threadpoolctl.threadpool_limits(1, user_api="blas"):
    assert nl.get_num_threads() == 3
with threadpoolctl.threadpool_limits(2, user_api="nonlin"):
    (ours,) = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "nonlin"]
    assert (ours["num_threads"], ours["version"]) == (2, nl.__version__)
    nl.mish(np.ones(1 << 20))
    assert psutil.Process().num_threads() == before + 1
assert nl.get_num_threads() == 3
"""


def run(script):
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("imports", ["threadpoolctl, nonlin as nl", "nonlin as nl, threadpoolctl"])
def test_threadpoolctl_in_either_order_of_import(imports):
    run(f"import {imports}, psutil, numpy as np{LIMITS}")


@pytest.mark.parametrize("setting", [None, "False"])
def test_importing_leaves_the_import_system_and_the_environment_alone(setting, monkeypatch):
    monkeypatch.delenv("KMP_DUPLICATE_LIB_OK", raising=False)
    if setting:
        monkeypatch.setenv("KMP_DUPLICATE_LIB_OK", setting)
    state = "(list(sys.meta_path), dict(os.environ))"
    run(f"import os, sys, numpy; before = {state}; import nonlin; nonlin.get_num_threads(); assert {state} == before")


def test_no_optional_package_loads_unasked():
    optional = {"jax", "dask", "pandas", "xarray", "torch", "typer", "rich", "matplotlib"}
    run(f"import sys, nonlin as nl; nl.softmax([1, 2]); assert not {optional} & set(sys.modules)")
