"""Users' own formulas."""

import math

import numpy as np
import pytest
import random_formulas
import scipy.special
import torch
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin import accuracy


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "sqrt", "tanh", "arctan", "sign", "square", "sin", "cos"]
)
def test_numpy_functions_meet_their_bounds(name, dtype):
    x, function = accuracy.samples(dtype, 120_000), getattr(np, name)
    got = nl.activation(lambda x: function(x))(x)
    with np.errstate(all="ignore"):
        want = function(x.astype(np.longdouble))
        assert accuracy.errors(got, want, dtype).max() <= (1 if dtype == "float16" else 4)
    if name in ("sin", "cos"):
        assert np.nanmax(abs(got)) <= 1


SPECIAL = np.array([0, 1, -1, 2, -3, 0.5, -2.5, 7.3, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("function", [np.maximum, np.minimum, np.logaddexp, np.power, np.copysign, np.divide])
def test_functions_of_two_arguments(function):
    a, b = SPECIAL[:, None], SPECIAL
    with np.errstate(all="ignore"):
        assert_allclose(nl.activation(lambda a, b: function(a, b))(a, b), function(a, b), rtol=1e-14)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, 0.5, 1.5, -0.5, 2.3, 100, -0.3])
def test_constant_powers(exponent):
    x, f = np.array([0, 0.3, 1, 2.5, -1.5]), nl.activation(lambda x: x**exponent)
    with np.errstate(all="ignore"):
        assert_allclose(f(x), x**exponent, rtol=1e-13)
        some = x[exponent < 1 :]
        assert_allclose(f.derivative(some), exponent * some ** (exponent - 1), rtol=1e-13)


def test_the_untaken_branch_never_poisons_a_gradient():
    f = nl.activation(lambda x: np.where(x > 0, np.sqrt(x) + np.log(x), np.exp(-x * x)) + np.sqrt(nl.relu(x)))
    assert_allclose(f.derivative(np.array([-1.0, 0, 4])), [2 / math.e, 0, 0.75])
    assert np.isfinite(f.derivative(np.array([-1.0, 0, 4]), order=2)).all()


def test_slopes_at_ties_are_pytorchs():
    assert nl.activation(lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))).derivative(0.0) == 0.5
    assert nl.activation(lambda x: np.clip(x, -1, 1)).derivative(1.0) == 1


def test_inputs_broadcast_and_fuse():
    f = nl.activation(lambda x, bias, *, gain=2.0: gain * nl.gelu(x + bias) + nl.erf(x) * nl.normal_cdf(bias))
    x, bias = np.linspace(-2, 2, 12).reshape(3, 4), np.arange(4.0)
    assert_allclose(f(x, bias, gain=3), 3 * nl.gelu(x + bias) + scipy.special.erf(x) * scipy.special.ndtr(bias), 1e-14)
    dx, dbias = f.vjp(np.ones((3, 4)), x, bias)
    assert (dx.shape, dbias.shape) == ((3, 4), (4,))


def test_odd_formulas():
    x = np.array([-1, 0, 2], np.float32)
    assert_array_equal(nl.activation(lambda x: 3)(x), [3, 3, 3])
    assert_array_equal(nl.activation(lambda x: x > 0)(x), [0, 0, 1])
    assert_array_equal(nl.activation(lambda x: x * ((x > 0) | ~(x >= -0.5)))(x), [-1, 0, 2])
    assert_array_equal(nl.activation(lambda x: np.float32(2) * x + np.array(1.0))(x), [-1, 1, 5])
    assert_array_equal(nl.activation(lambda x: 2**x)(x), [0.5, 1, 4])
    assert_array_equal(nl.activation(lambda x: np.clip(x, None, 1))(x), [-1, 0, 1])
    assert_array_equal(nl.activation(lambda x: nl.relu2.derivative(x))(x), [0, 0, 4])
    assert_array_equal(nl.activation(lambda dy, y: dy * y).vjp(x, x, x + 1)[0], x * (x + 1))


def test_source_text_is_never_read_and_names_stay_text():
    scope = {}
    exec("def ρ(ξ, self=1.0):\n    'ends */ a comment'\n    return ξ * self", scope)
    assert nl.activation(scope["ρ"], name='a "b"\n@c')(2.0, self=3) == 6


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        (lambda x: x if x > 0 else 0, "np.where"),
        (lambda x: max(x, 0), "np.maximum"),
        (lambda x: math.exp(x), "np.exp"),
        (lambda x: np.cbrt(x), r"cbrt is not available.*\*\* \(1 / 3\)"),
        (lambda x: x - np.mean(x), "write axis=-1"),
        (lambda x: x.cumsum(-1), "has no .cumsum"),
        (lambda x: np.asarray(x), "drop np.asarray"),
        (lambda x: x[x > 0], "np.where"),
        (lambda x: x % 2, "not available"),
        (lambda x: x * np.ones(3), "as an argument"),
        (lambda x: x * 1j, "real numbers"),
        (lambda x: torch.lgamma(x), "lgamma is not available"),
        (lambda x: nl.softmax(x, 0), "write axis=-1"),
        (lambda x: x.sum(axis=0), "write axis=-1"),
        (lambda x: x - x.max(axis=-1), "keepdims=True"),
        (lambda x: x.max(-1, keepdims=True) - x.min(-1), "keepdims=True"),
        (lambda x: x.sum(-1).sum(-1), "another axis"),
        (lambda x: x.var(-1), "disagree"),
        (lambda x: x / x.shape[0], "write axis=-1"),
        (lambda x: x * torch.nn.Parameter(torch.ones(())), "cannot hold a Parameter"),
        (lambda x: torch.tensor(2.0) * x, "cannot hold a Tensor"),
        (lambda x: (x, (x, x)), "a tuple that holds a tuple"),
        (lambda x: None, "one value"),
        (lambda *x: x[0], "name each argument"),
        (lambda a=1: a, "needs an input"),
        (lambda x, mode="a": x, "must be a number"),
    ],
)
def test_errors_say_what_to_write(formula, advice):
    with pytest.raises(nl.FormulaError, match=advice):
        nl.activation(formula)


def test_an_argument_cannot_take_the_name_of_an_option():
    with pytest.raises(ValueError, match="rename"):
        nl.activation(lambda x, out=1: x)


def iterated(count):
    def formula(x):
        for _ in range(count):
            x = x * 0.999 + 0.001
        return x

    return formula


def test_deep_formulas_work():
    f = nl.activation(iterated(3000))
    assert f(3.0) == iterated(3000)(3.0)
    assert f.derivative(3.0) == pytest.approx(0.999**3000)


@pytest.mark.parametrize("count", [50_001, 10**12])
def test_too_large_a_formula_is_refused(count):
    with pytest.raises(ValueError, match="100,000 nodes"):
        nl.activation(iterated(count))


@settings(max_examples=40)
@given(random_formulas.recipes)
def test_random_formulas_match_pytorch(steps):
    x, f = np.random.default_rng(0).normal(size=37), nl.activation(random_formulas.build(steps))
    reference = random_formulas.build(steps, for_pytorch=True)
    slope = torch.func.grad(reference)
    for got, want in ((f(x), reference), (f.derivative(x), slope), (f.derivative(x, order=2), torch.func.grad(slope))):
        assert_allclose(got, torch.vmap(want)(torch.tensor(x)).numpy(force=True), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("formula", "x", "slope"),
    [
        (lambda x: x * np.tanh(np.exp(x)), 100, 1),
        (lambda x: 1 / (1 + np.exp(-x)), -100, 0),
        (lambda x: np.exp(-np.exp(x)), 100, 0),
        (lambda x: np.arctan(np.exp(x)), 100, 0),
        (lambda x: nl.gelu_tanh(-np.exp(x)), 100, 0),
    ],
)
def test_an_overflow_under_a_level_function_leaves_the_slope_finite(formula, x, slope):
    f = nl.activation(formula)
    assert f.derivative(np.float32(x)) == f.derivative(10.0 * x) == slope
    assert f.derivative(np.float32(x), order=2) == 0


def test_an_overflow_that_reaches_the_value_is_not_hidden_in_the_slope():
    assert np.isnan(nl.activation(lambda x: np.log(1 + np.exp(x))).derivative(np.float32(100)))
