"""`**` in a formula: within 1 ULP, and exact whenever the true result is a float."""

import itertools

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from power_cases import exact_powers, hard_powers, ulps_from

import nonlin as nl

POWER = nl.activation(lambda x, p: x**p)
each_type = pytest.mark.parametrize("dtype", ["float32", "float64"])


@each_type
def test_a_general_power_is_within_one_ulp(dtype):
    x, p = hard_powers(dtype, 100_000)
    assert ulps_from(POWER(x, p), x, p).max() < 1


def test_long_double_is_a_sound_reference():
    x, p = hard_powers("float64", 50)
    with mpmath.workprec(120):
        want = np.array([str(mpmath.mpf(a) ** b) for a, b in zip(x.tolist(), p.tolist(), strict=True)], np.longdouble)
    assert_allclose(x.astype(np.longdouble) ** p, want, rtol=1e-18)


@each_type
def test_a_result_that_is_a_float_is_exact(dtype):
    x, p, want = exact_powers(dtype)
    assert_array_equal(POWER(x, p), want)
    quantise = nl.activation(lambda x, bits=4.0: np.floor(x * (2**bits - 1)))
    assert [quantise(np.ones((), dtype), bits=bits) for bits in (2.0, 3.0, 8.0, 16.0)] == [3, 7, 255, 65535]
    assert quantise(np.ones((), dtype)) == 15


@each_type
def test_special_values_are_numpys(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, 0.25, 1, 2, 3, info.max, np.inf, np.nan]
    x, p = np.array(list(itertools.product([*sizes, *(-np.array(sizes))], repeat=2)), dtype).T
    with np.errstate(all="ignore"):
        want = (x.astype(np.longdouble) ** p).astype(dtype)
    got = POWER(x, p)
    assert_allclose(got, want, rtol=info.eps)
    assert_array_equal(np.signbit(got[want == want]), np.signbit(want[want == want]))


@each_type
@pytest.mark.parametrize(
    ("p", "bound"), [(3, 2), (4, 2), (-2, 2), (-0.5, 2), (1.5, 2), (5, 1), (63, 1), (-7, 1), (2.5, 1)]
)
def test_constant_powers(p, bound, dtype):
    f = nl.activation(lambda x: x**p)
    x = (2 ** np.random.default_rng(0).uniform(-100 / max(abs(p), 1), 100 / max(abs(p), 1), 20_000)).astype(dtype)
    assert ulps_from(f(x), x, p).max() < bound
    assert_allclose(f.derivative(x[:99].astype(float)), p * x[:99].astype(float) ** (p - 1), rtol=1e-14)
    if p == int(p):
        special = np.array([0, -0.0, -2, np.inf, -np.inf, np.nan, np.finfo(dtype).max], dtype)
        with np.errstate(all="ignore"):
            want = (special.astype(np.longdouble) ** p).astype(dtype)
        assert_array_equal(f(special), want)
        assert np.signbit(f(special)[1]) == np.signbit(want[1])
