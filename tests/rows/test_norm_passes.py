"""The norms sum their squares unscaled, and run further passes only for the rows that need them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin import accuracy
from nonlin.graph.primitive import SINGLE
from nonlin.runtime.cpu.jit import instruction_set
from nonlin.targets.llvm.kernel import scheduled

each_norm = pytest.mark.parametrize("f", [nl.rms_norm, nl.layer_norm], ids=["rms", "layer"])


def mixed_rows(length):
    """Rows of every size that float32 holds, with means on both sides of each threshold, in a random order."""
    random = np.random.default_rng(length)
    sizes = 2.0 ** random.integers(-140, 100, (400, 1))
    means = random.choice([0, 0.3, 0.55, 0.6, 1, 30, 1e4, 1e6], (400, 1))
    return ((random.normal(size=(400, length)) + means) * sizes).astype(np.float32)


def by_numpy(f, x, dy):
    """The value and the gradient in float64, with an eps of 2⁻¹²⁰."""
    x, dy = x.astype(float), dy.astype(float)
    if f is nl.layer_norm:
        x, dy = x - x.mean(-1, keepdims=True), dy - dy.mean(-1, keepdims=True)
    gain = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 2.0**-120)
    y = x * gain
    return y, (dy - y * (y * dy).mean(-1, keepdims=True)) * gain, gain


@each_norm
@pytest.mark.parametrize("length", [5, 100, 1000])
def test_a_row_keeps_its_bound_and_its_bits_beside_any_other(f, length):
    x, dy = mixed_rows(length), np.random.default_rng(0).normal(size=(400, length)).astype(np.float32)
    want, want_gradient, gain = by_numpy(f, x, dy)
    f = f.bind(eps=2.0**-120)
    y, gradient = f(x), f.vjp(dy, x)
    assert (worst := accuracy.measure_rows(f, x, got=y, want=want)).passes, worst
    assert_allclose(gradient / gain, want_gradient / gain, atol=4e-6)
    assert_array_equal(y, list(map(f, x)))
    assert_array_equal(y, f(x.T.copy(), axis=0).T)
    assert_array_equal(gradient, list(map(f.vjp, dy, x)))
    assert_array_equal(y, f(x, out=x))


@each_norm
def test_an_ordinary_row_takes_two_passes_and_its_gradient_three(f):
    program, machine = f.definition.specialised(()), instruction_set().machine(SINGLE)
    assert [len(scheduled(each, machine).usual_passes) for each in (program, program.vjp((0,)))] == [2, 3]
