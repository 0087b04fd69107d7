"""Kinds of fault that other libraries have had, ruled out in every function where they can arise."""

import numpy as np
import pytest
import textbook
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin import accuracy

INF, NAN = np.inf, np.nan
DTYPES = ["float64", "float32", "float16", "bfloat16"]
ELEMENTWISE = [f for f in map(nl.get, nl.names()) if type(f) is nl.Activation and f is not nl.prelu]


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("name", "order", "x", "want"),
    [
        *((name, 0, -INF, 0) for name in ("silu", "gelu", "mish", "hard_swish", "gelu_tanh", "quick_gelu")),
        ("gelu", 0, INF, INF),
        ("softsign", 0, INF, 1),
        ("gelu", 0, 3e38, 3e38),
        ("hard_swish", 0, 3e38, 3e38),
        ("squareplus", 0, 3e38, 3e38),
        ("softplus", 0, 100, 100),
        ("gelu_tanh", 1, 1e20, 1),
        ("gelu", 0, -6, -5.9195e-9),
        ("gelu_tanh", 0, -6, -8.4396e-11),
        ("sigmoid", 0, -18, 1.5230e-8),
        ("sigmoid", 0, -60, 8.7565e-27),
        ("sigmoid", 1, 20, 2.0612e-9),
        ("tanh", 1, 10, 8.2446e-9),
        ("elu", 1, 100, 1),
        ("softplus", 1, 0, 0.5),
        ("sigmoid", 1, 0, 0.25),
        ("silu", 1, 0, 0.5),
        ("gelu", 1, 0, 0.5),
        ("softplus", 2, 0, 0.25),
        ("sqrt_softplus", 1, 0, 0.30028),
        ("squareplus", 1, 0, 0.5),
        ("softsign", 1, 0, 1),
        ("mish", 1, 0, 0.6),
    ],
)
def test_known_values(name, order, x, want):
    f = nl.get(name)
    assert_allclose(f.derivative(f32(x), order=order) if order else f(f32(x)), want, rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("f", [nl.glu, nl.swiglu, nl.geglu, nl.geglu_tanh, nl.quick_geglu])
def test_an_activation_that_underflows_still_passes_an_infinite_up(f, dtype):
    gate = np.array([-20, -200, -6e4, -6e4 if dtype == "float16" else -1e31], dtype)
    up, want = np.full(4, INF, dtype), [INF if f is nl.glu else -INF] * 4
    assert f(gate, up).tolist() == f.vjp(np.ones_like(up), gate, up)[0].tolist() == want


@pytest.mark.parametrize(
    ("f", "slopes"),
    [
        (nl.step, {0: 0}),
        (nl.relu, {0: 0}),
        (nl.relu6, {0: 0, 6: 0}),
        (nl.leaky_relu, {0: 0.01}),
        (nl.threshold, {1: 0}),
        (nl.elu.bind(alpha=2), {0: 2}),
        (nl.celu.bind(alpha=2), {0: 1}),
        (nl.selu, {0: 1.7580993408473766}),
        (nl.hard_sigmoid, {-3: 0, 3: 0}),
        (nl.hard_tanh, {-1: 0, 1: 0}),
        (nl.hard_swish, {-3: 0, 3: 1}),
        (nl.hard_shrink, {-0.5: 0, 0.5: 0}),
        (nl.soft_shrink, {-0.5: 0, 0.5: 0}),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_slopes_at_kinks(f, slopes, dtype):
    assert_allclose(f.derivative(np.array(list(slopes), dtype)), list(slopes.values()), rtol=2e-7)


@pytest.mark.parametrize("f", ELEMENTWISE, ids=lambda f: f.__name__)
def test_nan_comes_only_from_nan(f):
    for dtype in ("float32", "float64"):
        x = accuracy.samples(dtype, 6000)
        if f.__name__ in textbook.POLES:
            x = abs(x[~(abs(x) > 1)] if f is nl.logit else x)
        one = np.ones_like(x)
        assert_array_equal(np.isnan(f(x)), np.isnan(x))
        for slope in (f.derivative(x), f.vjp(one, x), f.jvp(one, x)):
            assert_array_equal(np.isnan(slope), np.isnan(x) & (f is not nl.identity))
        for name in f.definition.defaults:
            assert not any(
                np.isnan(f.vjp(1.0, value, wrt=name)) for value in np.array([0, 1e30, -1e30, 100, -800], dtype)
            ), name


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        *((name, 0, 1) for name in ("sigmoid", "laplace", "hard_sigmoid", "sparse_sigmoid")),
        *((name, -1, 1) for name in ("tanh", "softsign")),
        ("softcap", -30, 30),
        ("elu", -1, INF),
        ("softplus", 0, INF),
        ("log_sigmoid", -INF, 0),
    ],
)
def test_bounded_functions_keep_their_range(name, low, high, dtype):
    x = np.concatenate([np.linspace(-40, 40, 400_001), np.geomspace(40, 6e4, 50_000), -np.geomspace(40, 6e4, 50_000)])
    y = nl.get(name)(x.astype(dtype)).astype(np.float64)
    assert low <= y.min() and y.max() <= high


def test_zero_parameters_meet_infinity():
    assert_array_equal(nl.leaky_relu(f32(-INF), slope=0), [0])
    assert_array_equal(nl.swish(f32(-INF, INF, 2), beta=0), [-INF, INF, 1])
    assert_array_equal(nl.swish(f32(-INF, INF), beta=-1), [-INF, 0])
    assert_array_equal(nl.hard_sigmoid(f32(INF), slope=0), [0.5])
    assert_array_equal(nl.squareplus(f32(-1, 0, 1e-30, 2), b=0), f32(0, 0, 1e-30, 2))


def test_a_dead_unit_blocks_any_gradient():
    assert_array_equal(nl.relu.vjp(f32(INF, NAN), f32(-1, -1)), [0, 0])


def test_the_largest_entry_keeps_its_tiny_logarithm():
    x, first = f32(0, -18), f32(1, 0)
    assert_allclose(nl.log_softmax(x)[0], -1.5230e-8, rtol=1e-4)
    for gradient in (nl.log_softmax.vjp(first, x), nl.softmax.vjp(first, x), nl.softmax.jvp(first, x)):
        assert_allclose(gradient, [1.5230e-8, -1.5230e-8], rtol=1e-4)
    assert_allclose(nl.log_softmax.jvp(first, x), [1.5230e-8, -1], rtol=1e-4)
    assert_allclose(nl.softmax.jacobian(x), [[1.5230e-8, -1.5230e-8], [-1.5230e-8, 1.5230e-8]], rtol=1e-4)
    assert_allclose(nl.log_softmax.jacobian(x), [[1.5230e-8, -1.5230e-8], [-1, 1]], rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("copies", [1, 40])
def test_special_rows(dtype, copies):
    half = np.log(0.5)
    rows = [
        ([0, -INF, 0], [0.5, 0, 0.5], [half, -INF, half], -half),
        ([-INF, -INF, -INF], [0, 0, 0], [-INF, -INF, -INF], -INF),
        ([INF, 6e4, INF], [0.5, 0, 0.5], [half, -INF, half], INF),
        ([1, NAN, INF], [NAN] * 3, [NAN] * 3, NAN),
        ([NAN, -INF, -INF], [NAN] * 3, [NAN] * 3, NAN),
        ([100, 1000, -500], [0, 1, 0], [-900, 0, -1500], 1000),
    ]
    x, *wanted = (np.array(column * copies) for column in zip(*rows, strict=True))
    x = x.astype(dtype)
    for f, want in zip((nl.softmax, nl.log_softmax, nl.logsumexp), wanted, strict=True):
        y = f(x)
        assert_allclose(y.astype(float), want, rtol=2.0**-7)
        gradient = f.vjp(np.arange(y.size).reshape(y.shape).astype(dtype), x).astype(float)
        assert gradient[0, 1] == 0 and not gradient[1].any()
        assert np.isfinite(gradient[[0, 1, 2, 5]]).all() and np.isnan(gradient[3]).all()


@pytest.mark.parametrize("f", [nl.softmax, nl.log_softmax, nl.logsumexp])
def test_masked_values_reach_nothing(f):
    x, mask = f32(1, NAN, 2, INF), np.array([True, False, True, False])
    y = f(x, where=mask, scale=2.0)
    dy = f32(3)[0] if f is nl.logsumexp else f32(3, NAN, 1, INF)
    kept = dy if f is nl.logsumexp else dy[mask]
    assert_array_equal(y if f is nl.logsumexp else y[mask], f(x[mask], scale=2.0))
    dx, dscale = f.vjp(dy, x, where=mask, scale=2.0, wrt=("x", "scale"))
    assert_array_equal(dx[~mask], 0)
    assert_allclose(dx[mask], f.vjp(kept, x[mask], scale=2.0), rtol=1e-6)
    assert_allclose(dscale, f.vjp(kept, x[mask], scale=2.0, wrt="scale"), rtol=1e-6)


def test_half_precision_sums_do_not_stall():
    zeros = np.zeros((4096, 40), np.float16)
    assert (nl.softmax(zeros, axis=0) == 2.0**-12).all()
    assert (nl.softmax(zeros.T.copy()) == 2.0**-12).all()


@pytest.mark.parametrize("length", [1, 16_384, 32_768, 32_769, 65_537, 262_144])
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_wide_rows(length, dtype):
    x = np.zeros((2, length), dtype)
    assert_array_equal(nl.softmax(x, out=x), np.array(1 / length).astype(dtype))


def test_empty_axes():
    assert (
        nl.log_softmax(np.zeros((10, 0))).shape == nl.softmax.vjp(np.zeros((10, 0)), np.zeros((10, 0))).shape == (10, 0)
    )
    assert_array_equal(nl.logsumexp(np.zeros((2, 0))), [-INF, -INF])
    assert nl.logsumexp(np.zeros((0, 2))).shape == (0,)
    assert nl.gelu(np.zeros((0, 3), np.float16)).dtype == np.float16
    assert nl.softmax.jacobian(np.zeros((3, 0))).shape == (3, 0, 0)
    assert nl.prelu.vjp(np.zeros((0, 2)), np.zeros((0, 2)), np.ones(2), wrt="slope").tolist() == [0, 0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("f", [nl.gelu, nl.mish, nl.relu, nl.leaky_relu.bind(slope=0.3), nl.tanh.derivative], ids=str)
def test_bits_do_not_depend_on_position_or_threads(f, dtype, thread_count):
    x = np.random.default_rng(0).normal(0, 4, 2048).astype(dtype)
    whole = f(x)
    assert np.concatenate([f(x[i : i + 1]) for i in range(x.size)]).tobytes() == whole.tobytes()
    assert f(x[::-1])[::-1].tobytes() == f(np.repeat(x, 3)[::3]).tobytes() == whole.tobytes()
    for threads in (1, 2, 5):
        thread_count(threads)
        assert f(np.tile(x, 100)[3:]).tobytes() == np.tile(whole, 100)[3:].tobytes()
