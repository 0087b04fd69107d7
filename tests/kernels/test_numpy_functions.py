"""NumPy's functions inside a formula."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nonlin as nl
from nonlin import accuracy

# Each function, and its first and second derivatives.
SMOOTH = {
    "exp2": (lambda x: 2**x, lambda x: mp.ln2 * 2**x, lambda x: mp.ln2**2 * 2**x),
    "log2": (lambda x: mp.log(x, 2), lambda x: 1 / (x * mp.ln2), lambda x: -1 / (x * x * mp.ln2)),
    "log1p": (mp.log1p, lambda x: 1 / (1 + x), lambda x: -1 / (1 + x) ** 2),
    "sin": (mp.sin, mp.cos, lambda x: -mp.sin(x)),
    "cos": (mp.cos, lambda x: -mp.sin(x), lambda x: -mp.cos(x)),
    "sinh": (mp.sinh, mp.cosh, mp.sinh),
    "cosh": (mp.cosh, mp.sinh, mp.cosh),
    "arcsinh": (mp.asinh, lambda x: (1 + x * x) ** -0.5, lambda x: -x * (1 + x * x) ** -1.5),
    "arctanh": (mp.atanh, lambda x: 1 / (1 - x * x), lambda x: 2 * x / (1 - x * x) ** 2),
}
ROUNDING = ["round", "rint", "floor", "ceil"]
FORMULAS = {name: nl.activation((lambda f: lambda x: f(x))(getattr(np, name))) for name in (*SMOOTH, *ROUNDING)}
each_type = pytest.mark.parametrize("dtype", ["float32", "float64"])


def in_numpy(name, x):
    with np.errstate(all="ignore"):
        return getattr(np, name)(x)


@each_type
@pytest.mark.parametrize("name", SMOOTH)
def test_values_and_derivatives_against_mpmath(name, dtype):
    x = accuracy.samples(dtype, 240, seed=3)
    x = x[np.isfinite(x) & np.isfinite(in_numpy(name, x))]
    with mp.workprec(200):
        exact = np.array([[float(f(mp.mpf(value))) for value in x.tolist()] for f in SMOOTH[name]])
    for order in (0, 1):
        worst = accuracy.measure(FORMULAS[name], x, order=order, exact=exact.__getitem__)
        assert worst.passes, (order, worst)


@each_type
@pytest.mark.parametrize("name", SMOOTH)
def test_values_on_many_inputs_and_at_the_edge_of_overflow(name, dtype):
    edge = np.log(np.finfo(dtype).max) + np.linspace(-1, 1, 999)
    x = np.concatenate([accuracy.samples(dtype, 120_000), np.array([1, -1, *edge, *edge / np.log(2)], dtype)])
    x[np.isnan(x)] = np.nan  # NumPy warns when it widens a signalling one
    assert accuracy.errors(FORMULAS[name](x), in_numpy(name, x.astype(np.longdouble)), dtype).max() <= 3


@each_type
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_next_to_the_zeros_of_a_wave(name, dtype):
    """The last comes closer to a multiple of π/2 than any other of its type."""
    multiples = np.arange(1, 60_000) * (2 * np.arctan(np.longdouble(1)))
    closest = 16367173 * 2.0**72 if dtype == "float32" else 6381956970095103 * 2.0**797
    x = np.array([*multiples, 1e8, closest]).astype(dtype)
    assert accuracy.errors(FORMULAS[name](x), in_numpy(name, x.astype(np.longdouble)), dtype).max() <= 3
    assert FORMULAS[name](x[:100]).tobytes() == FORMULAS[name](np.stack([x[:100], x[:100] * 1e9], 1))[:, 0].tobytes()


@each_type
def test_powers_of_two_are_exact(dtype):
    info = np.finfo(dtype)
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    assert_array_equal(FORMULAS["exp2"](n.astype(dtype)), np.ldexp(info.dtype.type(1), n))
    assert_array_equal(FORMULAS["log2"](np.ldexp(info.dtype.type(1), n)), n)


@each_type
@pytest.mark.parametrize("name", ROUNDING)
def test_rounding_has_numpys_bits_and_no_slope(name, dtype):
    ties = np.concatenate([np.arange(-9, 9) / 2, 2.0 ** np.finfo(dtype).nmant + np.arange(-9, 9) / 2]).astype(dtype)
    x = np.concatenate([accuracy.samples(dtype, 6000), ties, np.nextafter(ties, 0), -ties])
    x = x[~np.isnan(x)]
    assert FORMULAS[name](x).tobytes() == in_numpy(name, x).tobytes()
    assert not FORMULAS[name].derivative(x).any()
    assert np.isnan(FORMULAS[name](np.nan)) and np.isnan(FORMULAS[name].derivative(np.nan))


def test_rounding_to_decimals():
    x = np.random.default_rng(0).normal(0, 500, 100)
    f = nl.activation(lambda x: np.round(x, 2) + np.round(x, decimals=-1))
    assert_array_equal(f(x), np.round(x, 2) + np.round(x, -1))
    with pytest.raises(nl.FormulaError, match="fixed count"):
        nl.activation(lambda x, places=1: np.round(x, places))
