"""nl.low_level_callable, through SciPy's integrators."""

import gc
import math

import mpmath
import numpy as np
import pytest
from scipy import LowLevelCallable
from scipy.integrate import dblquad, quad

import nonlin as nl


def integral(f, *args, order=0):
    return quad(nl.low_level_callable(f, order=order), -3, 2, args=args, full_output=True)[0]


def test_values_and_derivatives():
    assert integral("gelu") == pytest.approx(float(mpmath.quad(lambda x: x * mpmath.ncdf(x), [-3, 2])), rel=1e-13)
    assert integral(nl.tanh, order=1) == pytest.approx(math.tanh(2) - math.tanh(-3), rel=1e-13)
    assert integral(nl.tanh, order=2) == pytest.approx(math.cosh(2) ** -2 - math.cosh(3) ** -2, rel=1e-12)


def test_args_follow_the_signature():
    line = nl.activation(lambda x, slope=2.0, offset=1.0: slope * x + offset)
    found = [integral(line), integral(line, 4), integral(line, 4, 0), integral(line.bind(offset=3), 4)]
    assert found == pytest.approx([0, -5, -10, 5])
    assert integral(nl.prelu, 0.5) == pytest.approx(2 - 0.5 * 4.5)
    assert dblquad(nl.low_level_callable(nl.reglu), 0, 2, 0, 3)[0] == pytest.approx(4.5 * 2)


@pytest.mark.parametrize(("f", "args"), [(nl.prelu, ()), (nl.reglu, ()), (nl.gelu, (1,)), (nl.celu, (0,))])
def test_a_missing_spare_or_meaningless_argument_gives_nan(f, args):
    assert math.isnan(integral(f, *args))


def test_the_code_lives_as_long_as_the_callable():
    kept = nl.low_level_callable(nl.activation(lambda x: x * x))
    gc.collect()
    nl.low_level_callable("relu")  # a compile frees the code that has been dropped
    assert isinstance(kept, LowLevelCallable)
    assert quad(kept, 0, 3)[0] == pytest.approx(9)


@pytest.mark.parametrize(
    ("f", "order", "message"),
    [("softmax", 0, "along an axis"), ("gelu", 3, "0, 1 or 2"), (nl.prelu.bind(slope=np.ones(2)), 0, "not an array")],
)
def test_refusals(f, order, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nl.low_level_callable(f, order=order)
