"""The blocks of a long row exchange partial results, or work alone. Either way, and in place, the bits agree."""

from dataclasses import replace

import pytest
import torch
from cuda.emulator.kernel import Schedule
from cuda.emulator.machine import the_machine

import nonlin as nl

from .checking import assert_close, check, widened
from .compiling import SMALL_DEVICE, empty, forward


@nl.activation
def polynorm(x):
    """Three stages, so the table of the first exchange is used again."""
    centred = x - x.mean(-1, keepdims=True)
    scaled = centred / (centred * centred).mean(-1, keepdims=True) ** 0.5
    return scaled / (scaled**4).mean(-1, keepdims=True)


WORK = {
    "softmax": (nl.softmax, {}),
    "across": (nl.log_softmax, {"axis": 0}),
    "stages": (polynorm, {}),
    "search": (nl.sparsemax, {}),
}


def bytes_read():
    return the_machine().records[-1].launch.moved["read"]


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("name", WORK)
def test_exchanging_working_alone_and_in_place_give_the_same_bits(device, set_limits, name):
    (f, options), shape = WORK[name], (36, 9) if name == "across" else (1, 520)
    set_limits(few_blocks=1, partial_slots=32, max_polls=0)
    x, limits = torch.randn(shape, device=device), replace(SMALL_DEVICE, few_blocks=1, partial_slots=32)
    assert forward(f, empty(*shape, dtype=torch.float32), **options).strategies(limits) == "single_pass"
    alone, in_place = f(x, **options), f(copy := x.clone(), out=copy, **options)
    assert_close(alone, f(widened(x), **options))
    set_limits(max_polls=10**6)  # so no block works alone
    if device == "cpu":
        the_machine().schedule = Schedule(resident=64, groups=2, in_order=False)
    assert torch.equal(f(x, **options), alone) and torch.equal(in_place, alone)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        (torch.float32, (1, 40_000), 1),
        (torch.float32, (2500, 16), 0),
        pytest.param(torch.float32, (4100, 40), 0, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, (1, 40_000), 1, marks=pytest.mark.slow),
        # Twice the rows fit in a block, at half the length. These shapes still take the single pass.
        pytest.param(torch.bfloat16, (1250, 32), 0, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, (1250, 96), 0, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_bits_do_not_depend_on_which_blocks_are_resident(emulator, set_limits, shape, axis, dtype):
    set_limits(few_blocks=1)
    x, results, reads = torch.randn(shape).to(dtype), [], []
    for resident in (64, 3, 1):
        the_machine().schedule = Schedule(resident, groups=2, seed=resident)
        results.append(nl.softmax(x, axis=axis))
        reads.append(bytes_read())
    assert reads[0] < 1.5 * x.nbytes and reads[2] > 4 * x.nbytes, "both sides of the exchange must run"
    results.append(nl.softmax(x, axis=axis, out=x))
    assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("f", [nl.softmax, nl.log_softmax, nl.sparsemax], ids=lambda f: f.__name__)
def test_full_sizes_with_any_limit_on_polls(device, set_limits, f, dtype):
    set_limits(few_blocks=1)
    for shape in [(400, 50_257), (400, 151_936)] if device == "cuda" else [(1, 17_001)]:
        x = torch.randn(shape, device=device).to(dtype)
        assert forward(f, empty(400, shape[1], dtype=dtype)).strategies() == "single_pass"
        y = f(x)
        assert_close(y[-3:], f(widened(x[-3:])))
        assert torch.equal(y, f(copy := x.clone(), out=copy))
        for max_polls in (0, 2, 2000):  # with 2, some blocks of a row give up and others do not
            set_limits(max_polls=max_polls if device == "cuda" else min(max_polls, 40))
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


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_formula_and_a_backward_pass_at_full_size(device, set_limits, dtype):
    set_limits(few_blocks=1)
    x, dy = torch.randn(2, 200 if device == "cuda" else 1, 50_304, device=device).to(dtype)
    check(polynorm, x)
    check(nl.softmax, x.view(4192, -1), axis=0)
    for f in (nl.softmax, nl.log_softmax):
        (gradient,) = torch.autograd.grad(f(leaf := x.clone().requires_grad_()), leaf, dy)
        assert_close(gradient[-3:], f.vjp(widened(dy[-3:]), widened(x[-3:])))
