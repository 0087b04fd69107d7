"""Every method for rows, against the CPU."""

import math
from dataclasses import replace

import pytest
import torch

import nonlin as nl

from .checking import assert_close, check, widened
from .compiling import SMALL_DEVICE, backward, empty, forward
from .pairs import all_pairs, name_of

pytestmark = pytest.mark.usefixtures("small_device")
each_function = pytest.mark.parametrize("f", [nl.softmax, nl.log_softmax, nl.logsumexp], ids=lambda f: f.__name__)

# A shape and its axes; then the methods of softmax in float32, and whether its accesses are ragged, and run across.
CASES = {
    "short": ((9, 5), (1,), "whole", False, False),
    "aligned": ((5, 64), (1,), "whole", False, False),
    "ragged": ((9, 101), (1,), "whole", True, False),
    "in_pieces": ((3, 37), (1,), "whole", False, False),
    "single_pass": ((2, 516), (1,), "single_pass", False, False),
    "single_pass_ragged": ((2, 259), (1,), "single_pass", True, False),
    "split": ((1, 516), (1,), "reduce finish", False, False),
    "folded": ((1, 32_771), (1,), "reduce fold finish", True, False),
    "across": ((2, 6, 20), (1,), "whole", False, True),
    "across_split": ((2, 33, 7), (1,), "reduce finish", False, True),
    "across_folded": ((130, 8), (0,), "reduce fold finish", False, True),
    "two_axes": ((3, 4, 5), (0, 2), "whole", False, False),
    "one_entry": ((3, 1), (1,), "whole", False, False),
}
IN_PLACE = [(torch.bfloat16, "single_pass_ragged"), (torch.float64, "split"), (torch.float16, "across")]


@pytest.mark.parametrize("case", CASES)
def test_the_cases_cover_each_method(case):
    shape, axes, strategies, ragged, across = CASES[case]
    steps = forward(nl.softmax, empty(*shape, dtype=torch.float32), axis=axes).plan(SMALL_DEVICE).launches
    variants = [step.variant for step in steps]
    assert [variant.strategy for variant in variants] == strategies.split()
    assert (variants[0].ragged, variants[0].across) == (ragged, across)


@pytest.mark.parametrize(("case", "f"), all_pairs(CASES, [nl.softmax, nl.log_softmax, nl.logsumexp]), ids=name_of)
def test_forward_and_backward(device, f, case):
    shape, axes, *_ = CASES[case]
    x = torch.randn(shape, device=device) * 3
    options = {"axis": axes, "scale": 0.7, "where": torch.rand(shape, device=device) > 0.2}
    check(f, x, **options)
    check(f.vjp, torch.randn(f(widened(x), axis=axes).shape, device=device), x, **options)


@pytest.mark.parametrize(
    ("dtype", "case"), all_pairs([torch.bfloat16, torch.float64, torch.float16], CASES, quick=IN_PLACE), ids=str
)
def test_other_dtypes_in_place(device, dtype, case):
    shape, axes, *_ = CASES[case]
    x = torch.randn(shape, device=device).to(dtype)
    want = nl.softmax(widened(x), axis=axes)
    assert_close(nl.softmax(x, axis=axes, out=x), want)


@pytest.mark.parametrize("length", [16, 101, 520])
def test_broadcast_bias_scale_and_mask(device, length):
    x, bias = torch.randn(2, 2, 2, length, device=device).bfloat16(), torch.randn(2, 1, length, device=device)
    scale, mask = torch.rand(2, 1, 1, device=device), torch.rand(2, 1, 1, length, device=device) > 0.3
    check(nl.softmax, x, scale=scale, bias=bias, where=mask)


def test_the_whole_of_a_transposed_tensor(device):
    check(nl.logsumexp, torch.randn(30, 20, device=device).T, axis=None)
    check(nl.softmax, torch.randn(30, 24, device=device)[:, :20], axis=None)


@each_function
@pytest.mark.parametrize(
    ("length", "few_blocks"), [(40, 1), (288, 1), (288, 100)], ids=["whole", "single_pass", "split"]
)
def test_special_rows(device, set_limits, f, length, few_blocks):
    set_limits(few_blocks=few_blocks, register_values=256, chunk=512 if few_blocks > 1 else 256)
    x = torch.randn(7, length, device=device)
    x[0] = -math.inf
    x[1, :-3] = -math.inf  # whole chunks are left out
    x[2, [1, -2]] = math.inf
    x[3, -5] = math.nan
    x[4, [2, -1]] = 9  # a tie between chunks
    x[5] = math.nan
    x[6] = x[6] * 1e37
    check(f, x)
    check(f.vjp, torch.randn(f(widened(x[:5])).shape, device=device), x[:5])


@pytest.mark.parametrize("rows", [1, 2], ids=["split", "single_pass"])
def test_a_dominant_entry_keeps_its_tiny_gradient(device, rows):
    x, dy = torch.full((rows, 600), -25.0, device=device), torch.zeros(rows, 600, device=device)
    x[:, 400], dy[:, 400] = 0, 1
    rest = 599 * math.exp(-25)
    assert nl.log_softmax(x)[0, 400].item() == pytest.approx(-rest, rel=1e-5)
    assert nl.log_softmax.vjp(dy, x)[0, 400].item() == pytest.approx(rest, rel=1e-5)
    assert nl.softmax.vjp(dy, x)[0, 400].item() == pytest.approx(rest, rel=1e-5)


@each_function
@pytest.mark.parametrize("shape", [(2, 9), pytest.param((1, 300), marks=pytest.mark.slow)], ids=["whole", "split"])
def test_second_derivatives_take_more_stages(device, f, shape):
    def curvature(function, x):
        (gradient,) = torch.autograd.grad((function(x).view(len(x), -1) + shift).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    shift = torch.randn_like(x)  # so that the gradient is not nearly constant, which softmax would cancel
    assert_close(curvature(f, x), widened(curvature(lambda x: getattr(torch, f.__name__)(x, -1), x)), 1000)


@pytest.mark.slow
def test_forward_mode_over_the_gradient_of_a_masked_row(device):
    x, dy, dx = torch.randn(3, 1, 300, dtype=torch.float64, device=device)
    keep = torch.rand(300, device=device) > 0.3

    def curvature(f):
        return torch.func.jvp(torch.func.grad(lambda x: (f(x) * dy).sum()), (x,), (dx,))[1]

    want = curvature(lambda x: x.masked_fill(~keep, -math.inf).softmax(-1))
    assert_close(curvature(lambda x: nl.softmax(x, where=keep)), widened(want), 1000)


@each_function
def test_long_rows_are_read_once_for_all_their_sums(f):
    x = empty(1, 1024, dtype=torch.float32)
    for case in (forward(f, x, scale=0.5, bias=x), backward(f, x, scale=0.5)):
        assert case.strategies(replace(SMALL_DEVICE, few_blocks=100)) == "reduce finish"


def test_a_sum_of_another_form_waits_for_the_peak(device):
    spread = nl.activation(lambda x: x / abs(x - x.max(-1, keepdims=True)).sum(-1, keepdims=True))
    check(spread, torch.randn(2, 600, device=device))
