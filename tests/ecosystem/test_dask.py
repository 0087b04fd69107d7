import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from ecosystem.row_functions import ROW_FUNCTIONS
from ecosystem.selection import quick_and_slow
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin as nl
from nonlin import accuracy

pytestmark = pytest.mark.filterwarnings("error")
ELEMENTWISE = [name for name in nl.names() if not nl.get(name).definition.program.spans_rows]
ROWS = (nl.softmax, nl.log_softmax, nl.logsumexp)
X = np.random.default_rng(0).normal(0, 3, (6, 10))
INF, NAN = np.inf, np.nan


@pytest.fixture(autouse=True)
def one_task_at_a_time():
    with dask.config.set(scheduler="synchronous"):
        yield


def lazy(x, chunks=4):
    return da.from_array(x, chunks)


def computed(y):
    """The values, after checking that what Dask was told about them is true."""
    assert isinstance(y, da.Array)
    values = y.compute()
    assert (values.shape, values.dtype) == (y.shape, y.dtype)
    return values


@pytest.mark.parametrize("name", quick_and_slow(["gelu", "prelu", "hard_tanh", "clamped_swiglu"], ELEMENTWISE))
def test_every_elementwise_activation_has_numpys_bits(name):
    f, x = nl.get(name), X.astype(np.float32)
    others = [x[0]] if name == "prelu" else [x[::-1]] * (len(f.inputs) - 1)
    f = f.bind(reduction="none") if name == "binary_cross_entropy" else f
    y = f(lazy(x), *others)
    assert y.chunks == lazy(x).chunks
    np.testing.assert_array_equal(computed(y), f(x, *others))


def test_methods_are_lazy_and_agree_with_numpy():
    snake = nl.activation(lambda x, a=2.0: x + np.sin(a * x) ** 2 / a)

    def methods(x):
        return [
            snake(x, a=3),
            snake.derivative(x, order=2),
            snake.vjp(x, x, wrt="a"),
            *nl.prelu.vjp(x, x, x[0], wrt=("x", "slope")),
            *nl.swiglu.vjp(x, x, 2 * x),
            nl.swiglu.jvp((x, x), x, x),
            nl.gelu.jacobian(x),
            nl.swiglu.packed(x, layout="gate_last"),
            nl.swiglu.packed.vjp(x[:, :5], x, layout="interleaved"),
            nl.gated_mlp(x, x, x, x.T),
            nl.gelu(x[0, 0]),
            nl.softmax.vjp(x, x, bias=x[0], wrt="bias"),
            *(y for f in ROWS for y in (f.jacobian(x), f.jvp(x, x), f.vjp(f(x, 0), x, 0))),
        ]

    def refuse(*_, **__):
        raise AssertionError("computed too early")

    with dask.config.set(scheduler=refuse):
        results = methods(lazy(X, (3, 5)))
    for got, want in zip(results, methods(X), strict=True):
        np.testing.assert_allclose(computed(got), want, rtol=1e-11, atol=1e-14)


def chunking(length):
    cuts = st.lists(st.integers(0, length), max_size=2)  # equal cuts give empty chunks
    return cuts.map(lambda cuts: tuple(np.diff([0, *sorted(cuts), length]).tolist()))


@settings(max_examples=40)
@given(
    st.tuples(chunking(6), chunking(10)),
    st.sampled_from(["softmax", "log_softmax", "logsumexp"]),
    st.sampled_from([0, -1, None, (1, 0)]),
)
def test_rows_across_any_chunks_match_scipy(chunks, name, axis):
    y = nl.get(name)(lazy(X, chunks), axis, scale=0.5)
    np.testing.assert_allclose(computed(y), getattr(scipy.special, name)(0.5 * X, axis=axis), rtol=1e-12)
    assert name == "logsumexp" or y.chunks == chunks


@pytest.mark.parametrize("f", ROWS)
def test_special_rows_across_chunks(f):
    x = np.array([[1, -INF, 2], [-INF] * 3, [INF, 0, INF], [1, 2, NAN], [NAN, 1, 2], [0, -18, -90]], np.float32)
    options = {"where": np.array([[1, 1, 1]] * 4 + [[0, 1, 1], [1, 1, 1]], bool), "bias": np.zeros((6, 1))}
    want = f(x, **options)
    dy = np.arange(want.size, dtype=np.float32).reshape(want.shape)
    np.testing.assert_allclose(computed(f(lazy(x, 1), **options)), want, rtol=1e-6)
    np.testing.assert_allclose(computed(f.vjp(dy, lazy(x, 1), **options)), f.vjp(dy, x, **options), rtol=1e-6)
    np.testing.assert_array_equal(computed(f(da.zeros((10, 0)))), f(np.zeros((10, 0))))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("f", ROWS)
def test_long_rows_across_chunks_hold_the_bounds(f, dtype):
    x = np.random.default_rng(1).normal(0, 2, (2, 70_000)).astype(dtype)
    y = computed(f(lazy(x, (2, 3000))))
    assert y.dtype == dtype
    assert accuracy.measure_rows(f, x, got=y).passes


def test_no_task_holds_a_whole_row():
    sizes = []
    with dask.callbacks.Callback(posttask=lambda key, result, *_: sizes.append(np.size(result))):
        nl.softmax(da.ones(10_000, chunks=100)).sum().compute()
    assert max(sizes) == 100


def test_unknown_chunk_lengths():
    x = lazy(X.ravel(), 16)
    x, positive = x[x > 0], X[X > 0]
    np.testing.assert_allclose(nl.softmax(x).compute(), nl.softmax(positive), rtol=1e-14)
    np.testing.assert_allclose(nl.logsumexp(x).compute(), nl.logsumexp(positive), rtol=1e-14)
    np.testing.assert_array_equal(nl.gelu.vjp(x, x).compute(), nl.gelu.vjp(positive, positive))


@pytest.mark.parametrize("f", [nl.gelu, *ROWS])
def test_masked_chunks(f):
    x = np.ma.masked_where((X > 1) | (np.arange(6) == 2)[:, None], X)
    got, want = computed(f(lazy(x))), f(x)
    np.testing.assert_array_equal(got.mask, want.mask)
    np.testing.assert_allclose(got.compressed(), want.compressed(), rtol=1e-13)


def of_unknown_width(x):
    return lazy(x)[..., da.ones(x.shape[-1], chunks=4) > 0]


def assert_same(got, want):
    np.testing.assert_array_equal(np.ma.getmaskarray(got), np.ma.getmaskarray(want))
    np.testing.assert_allclose(np.ma.compressed(got), np.ma.compressed(want), rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("name", quick_and_slow(["sparsemax", "layer_norm", "spread"], ROW_FUNCTIONS))
def test_other_row_functions_across_chunks(name):
    f = ROW_FUNCTIONS[name]
    assert name == "spread" or f(lazy(X)).chunks == lazy(X).chunks
    for x in (lazy(X), of_unknown_width(X)):
        assert_same(f.vjp(f(x), x).compute(), f.vjp(f(X), X))
    masked = np.ma.masked_greater(X, 2)
    assert_same(f(of_unknown_width(masked)).compute(), f(masked))


def test_the_loss_over_an_unknown_number_of_rows():
    for labels in (np.array([0, 9, -100, 3, 3, 5]), nl.softmax(X[::-1])):
        x, given = (of_unknown_width(each.T).T for each in (X, labels))
        assert_same(nl.cross_entropy(x, given).compute(), nl.cross_entropy(X, labels))
        assert_same(nl.cross_entropy.vjp(1.0, x, given).compute(), nl.cross_entropy.vjp(1.0, X, labels))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        nl.cross_entropy(of_unknown_width(X), labels)


def test_masked_chunks_that_the_array_does_not_declare():
    masked = np.ma.masked_greater(X, 2)
    x = da.from_delayed(dask.delayed(masked), X.shape, X.dtype).rechunk(4)
    for f in (nl.gelu, nl.softmax):
        assert_same(f(x).compute(), f(masked))
    with pytest.raises(TypeError, match="MaskedArray"):
        nl.layer_norm(x).compute()
    assert_same(nl.layer_norm(da.ma.masked_array(x)).compute(), nl.layer_norm(masked))


def test_keys_tell_calls_apart():
    x = lazy(X)
    first, second = (nl.activation(formula, name="same") for formula in (lambda x: x + 1, lambda x: x + 2))
    calls = [first(x), second(x), nl.elu(x, 1.0), nl.elu(x, 2.0), nl.softmax(x, 0), nl.softmax(x, 1)]
    assert len({y.name for y in calls}) == len(calls)
    assert nl.softmax(x, 0).name == calls[4].name


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nl.gelu(x, out=x), TypeError, "dask.array.store"),
        (lambda x: nl.gelu(x * 1j), TypeError, "real numbers"),
        (lambda x: nl.swiglu(x, np.ones(3)), ValueError, "do not broadcast"),
        (lambda x: nl.softmax(x, where=x), TypeError, "boolean"),
        (lambda x: nl.gelu(dask.delayed(x)), TypeError, "will not compute a Delayed"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(call, error, message):
    with pytest.raises(error, match=message):
        call(lazy(X))
