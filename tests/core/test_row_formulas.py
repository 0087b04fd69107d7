"""Users' formulas along a row: random ones against PyTorch on every front end, and the rules of their shapes."""

import pickle

import dask.array as da
import jax
import numpy as np
import pandas as pd
import pytest
import random_rows
import torch
import torch.nn.functional as F
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from random_rows import ROW

import nonlin as nl
from nonlin.runtime.cpu import planner

FORMULAS = list(random_rows.draw(6, seed=0))
each_formula = pytest.mark.parametrize(("f", "reference"), FORMULAS, ids=[f.__name__ for f, _ in FORMULAS])
EVERY = ("x", "weight", "shift")


def case(f, reference, shape, seed=0):
    """Arguments and dy, then PyTorch's value and gradients. The weight is per column, and the shift one number."""
    random = np.random.default_rng(seed)
    args = random.normal(size=shape), random.uniform(0.5, 1.5, shape[-1]), np.array(0.3)
    y, pullback = torch.func.vjp(reference, *map(torch.tensor, args))
    dy = random.normal(size=y.shape)
    return args, dy, [y.numpy(), *(gradient.numpy() for gradient in pullback(torch.tensor(dy)))]


def assert_all_close(got, want, tolerance=1e-11):
    for ours, theirs in zip(got, want, strict=True):
        assert np.shape(ours) == theirs.shape
        assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * max(np.abs(theirs).max(), 1))


@each_formula
@pytest.mark.parametrize("shape", [(19, 5), (7, 37), (2, 3, 301)])
def test_values_and_gradients_on_numpy(f, reference, shape):
    args, dy, want = case(f, reference, shape)
    assert_all_close([f(*args), *f.vjp(dy, *args, wrt=EVERY)], want)


@each_formula
def test_other_axes_and_forward_mode(f, reference):
    (x, weight, shift), dy, want = case(f, reference, (21, 12))
    columns = x.T.copy(), weight[:, None], shift
    got = [f(*columns, axis=0).T, *f.vjp(dy.T, *columns, axis=0, wrt=EVERY)]
    assert_all_close([got[0], got[1].T, got[2][:, 0], got[3]], want)
    scattered = np.moveaxis(x.reshape(21, 3, 4), 0, 1).copy(), weight.reshape(3, 1, 4), shift
    y = f(*scattered, axis=(0, 2))
    assert_all_close([(np.moveaxis(y, 1, 0) if y.ndim == 3 else y).reshape(want[0].shape)], want[:1])
    primals, tangents = [(x, weight, shift), (x[::-1].copy(), weight - 1, np.array(2.0))]
    _, change = torch.func.jvp(reference, *(tuple(map(torch.tensor, each)) for each in (primals, tangents)))
    assert_all_close([f.jvp(tangents, *primals, wrt=EVERY)], [change.numpy()])


@each_formula
def test_rows_in_segments(f, reference, monkeypatch):
    monkeypatch.setattr(planner, "_LONGEST_WHOLE_ROW", 500)
    monkeypatch.setattr(planner, "_SEGMENT", 320)
    args, dy, want = case(f, reference, (2, 1001))
    assert_all_close([f(*args), *f.vjp(dy, *args, wrt=EVERY)], want)


@each_formula
def test_tensors_to_second_order(f, reference):
    args, dy, want = case(f, reference, (9, 1000))  # large enough for the values of each row to be saved
    leaves = [torch.tensor(x, requires_grad=True) for x in args]
    y = f(*leaves)
    assert_all_close([y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(dy), retain_graph=True)], want)

    def curvature(y):
        (slope,) = torch.autograd.grad(y, leaves[0], torch.tensor(dy), create_graph=True)
        return torch.autograd.grad(slope.sin().sum(), leaves[1])[0].numpy()

    assert_all_close([curvature(y)], [curvature(reference(*leaves))], 1e-9)


@pytest.mark.parametrize(
    "route", ["by_operations", pytest.param("by_triton", marks=[pytest.mark.linux, pytest.mark.slow])]
)
@each_formula
def test_other_devices(f, reference, route, request):
    request.getfixturevalue(route)
    args, dy, want = case(f, reference, (5, 70))
    leaves = [torch.tensor(x, requires_grad=True) for x in args]
    y = f(*leaves)
    assert_all_close([y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(dy))], want)


@each_formula
def test_jax(f, reference):
    args, dy, want = case(f, reference, (5, 70))
    y, pullback = jax.vjp(f, *(jax.numpy.asarray(x, "float32") for x in args))
    assert_all_close([y, *pullback(dy.astype("float32"))], want, 2e-5)


@each_formula
def test_dask(f, reference):
    (x, *parameters), dy, want = case(f, reference, (6, 70))
    lazy = da.from_array(x, ((4, 2), (30, 0, 39, 1)))
    assert_all_close(da.compute(f(lazy, *parameters), *f.vjp(dy, lazy, *parameters, wrt=EVERY), scheduler="sync"), want)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, gain=2.0: np.ones_like(x) * x.mean(-1, keepdims=True) * gain,
        lambda x: np.sum(np.ones_like(x), axis=-1) * x.mean(-1) + np.zeros_like(x.max(-1)),
        lambda x: np.maximum(np.zeros_like(x), x) / x.shape[-1],
    ],
)
def test_a_constant_like_an_array_has_its_shape(formula):
    f, x = nl.activation(formula), np.arange(6.0).reshape(2, 3) - 2.5
    assert_all_close([f(x)], [formula(x)])
    slopes = [(formula(x + step) - formula(x)).sum() / 0.25 for step in 0.25 * np.eye(6).reshape(6, 2, 3)]
    assert_all_close([f.vjp(1.0, x)], [np.reshape(slopes, x.shape)])


@nl.activation
def softmax_with_sink(x, sink=0.0):
    top = np.maximum(x.max(axis=-1, keepdims=True), sink)
    e = np.exp(x - top)
    return e / (np.sum(e, axis=-1, keepdims=True) + np.exp(sink - top))


X = np.random.default_rng(1).normal(size=(3, 4, 5))


@pytest.mark.parametrize(
    ("formula", "others"),
    [
        (lambda x, b: x.max(**ROW) + b, [2.0, X[..., :1], X[0, 0]]),
        (lambda x, b: x.sum(-1) - b, [2.0, X[..., 0], X[0, :, 0]]),
        (lambda x, b: x * b[..., None] / x.std(axis=-1)[..., None], [X[..., 0]]),
        (lambda x, b=1.0: np.log(np.exp(x * b).mean(-1)) / b, [2.0]),
    ],
)
def test_results_have_the_shape_that_numpy_gives(formula, others):
    f = nl.activation(formula)
    for b in others:
        assert_all_close([f(X, b), pickle.loads(pickle.dumps(f))(X, b)], [formula(X, b)] * 2)
        assert [np.shape(gradient) for gradient in f.vjp(f(X, b), X, b, wrt=("x", "b"))] == [X.shape, np.shape(b)]


def test_ambiguous_calls_are_refused():
    with pytest.raises(ValueError, match=r"must be one number.*keepdims=True"):
        nl.activation(lambda x, b=1.0: (x * b).sum(-1) / b)(X, X[0, 0])
    with pytest.raises(ValueError, match="reduces w along a row that only other arguments span"):
        nl.activation(lambda x, w: x / w.sum(**ROW))(X, X[..., :1])
    with pytest.raises(ValueError, match="has 3 axes, but the result"):
        nl.activation(lambda x, b: x.sum(-1) - b)(X, X, axis=1)


@pytest.mark.parametrize("length", [0, 1, 3, 200, 600_000])
@pytest.mark.parametrize("name", ["sum", "max", "min"])
def test_reductions_of_special_rows(name, length):
    x = np.ones((5, length), np.float32)
    x[:4, :1] = [[np.inf], [-np.inf], [np.nan], [3e38]]
    x[3, 64::64] = 3e38
    initial = {"sum": 0, "max": -np.inf, "min": np.inf}[name]
    with np.errstate(all="ignore"):
        want = getattr(np, name)(x, -1, initial=initial)
    f = nl.activation(lambda x: getattr(x, name)(-1))
    assert_array_equal(f(x), want)
    assert_array_equal(f(torch.from_numpy(x)), want)


def test_tied_maxima_share_their_gradient():
    assert nl.activation(lambda x: x.max(-1)).vjp(1.0, np.array([2.0, 1, 2])).tolist() == [0.5, 0, 0.5]


def test_a_reduction_that_is_not_taken_leaves_the_gradient_alone():
    f = nl.activation(lambda x: np.where(x.min(**ROW) > 0, np.sqrt(x).sum(**ROW) * x, 2 * x))
    assert f.vjp(1.0, np.array([-1.0, 4.0])).tolist() == [2, 2]


def test_masked_entries_are_left_out():
    x = np.ma.masked_invalid([[1.0, np.nan, 3.0], [np.nan] * 3])
    mean, centred = nl.activation(lambda x: x.mean(-1)), nl.activation(lambda x: x - x.mean(**ROW))
    assert mean(x).tolist() == [2, None]
    assert centred(x).tolist() == [[-1, None, 1], [None] * 3]
    assert mean.vjp(1.0, x).tolist() == [[0.5, None, 0.5], [None] * 3]
    assert nl.layer_norm(x, eps=0).tolist() == [[-1, None, 1], [None] * 3]


def test_labelled_arrays():
    f, frame = nl.activation(lambda x, target: x.mean(-1) - target), pd.DataFrame(X[0], list("abcd"))
    assert_allclose(f(frame, frame[0][::-1], axis="columns"), frame.mean(axis=1) - frame[0])
    field = xr.DataArray(X, dims=("a", "b", "c"))
    xr.testing.assert_allclose(f(field, field[:, 0].T, axis="b"), field.mean("b") - field[:, 0])


def test_jacobian():
    want = torch.func.vmap(torch.func.jacrev(lambda x: x.exp() / (x.exp().sum() + np.e)))(torch.tensor(X[0]))
    assert_all_close([softmax_with_sink.jacobian(X[0], 1.0)], [want.numpy()])
    assert_allclose(softmax_with_sink.jacobian(torch.tensor(X[0]), 1.0), want)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: torch.sigmoid(x) * x.clamp(-1, 1) + x.clamp(min=0.1).sqrt() + torch.clamp(x, max=0.2).exp(),
        lambda x: F.gelu(x, approximate="tanh") + F.silu(x) + F.softplus(x, beta=2) + F.leaky_relu(x, 0.2) + F.elu(x),
        lambda x: x.float().type_as(x) * 0 + x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: (x - x.max(dim=-1, keepdim=True).values) / x.var(dim=-1, keepdim=True) + torch.std(x, -1, True, True),
        lambda x: F.softmax(x, dim=-1) + x.log_softmax(-1) + torch.logsumexp(x, -1).unsqueeze(-1) / x.size(-1),
        lambda x: torch.where(x > 0, x.tanh(), torch.erf(x)).masked_fill(x > 1, 3) * x.detach() + torch.max(x, -x),
    ],
)
def test_pytorchs_spellings(formula):
    want, pullback = torch.func.vjp(formula, torch.tensor(X))
    f = nl.activation(formula)
    assert_all_close([f(X), f.vjp(X, X)], [want.numpy(), pullback(torch.tensor(X))[0].numpy()])


def test_estimators():
    f = nl.activation(lambda x: nl.straight_through(np.round(x), np.tanh(x)) + x * nl.stop_gradient(x))
    assert_all_close([f(X), f.derivative(X)], [np.round(X) + X * X, 1 / np.cosh(X) ** 2 + X])
    x = torch.tensor(X, requires_grad=True)
    y = nl.straight_through(nl.hardmax(x), nl.softmax(x))
    assert_array_equal(y.detach(), nl.hardmax(X))
    assert_allclose(torch.autograd.grad(y, x, x.detach())[0], nl.softmax.vjp(X, X))
