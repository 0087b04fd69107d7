"""Tuples, indices, entropy, the divergences and sampling, by each strategy, against PyTorch in float64."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nonlin as nl
from nonlin import accuracy
from nonlin.torch import Logits

from .checking import assert_close, to_numpy, widened
from .pairs import all_pairs

# A shape, an axis and a dtype, for the small device.
LAYOUTS = {
    "short": ((9, 21), 1, torch.bfloat16),
    "long": ((3, 520), 1, torch.float32),
    "ragged": ((2, 259), 1, torch.bfloat16),
    "few": ((1, 300), 1, torch.float32),
    "across": ((12, 8), 0, torch.float32),
    "long_across": ((70, 8), 0, torch.float32),
    "float64": ((2, 300), 1, torch.float64),
}


@nl.activation
def add_and_norm(x, residual):
    total = x + residual
    return total, nl.rms_norm(total)


@nl.activation
def mixed(x, y):
    """Results for each entry and for each row, of floats and of integers."""
    return nl.softmax(x) * y, nl.logsumexp(x), np.argmax(x, -1), np.argmin(y, -1)


@nl.activation
def scores(z, labels):
    return -nl.cross_entropy(z, labels, reduction="none"), nl.entropy(z), z.argmax(-1)


def entropy(x, axis):
    return -(x.softmax(axis) * x.log_softmax(axis)).sum(axis)


def kl(p, q, axis):
    return (p.softmax(axis) * (p.log_softmax(axis) - q.log_softmax(axis))).sum(axis)


def js(p, q, axis):
    middle = ((p.softmax(axis) + q.softmax(axis)) / 2).log()
    return (kl(p, middle, axis) + kl(q, middle, axis)) / 2


def their_add_and_norm(x, residual, axis):
    total = x + residual
    return total, total * (total.square().mean(axis, keepdim=True) + 1e-6).rsqrt()


# Ours, PyTorch's, and the number of inputs.
WORK = {
    "entropy": (nl.entropy, entropy, 1),
    "kl": (nl.kl_divergence, kl, 2),
    "js": (nl.js_divergence, js, 2),
    "add_and_norm": (add_and_norm, their_add_and_norm, 2),
    "mixed": (mixed, lambda x, y, axis: (x.softmax(axis) * y, x.logsumexp(axis), x.argmax(axis), y.argmin(axis)), 2),
}


def check_with_gradients(ours, theirs, tensors, ulps=64):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    wide = [x.detach().cpu().double().requires_grad_() if x.is_floating_point() else x.cpu() for x in tensors]
    got, want = (y if isinstance(y, tuple) else (y,) for y in (ours(*leaves), theirs(*wide)))
    floats = [(y, other) for y, other in zip(got, want, strict=True) if other.is_floating_point()]
    for y, other in zip(got, want, strict=True):
        if other.is_floating_point():
            assert_close(y, widened(other), ulps)
        else:
            assert y.dtype == torch.int64 and torch.equal(y.cpu(), other)
    cotangents = [torch.randn_like(y) for y, _ in floats]
    gradients = torch.autograd.grad([y for y, _ in floats], [x for x in leaves if x.requires_grad], cotangents)
    by, cotangents = [x for x in wide if x.requires_grad], [dy.cpu().double() for dy in cotangents]
    assert_close(gradients, list(map(widened, torch.autograd.grad([y for _, y in floats], by, cotangents))), ulps)


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(("name", "layout"), all_pairs(WORK, list(LAYOUTS)))
def test_values_and_gradients(device, name, layout):
    (ours, theirs, count), (shape, axis, dtype) = WORK[name], LAYOUTS[layout]
    tensors = [(torch.randn(shape, device=device) * 2).to(dtype) for _ in range(count)]
    check_with_gradients(lambda *x: ours(*x, axis=axis), lambda *x: theirs(*x, axis), tensors)


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("shape", [(6, 21), (6, 769)], ids=["short", "long"])
def test_scores_of_each_token(device, shape):
    z, labels = torch.randn(shape, device=device) * 3, torch.randint(shape[1], shape[:1], device=device)
    labels[:2] = torch.tensor([0, shape[1] - 1])
    check_with_gradients(
        scores,
        lambda z, labels: (-F.cross_entropy(z, labels, reduction="none"), entropy(z, 1), z.argmax(1)),
        [z, labels],
    )


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_argmax_takes_the_first_of_ties_and_any_nan(device, layout):
    (rows, length), axis, dtype = LAYOUTS[layout]
    rows, length = (rows, length) if axis else (length, rows)
    x = torch.randint(3, (max(rows, 5), length), device=device).to(dtype)
    x[0], x[1, [length // 2, -1]], x[2, -1], x[3, -2:] = -math.inf, math.nan, 7, math.inf
    x = x if axis else x.T.contiguous()
    assert torch.equal(nl.activation(lambda x: np.argmax(x, -1))(x, axis=axis), x.argmax(axis))


def test_an_index_beyond_the_digits_of_a_half_type(device):
    x = torch.zeros(2, 70_001, dtype=torch.bfloat16, device=device)
    x[0, 69_999] = x[1, 4097] = 1
    places = nl.activation(lambda x: np.argmax(x, -1))(x)
    assert places.tolist() == [69_999, 4097]
    assert nl.activation(lambda x, i: np.take_along_axis(x, i[..., None], -1))(x, places).tolist() == [[1], [1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_binary_cross_entropy(device, dtype):
    logits, labels = (torch.randn(7, 300, device=device) * 9).to(dtype), torch.rand(7, 300, device=device).to(dtype)
    for reduction in ("none", "mean"):
        check_with_gradients(
            lambda *x, reduction=reduction: nl.binary_cross_entropy(*x, reduction=reduction),
            lambda *x, reduction=reduction: F.binary_cross_entropy_with_logits(*x, reduction=reduction),
            [logits, labels],
        )


def hard_rows(length, dtype, device):
    """Flat, ordinary, confident, offset and half masked."""
    x = torch.randn(5, length) * torch.tensor([[0.01], [3], [1], [1], [1]])
    x[2, -1], x[3], x[4, 1::2] = 25, x[3] + 1e4, -math.inf
    return x.to(device, dtype)


@pytest.mark.parametrize(
    ("length", "dtype"), all_pairs([1000, 33_001], [torch.float32, torch.bfloat16], [(1000, torch.float32)]), ids=str
)
def test_the_bounds_of_entropy_and_the_divergences(device, set_limits, length, dtype):
    set_limits(few_blocks=1)
    p = hard_rows(length, dtype, device)
    q = (p + torch.randn_like(p) * torch.tensor([[1], [1e-3], [3], [1], [0]], device=device)).to(dtype)
    assert accuracy.measure_rows(nl.entropy, to_numpy(p.float()), got=to_numpy(nl.entropy(p))).passes
    for f in (nl.kl_divergence, nl.js_divergence):
        got, want = widened(f(p, q)), f(widened(p), widened(q))
        assert (abs(got - want) <= 16 * 2.0**-23 * (1 + nl.entropy(widened(p)) + want)).all()
        assert (got >= 0).all() and got[-1] == 0


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(
    ("limits", "layout"),
    all_pairs([{}, {"top_k": 9, "top_p": 0.9}], ["long", "short", "long_across", "ragged", "float64"]),
    ids=str,
)
def test_a_draw_is_where_the_running_total_passes(device, limits, layout):
    shape, axis, dtype = LAYOUTS[layout]
    x, uniform = (torch.randn(shape, device=device) * 2).to(dtype), torch.rand(shape[1 - axis], device=device)
    uniform[0], uniform[-1] = 0, 1 - 2**-24
    drawn = nl.sample(x, axis, temperature=0.5, uniform=uniform, **limits)
    assert drawn.dtype == torch.int64
    p = torch.from_numpy(nl.truncated_softmax(widened(x), axis, scale=2, **limits))
    own, total = (each.gather(axis, drawn.cpu().unsqueeze(axis)).squeeze(axis) for each in (p, p.cumsum(axis)))
    slack = 16 * 2.0**-23
    assert (own > 0).all() and (total - own - slack <= uniform.cpu()).all() and (uniform.cpu() < total + slack).all()


def test_greedy_and_impossible_draws(device):
    x = torch.randn(4, 40, device=device)
    x[1], x[2, 5] = -math.inf, math.nan
    drawn = nl.sample(x, temperature=torch.tensor([[0.0], [1], [1], [0]], device=device))
    assert drawn.tolist() == [x[0].argmax(), -1, -1, x[3].argmax()]


@pytest.mark.slow
def test_formulas_on_logits(device):
    tokens, classes = (5000, 8000) if device == "cuda" else (600, 40)
    x, teacher = torch.randn(2, tokens, 8, device=device)
    weight, labels = torch.randn(classes, 8, device=device), torch.randint(classes, (tokens,), device=device)
    check_with_gradients(
        lambda x, weight: nl.kl_divergence(Logits(teacher, weight.detach()), Logits(x, weight), reduction="mean"),
        lambda x, weight: kl(F.linear(teacher.cpu().double(), weight.detach()), F.linear(x, weight), 1).mean(),
        [x, weight],
    )
    check_with_gradients(
        lambda x, weight, labels: scores(Logits(x, weight), labels)[:2],
        lambda x, weight, labels: (-F.cross_entropy(x @ weight.T, labels, reduction="none"), entropy(x @ weight.T, 1)),
        [x, weight, labels],
    )
