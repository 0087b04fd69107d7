import pytest
import torch

from nonlin.runtime.cuda import planner

from .interpreting import route_through_interpreter


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def interpreter(monkeypatch):
    launched = route_through_interpreter(monkeypatch)
    yield "cpu"
    assert launched, "nothing went down the CUDA route"


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("interpreter") if request.param == "interpreter" else "cuda"


@pytest.fixture
def small_chip(monkeypatch):
    """Limits so low that rows of some hundreds take the methods for long rows."""
    for name, value in {"ON_CHIP": 512, "SPLIT_TILE": 256, "SEATS": 8, "ACROSS_SEATS": 4, "FEW_ROWS": 3}.items():
        monkeypatch.setattr(planner, name, value)
