import pytest
import torch
from routes import forget_cached_launches

from nonlin.runtime.cuda import kernels

from .compiling import SMALL
from .routing import changed_limits, install_machine, route_through_emulator


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def machine(monkeypatch):
    """The emulated machine, with no route to it."""
    return install_machine(monkeypatch)


@pytest.fixture
def emulator(monkeypatch):
    """CPU tensors take the CUDA route, into the emulator."""
    launched = route_through_emulator(monkeypatch)
    yield "cpu"
    assert launched, "nothing went down the CUDA route"


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("emulator") if request.param == "emulator" else "cuda"


@pytest.fixture
def set_limits(monkeypatch, request):
    """Changes the limits that plans keep to."""
    for route in {"device", "emulator"}.intersection(request.fixturenames):
        request.getfixturevalue(route)  # it sets limits of its own, which these override

    def limit(**limits):
        limits_of = kernels.limits_of
        monkeypatch.setattr(kernels, "limits_of", lambda device: changed_limits(limits_of(device), **limits))
        forget_cached_launches(monkeypatch)

    return limit


@pytest.fixture
def small_device(set_limits):
    set_limits(**SMALL)
