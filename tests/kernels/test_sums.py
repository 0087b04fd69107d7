"""Gradients that are summed inside their kernel, and results in another dtype."""

import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl

affine = nl.activation(lambda x, a=1.0, b=0.0: np.tanh(a * x) * b)
centred = nl.activation(lambda x, a=1.0, b=0.0: (a * x - x.mean(-1, keepdims=True)) * b)


def summed_to(terms, shape):
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(axis for axis, size in enumerate(padded) if size == 1), keepdims=True).reshape(shape)


@settings(max_examples=40)
@given(st.data(), st.lists(st.sampled_from([0, 1, 2, 5, 17, 70, 300]), min_size=1, max_size=3), st.booleans())
def test_any_broadcast_gives_the_sum_of_the_terms(data, shape, is_row):
    shape, random = tuple(shape if math.prod(shape) < 2e6 else shape[1:]), np.random.default_rng(0)
    x, dy = random.normal(size=(2, *shape))
    x = np.asfortranarray(x) if data.draw(st.booleans()) else x
    own = [
        tuple(size if data.draw(st.booleans()) else 1 for size in shape)[data.draw(st.integers(0, 1)) :] for _ in "ab"
    ]
    a, b = (random.normal(size=each) for each in own)
    if is_row:
        terms = dy * b * x, dy * (a * x - x.sum(-1, keepdims=True) / max(shape[-1], 1))
    else:
        terms = dy * b * x / np.cosh(a * x) ** 2, dy * np.tanh(a * x)
    _, *gradients = (centred if is_row else affine).vjp(dy, x, a, b, wrt=("x", "a", "b"))
    for gradient, term, each in zip(gradients, terms, own, strict=True):
        assert np.shape(gradient) == each
        assert_allclose(gradient, summed_to(term, each), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("f", [affine, centred])
def test_sums_repeat_their_bits_and_keep_their_digits(f, thread_count):
    x, b = np.full((3001, 1000), 0.3, np.float32), np.ones(1000, np.float32)  # equal terms make a plain sum drift
    results = []
    for threads, shift in ((1, 0), (3, 1)):
        thread_count(threads)
        moved = np.concatenate([x.ravel()[:shift], x.ravel()])[shift:].reshape(x.shape)
        results.append(f.vjp(moved, moved, np.float32(2), b, wrt=("x", "a", "b"))[1:])
    assert [y.tobytes() for y in results[0]] == [y.tobytes() for y in results[1]]
    value = float(x[0, 0])
    by_a, by_b = (value / np.cosh(2 * value) ** 2, np.tanh(2 * value)) if f is affine else (value, value)
    assert_allclose(results[0][0], value * by_a * x.size, rtol=1e-6)
    assert_allclose(results[0][1], value * by_b * len(x), rtol=1e-6)


def test_a_sum_over_long_scattered_rows_starts_from_zero():
    x, dy = np.random.default_rng(0).normal(size=(2, 600, 3, 300))
    terms = dy * (x - x.mean((0, 2), keepdims=True))
    assert_allclose(centred.vjp(dy, x, b=np.ones(300), axis=(0, 2), wrt="b"), terms.sum((0, 1)), atol=1e-10)


def test_no_gradient_is_held_in_full():
    x, a = np.ones((1024, 1024), np.float32), np.ones(1024, np.float32)
    affine.vjp(x, x, a, a, wrt=("a", "b"))
    tracemalloc.start()
    affine.vjp(x, x, a, a, wrt=("a", "b"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_broadcast_operand_gives_the_bits_of_a_view(dtype):
    dy, gate = np.random.default_rng(0).normal(size=(2, 300, 500)).astype(dtype)
    up = gate[0]
    assert_array_equal(nl.swiglu.vjp(dy, gate, up)[0], nl.swiglu.vjp(dy, gate, np.broadcast_to(up, gate.shape))[0])


def test_dtype_rounds_once():
    x = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-11, 1 + 2.0**-8 + 2.0**-40, 1e-7, -np.inf, np.nan, 1e300])
    with np.errstate(all="ignore"):
        assert_array_equal(nl.identity(x, dtype=np.float16), x.astype(np.float16))
        assert_array_equal(nl.gelu(x, dtype="float32"), nl.gelu(x).astype(np.float32))
    assert nl.identity(x, dtype="bfloat16")[2] == 1 + 2.0**-7
    half = np.linspace(-9, 9, 1000, dtype=np.float16)
    assert nl.logsumexp(half, dtype=np.float32) == nl.logsumexp(half.astype(np.float32))
    assert_array_equal(nl.tanh.derivative(half, dtype=float), nl.tanh.derivative(half.astype(float)))
    assert nl.swish.vjp(half, half, wrt="beta", dtype="float32").dtype == np.float32
    with pytest.raises(TypeError, match="dtype must be"):
        nl.gelu(x, dtype=int)
