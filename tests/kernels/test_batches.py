"""Short rows run in batches of 4, 16 or 64. A row's result must not depend on its batch, or on its place in it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl

# The lengths of rows in batches of each size. 67 rows leave the last batch, and its last group, partly empty.
each_length = pytest.mark.parametrize("length", [7, 40, 150, 500])
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
ROWS = 67


@nl.activation
def scores(z, labels, keep, scale):
    """It reads an index, a truth value and a number for each row, and gives a result for each row and each entry."""
    loss = nl.cross_entropy(z * scale, labels, reduction="none")
    return loss, z.argmax(-1), np.where(keep & (z.max(-1, keepdims=True) > 2), nl.softmax(z), z)


def awkward_rows(length, dtype):
    """Some of these rows send a norm through its guarded passes."""
    x = np.random.default_rng(length).normal(size=(ROWS, length)).astype(dtype)
    x[5] *= np.finfo(dtype).max / 16
    x[21] += 1e4
    x[-1] *= np.finfo(dtype).smallest_normal
    return x


@each_dtype
@each_length
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "sparsemax"])
def test_rows_have_the_bits_that_they_have_alone(name, length, dtype):
    f, x = nl.get(name), awkward_rows(length, dtype)
    assert_array_equal(f(x), [f(row) for row in x])
    assert_array_equal(f(y := x.copy(), out=y), f(x))


@each_dtype
@each_length
def test_values_for_each_row_stay_with_it(length, dtype):
    random = np.random.default_rng(length)
    z, scale = (random.normal(size=shape).astype(dtype) for shape in ((ROWS, length), (ROWS, 1)))
    operands = z, random.integers(length, size=ROWS), random.random((ROWS, 1)) < 0.7, scale
    alone = [scores(*(x[row : row + 1] for x in operands)) for row in range(ROWS)]
    for together, *parts in zip(scores(*operands), *alone, strict=True):
        assert_array_equal(together, np.concatenate(parts))


@each_length
@pytest.mark.parametrize("padding", [0, 3])
def test_each_row_adds_to_a_gradient_once(length, padding):
    dy, x = np.random.default_rng(length).normal(size=(2, ROWS, length + padding))[..., :length]
    weight, bias = np.ones((2, length))
    by_weight, by_bias = nl.layer_norm.vjp(dy, x, weight, bias, eps=0.0, wrt=("weight", "bias"))
    standardised = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    assert_allclose(by_weight, (dy * standardised).sum(0), atol=1e-12)
    assert_allclose(by_bias, dy.sum(0), atol=1e-12)
