"""sparsemax, entmax, hardmax and truncated_softmax, against mpmath, the entmax package and Transformers' warpers."""

import entmax
import jax
import mpmath
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import nonlin as nl
from nonlin import accuracy

INF, NAN = np.inf, np.nan
FAMILY = {
    "sparsemax": nl.sparsemax,
    "entmax": nl.entmax,
    "entmax 1.1": nl.entmax.bind(alpha=1.1),
    "entmax 1": nl.entmax.bind(alpha=1),
    "hardmax": nl.hardmax,
    "top_k": nl.truncated_softmax.bind(top_k=2),
    "every limit": nl.truncated_softmax.bind(top_k=2, top_p=0.9, min_p=0.1),
}


def logits(length, spread, rows=0, dtype="float64"):
    return np.random.default_rng(length).normal(0, spread, (rows or max(3000 // length, 2), length)).astype(dtype)


def exact_entmax(row, alpha):
    """Equal entries are computed once, so a long row of ties is quick."""
    values, places, counts = np.unique(row.astype(float), return_inverse=True, return_counts=True)
    with mpmath.workprec(140):
        gaps, a = [mpmath.mpf(x) - values[-1] for x in values.tolist()], mpmath.mpf(alpha) - 1

        def entries(tau):
            return [max(1 + a * (gap - tau), 0) ** (1 / a) if a else mpmath.exp(gap - tau) for gap in gaps]

        low, high = mpmath.mpf(0), mpmath.mpf(16)
        for _ in range(80):
            middle = (low + high) / 2
            low, high = (middle, high) if mpmath.fdot(entries(middle), counts.tolist()) > 1 else (low, middle)
        return np.array([float(p) for p in entries(low)])[places]


@pytest.mark.parametrize("alpha", [1.0, 1.000001, 1.01, 1.25, 1.5, 1.9, 2.0, None])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_bounds(alpha, dtype):
    f = nl.sparsemax if alpha is None else nl.entmax if alpha == 1.5 else nl.entmax.bind(alpha=alpha)
    x = np.concatenate([logits(9, spread, 1, dtype) for spread in (0.01, 1, 8)])
    assert accuracy.measure_rows(f, x, want=np.array([exact_entmax(row, alpha or 2) for row in x])).passes
    for length in (2, 50, 1000, 70_000) if dtype != "float64" else ():
        for spread in (1e-4, 0.05, 1, 20):
            assert (worst := accuracy.measure_rows(f, logits(length, spread, dtype=dtype))).passes, (length, worst)


@pytest.mark.parametrize("length", [3, 40, 2000])
@pytest.mark.parametrize("spread", [0.01, 2])
def test_against_the_entmax_package(length, spread):
    x = torch.tensor(logits(length, spread, 5), requires_grad=True)
    alpha, dy = torch.linspace(1.1, 1.9, 5, dtype=torch.float64)[:, None].requires_grad_(), torch.randn_like(x)
    for ours, theirs, leaves in (
        (nl.sparsemax(x), entmax.sparsemax(x), [x]),
        (nl.entmax(x), entmax.entmax15(x), [x]),
        (nl.entmax(x, alpha=alpha), entmax.entmax_bisect(x, alpha, n_iter=60), [x, alpha]),
    ):
        got, want = ([y, *torch.autograd.grad(y, leaves, dy)] for y in (ours, theirs))
        torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("alpha", [1.001, 1.5, 1.9, 1.999, 2.0])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_entmax_with_many_ties_at_the_edge_of_its_support(alpha, dtype):
    x = np.zeros((5, 100_000), dtype)
    x[:, 0] = np.array([0.9, 0.999, 0.99999, 1 - np.finfo(dtype).eps, 1]) / max(alpha - 1, 0.05)
    f = nl.entmax.bind(alpha=alpha)
    assert (worst := accuracy.measure_rows(f, x, want=np.array([exact_entmax(row, alpha) for row in x]))).passes, worst
    assert_allclose(f(x).sum(-1, dtype=float), 1, rtol=40 * np.finfo(dtype).eps)


@pytest.mark.parametrize("alpha", [1.0, 1.000001, 1.001, 1.2])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_gradients_of_entmax_near_softmax(alpha, dtype):
    x, dy, step = np.array([0, 1, 2], dtype), np.array([1, -2, 0.5], dtype), 2.0**-20
    by_x, by_alpha = nl.entmax.vjp(dy, x, alpha=alpha, wrt=("x", "alpha"))
    change = exact_entmax(x, alpha + step) - exact_entmax(x, alpha - step)
    assert_allclose(by_alpha, dy @ change / (2 * step), rtol=2e-6)
    slopes = exact_entmax(x, alpha) ** (2 - alpha)
    assert_allclose(by_x, slopes * (dy - slopes @ dy / slopes.sum()), rtol=20 * np.finfo(dtype).eps)


def test_entmax_at_one_is_softmax():
    x = logits(50, 5, dtype="float32")
    assert accuracy.measure_rows(nl.softmax, x, got=nl.entmax(x, alpha=1)).passes
    far = nl.entmax.vjp(np.float32([1, 2, 3]), np.float32([0, -1e20, -1]), alpha=1.0, wrt="alpha")
    assert_allclose(far, nl.entmax.vjp([1, 3], [0, -1], alpha=1.0, wrt="alpha"), rtol=1e-6)
    assert not nl.entmax.vjp(np.ones((2, 3)), np.full((2, 3), -INF), alpha=np.ones((2, 1)), wrt="alpha").any()


def test_limits_that_are_off():
    x = logits(9, 1, 4)
    for off in ({"top_k": 0}, {"top_k": -1}, {"top_k": None}, {"top_k": np.array([[0], [-1], [9], [0]])}):
        assert_allclose(nl.truncated_softmax(x, **off), nl.softmax(x), rtol=1e-15)
        assert_allclose(nl.truncated_softmax.bind(top_k=2)(x, top_p=0.5, **off), nl.truncated_softmax(x, top_p=0.5))
    assert_array_equal(
        nl.truncated_softmax.bind(top_p=0.1, min_p=1)(x, top_p=None, min_p=None), nl.truncated_softmax(x)
    )
    assert (nl.truncated_softmax(x, top_k=np.array([[0], [2], [-1], [1]])) > 0).sum(-1).tolist() == [9, 2, 9, 1]


@pytest.mark.parametrize("library", ["jax", "torch"])
def test_limits_that_cannot_be_checked(library):
    def truncated(x, temperature, top_k):
        return nl.truncated_softmax(x, scale=1 / temperature, top_k=top_k)

    arrays = np.float32([1, 5, 2, -1]), np.float32([[0], [1], [1], [1]]), np.array([[2], [0], [-1], [-2]])
    if library == "jax":
        got = jax.jit(truncated)(*arrays)
    else:
        got = torch.compile(truncated, fullgraph=True, backend="aot_eager")(*map(torch.tensor, arrays))
    assert_allclose(got, [[NAN] * 4, nl.softmax(arrays[0]), nl.softmax(arrays[0]), [NAN] * 4], rtol=1e-6)
    with pytest.raises(ValueError, match="scale must be finite"):
        nl.truncated_softmax(arrays[0], scale=INF)


def test_a_nan_reaches_the_gradient_of_a_truncated_entry():
    x = np.array([1, 5, NAN, 4, -3, 2])
    assert np.isnan(nl.truncated_softmax.vjp(np.arange(6.0), x, top_k=3, top_p=0.9, min_p=0.1)).all()


@pytest.mark.parametrize("f", [nl.softmax, nl.log_softmax, nl.logsumexp, *FAMILY.values()])
def test_a_scale_of_zero_leaves_infinite_entries_as_they_are(f):
    x, mask = np.array([[1, -INF, 2, NAN], [INF, 0, 1, 2]]), np.array([True, True, True, False])
    want = f(np.array([[0, -INF, 0, -INF], [INF, 0, 0, -INF]]))
    for scale in (0, np.zeros((2, 1)), np.zeros(4)):
        assert_allclose(f(x, scale=scale, where=mask), want, equal_nan=False)
        by_x, by_scale = f.vjp(np.ones_like(want), x, scale=scale, where=mask, wrt=("x", "scale"))
        assert not by_x.any() and np.isfinite(by_scale).all()


def test_entmax_to_second_order():
    x, alpha = (
        torch.tensor(logits(5, 1, 2), requires_grad=True),
        torch.tensor([[1.001], [1.4]]).double().requires_grad_(),
    )
    assert torch.autograd.gradgradcheck(lambda x, alpha: nl.entmax(x, alpha=alpha), (x, alpha), fast_mode=True)


@pytest.mark.parametrize("f", [nl.sparsemax, nl.entmax, nl.entmax.bind(alpha=2.0)])
def test_a_long_flat_row_sums_to_one(f):
    assert_allclose(f(np.full(262_143, 7.0, np.float32)), 1 / 262_143, rtol=2e-6)


@pytest.mark.parametrize("length", [4, 64, 50_257])
@pytest.mark.parametrize("spread", [0.01, 4])
@pytest.mark.parametrize(
    ("k", "p", "least"), [(3, 1, 0), (None, 0.9, 0), (None, 1, 0.1), (50, 0.7, 0.02), (1, 0.01, 1)]
)
def test_against_the_warpers(length, spread, k, p, least):
    x = logits(length, spread)
    scores = TopKLogitsWarper(k or length)(None, TemperatureLogitsWarper(0.5)(None, torch.tensor(x)))
    scores = MinPLogitsWarper(least)(None, TopPLogitsWarper(p)(None, scores))
    options = {"top_k": k, "top_p": p, "min_p": least, "scale": 2}
    assert_allclose(nl.truncated_softmax(x, **options), scores.softmax(-1), rtol=1e-12)
    want = nl.softmax.vjp(x, x, scale=2, where=scores.isfinite().numpy())
    assert_allclose(nl.truncated_softmax.vjp(x, x, **options), want, rtol=1e-12)


AWKWARD = {
    "every binade": np.concatenate([2.0 ** np.arange(-149, 4), [0], -(2.0 ** np.arange(-149, 127))]),
    "neighbours": 1 + np.arange(300) * 2.0**-23,
    "masked by a large number": np.where(np.arange(300) % 2, np.linspace(-3, 3, 300), -3e38),
    "ties": np.arange(300) // 7 * 0.01,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_top_k_is_exact_on_awkward_rows(name):
    row = np.random.default_rng(0).permutation(AWKWARD[name]).astype(np.float32)
    k = np.arange(1, len(row) + 2)[:, None]
    kept = row >= np.sort(row)[::-1][np.minimum(k, len(row)) - 1]
    x = np.broadcast_to(row, kept.shape)
    assert_allclose(nl.truncated_softmax(x, top_k=k), nl.softmax(x, where=kept), rtol=1e-6)
    assert_array_equal(nl.truncated_softmax(x, top_k=k) > 0, nl.softmax(x, where=kept) > 0)


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_rows(name, dtype):
    f = FAMILY[name]
    x = np.array([[-INF, 3, NAN], [-INF] * 3, [INF, 1, INF], [1, NAN, 2], [1.4e8, 1.6e8, -INF], [5, 5, 5]], dtype)
    mask = np.arange(18).reshape(6, 3) != 2
    y, dx = f(x, where=mask), f.vjp(np.arange(18, dtype=dtype).reshape(6, 3), x, where=mask)
    tied = ([1, 0, 0], [1, 0, 0]) if name == "hardmax" else ([0.5, 0, 0.5], [1 / 3] * 3)
    assert_allclose(y, [[0, 1, 0], [0, 0, 0], tied[0], [NAN] * 3, [0, 1, 0], tied[1]], rtol=1e-5)
    assert not dx[[0, 1, 4]].any() and np.isfinite(dx[[2, 5]]).all() and np.isnan(dx[3]).all()
    assert f(np.array([7.0])).tolist() == [1] and f(np.zeros((10, 0))).shape == (10, 0)


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("length", [5, 33, 700])
def test_a_row_has_the_same_bits_whatever_the_other_rows(name, length):
    f, x = FAMILY[name], (logits(length, 1, 37) * np.geomspace(0.001, 10, 37)[:, None]).astype(np.float32)
    alone = np.array([f(row) for row in x])
    assert_array_equal(f(x), alone)
    assert_array_equal(f(x.T.copy(), axis=0).T, alone)


def test_the_largest_always_survives():
    assert nl.truncated_softmax(np.log([0.2, 0.5, 0.3]), top_p=0.001).tolist() == [0, 1, 0]


def test_hardmax_finds_the_first_of_more_than_float32_can_count():
    x = np.zeros(2**24 + 9, np.float16)
    x[-6:] = 1
    assert np.flatnonzero(nl.hardmax(x)).tolist() == [2**24 + 3]
    assert_array_equal(nl.hardmax(np.ones((2, 3, 2)).T, axis=(0, 2))[0, :, 0], 1)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"top_k": -2}, ValueError),
        ({"top_k": np.array([[1], [-2]])}, ValueError),
        ({"top_k": 2.5}, TypeError),
        ({"top_k": np.ones((2, 1))}, TypeError),
        ({"top_p": 0}, ValueError),
        ({"top_p": 1.5}, ValueError),
        ({"top_p": np.full(3, 0.5)}, ValueError),
        ({"min_p": -0.1}, ValueError),
        ({"alpha": 0.99}, ValueError),
        ({"alpha": 2.5}, ValueError),
    ],
)
def test_bad_limits_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        (nl.entmax if "alpha" in options else nl.truncated_softmax)(np.zeros((2, 3)), **options)
