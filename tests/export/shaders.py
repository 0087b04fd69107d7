"""What is promised of a shader, on any device."""

import numpy as np
from export import cases

from nonlin import accuracy

ULPS = 1e-4 / np.finfo(np.float32).eps  # a ULP is at most ε of the value
TRAPS = [44, 100, -100, 50, -13.24, 1e-5, 1e20, -1e20, 3e38, -3e38]


def inputs(count):
    x = np.concatenate([accuracy.samples("float32", count), np.float32(TRAPS)])
    x[np.isnan(x)] = np.nan  # quiet ones
    return x[~((np.abs(x) < np.finfo(np.float32).tiny) & (x != 0))]  # a device may flush subnormals


def check(name, f, x, got, order=0):
    """The worst error in ULPs, where the result is above 1e-30. Our devices keep NaN too, though WGSL lets them not."""
    wide = x.astype(float)
    tiny = np.abs(f.derivative(wide) if order else f(wide)) < 1e-30
    assert (np.abs(got[tiny]) <= 1.0001e-30).all(), name
    worst = accuracy.measure(f, x[~tiny], order=order, got=got[~tiny])
    assert worst.ulps <= ULPS, (name, order, worst)
    return worst.ulps


def check_rows(name, got, want):
    atol = 2e-6 if name in cases.ROWS and "absolute" in cases.ROWS[name].definition.bound.text else 1e-30
    np.testing.assert_allclose(got, want, rtol=1e-5 if name in cases.ROWS else 1e-4, atol=atol, err_msg=name)
