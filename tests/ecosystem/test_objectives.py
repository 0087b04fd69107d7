"""Tuples of results, indices, entropy, divergences, the binary loss and sampling, on each kind of array.

Each is compared with SciPy and NumPy, a row at a time.
"""

from itertools import product

import dask.array as da
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.special as sp
import xarray as xr
from ecosystem.selection import quick_and_slow
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl

pytestmark = pytest.mark.filterwarnings("error")
RANDOM = np.random.default_rng(0)
P, Q = RANDOM.normal(0, 2, (2, 5, 9))
LABELS, UNIFORM = np.array([0, 8, 3, 3, 5]), RANDOM.random(5)
ROWS, COLUMNS = list("abcde"), list("stuvwxyz_")


@nl.activation
def scores(z, labels):
    picked = np.take_along_axis(z, labels[..., None], -1)[..., 0]
    return picked, nl.cross_entropy(z, labels, reduction="none"), z.argmax(-1), z.argmin(-1), nl.softmax(z)


def kl(p, q):
    return sp.rel_entr(p, q).sum()


def js(p, q):
    return 0.3 * kl(p, mixture := 0.3 * p + 0.7 * q) + 0.7 * kl(q, mixture)


def draw(p, uniform):
    return np.argmax(np.cumsum(sp.softmax(p)) > uniform)


# Each case has a call on two matrices and two vectors, and the same on one row of each. An entry left out is -inf.
CASES = {
    "entropy": (lambda p, q, labels, u: nl.entropy(p), lambda p, q, label, u: sp.entr(sp.softmax(p)).sum()),
    "kl": (lambda p, q, labels, u: nl.kl_divergence(p, q), lambda p, q, label, u: kl(sp.softmax(p), sp.softmax(q))),
    "js": (
        lambda p, q, labels, u: nl.js_divergence(q, p, beta=0.3),
        lambda p, q, label, u: js(sp.softmax(q), sp.softmax(p)),
    ),
    "kl gradient": (
        lambda p, q, labels, u: nl.kl_divergence.vjp(u, p, q, wrt="q_logits"),
        lambda p, q, label, u: u * (sp.softmax(q) - sp.softmax(p)),
    ),
    "binary": (
        lambda p, q, labels, u: nl.binary_cross_entropy(p, nl.sigmoid(q), reduction="none"),
        lambda p, q, label, u: np.logaddexp(0, p) - sp.expit(q) * np.nan_to_num(p),
    ),
    "sample": (lambda p, q, labels, u: nl.sample(p, uniform=u), lambda p, q, label, u: draw(p, u)),
    "scores": (
        lambda p, q, labels, u: scores(p, labels),
        lambda p, q, label, u: (
            p[label],
            -sp.log_softmax(p)[label],
            p.argmax(),
            np.where(np.isinf(p), np.inf, p).argmin(),
            sp.softmax(p),
        ),
    ),
    "scores gradient": (
        lambda p, q, labels, u: scores.vjp((u, u, None, None, None), p, labels),
        lambda p, q, label, u: u * sp.softmax(p),
    ),
}
each_case = pytest.mark.parametrize("case", CASES)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def reference(case, p=P, q=Q):
    rows = [as_tuple(CASES[case][1](*row)) for row in zip(p, q, LABELS, UNIFORM, strict=True)]
    return [np.array(result) for result in zip(*rows, strict=True)]


def frame(new):
    return lambda x: new(dict(zip(COLUMNS, x.T, strict=True)))


def in_unknown_chunks(x):
    lazy = da.from_array(x, (2, 4)[: x.ndim])
    return lazy[da.from_array(np.ones(len(x), bool), 2)]


# How to make a matrix and a vector of each kind, and the types of the results.
KINDS = {
    "dask": (lambda x: da.from_array(x, (2, 4)), lambda x: da.from_array(x, 3), da.Array, da.Array),
    "dask of unknown size": (in_unknown_chunks, in_unknown_chunks, da.Array, da.Array),
    "pandas": (lambda x: pd.DataFrame(x, ROWS, COLUMNS), lambda x: pd.Series(x, ROWS)[::-1], pd.DataFrame, pd.Series),
    "xarray": (
        lambda x: xr.DataArray(x, dims=("row", "token")),
        lambda x: xr.DataArray(x, dims="row"),
        xr.DataArray,
        xr.DataArray,
    ),
    "polars frame": (frame(pl.DataFrame), pl.Series, pl.DataFrame, pl.Series),
    "polars arrays": (pl.Series, pl.Series, pl.Series, pl.Series),
    "arrow": (frame(pa.table), np.asarray, pa.Table, np.ndarray),
}


@each_case
@pytest.mark.parametrize("kind", quick_and_slow(set(KINDS) - {"dask of unknown size"}, KINDS))
def test_results_have_the_kind_and_the_dtype_of_the_reference(kind, case):
    matrix, vector, matrix_type, vector_type = KINDS[kind]
    results = as_tuple(CASES[case][0](matrix(P), matrix(Q), vector(LABELS), vector(UNIFORM)))
    for got, want in zip(results, reference(case), strict=True):
        assert isinstance(got, matrix_type if want.ndim == 2 else vector_type)
        assert kind != "pandas" or list(got.index) == ROWS
        assert_allclose(np.asarray(got), want, rtol=1e-11, atol=1e-14, strict=True)


@pytest.mark.parametrize("route", quick_and_slow(["kernels"], ["kernels", "operations"]))
def test_jax(route):
    def every_case(*arrays):
        return [as_tuple(ours(*arrays)) for ours, _ in CASES.values()]

    arrays, run = list(map(jnp.asarray, (P, Q, LABELS, UNIFORM))), jax.jit(every_case)
    run = run if route == "kernels" else jax.export.export(run)(*arrays).call
    for case, results in zip(CASES, run(*arrays), strict=True):
        for got, want in zip(results, reference(case), strict=True):
            assert got.dtype == jax.dtypes.canonicalize_dtype(want.dtype)
            assert_allclose(got, want, rtol=2e-5, atol=2e-6, err_msg=case)


def test_jax_differentiates_and_maps_an_objective():
    def ours(p, q, label):
        picked, loss, top, _, _ = scores(p, label)
        return picked + loss * top + nl.entropy(p) + nl.kl_divergence(q, p) + nl.binary_cross_entropy(p, nl.sigmoid(q))

    def theirs(p, q, label):
        log_p, log_q = jax.nn.log_softmax(p), jax.nn.log_softmax(q)
        binary = (jax.nn.softplus(p) - jax.nn.sigmoid(q) * p).mean()
        entropy, divergence = -(jnp.exp(log_p) * log_p).sum(), (jnp.exp(log_q) * (log_q - log_p)).sum()
        return p[label] - log_p[label] * p.argmax() + entropy + divergence + binary

    got, want = (jax.jit(jax.vmap(jax.grad(f, (0, 1))))(P, Q, LABELS) for f in (ours, theirs))
    assert_allclose(got, want, rtol=1e-4, atol=1e-5)


HIDDEN = np.zeros(P.shape, bool)
HIDDEN[0, 1:4] = HIDDEN[1, P[1].argmax()] = HIDDEN[2, P[2].argmin()] = HIDDEN[3, 0] = True
WITH_GAPS = {
    "masked": lambda x: x,
    "dask": lambda x: da.from_array(x, (2, 4), asarray=False),
    "pandas": lambda x: pd.DataFrame(x.data, dtype="Float64").mask(x.mask),
}


def as_masked(y):
    if isinstance(y, pd.Series | pd.DataFrame):
        return np.ma.masked_array(y.to_numpy(float, na_value=0), y.isna())
    return y.compute() if isinstance(y, da.Array) else y


@each_case
@pytest.mark.parametrize(
    ("kind", "under_the_mask"), quick_and_slow([("masked", np.nan), ("pandas", 50)], product(WITH_GAPS, [np.nan, 50]))
)
def test_a_masked_entry_is_left_out_of_both_rows(kind, under_the_mask, case):
    p = WITH_GAPS[kind](np.ma.masked_array(np.where(HIDDEN, under_the_mask, P), HIDDEN))
    results = as_tuple(CASES[case][0](p, Q, LABELS, UNIFORM))
    for got, want in zip(results, reference(case, *np.where(HIDDEN, -np.inf, [P, Q])), strict=True):
        got = as_masked(got)
        assert_array_equal(np.ma.getmaskarray(got), HIDDEN if want.ndim == 2 else False)
        assert_allclose(got.compressed(), want[~np.ma.getmaskarray(got)], rtol=1e-11, atol=1e-14)


def test_a_masked_label_or_picked_entry_gives_no_plausible_number():
    picked, loss, top, _, _ = scores(P, np.ma.masked_array([99, 8, 3, 3, 5], [True, False, False, False, False]))
    assert picked.mask.tolist() == loss.mask.tolist() == [True, False, False, False, False]
    assert_array_equal(top[1:], P[1:].argmax(-1))
    picked, loss, *_ = scores(np.ma.masked_array(P, HIDDEN), np.array([1, 8, 3, 3, 5]))
    assert not np.isfinite(picked.filled(np.nan)[0]) and not np.isfinite(loss.filled(np.nan)[0])


@pytest.mark.parametrize("kind", [*KINDS, "masked"])
def test_means_are_one_number(kind):
    matrix = KINDS[kind][0] if kind in KINDS else np.ma.masked_array
    p, q = matrix(P), matrix(Q)
    assert float(nl.kl_divergence(p, q, reduction="mean")) == pytest.approx(reference("kl")[0].mean())
    assert float(nl.binary_cross_entropy(p, nl.sigmoid(q))) == pytest.approx(reference("binary")[0].mean())
    gradient = nl.binary_cross_entropy.vjp(1.0, p, nl.sigmoid(q))
    assert type(gradient) is type(p) or kind == "masked"
    assert_allclose(np.asarray(gradient), (sp.expit(P) - sp.expit(Q)) / P.size)


@pytest.mark.parametrize("kind", KINDS)
def test_sample_draws_its_own_numbers(kind):
    drawn = nl.sample(KINDS[kind][0](np.tile(np.log(np.arange(1, 10)), (5, 1)) * 1.0), top_k=4)
    assert isinstance(drawn, KINDS[kind][3])
    first = np.asarray(drawn)
    assert first.dtype == np.int64 and set(first) <= {5, 6, 7, 8}
    assert_array_equal(np.asarray(drawn), first)  # a lazy result is the same each time that it is computed


def test_a_lazy_sample_holds_no_number_for_each_row():
    logits = da.zeros((10**11, 4), chunks=(10**10, 4))
    assert nl.sample(logits).shape == (10**11,)
    logits = da.zeros((4000, 4), chunks=(1000, 2))
    for each in (logits, logits[logits[:, 0] == 0], xr.DataArray(logits)):
        da.random.seed(0)
        drawn = np.asarray(nl.sample(each))
        assert_allclose(np.bincount(drawn), 1000, rtol=0.1)
        assert (drawn[:1000] != drawn[1000:2000]).any()


def test_named_axes():
    p, q = xr.DataArray(P.T, dims=("token", "row")), xr.DataArray(Q, dims=("row", "token"))
    assert_allclose(nl.kl_divergence(p, q, "token"), reference("kl")[0])
    assert_allclose(nl.binary_cross_entropy(p, nl.sigmoid(q), reduction="none").T, reference("binary")[0])
    assert_allclose(nl.entropy(xr.Dataset({"p": p}), "token")["p"], reference("entropy")[0])
    assert_array_equal(nl.sample(p, "token", temperature=0), P.argmax(-1))
    np.random.seed(0)
    temperature = xr.DataArray(np.repeat([0.0, 1e3], 50), dims="draw")
    drawn = nl.sample(p, "token", temperature=temperature)
    assert drawn.dims == ("row", "draw")
    assert (drawn[:, :50] == P.argmax(-1)[:, None]).all() and all(len(set(row)) > 3 for row in drawn[:, 50:].values)
    assert_array_equal(nl.sample(pd.DataFrame(P.T), "index", temperature=0), P.argmax(-1))
    with pytest.raises(ValueError, match="same dimensions"):
        nl.binary_cross_entropy(q, q.rename(row="other"))
    with pytest.raises(TypeError, match="no default generator"):
        nl.sample(xr.DataArray(jnp.asarray(P)))


def test_polars_expressions():
    table = pl.DataFrame({"p": P[0], "q": Q[0], "group": list("aaaabbbbb")})
    p, q = pl.col("p"), pl.col("q")
    assert table.select(nl.kl_divergence(p, q)).item() == pytest.approx(reference("kl")[0][0])
    entropies = table.group_by("group").agg(nl.entropy(p)).sort("group")["p"]
    assert_allclose(entropies, [sp.entr(sp.softmax(part)).sum() for part in (P[0, :4], P[0, 4:])])
    assert table.select(nl.sample(p, uniform=UNIFORM[0])).item() == reference("sample")[0][0]
    arrays = pl.DataFrame({"p": P, "label": LABELS, "u": UNIFORM})
    results = arrays.select(y.alias(str(i)) for i, y in enumerate(scores(p, pl.col("label"), axis=1)))
    for got, want in zip(results.iter_columns(), reference("scores"), strict=True):
        assert_allclose(got.to_numpy(), want, strict=True)
    assert_array_equal(arrays.select(nl.sample(p, 1, uniform=pl.col("u")))["p"], reference("sample")[0])
    terms = table.select(nl.binary_cross_entropy(p, nl.sigmoid(q), reduction="none"))["p"]
    assert_allclose(terms, reference("binary")[0][0])
    assert table.select(nl.binary_cross_entropy(p, nl.sigmoid(q))).item() == pytest.approx(terms.mean())
    with pytest.raises(TypeError, match="uniform="):
        nl.sample(p)
