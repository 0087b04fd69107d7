"""Gradients that are summed inside the backward kernel, against the CPU."""

from functools import partial

import numpy as np
import pytest
import torch

import nonlin as nl

from .checking import assert_close, check, widened
from .compiling import backward, empty
from .pairs import all_pairs


@nl.activation
def dyt(x, alpha, weight, bias):
    return weight * np.tanh(alpha * x) + bias


def shifted_softmax(x, scale, bias, axis=-1):
    return nl.softmax(x, axis=axis, scale=scale, bias=bias)


def check_gradients(f, *tensors, ulps=64, **options):
    def gradients(leaves, dy):
        return torch.autograd.grad(f(*leaves, **options), leaves, dy)

    leaves, wide = (
        [x.requires_grad_() for x in tensors],
        [torch.tensor(widened(x), requires_grad=True) for x in tensors],
    )
    dy = torch.randn_like(f(*leaves, **options))
    got = gradients(leaves, dy)
    want = gradients(wide, dy.cpu().double())
    assert_close(got, [widened(each) for each in want], ulps)
    return got, lambda: gradients(leaves, dy)


# A function, the shapes of its arguments, and its options.
CASES = {
    "one_number": (nl.prelu, [(2100,), ()], {}),
    "columns": (nl.prelu, [(34, 264), (264,)], {}),
    "few_rows": (nl.prelu, [(3, 21), (21,)], {}),
    "channels": (nl.prelu, [(3, 5, 6, 8), (5, 1, 1)], {}),
    "outer_product": (nl.prelu, [(9, 1), (1, 300)], {}),
    "mixed": (dyt, [(2, 35, 40), (1,), (40,), (2, 1, 40)], {}),
    "norm": (nl.layer_norm, [(18, 24), (24,), (24,)], {}),
    "norm_of_odd_rows": (nl.rms_norm, [(2, 3, 67), (67,)], {}),
    "norm_of_long_rows": (nl.rms_norm, [(3, 136), (136,)], {}),
    "norm_across": (nl.layer_norm, [(2, 6, 80), (6, 1), (6, 1)], {"axis": 1}),
    "norm_of_groups": (nl.layer_norm, [(3, 2, 4, 6), (2, 4, 1), (2, 4, 1)], {"axis": (2, 3)}),
    "scale_of_each_head": (shifted_softmax, [(3, 2, 5, 16), (2, 1, 1), (5, 16)], {}),
    "scale_of_long_rows": (shifted_softmax, [(2, 264), (), (264,)], {}),
}


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_gradients(device, case, dtype):
    f, shapes, options = CASES[case]
    check_gradients(f, *(torch.randn(shape, dtype=dtype, device=device) for shape in shapes), **options)


def test_half_types_add_up_in_float32(device):
    x = torch.full((600, 8), -1.0, dtype=torch.bfloat16, device=device)
    for dtype in (torch.bfloat16, torch.float32):
        gradient = nl.prelu.vjp(-x, x, torch.ones(8, dtype=dtype, device=device), wrt="slope")
        assert gradient.dtype == dtype and gradient.tolist() == [-600] * 8


def test_what_lies_outside_a_tile_adds_nothing(device):
    """Lanes beyond the end hold zeros, where this slope is infinite."""
    f = nl.activation(lambda x, w: w / x)
    for shape in [(), (13,), (5, 1)]:
        check_gradients(f, torch.rand(5, 13, device=device) + 1, torch.randn(shape, device=device))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(4099, 768), (2050, 4096), (300, 20_000)])
@pytest.mark.parametrize("f", [nl.rms_norm, nl.layer_norm, nl.prelu], ids=lambda f: f.__name__)
def test_full_sizes_repeat_their_bits(device, f, shape, dtype):
    shape = shape if device == "cuda" else (shape[0] // 100, shape[1])
    got, again = check_gradients(f, *(torch.randn(each, device=device).to(dtype) for each in (shape, shape[-1:])))
    assert all(map(torch.equal, got, again()))


@pytest.mark.parametrize(
    "case",
    [
        backward(nl.layer_norm, empty(16_384, 4096), empty(4096), empty(4096), saved=True),
        backward(nl.rms_norm, empty(65_536, 768), empty(768), saved=True),
        backward(dyt, empty(8, 2048, 1024), empty(1), empty(1024), empty(1024)),
        backward(nl.prelu, empty(32, 256, 56, 56), empty(256, 1, 1)),
    ],
    ids=["layer_norm", "narrow", "mixed", "channels"],
)
def test_one_pass_and_a_small_workspace(case):
    plan = case.plan()
    assert [step.program for step in plan.launches].count(case.program) == 1
    assert plan.workspace < case.inputs[0].nbytes / 10


@pytest.mark.parametrize(
    ("shape", "dtype"),
    all_pairs(
        [(8, 128), (20, 40), (3, 1000), (100, 64)], [torch.bfloat16, torch.float32], [((8, 128), torch.bfloat16)]
    ),
    ids=str,
)
def test_the_weight_of_a_norm_along_the_first_axis(device, shape, dtype):
    """Triton 3.6 cannot compile the first of these with a pipelined loop."""
    dy, x, weight = (torch.randn(each, device=device).to(dtype) for each in (shape, shape, (shape[0], 1)))
    check(partial(nl.rms_norm.vjp, axis=0, wrt=("x", "weight")), dy, x, weight)
