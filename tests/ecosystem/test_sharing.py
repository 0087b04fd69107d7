import subprocess
import sys

import pytest

LIMITS = """
nl.set_num_threads(3)
with threadpoolctl.threadpool_limits(1):
    assert nl.get_num_threads() == 1
    nl.mish(np.ones(1 << 20))
    assert threading.active_count() == 1 and threads.pool[threads.STARTED] == 0
with threadpoolctl.threadpool_limits(1, user_api="blas"):
    assert nl.get_num_threads() == 3
with threadpoolctl.threadpool_limits(2, user_api="nonlin"):
    (ours,) = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "nonlin"]
    assert (ours["num_threads"], ours["version"]) == (2, nl.__version__)
assert nl.get_num_threads() == 3
"""


def run(script):
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("imports", ["threadpoolctl, nonlin as nl", "nonlin as nl, threadpoolctl"])
def test_threadpoolctl_in_either_order_of_import(imports):
    run(f"import {imports}, threading, numpy as np\nfrom nonlin.runtime.cpu import threads{LIMITS}")


def test_no_optional_package_loads_unasked():
    optional = {"threadpoolctl", "jax", "dask", "pandas", "xarray", "torch", "typer", "rich", "matplotlib"}
    run(f"import sys, nonlin as nl; nl.softmax([1, 2]); assert not {optional} & set(sys.modules)")
