"""sample, against running totals of the probabilities, and by its frequencies."""

import jax
import numpy as np
import pytest
import scipy.stats
import torch
import xarray
from numpy.testing import assert_array_equal

import nonlin as nl
from nonlin.graph.lowering import lower
from nonlin.graph.primitive import SINGLE
from nonlin.graph.schedule import schedule_of
from nonlin.targets.llvm.isa import AVX2

INF, NAN = np.inf, np.nan
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(0, 2, (8, 12)).astype(np.float32)
UNIFORM = RANDOM.uniform(size=8)
LIMITS = [{}, {"top_k": 5, "top_p": 0.9, "min_p": 0.05}]


@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("length", [1, 2, 9, 65, 1000, 50_257])
def test_the_draw_is_where_the_running_total_passes(length, dtype, limits):
    random, rows = np.random.default_rng(length), 3 + 20_000 // length
    x = (random.normal(size=(rows, length)) * np.geomspace(0.01, 8, rows)[:, None]).astype(dtype)
    uniform = random.uniform(size=rows)
    drawn = nl.sample(x, temperature=0.5, uniform=uniform, **limits)
    assert drawn.dtype == np.int64 and drawn.shape == (rows,)
    wide = "float64" if dtype == "float64" else "float32"
    p = nl.truncated_softmax(x, scale=2, dtype=wide, **limits).astype(np.longdouble)
    own, total = (np.take_along_axis(each, drawn[:, None], -1)[:, 0] for each in (p, p.cumsum(-1)))
    slack = 16 * np.finfo(wide).eps
    assert (own > 0).all() and (total - own - slack <= uniform).all() and (uniform < total + slack).all()
    assert_array_equal(nl.sample(x.T.copy(), 0, temperature=0.5, uniform=uniform, **limits), drawn)


@pytest.mark.parametrize("length", [7, 1024, 40_000])
@pytest.mark.parametrize("convert", [np.asarray, jax.numpy.asarray])
def test_both_ends_of_uniform_never_draw_an_impossible_entry(length, convert):
    x = np.random.default_rng(1).normal(size=(20, length)).astype(np.float32)
    x[:, :2] = x[:, -3:] = -INF
    assert (nl.sample(convert(x), uniform=np.zeros(20)) == 2).all()
    for top in (np.nextafter(1, 0), np.nextafter(np.float32(1), 0)):
        assert (nl.sample(convert(x), uniform=np.full(20, top)) == length - 4).all()
    second = np.sort(np.argsort(x)[:, -2:])
    assert_array_equal(nl.sample(convert(x), top_k=2, uniform=0.0), second[:, 0])
    assert_array_equal(nl.sample(convert(x), top_k=2, uniform=np.nextafter(1, 0)), second[:, 1])


def test_a_total_that_only_reaches_uniform_does_not_pass_it():
    assert_array_equal(nl.sample(np.zeros(256, np.float32), uniform=np.arange(256) / 256), np.arange(256))


@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize(("convert", "seed"), [(np.asarray, np.random.seed), (torch.as_tensor, torch.manual_seed)])
def test_frequencies_from_the_default_generator(convert, seed, limits):
    temperatures, p = np.full((40_000, 1), 1.5), nl.truncated_softmax(X[0].astype(float), scale=1 / 1.5, **limits)
    seed(0)
    drawn = np.asarray(nl.sample(convert(X[0]), temperature=convert(temperatures), **limits))
    counts = np.bincount(drawn, minlength=len(p))
    assert not counts[p == 0].any() and scipy.stats.chisquare(counts[p > 0], p[p > 0] * len(drawn)).pvalue > 1e-3
    seed(0)
    repeats = [np.asarray(nl.sample(convert(X[0]), temperature=convert(temperatures), **limits)) for _ in range(3)]
    assert (repeats[0] == drawn).all() and (repeats[1] != drawn).any() and (repeats[2] != repeats[1]).any()


def test_a_temperature_of_zero_takes_the_first_largest():
    x = np.float32([[1, 5, 2, 5], [9, -INF, 3, 3], [0, 0, 0, 0]])
    assert nl.sample(x, temperature=0, top_p=0.5).tolist() == [1, 0, 0]
    assert nl.sample(x, temperature=0, bias=[-9, 0, 0, 1]).tolist() == [3, 3, 3]
    assert nl.sample(x, temperature=[[0], [1e-44], [1]], uniform=0.9, where=[True] * 4).tolist() == [1, 0, 3]


def test_special_rows():
    x = np.array([[-INF] * 3, [1, NAN, 2], [INF, 0, INF], [0, NAN, -INF]])
    mask = np.arange(12).reshape(4, 3) != 10
    for options in ({}, {"temperature": 0.5, "top_k": 1, "top_p": 0.5, "min_p": 0.5}):
        assert nl.sample(x, where=mask, uniform=0.75, **options).tolist() == [-1, -1, 2, 0]
    assert nl.sample(x, where=mask, temperature=0).tolist() == [-1, -1, 0, 0]
    assert nl.sample(np.zeros((2, 0))).tolist() == [-1, -1] and nl.sample(np.zeros((0, 3))).shape == (0,)
    assert nl.sample(np.ma.array([9.0, 9, 9, 0], mask=[1, 1, 1, 0]), top_k=1) == 3


def test_limits_for_each_row_and_limits_that_are_off():
    top_k = np.array([0, 1, -1, 3, 1, 0, 2, 12])[:, None]
    want = (nl.truncated_softmax(X, top_k=top_k).cumsum(-1) > UNIFORM[:, None]).argmax(-1)
    assert_array_equal(nl.sample(X, top_k=top_k, top_p=None, min_p=None, uniform=UNIFORM), want)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor, jax.numpy.asarray])
def test_the_shapes_of_uniform(convert):
    x, uniform, want = convert(X), convert(UNIFORM), nl.sample(X, uniform=UNIFORM)
    assert nl.sample(x, uniform=uniform[:, None]).tolist() == want.tolist()
    assert nl.sample(x.T, 0, uniform=uniform[None], keepdims=True).tolist() == [want.tolist()]
    assert nl.sample(x[:1], uniform=uniform[:1, None], keepdims=True).tolist() == [[want[0]]]
    assert nl.sample(x, uniform=UNIFORM[:, None].tolist()).tolist() == want.tolist()
    assert nl.sample(X.tolist(), uniform=uniform[:, None]).tolist() == want.tolist()
    several = nl.sample(x, uniform=convert(np.stack([UNIFORM] * 3)))
    assert several.tolist() == [want.tolist()] * 3


def test_other_front_ends():
    f = nl.sample.bind(temperature=0.8, top_p=0.9)
    want = f(X, uniform=UNIFORM)
    leaf = torch.tensor(X, requires_grad=True)
    got = f(leaf, uniform=torch.tensor(UNIFORM))
    assert got.dtype == torch.int64 and not got.requires_grad and got.tolist() == want.tolist()
    assert_array_equal(jax.jit(lambda x, u: f(x, uniform=u))(X, UNIFORM), want)
    assert_array_equal(nl.activation(lambda z, u: f(z, uniform=u))(X, UNIFORM.astype(np.float32)), want)
    assert f(xarray.DataArray(X, dims=("row", "token")), "token").dims == ("row",)
    assert f(X.reshape(2, 4, 12), (0, 2), keepdims=True).shape == (1, 4, 1)
    compiled = torch.compile(lambda x: nl.sample(x), fullgraph=True, backend="aot_eager")
    assert not compiled(torch.zeros(9, 999)).equal(compiled(torch.zeros(9, 999)))


def test_a_parameter_that_cannot_be_checked_gives_minus_one():
    draw = jax.jit(lambda x, t, u: nl.sample(x, temperature=t, uniform=u))
    got = draw(np.float32([0, 50]), np.float32([[1], [-1], [NAN], [1], [1]]), np.float32([0.5, 0.5, 0.5, 2, NAN]))
    assert got.tolist() == [1, -1, -1, -1, -1]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: nl.sample(X, temperature=-1), ValueError, "temperature >= 0"),
        (lambda: nl.sample(X, uniform=UNIFORM * 0 + 1), ValueError, r"uniform must lie in \[0, 1\)"),
        (lambda: nl.sample(X, uniform=UNIFORM[:3]), ValueError, "uniform"),
        (lambda: nl.sample(X, top_p=np.ones((3, 1))), ValueError, "top_p"),
        (lambda: nl.sample(jax.numpy.asarray(X)), TypeError, "jax.random.uniform"),
        (lambda: nl.activation(lambda z: nl.sample(z)), nl.FormulaError, "uniform"),
    ],
)
def test_bad_input_is_named(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_the_search_on_the_cpu_reads_only_the_range_that_is_left():
    program = nl.sample.resolve([X], {"uniform": 0.5})[0].program
    schedule = schedule_of(lower(program.outputs, AVX2.machine(SINGLE)), program.per_row)
    assert [each.window is not None for each in schedule.passes] == [False, False, True, True]
