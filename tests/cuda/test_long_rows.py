"""The blocks of a long row meet, or work alone. Either way, and in place, the bits are the same."""

import pytest
import torch

import nonlin as nl
from nonlin.runtime.cuda import kernels

from .compiling import empty, forward
from .interpreting import assert_close, check, run_blocks_together, widened


@nl.activation
def polynorm(x):
    """Three stages, so the table of the first meeting is used again."""
    centred = x - x.mean(-1, keepdims=True)
    scaled = centred / (centred * centred).mean(-1, keepdims=True) ** 0.5
    return scaled / (scaled**4).mean(-1, keepdims=True)


WORK = {
    "softmax": (nl.softmax, {}),
    "across": (nl.log_softmax, {"axis": 0}),
    "stages": (polynorm, {}),
    "search": (nl.sparsemax, {}),
}


@pytest.mark.usefixtures("small_chip")
@pytest.mark.parametrize("name", WORK)
def test_meeting_working_alone_and_in_place_give_the_same_bits(device, monkeypatch, limit_chip, name):
    (f, options), shape = WORK[name], (36, 9) if name == "across" else (1, 520)
    limit_chip(few_blocks=1, seats=32, patience=0)
    x = torch.randn(shape, device=device)
    assert forward(f, empty(*shape, dtype=torch.float32), **options).methods(kernels.chip_of(x.get_device())) == "met"
    alone, in_place = f(x, **options), f(copy := x.clone(), out=copy, **options)
    assert_close(alone, f(widened(x), **options))
    limit_chip(patience=10**6)  # so no block works alone
    if device == "cpu":
        run_blocks_together(monkeypatch)
    assert torch.equal(f(x, **options), alone) and torch.equal(in_place, alone)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [50_257, 151_936])
@pytest.mark.parametrize("f", [nl.softmax, nl.log_softmax, nl.sparsemax], ids=lambda f: f.__name__)
def test_full_sizes_with_any_patience(limit_chip, f, length, dtype):
    x = torch.randn(400, length, device="cuda").to(dtype)
    assert forward(f, empty(*x.shape, dtype=dtype)).methods() == "met"
    y = f(x)
    assert_close(y[-3:], f(widened(x[-3:])))
    assert torch.equal(y, f(copy := x.clone(), out=copy))
    for patience in (0, 2):  # with 2, some blocks of a row give up and others do not
        limit_chip(patience=patience)
        assert torch.equal(y, f(x))


@pytest.mark.gpu
def test_graphs_and_concurrent_streams():
    inputs = torch.randn(3, 200, 128_256, device="cuda")

    def work(x):
        return nl.softmax(x), nl.truncated_softmax(x, top_p=0.9)

    wanted, streams = [work(x) for x in inputs], [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    for _ in range(5):
        got = []
        for x, stream in zip(inputs, streams, strict=True):
            with torch.cuda.stream(stream):
                got.append(work(x))
        torch.cuda.synchronize()
        assert all(all(map(torch.equal, *pair)) for pair in zip(got, wanted, strict=True))
    x = torch.zeros_like(inputs[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = work(x)
    for source, want in zip(inputs, wanted, strict=True):
        x.copy_(source)
        graph.replay()
        assert all(map(torch.equal, outputs, want))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_formula_and_a_backward_pass_at_full_size(dtype):
    x, dy = torch.randn(2, 200, 50_304, device="cuda").to(dtype)
    check(polynorm, x)
    check(nl.softmax, x.view(4192, -1), axis=0)
    for f in (nl.softmax, nl.log_softmax):
        (gradient,) = torch.autograd.grad(f(leaf := x.clone().requires_grad_()), leaf, dy)
        assert_close(gradient[-3:], f.vjp(widened(dy[-3:]), widened(x[-3:])))
