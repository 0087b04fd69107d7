"""JAX as it runs on a GPU or a TPU, where every call becomes XLA's own operations."""

import itertools
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from ecosystem.selection import quick_and_slow

import nonlin as nl
from nonlin import accuracy
from nonlin.frontends.jax import primitive

ROWS = ("softmax", "log_softmax", "logsumexp")
AXES = (-1, 0, (0, 2), None)
UNARY = [name for name in nl.names() if type(nl.get(name)) is nl.Activation and name != "prelu"]
GATED = [name for name in nl.names() if isinstance(nl.get(name), nl.GatedActivation)]
INF, NAN = np.inf, np.nan


@pytest.fixture(autouse=True)
def without_our_kernels(monkeypatch):
    monkeypatch.setattr(primitive, "_gains_by_a_kernel", lambda _: False)


def assert_close_where_not_flushed(got, want, tolerance, slack=0.0):
    got = np.asarray(got, np.float64)
    with np.errstate(all="ignore"):
        want = np.where(np.abs(want) > np.finfo(np.float32).max, np.sign(want) * INF, want)
        allowed = tolerance * np.abs(want) + np.nan_to_num(slack, posinf=0) + 1e-34
        right = (np.abs(got - want) <= allowed) | (got == want) | (np.isnan(got) & np.isnan(want))
    assert right.all(), (got[~right][:3], want[~right][:3])


@pytest.mark.parametrize("name", UNARY)
def test_values_and_gradients_hold_their_tails(name):
    f, x = nl.get(name), accuracy.samples("float32", 6000)
    x = x[~(np.abs(x) < 1e-30) | (x == 0)]  # XLA flushes subnormals
    y, slope = jax.jit(jax.vmap(jax.value_and_grad(f)))(x)
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        nudge = 5e-7 * np.abs(wide)
        slack = nudge * np.abs(f.derivative(wide)) if f.definition.rounds_input is True else 0.0
        assert_close_where_not_flushed(y, f(wide), 2e-6, slack)
        assert_close_where_not_flushed(slope, f.derivative(wide), 2e-6, nudge * np.abs(f.derivative(wide, order=2)))


@pytest.mark.parametrize("name", GATED)
def test_gated_units_and_their_gradients(name):
    f, (gate, up, dy) = nl.get(name), np.random.default_rng(0).normal(0, 3, (3, 500)).astype(np.float32)
    y, pull = jax.vjp(f, gate, jnp.asarray(up))
    np.testing.assert_allclose(y, f(gate, up), rtol=2e-5)
    np.testing.assert_allclose(pull(dy), f.vjp(dy, gate, up), rtol=2e-5, atol=1e-6)


def test_hard_cases():
    x = jnp.array([0.0, -18.0])
    assert jax.grad(nl.sigmoid)(20.0) == pytest.approx(2.0612e-9, rel=1e-4, abs=0)
    assert jax.grad(nl.tanh)(10.0) == pytest.approx(8.2446e-9, rel=1e-4, abs=0)
    assert nl.gelu(jnp.float32(-6)) == pytest.approx(-5.9195e-9, rel=1e-4, abs=0)
    assert nl.log_softmax(x)[0] == pytest.approx(-1.5230e-8, rel=1e-4, abs=0)
    tiny = 1.5230e-8 * np.array([[1, -1], [-1, 1]])
    for differentiate in (jax.jacrev, jax.jacfwd):
        np.testing.assert_allclose(differentiate(nl.log_softmax)(x)[0], tiny[0], rtol=1e-4)
        np.testing.assert_allclose(differentiate(nl.softmax)(x), tiny, rtol=1e-4)
    np.testing.assert_allclose(jax.hessian(nl.logsumexp)(x), tiny, rtol=1e-4)
    assert [jax.grad(f)(0.0) for f in (nl.softplus, nl.sigmoid, nl.silu)] == [0.5, 0.25, 0.5]
    assert jax.grad(nl.elu)(100.0) == 1
    assert jax.grad(lambda x: jnp.sqrt(nl.relu(x)))(-1.0) == 0  # an infinite cotangent meets a zero slope


@pytest.mark.parametrize("name", ROWS)
def test_special_rows_and_their_gradients_match_numpy(name):
    f = nl.get(name)
    x = np.array([[1, -INF, 2], [-INF] * 3, [INF, 0, INF], [NAN, 1, 2], [NAN, 1, 2], [1, 2, 3]], np.float32)
    where = np.array([[1, 1, 1]] * 4 + [[0, 1, 1], [0, 0, 0]], bool)
    y, pull = jax.vjp(lambda x: f(x, where=where), x)
    dy = np.arange(y.size, dtype=np.float32).reshape(y.shape)
    np.testing.assert_allclose(y, f(x, where=where), rtol=1e-6)
    np.testing.assert_allclose(pull(dy)[0], f.vjp(dy, x, where=where), rtol=1e-6)
    np.testing.assert_array_equal(f(jnp.zeros((10, 0))), f(np.zeros((10, 0), np.float32)))


@pytest.mark.parametrize(
    ("name", "axis"),
    quick_and_slow([*zip(ROWS, AXES, strict=False), ("softmax", None)], itertools.product(ROWS, AXES)),
)
def test_scale_and_bias_along_any_axis(name, axis):
    random = np.random.default_rng(1)
    x, bias = random.normal(0, 3, (5, 40, 67)).astype(np.float32), random.normal(size=67).astype(np.float32)
    f = nl.get(name)
    want = f(x.astype(np.float64), axis, scale=0.3, bias=bias)
    np.testing.assert_allclose(f(jnp.asarray(x), axis, scale=0.3, bias=bias), want, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("with_bias", [False, True])
def test_large_scaled_logits_are_the_same_in_every_pass(with_bias):
    x = np.random.default_rng(2).normal(0, [[[1e5]], [[1e30]]], (2, 50, 7)).astype(np.float32)
    bias = x[:, :1] if with_bias else None
    logits = np.float32(0.3) * x + (bias if with_bias else 0)
    for f in (nl.log_softmax, nl.logsumexp):
        np.testing.assert_allclose(f(jnp.asarray(x), scale=0.3, bias=bias), f(logits), rtol=1e-5)
        np.testing.assert_allclose(jax.jit(lambda x, f=f: f(0.3 * x))(x), f(np.float32(0.3) * x), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["gelu", "silu", "tanh"])
def test_half_types_round_once(name, dtype):
    f, x = nl.get(name), accuracy.samples(dtype)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
        x = x[(np.abs(f(wide)) > 1e-30) & (np.abs(f.derivative(wide)) > 1e-30)]  # XLA flushes subnormals
    y, slope = jax.jit(jax.vmap(jax.value_and_grad(f)))(x)
    assert y.dtype == slope.dtype == x.dtype
    assert accuracy.measure(f, x, got=y).passes
    assert accuracy.measure(f, x, order=1, got=slope).passes


def test_a_half_precision_sum_does_not_stall():
    np.testing.assert_array_equal(nl.softmax(jnp.zeros((4096, 2), jnp.float16), 0), 2.0**-12)
    ones = jnp.ones((4096, 2), jnp.bfloat16)
    gradient = nl.prelu.vjp(ones, -ones, jnp.ones(2), wrt="slope")
    assert gradient.dtype == jnp.float32
    np.testing.assert_array_equal(gradient, -4096)


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def test_float64(x64):
    x = np.linspace(-30, 30, 1001)
    for f in (nl.gelu, nl.softplus, nl.log_softmax):
        y = f(jnp.asarray(x))
        assert y.dtype == np.float64
        np.testing.assert_allclose(y, f(x), rtol=4e-15)
    assert nl.gelu(jnp.arange(3)).dtype == np.float64
    assert nl.swish(jnp.ones(3, jnp.float32), np.float64(2)).dtype == np.float32


def test_dtypes():
    half = jnp.ones(3, jnp.bfloat16)
    assert nl.gelu(jnp.arange(3)).dtype == nl.gelu(jnp.array([True])).dtype == np.float32
    assert nl.swiglu(half, 2).dtype == nl.softmax(half, bias=jnp.ones(3)).dtype == ml_dtypes.bfloat16
    assert nl.swiglu(half, jnp.ones(3, jnp.float16)).dtype == np.float32
    with warnings.catch_warnings(action="error"):
        assert nl.hard_tanh(half, high=1e300).dtype == half.dtype
    assert isinstance(nl.swiglu(half, SimpleNamespace(__jax_array__=lambda: half)), jax.Array)
    assert isinstance(nl.swiglu([1, 2, 3], half), jax.Array)
    assert isinstance(nl.swiglu(np.ones(3, ">f4"), half), jax.Array)


def test_a_users_formula():
    @nl.activation
    def wavy(x, a=1.5):
        return np.sin(a * x) ** 2 / a + np.log1p(x * x) + np.arctan(x) + np.where(x > 0, np.sqrt(x), np.cos(x))

    x = np.linspace(-9, 9, 100, dtype=np.float32)
    y, slope = jax.vmap(jax.value_and_grad(wavy))(x)
    np.testing.assert_allclose(y, wavy(x), atol=1e-5)
    np.testing.assert_allclose(slope, wavy.derivative(x), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nl.gelu(x, out=x), TypeError, "immutable"),
        (lambda x: nl.gelu(x * 1j), TypeError, "real numbers"),
        (lambda x: nl.swiglu(x, "up"), TypeError, "real numbers"),
        (lambda x: nl.swiglu(x, jnp.ones(4)), ValueError, "do not broadcast"),
        (lambda x: nl.softmax(x, where=x), TypeError, "boolean"),
        (lambda x: nl.softmax(x, 2), ValueError, "axis"),
        (lambda x: nl.gelu.vjp(jnp.ones((2, 3)), x), ValueError, "dy has shape"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.ones(3))


@pytest.mark.parametrize(
    ("f", "is_eager"),
    quick_and_slow(
        [(nl.logsumexp, True), (nl.elu, True), (nl.sparsemax, False)],
        itertools.product([nl.logsumexp, nl.elu, nl.sparsemax], [False, True]),
    ),
)
def test_debug_nans_reports_only_a_true_nan(f, is_eager):
    x = jnp.zeros(2).at[0].set(100 * (f is nl.elu))
    poisoned = x * NAN
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit(is_eager):
        np.testing.assert_allclose(f(x), f(np.asarray(x)), rtol=1e-6)
        assert np.isfinite(jax.grad(lambda x: f(x).sum())(x)).all()
        with pytest.raises(FloatingPointError, match="nan"):
            f(poisoned)


def test_the_result_of_python_numbers_stays_weak():
    half = jnp.ones(3, jnp.bfloat16)
    for f in (nl.sigmoid, nl.logsumexp, nl.tanh.derivative, jax.grad(nl.tanh), lambda s: nl.reglu.vjp(s, s, 2)[0]):
        assert jax.jit(lambda s, h, f=f: f(s) * h)(1.0, half).dtype == half.dtype
    assert jax.jit(nl.reglu)(1.0, half).dtype == half.dtype
    assert jax.jit(lambda s, h: nl.sigmoid(s) * h)(1, half).dtype == half.dtype
    assert (nl.sigmoid(jnp.float32(1)) * half).dtype == (nl.sigmoid(jnp.asarray(1.0), dtype="float32") * half).dtype
    assert (nl.sigmoid(jnp.float32(1)) * half).dtype == np.float32
    for shape in ((2, 3), (0, 3)):
        y = nl.relu(jnp.full(shape, 2.0))
        assert (y * half).dtype == half.dtype
        np.testing.assert_array_equal(y, np.full(shape, 2))
