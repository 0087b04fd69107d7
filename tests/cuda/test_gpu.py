"""What only a real GPU can show."""

import pytest
import torch

import nonlin as nl

from .checking import assert_close, check, widened

pytestmark = pytest.mark.gpu


def test_more_than_2_to_the_31_values():
    x = torch.zeros(524_416, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1] = torch.randn(4096)
    for f in (nl.silu, nl.softmax):
        assert_close(f(x)[-1], f(widened(x[-1])))
    x.zero_()
    assert nl.logsumexp(x, axis=None).item() == pytest.approx(torch.tensor(float(x.numel())).log().item(), rel=2**-7)


def test_a_side_stream_runs_in_order():
    x, side = torch.zeros(4, 128_256, device="cuda"), torch.cuda.Stream()
    nl.softmax(nl.silu(x))
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would overtake this
        x.normal_()
        y = nl.softmax(nl.silu(x))
    side.synchronize()
    assert_close(y, nl.softmax(nl.silu(widened(x))), 64)


def test_graph_capture():
    x = torch.zeros(4, 128_256, device="cuda")

    def work():
        return nl.softmax(nl.swiglu(x, x, beta=1.5), scale=0.5)

    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = work()
    x.normal_()
    graph.replay()
    assert torch.equal(y, work())


def test_no_synchronisation():
    x = torch.randn(4, 128_256, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        nl.log_softmax(nl.swish(x, beta=1.5), scale=0.5).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    x = torch.randn(1000, device="cuda:1")
    assert nl.gelu(x).device == x.device and torch.cuda.current_device() == 0
    check(nl.gelu, x)
