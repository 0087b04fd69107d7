"""rms_norm and layer_norm, against mpmath and PyTorch."""

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import nonlin as nl
from nonlin import accuracy

each_norm = pytest.mark.parametrize("f", [nl.rms_norm, nl.layer_norm], ids=["rms", "layer"])


def exact(f, row, eps):
    with mpmath.workprec(200):
        values = [mpmath.mpf(float(x)) for x in row]
        mean = sum(values) / len(values) if f is nl.layer_norm else 0
        scale = mpmath.sqrt(sum((x - mean) ** 2 for x in values) / len(values) + eps)
        return [float((x - mean) / scale) for x in values]


def hard_rows(length, dtype):
    noise, info = np.random.default_rng(length).normal(size=(8, length)), np.finfo(dtype)
    lone = np.arange(length) == 1
    rows = [noise[0], noise[1] + 1e6, noise[2] * (float(info.max) / 8), noise[3] * float(info.tiny) * 1e6]
    rows += [lone * 1e4 + noise[4], 3e20 * (1 + lone * float(info.eps)), np.where(lone, -info.max, info.max)]
    return np.array(rows).astype(dtype)


@each_norm
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("eps", [0.0, 2.0**-17])
def test_bounds_on_hard_rows(f, dtype, eps):
    for length in (2, 7, 300):
        x = hard_rows(length, dtype)
        worst = accuracy.measure_rows(f.bind(eps=eps), x, want=np.array([exact(f, row, eps) for row in x]))
        assert worst.passes, (length, worst)


@each_norm
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("length", [3, 768, 600_001])
def test_bounds_on_many_rows(f, dtype, length):
    x = np.random.default_rng(0).normal(1, 2, (max(1_000_000 // length, 1), length)).astype(dtype)
    assert (worst := accuracy.measure_rows(f, x)).passes, worst


def test_hard_cases():
    assert_allclose(nl.layer_norm(np.float32([1e6, 1e6 + 1])), [-0.99998, 0.99998], rtol=1e-6)
    assert_allclose(nl.rms_norm(np.float32([3e30, 4e30])), [0.8485281, 1.1313709], rtol=1e-6)
    constant, dy = np.full(3, 3e30, np.float32), np.float32([1, 0, -1])
    assert not nl.layer_norm(constant).any()
    assert_allclose(nl.layer_norm.vjp(dy, constant), dy / np.sqrt(1e-5), rtol=1e-6)
    assert np.isnan(nl.layer_norm([1, np.nan, 2])).all() and np.isnan(nl.rms_norm([1, np.nan, 2])).all()


@pytest.mark.parametrize("shape", [(5, 3, 4), (40, 3, 200)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_against_pytorch(shape, dtype):
    torch.manual_seed(0)
    x, dy, weight, bias = (torch.randn(each).to(dtype) for each in (shape, shape, shape[1:], shape[1:]))
    for ours, theirs, args in (
        (nl.rms_norm, lambda x, weight: F.rms_norm(x, shape[1:], weight, 1e-6), (x, weight)),
        (nl.layer_norm, lambda x, weight, bias: F.layer_norm(x, shape[1:], weight, bias), (x, weight, bias)),
    ):
        leaves, wide = [a.clone().requires_grad_() for a in args], [a.double().requires_grad_() for a in args]
        y, want = ours(*leaves, axis=(1, 2)), theirs(*wide)
        wanted = [each.to(dtype) for each in (want, *torch.autograd.grad(want, wide, dy.double()))]
        torch.testing.assert_close([y, *torch.autograd.grad(y, leaves, dy)], wanted)


@each_norm
@pytest.mark.parametrize("eps", [0.0, 1e-5])
def test_the_gradients_by_parameters_are_zero_on_empty_rows(f, eps):
    x = np.zeros((3, 0))
    for weight in (2.0, np.ones((3, 1))):
        gradients = f.vjp(x, x, weight, eps=eps, wrt=("weight", "eps"))
        assert not any(map(np.any, gradients))


@each_norm
@pytest.mark.parametrize("shape", [(4,), [4], (1, 4), torch.Size([4])])
def test_pytorchs_shape_is_not_taken_for_a_weight(f, shape):
    for x in (np.arange(4.0)[None], torch.arange(4.0)[None]):
        assert_allclose(f(x, [4.0]), 4 * f(x))
        with pytest.raises(TypeError, match="axis"):
            f(x, shape)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_an_eps_of_none_is_pytorchs(dtype):
    x = torch.tensor([1.0, 2, 3, 4], dtype=dtype) * (1e-8 if dtype == torch.float64 else 1e-4)
    for got in (nl.rms_norm(x, eps=None), nl.rms_norm.bind(eps=None)(x), nl.get("rms_norm", "torch")(x)):
        torch.testing.assert_close(got, F.rms_norm(x, (4,), eps=None))
