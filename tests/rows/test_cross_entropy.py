"""cross_entropy, against PyTorch and mpmath."""

import pickle

import dask.array as da
import jax
import numpy as np
import pandas as pd
import pytest
import textbook
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin import accuracy

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.normal(0, 3, (6, 11)), np.array([0, 10, -100, 3, 3, 7])
WEIGHT = RANDOM.uniform(0.5, 2, 11)


def reference(x, labels, scale=1, softcap=None, z_loss=0, weight=None, reduction="mean", **options):
    z = scale * x if softcap is None else softcap * (scale * x / softcap).tanh()
    weight = None if weight is None else torch.tensor(weight)
    counted = torch.tensor(True) if labels.is_floating_point() else labels != -100
    rows = F.cross_entropy(z, labels, weight, reduction="none", **options) + z_loss * z.logsumexp(1) ** 2 * counted
    if reduction != "mean":
        return rows if reduction == "none" else rows.sum()
    return (
        rows.mean()
        if labels.is_floating_point()
        else rows.sum() / (counted if weight is None else weight[labels[counted]]).sum()
    )


OPTIONS = {"scale": 0.5, "softcap": 4.0, "z_loss": 0.01, "weight": WEIGHT, "label_smoothing": 0.1}


@settings(max_examples=24)
@given(st.sets(st.sampled_from(list(OPTIONS))), st.sampled_from(["mean", "sum", "none"]), st.booleans(), st.booleans())
def test_against_pytorch(chosen, reduction, is_soft, has_positions):
    options = {name: OPTIONS[name] for name in sorted(chosen)} | {"reduction": reduction}
    x, labels = X, nl.softmax(X[::-1]) if is_soft else LABELS
    if has_positions:
        x, labels = (np.moveaxis(a.reshape(2, 3, *a.shape[1:]), 1, -1) for a in (x, labels))
    leaf = torch.tensor(x, requires_grad=True)
    want = reference(leaf, torch.tensor(labels), **options)
    dy = torch.rand_like(want)
    (gradient,) = torch.autograd.grad(want, leaf, dy)
    assert_allclose(nl.cross_entropy(x, labels, 1, **options), want.detach(), rtol=1e-12)
    assert_allclose(nl.cross_entropy.vjp(dy.numpy(), x, labels, 1, **options), gradient, atol=1e-14)
    got = nl.cross_entropy(leaf, torch.tensor(labels), dim=1, **options)
    torch.testing.assert_close((got, *torch.autograd.grad(got, leaf, dy)), (want, gradient))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_each_row_has_the_bound_of_log_softmax(dtype):
    x = np.concatenate([X, X * 10]).astype(dtype)
    got = np.stack([-nl.cross_entropy(x, np.full(12, label), reduction="none") for label in range(11)], -1)
    want = np.array([textbook.softmax_and_log(row)[1] for row in x])
    assert accuracy.measure_rows(nl.log_softmax, x, got=got, want=want).passes


def test_hard_cases():
    for ignored in (-np.inf, np.nan):
        x, labels = np.float32([[ignored, ignored], [0, 0]]), [-100, 0]
        for options in ({}, {"label_smoothing": 0.0, "z_loss": 0.0, "softcap": 9}):
            assert nl.cross_entropy(x, labels, **options) == np.log(np.float32(2))
            assert nl.cross_entropy.vjp(1.0, x, labels, **options).tolist() == [[0, 0], [-0.5, 0.5]]
    confident = np.array([20, 10], "bfloat16")
    loss, gradient = nl.cross_entropy(confident, 0), nl.cross_entropy.vjp(1.0, confident, 0)
    assert (loss.dtype, gradient.dtype) == (np.float32, confident.dtype)
    assert_allclose(loss, 4.5398899e-5, rtol=1e-6)
    assert_allclose(nl.cross_entropy.vjp(1.0, np.float32([30, 0]), 0), [-9.357623e-14, 9.357623e-14], rtol=1e-5)
    assert_allclose(gradient.astype(float), [-4.54e-5, 4.54e-5], rtol=4e-3)
    assert_allclose(nl.cross_entropy(np.zeros(100_000, np.float16), 5, label_smoothing=0.1), 11.512925, rtol=1e-6)
    assert (
        nl.cross_entropy(X, np.full(6, -100))
        == nl.cross_entropy(X[:0], LABELS[:0])
        == nl.cross_entropy(X[:0], X[:0])
        == 0
    )
    assert not nl.cross_entropy.vjp(1.0, X, np.full(6, -100)).any()
    assert nl.cross_entropy([0, -np.inf], 0) == nl.cross_entropy([0, -np.inf], [1.0, 0]) == 0
    assert nl.cross_entropy([0, -np.inf], 1) == np.inf
    assert nl.cross_entropy([1, -np.inf, 2], 0, scale=0) == np.log(2)


def test_the_logits_are_never_written_to_unless_they_are_out():
    x = torch.zeros(2, 9000, dtype=torch.bfloat16, requires_grad=True)
    loss = nl.cross_entropy(x, torch.tensor([0, 1]))
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert loss.dtype == torch.float32 and first.equal(second) and first[0, 0] == -0.5 and not x.any()
    for logits in (X.copy(), torch.tensor(X)):
        assert nl.cross_entropy.vjp(2.0, logits, LABELS, out=logits, **OPTIONS) is logits
        assert_allclose(logits, nl.cross_entropy.vjp(2.0, X, LABELS, **OPTIONS), rtol=1e-13)


def test_other_front_ends():
    want, gradient = nl.cross_entropy(X, LABELS, **OPTIONS), nl.cross_entropy.vjp(1.0, X, LABELS, **OPTIONS)
    f = pickle.loads(pickle.dumps(nl.cross_entropy.bind(**OPTIONS)))
    assert_allclose(f(da.from_array(X, (4, 5)), LABELS).compute(), want)
    assert_allclose(f(pd.DataFrame(X), pd.Series(LABELS)[::-1], weight=None), f(X, LABELS, weight=None))
    assert_allclose(f.jvp(X, X, LABELS), (gradient * X).sum())
    got = jax.jit(jax.value_and_grad(f))(jax.numpy.asarray(X), LABELS)
    assert_allclose(got[0], want, rtol=1e-6)
    assert_allclose(got[1], gradient, atol=1e-7)
    compiled = torch.compile(lambda x, labels: nl.cross_entropy(x, labels), fullgraph=True, backend="aot_eager")
    compiled(leaf := torch.tensor(X, requires_grad=True), torch.tensor(LABELS)).backward()
    assert_allclose(leaf.grad, nl.cross_entropy.vjp(1.0, X, LABELS), atol=1e-15)


def test_a_traced_label_out_of_range_gives_nan():
    losses = jax.jit(nl.cross_entropy.bind(reduction="none"))(X[:3], np.array([11, -1, 0]))
    assert_array_equal(np.isnan(losses), [True, True, False])


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize(
    ("labels", "options", "error", "cause"),
    [
        (LABELS + 1, {}, ValueError, "labels holds 11"),
        (LABELS, {"ignore_index": 0}, ValueError, "labels holds -100"),
        (LABELS[:, None], {}, ValueError, r"labels must be integers of shape \(6,\)"),
        (LABELS * 1.0, {}, TypeError, "labels must be integers"),
        (X > 0, {}, TypeError, "labels must be"),
        (LABELS, {"weight": WEIGHT[1:]}, ValueError, "weight needs one entry for each of 11"),
        (LABELS, {"reduction": "average"}, ValueError, "reduction must be"),
        (LABELS, {"label_smoothing": 2}, ValueError, "label_smoothing"),
        (LABELS, {"soft_cap": 2}, TypeError, "Did you mean 'softcap'"),
    ],
)
def test_bad_input_is_named(convert, labels, options, error, cause):
    with pytest.raises(error, match=cause):
        nl.cross_entropy(convert(X), convert(labels), **options)


MASK = (RANDOM.uniform(size=X.shape) < 0.7) | (np.arange(11) == LABELS[:, None])


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("options", [{}, OPTIONS])
def test_where_leaves_classes_out(is_soft, options):
    x, labels = np.where(MASK, X, np.nan), nl.softmax(X[::-1]) if is_soft else LABELS
    losses = nl.cross_entropy(x, labels, where=MASK, reduction="none", **options)
    gradient = nl.cross_entropy.vjp(1.0, x, labels, where=MASK, reduction="sum", **options)
    assert not gradient[~MASK].any()
    for row, kept in enumerate(MASK):
        label = labels[row, kept] if is_soft else labels[row] if labels[row] < 0 else kept[: labels[row]].sum()
        own = options | {"weight": WEIGHT[kept]} if options else {}
        assert_allclose(losses[row], nl.cross_entropy(X[row, kept], label, reduction="sum", **own), rtol=1e-13)
        assert_allclose(gradient[row, kept], nl.cross_entropy.vjp(1.0, X[row, kept], label, reduction="sum", **own))
    for_each_row = nl.cross_entropy(X, labels, where=np.ones((6, 1), bool), **options)
    assert_allclose(for_each_row, nl.cross_entropy(X, labels, **options), rtol=1e-13)


@pytest.mark.parametrize(("is_soft", "reduction"), [(False, "mean"), (False, "none"), (True, "mean")])
def test_gradients_by_other_arguments(is_soft, reduction):
    logits, labels = X.T[None], nl.softmax(X.T[None], 1) if is_soft else LABELS[None]
    given = {"logits": logits, **OPTIONS, **({"labels": labels} if is_soft else {})}
    f = nl.cross_entropy.bind(axis=1, reduction=reduction)
    dy = 2.0 if reduction == "mean" else RANDOM.normal(size=(1, 6))
    gradients = f.vjp(dy, wrt=tuple(given), **{"labels": labels, **given})
    for (name, value), gradient in zip(given.items(), gradients, strict=True):
        direction = RANDOM.normal(size=np.shape(value))
        up, down = (f(**{"labels": labels, **given, name: value + step * direction}) for step in (1e-6, -1e-6))
        assert np.shape(gradient) == np.shape(value)
        assert_allclose(np.sum(gradient * direction), np.sum(dy * (up - down)) / 2e-6, rtol=1e-6, err_msg=name)
        change = f.jvp(direction, wrt=name, **{"labels": labels, **given})
        assert_allclose(change, (up - down) / 2e-6, rtol=1e-6, atol=1e-8, err_msg=name)


@pytest.mark.parametrize("labels", [LABELS, nl.softmax(X[::-1])], ids=["classes", "probabilities"])
@pytest.mark.parametrize("name", ["z_loss", "label_smoothing"])
def test_the_gradient_by_an_option_that_is_zero(name, labels):
    slope = (nl.cross_entropy(X, labels, **{name: 0.5}) - nl.cross_entropy(X, labels)) / 0.5  # the loss is linear in it
    assert_allclose(nl.cross_entropy.vjp(1.0, X, labels, wrt=name), slope, rtol=1e-12)


def test_inside_a_formula():
    @nl.activation
    def scores(z, labels, temperature=1.0):
        return -nl.cross_entropy(z, labels, scale=1 / temperature, reduction="none"), nl.entropy(z), z.argmax(-1)

    leaf, labels = torch.tensor(X, requires_grad=True), torch.tensor(LABELS)
    want = -F.cross_entropy(leaf / 2, labels, reduction="none")
    got = scores(leaf, labels, 2.0)[0]
    torch.testing.assert_close(
        (got, *torch.autograd.grad(got.sum(), leaf)), (want, *torch.autograd.grad(want.sum(), leaf))
    )
    assert [y.dtype for y in scores(X.astype("bfloat16"), LABELS)] == [np.float32, np.float32, np.int64]
    assert_array_equal(np.isnan(jax.jit(scores)(X[:3], np.array([11, -1, 0]))[0]), [True, True, False])
    with pytest.raises(ValueError, match="labels holds 11"):
        scores(X, LABELS + (LABELS == 10))
    with pytest.raises(TypeError, match="labels: expected integers"):
        scores(X, X)
    distil = nl.activation(lambda z, teacher: nl.cross_entropy(z, nl.softmax(teacher), reduction="none"))
    assert_allclose(distil(X, X[::-1]), nl.cross_entropy(X, nl.softmax(X[::-1]), reduction="none"))
    agree = nl.activation(lambda z, teacher: nl.cross_entropy(z, teacher.argmax(-1), reduction="none"))
    assert_allclose(agree(X, X[::-1]), nl.cross_entropy(X, X[::-1].argmax(-1), reduction="none"))
    with pytest.raises(nl.FormulaError, match='reduction="none"'):
        nl.activation(lambda z, labels: nl.cross_entropy(z, labels))
