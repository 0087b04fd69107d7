"""What a release has pickled must load in every later one. Add a file for each new format, and change none."""

import pickle
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import nonlin as nl


def test_pickles_of_version_0_1():
    gelu, elu, softmax, own, gated = pickle.loads(Path(__file__).with_name("stored_0.1.pickle").read_bytes())
    x = np.linspace(-3, 3, 8).reshape(2, 4)
    assert gelu is nl.gelu
    assert_allclose(elu(x), nl.elu(x, 2))
    assert_allclose(softmax(x), nl.softmax(x, 0))
    assert_allclose(own(x), np.where(x > 0, nl.gelu(2 * x), np.sin(x) + nl.silu(x)))
    assert_allclose(
        own.derivative(x), np.where(x > 0, 2 * nl.gelu.derivative(2 * x), np.cos(x) + nl.silu.derivative(x))
    )
    assert_allclose(gated(x, x), nl.mish(x) * x)
