"""binary_cross_entropy, against mpmath and PyTorch."""

import jax
import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin import accuracy

INF = np.inf
RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.normal(0, 4, (6, 5)), RANDOM.uniform(size=(6, 5))
WEIGHTS = {"weight": RANDOM.uniform(0.5, 2, (6, 1)), "pos_weight": RANDOM.uniform(0.5, 9, 5)}


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_the_bound_of_one_entry(dtype):
    x = accuracy.samples(dtype, 300)[:: 1 if dtype in ("float64", "float32") else 211]
    x = x[np.isfinite(x)]
    labels = np.resize([0, 1, 0.25, 1, 0, 2.0**-20, 1 - 2.0**-20], len(x))
    with mpmath.workprec(100):
        pairs = zip(map(mpmath.mpf, x.astype(float).tolist()), labels.tolist(), strict=True)
        want = [float(y * mpmath.log1p(mpmath.exp(-z)) + (1 - y) * mpmath.log1p(mpmath.exp(z))) for z, y in pairs]
    got = nl.binary_cross_entropy(x, labels, reduction="none")
    assert got.dtype == ("float64" if dtype == "float64" else "float32")
    assert accuracy.errors(got, want, got.dtype).max() <= 8
    assert nl.binary_cross_entropy.vjp(1.0, x, labels).dtype == x.dtype


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weights", [{}, WEIGHTS])
def test_against_pytorch(reduction, weights):
    leaves = [torch.tensor(x, requires_grad=True) for x in (X, LABELS)]
    options = {"reduction": reduction, **{name: torch.tensor(x) for name, x in weights.items()}}
    want, got = (f(*leaves, **options) for f in (F.binary_cross_entropy_with_logits, nl.binary_cross_entropy))
    dy = torch.rand_like(want)
    gradients = torch.autograd.grad(want, leaves, dy)
    torch.testing.assert_close((got, *torch.autograd.grad(got, leaves, dy)), (want, *gradients))
    f = nl.binary_cross_entropy.bind(reduction=reduction, **weights)
    assert_allclose(f(X, LABELS), want.detach(), rtol=1e-13)
    assert_allclose(f.vjp(dy.numpy(), X, LABELS), gradients[0], rtol=1e-12)
    assert_allclose(f.vjp(dy.numpy(), X, LABELS, wrt="labels"), gradients[1], rtol=1e-12)
    assert_allclose((f.jvp(X, X, LABELS) * dy.numpy()).sum(), (gradients[0].numpy() * X).sum(), rtol=1e-12)
    by_jax = jax.jit(jax.grad(lambda x: (f(x, LABELS) * dy.numpy()).sum()))(X)
    assert_allclose(by_jax, gradients[0], rtol=1e-5, atol=1e-7)


def test_confident_and_infinite_logits():
    x, labels = np.float32([30, -30, INF, -INF, INF, -INF, np.nan]), np.array([1, 0, 1, 0, 0, 1, 1])
    f, tiny = nl.binary_cross_entropy.bind(reduction="none"), np.exp(-30)
    for kind in (int, bool, float):
        assert f(x, labels.astype(kind)).dtype == np.float32
        assert_allclose(f(x, labels.astype(kind)), [tiny, tiny, 0, 0, INF, INF, np.nan], rtol=1e-6)
    assert_allclose(f.vjp(1.0, x, labels), [-tiny, tiny, 0, 0, 1, -1, np.nan], rtol=1e-6)
    assert_array_equal(f(x[:6], labels[:6], weight=0), 0)
    assert nl.binary_cross_entropy(x[:0], labels[:0]) == 0


def test_inside_a_formula():
    focal = nl.activation(lambda z, y: nl.binary_cross_entropy(z, y, reduction="none") * (nl.sigmoid(z) - y) ** 2)
    want = nl.binary_cross_entropy(X, LABELS, reduction="none") * (nl.sigmoid(X) - LABELS) ** 2
    assert_allclose(focal(X, LABELS), want, rtol=1e-14)


def test_labels_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"shape of the logits, \(6, 1\), not \(6,\)"):
        nl.binary_cross_entropy(X[:, :1], LABELS[:, 0])


def test_other_libraries_names():
    assert nl.get("BCEWithLogitsLoss", source="torch") is nl.binary_cross_entropy
    for name, source in (("binary_cross_entropy", "torch"), ("KLDivergence", "keras"), ("entropy", "scipy")):
        with pytest.raises(ValueError, match="takes probabilities"):
            nl.get(name, source=source)
