"""Formulas with a tuple of results, with integer results and with labels as inputs, on each front end."""

import json
import pickle

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin.accuracy import measure
from nonlin.torch import GatedMLP

RANDOM = np.random.default_rng(0)
X, R, DY, DH = RANDOM.normal(size=(4, 5, 37))
W, LABELS, DL = RANDOM.uniform(0.5, 1.5, 37), RANDOM.integers(0, 37, 5), RANDOM.normal(size=5)


@nl.activation
def add_norm(x, residual, weight):
    h = x + residual
    return h, nl.rms_norm(h, weight)


def add_norm_reference(x, residual, weight):
    return x + residual, torch.rms_norm(x + residual, x.shape[-1:], weight, 1e-6)


def scores_reference(z, labels):
    log_p = z.log_softmax(-1)
    return log_p.gather(-1, labels[..., None]).squeeze(-1), log_p.exp(), z.argmax(-1), z.amax(-1, keepdim=True)


scores = nl.activation(scores_reference, name="scores")


def assert_same(got, want, tolerance=1e-12):
    for ours, theirs in zip(got, want, strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind)
        assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def tensors(*arrays):
    return tuple(map(torch.tensor, arrays))


def scores_gradient():
    """By the logits, from a cotangent for the first two results."""
    pullback = torch.func.vjp(lambda z: scores_reference(z, torch.tensor(LABELS))[:2], torch.tensor(X))[1]
    return pullback(tensors(DL, DY))[0]


SCORES = [y.numpy() for y in scores_reference(*tensors(X, LABELS))]


def test_values_and_both_modes_of_differentiation():
    want, pullback = torch.func.vjp(add_norm_reference, *tensors(X, R, W))
    for _ in range(4):  # a fast path takes the later ones
        got = add_norm(X, R, W)
        assert type(got) is tuple
        assert_same(got, want)
        assert_same(add_norm.vjp((DH, DY), X, R, W), pullback(tensors(DH, DY)))
    assert_same(add_norm.vjp((None, DY), X, R, W), pullback(tensors(0 * DH, DY)))
    assert_same(add_norm.vjp((DH, None), X, R, W), [DH, DH, 0 * W])
    changes = torch.func.jvp(add_norm_reference, tensors(X, R, W), tensors(DY, DH, W))[1]
    assert_same(add_norm.jvp((DY, DH, W), X, R, W), changes)


def test_results_for_entries_and_for_rows_mix():
    assert_same(scores(X, LABELS), SCORES)
    assert_same(scores(X.T.copy(), LABELS, axis=0), [y.T for y in SCORES])
    assert [y.shape for y in scores(X, LABELS, keepdims=True)] == [(5, 1), X.shape, (5, 1), (5, 1)]
    assert_same([scores.vjp((DL, DY, None, None), X, LABELS)], [scores_gradient()])
    assert_same([scores.vjp((DL, DY, LABELS, None), X, LABELS)], [scores_gradient()])
    assert not scores.jvp(DY, X, LABELS)[2].any()
    assert [type(y) for y in scores(list(X[0]), 3)] == [np.float64, np.ndarray, np.int64, np.ndarray]


def test_each_result_has_a_jacobian():
    of_label, of_probabilities, _, _ = scores.jacobian(X, LABELS)
    assert_same([of_label, of_probabilities], [np.eye(37)[LABELS] - nl.softmax(X), nl.softmax.jacobian(X)])


def test_an_unused_result_leaves_the_gradient_alone():
    f, x = nl.activation(lambda x: (np.sqrt(x), 2 * x)), np.array([-1.0, 0.0])
    assert f.vjp((None, 1.0), x).tolist() == [2, 2]
    assert jax.grad(lambda x: f(x)[1].sum())(jnp.array([-1.0, 0.0])).tolist() == [2, 2]
    assert_same(f.derivative(np.array([4.0])), [[0.25], [2.0]])
    assert_same(f.jacobian(np.array([4.0])), [[[0.25]], [[2.0]]])
    assert type(nl.activation(lambda x: (x,))(x)) is tuple


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_labels_never_decide_the_dtype(dtype):
    z = X.astype(dtype)
    assert [y.dtype.name for y in scores(z, LABELS)] == [dtype, dtype, "int64", dtype]
    assert [y.dtype.name for y in scores(z, LABELS, dtype="float64")] == ["float64", "float64", "int64", "float64"]
    assert scores.vjp((DL.astype(dtype), None, LABELS, None), z, LABELS).dtype == dtype


def test_an_input_that_is_compared_with_an_index_is_one():
    is_right = nl.activation(lambda z, labels: z.argmax(-1) == labels)(X.astype("float32"), X.argmax(-1) % 30)
    assert_array_equal(is_right, (X.argmax(-1) < 30).astype("float32"), strict=True)


def test_a_cast_to_float32_lasts_until_it_is_undone():
    f = nl.activation(lambda x: (x.float().sum(-1) * 2, (x.float() * 2).to(x.dtype), x.astype(np.float32).type_as(x)))
    x = np.full(4096, 100, "float16")
    assert [y.dtype.name for y in f(x)] == ["float32", "float16", "float16"]
    assert f(x)[0] == 819_200
    assert f.vjp((np.float32(1), None, None), x).dtype == "float16"
    assert nl.activation(lambda x: -f(x)[0])(x).dtype == "float32"


def test_out_takes_a_tuple():
    want, residual, y = add_norm(X, R, W), R.copy(), np.empty_like(X)
    got = add_norm(X, residual, W, out=(residual, y))
    assert got[0] is residual and got[1] is y
    assert_same(got, want, 0)
    x, residual = X.copy(), R.copy()
    assert_same(add_norm(x, residual, W, out=(residual, x)), want, 0)
    assert_same(add_norm(x := X.copy(), R, W, out=(x[::-1], None)), want, 0)
    assert_same(scores(X, LABELS, out=(None, None, np.empty(5, np.int64), np.empty((5, 1)))), SCORES)
    dy = DY.copy()
    assert_same(add_norm.vjp((DH, dy), X, R, W, out=(dy, None, W.copy())), add_norm.vjp((DH, DY), X, R, W), 0)


def test_a_bad_out_is_refused_before_anything_is_written():
    y = np.zeros_like(X)
    for out, error in [((y, y), ValueError), ((y, y[0]), ValueError), ((y,), TypeError), (y, TypeError)]:
        with pytest.raises(error, match="out"):
            add_norm(X, R, W, out=out)
    assert not y.any()


def test_bad_cotangents_and_shapes_are_refused():
    for dy in (DY, (DY,), (None, None)):
        with pytest.raises(TypeError, match="cotangent"):
            add_norm.vjp(dy, X, R, W)
    with pytest.raises(ValueError, match=r"result 1 .* share one shape"):
        nl.activation(lambda x, w: (x * w, w + 1))(X, W)
    with pytest.raises(ValueError, match="one result"):
        nl.gated(nl.activation(lambda x: (x, -x)))
    pair = nl.activation(lambda gate, up: (gate * up, gate))
    for call in (lambda: nl.gated_mlp(X, X, X, X.T, pair), lambda: GatedMLP(4, 4, pair), lambda: measure(pair, X, X)):
        with pytest.raises(TypeError, match="gives a tuple"):
            call()


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("length", [4, 300])
def test_the_first_extreme_or_nan_wins(name, length):
    x = np.zeros((7, length), np.float32)
    x[:, -4:] = [
        [1, 1, -1, -1],
        [1, np.nan, -5, np.nan],
        [np.inf] * 4,
        [-np.inf] * 4,
        [0] * 4,
        [-0.0] * 4,
        [0, 2, 3, -3],
    ]
    f = nl.activation(lambda x: getattr(np, name)(x, axis=-1))
    assert_same([f(x), f(x.T.copy(), axis=0), f(jnp.asarray(x))], [getattr(x, name)(-1)] * 3)
    assert f(x, axis=None) == getattr(x, name)()
    assert not f.vjp(1.0, x[:1]).any()


def test_an_index_stays_an_integer_under_sums_and_selections():
    def formula(x):
        top = x.argmax(-1)
        return np.where(x.max(-1) > 2, top + 1, -1), top - x.argmin(-1), top / 2

    assert_same(nl.activation(formula)(X), formula(X))


def test_a_position_beyond_float32_is_exact():
    x = np.zeros(2**24 + 4, np.float16)
    x[-1] = 1
    assert nl.activation(lambda x: x.argmax(-1))(x) == 2**24 + 3


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, labels: np.take_along_axis(x, labels[..., None], -1)[..., 0],
        lambda x, labels: torch.gather(x, -1, labels.long().unsqueeze(-1)).squeeze(-1),
        lambda x, labels: scores(x, labels)[0] + nl.logsumexp(x),
    ],
)
def test_a_label_out_of_range_is_refused_or_gives_nan(formula):
    f, bad = nl.activation(formula), np.array([0, 37, -1, 3, 4])
    for _ in range(4):
        assert_allclose(f(X, LABELS), X[range(5), LABELS])
    for labels in (bad, bad.clip(0), bad.clip(None, 9)):
        with pytest.raises(ValueError, match="out of range for a row of 37"):
            f(X, labels)
    with pytest.raises(TypeError, match="expected integers"):
        f(X, LABELS * 1.0)
    y, pullback = jax.vjp(lambda x: f(x, jnp.asarray(bad)), jnp.asarray(X))
    assert np.isnan(y).tolist() == np.isnan(pullback(jnp.ones(5))[0]).all(-1).tolist() == [0, 1, 1, 0, 0]


def test_labels_may_be_computed_or_keep_their_axis():
    f = nl.activation(lambda x, at: np.where(at < 0, 0, x.gather(-1, at.clamp(min=0))))
    at = np.array([[-100], [1], [36], [0], [-100]])
    assert_array_equal(f(X, at), np.where(at < 0, 0, np.take_along_axis(X, at.clip(0), -1)))
    with pytest.raises(ValueError, match="only one value for each row"):
        f(X, np.zeros(X.shape, int))
    special = np.array([[np.nan, 1, -np.inf]] * 3)
    assert_array_equal(f(special, np.arange(3)[:, None]), special[:1].T)
    at_top = nl.activation(lambda x, y: np.take_along_axis(y, x.argmax(-1, keepdims=True), -1))
    assert_array_equal(at_top(X, R)[:, 0], R[range(5), X.argmax(-1)])


def test_they_are_stored_whole():
    config = json.loads(json.dumps(scores.get_config()))
    for f in (pickle.loads(pickle.dumps(scores)), type(scores).from_config(config)):
        assert_same(f(X, LABELS), SCORES)
        with pytest.raises(ValueError, match="out of range"):
            f(X, LABELS + 37)


def test_jax():
    z, labels = jnp.asarray(X, "float32"), jnp.asarray(LABELS)
    assert_same(jax.jit(scores)(z, labels), SCORES, 1e-5)
    assert_same(jax.vmap(scores)(z, labels), SCORES, 1e-5)
    gradient = jax.grad(lambda z: (scores(z, labels)[0] * DL).sum() + (scores(z, labels)[1] * DY).sum())(z)
    assert_same([gradient], [scores_gradient()], 1e-5)
    assert jax.jvp(lambda z: scores(z, labels), (z,), (z,))[1][2].dtype == jax.dtypes.float0


def test_dask():
    x = da.from_array(X, ((3, 2), (20, 17)))
    assert_same(da.compute(*scores(x, da.from_array(LABELS, 3)), scheduler="sync"), SCORES)
    assert_same(da.compute(*add_norm(x, R, W), scheduler="sync"), add_norm(X, R, W))
    assert_same([scores.vjp((DL, DY, None, None), x, LABELS).compute(scheduler="sync")], [scores_gradient()])


def test_labelled_and_masked_arrays():
    frame, labels = pd.DataFrame(X, list("abcde")), pd.Series(LABELS, list("abcde"))[::-1]
    got = scores(frame, labels)
    assert [type(y) for y in got] == [pd.Series, pd.DataFrame, pd.Series, pd.DataFrame]
    assert_same(got, SCORES)
    assert_same([scores.vjp((pd.Series(DL, frame.index), DY, None, None), frame, labels)], [scores_gradient()])
    field = xr.DataArray(X.T, dims=("token", "row"))
    got = scores(field, xr.DataArray(LABELS, dims="row"), axis="token")
    assert_same([y.T for y in got], SCORES)

    top = nl.activation(lambda x: (x.argmax(-1), x - x.max(-1, keepdims=True)))
    assert [y["a"].shape for y in top(xr.Dataset({"a": field}))] == [(37,), (37, 5)]
    index, gaps = top(np.ma.masked_greater([[9.0, 1, 2], [9, 9, 9]], 5))
    assert (index.tolist(), gaps[0].tolist()) == ([2, None], [None, -1, 0])
    assert top(pd.DataFrame([[None, 1, 2], [None] * 3], dtype="Float64"))[0].dtype == "Int64"
    index, gaps = top(pl.col("x"))
    assert pl.DataFrame({"x": [1.0, 3, 2]}).select(index=index, gaps=gaps).rows() == [(1, -2), (1, 0), (1, -1)]
