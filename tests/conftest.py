import os
import sys
from contextlib import suppress

import ml_dtypes  # noqa: F401 (registers the name "bfloat16" with NumPy)
import pytest
from hypothesis import HealthCheck, settings

import nonlin as nl

os.environ["KERAS_BACKEND"] = "jax"
with suppress(ModuleNotFoundError):
    import triton  # noqa: F401 (it crashes if it is loaded after Mesa's WebGPU driver)

# Seeded, and untimed: the first example of a test compiles its kernels.
settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def by_operations(monkeypatch):
    """CPU tensors take the route of a device that has no kernel of ours."""
    from routes import route_as_a_device

    launched = route_as_a_device(monkeypatch, has_kernels=False)
    yield
    assert launched


@pytest.fixture
def by_triton(monkeypatch):
    """CPU tensors take the route of CUDA's, into the emulator of compiled kernels."""
    from cuda.routing import route_through_emulator

    launched = route_through_emulator(monkeypatch)
    yield
    assert launched


@pytest.fixture
def thread_count():
    """Sets nonlin's thread count until the test ends."""
    before = nl.get_num_threads()
    yield nl.set_num_threads
    nl.set_num_threads(before)


# On Linux a missing tool fails its test. Elsewhere, those that cannot be installed there skip it.
ONLY_ON_LINUX = ("triton", "qemu-", "aarch64-linux-gnu-")
collect_ignore = [] if sys.platform == "linux" else ["cuda"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if sys.platform == "linux":
        return (yield)
    if item.get_closest_marker("linux"):
        pytest.skip("needs Linux")
    try:
        return (yield)
    except (FileNotFoundError, ModuleNotFoundError) as error:
        missing = str(error.name if isinstance(error, ImportError) else error.filename)
        if not missing.startswith(ONLY_ON_LINUX):
            raise
        pytest.skip(f"needs {missing}, which only Linux has")
