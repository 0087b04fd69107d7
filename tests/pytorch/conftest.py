import sys

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("emulator", marks=pytest.mark.slow),
        pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu]),
    ]
)
def device(request, monkeypatch):
    """With the emulator, tensors stay on the CPU and take the CUDA route."""
    if request.param != "emulator":
        return request.param
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    from cuda.routing import route_through_emulator

    route_through_emulator(monkeypatch)
    return "cpu"


@pytest.fixture(autouse=True)
def _seeded_and_on_one_thread():
    """OpenMP's threads spin while they wait, which starves a parallel test run."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
