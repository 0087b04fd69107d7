import ml_dtypes  # noqa: F401 (registers the name "bfloat16" with NumPy)
import pytest
from hypothesis import HealthCheck, settings

import nonlin as nl

# Seeded, and untimed: the first example of a test compiles its kernels.
settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def thread_count():
    """Sets nonlin's thread count until the test ends."""
    before = nl.get_num_threads()
    yield nl.set_num_threads
    nl.set_num_threads(before)
