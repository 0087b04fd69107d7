from dataclasses import replace
from functools import cache

import pytest
import torch

from nonlin.frontends.pytorch import threads
from nonlin.runtime.cuda import kernels

from .compiling import SMALL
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


@cache
def _changed(chip, **limits):
    return replace(chip, **limits)


@pytest.fixture
def limit_chip(monkeypatch):
    """Changes the limits that plans keep to."""

    def limit(**limits):
        chip_of = kernels.chip_of
        monkeypatch.setattr(kernels, "chip_of", lambda device: _changed(chip_of(device), **limits))
        monkeypatch.setattr(threads, "team_size", lambda count=threads.team_size: count())  # forgets earlier launches

    return limit


@pytest.fixture
def small_chip(limit_chip):
    limit_chip(**SMALL)
