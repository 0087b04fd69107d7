"""Generated code stays in bounds: each operand lies against a page that faults when it is touched."""

import ctypes
import mmap
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin.accuracy.inputs import numpy_dtype

USABLE = 16 * mmap.PAGESIZE
FILL = 0x3C  # an ordinary number in every float type
LENGTHS = range(131)


class Fenced:
    def __init__(self):
        memory = np.frombuffer(mmap.mmap(-1, USABLE + 2 * mmap.PAGESIZE), np.uint8)
        for fence in (memory[: mmap.PAGESIZE], memory[-mmap.PAGESIZE :]):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(fence.size), 0) == 0
        self.bytes = memory[mmap.PAGESIZE : -mmap.PAGESIZE]

    def place(self, values, step, gap):
        """A copy of `values`, every `step`-th element, `gap` bytes after the first fence or `~gap` before the last."""
        self.bytes[:] = FILL
        size = (max(values.size - 1, 0) * abs(step) + bool(values.size)) * values.itemsize
        start = gap if gap >= 0 else USABLE - size - ~gap
        self.view = self.bytes[start : start + size].view(values.dtype)[::step].reshape(values.shape)
        self.view[...] = values
        return self.view

    def is_untouched_elsewhere(self):
        self.view[...] = np.full(self.view.itemsize, FILL, np.uint8).view(self.view.dtype)[0]
        return (self.bytes == FILL).all()


def check(f, reference, arrays, step, gaps):
    want = f(*arrays)
    assert_allclose(want.astype(float), reference(*(x.astype(float) for x in arrays)), rtol=1e-2, atol=1e-3)
    for gap in gaps:
        out = FENCES[-1].place(np.zeros_like(want), step, gap)
        f(*(fence.place(x, step, gap) for fence, x in zip(FENCES, arrays, strict=False)), out=out)
        assert out.tobytes() == want.tobytes()
        assert FENCES[-1].is_untouched_elsewhere()


FENCES = [Fenced() for _ in range(3)]
each_dtype = pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
each_step = pytest.mark.parametrize("step", [1, -1, 2, 3])


def logsumexp(x):
    return np.logaddexp.reduce(x, -1)


def softmax(x, mask=1.0, axis=-1):
    weights = np.exp(x) * mask
    return weights / np.maximum(weights.sum(axis, keepdims=True), 1e-30)


def normal(dtype, *shape):
    return np.random.default_rng(0).normal(size=shape).astype(numpy_dtype(dtype))


@each_dtype
@each_step
def test_elementwise(dtype, step):
    for length in LENGTHS:
        check(nl.reglu, lambda gate, up: np.maximum(gate, 0) * up, normal(dtype, 2, length), step, (0, ~0))


@each_dtype
def test_every_alignment(dtype):
    for length in (*LENGTHS, 2048, 2049, 2111):  # a long output is first brought to a cache line
        check(nl.relu, lambda x: np.maximum(x, 0), normal(dtype, 1, length), 1, range(64))


@each_dtype
@each_step
@pytest.mark.parametrize("rows", [2, 5])  # one at a time, and grouped
def test_along_rows(dtype, step, rows):
    for length in LENGTHS:
        x = normal(dtype, rows, length)
        check(lambda x, mask, **out: nl.softmax(x, where=mask, **out), softmax, (x, x > -1), step, (0, ~0, 1, ~3))
        check(nl.logsumexp, logsumexp, (x,), step, (0, ~0))


@each_dtype
@pytest.mark.parametrize("length", [7, 16, 33, 70])
def test_batches_of_rows(dtype, length):
    for rows in (32, 33, 63, 66, 81):
        check(nl.softmax, softmax, (normal(dtype, rows, length),), 1, (0, ~0))
        check(nl.logsumexp, logsumexp, (normal(dtype, rows, length),), 1, (0, ~0))


@each_dtype
@each_step
def test_across_rows(dtype, step):
    for count in LENGTHS:
        check(partial(nl.softmax, axis=0), partial(softmax, axis=0), (normal(dtype, 15, count),), step, (0, ~0))
        check(nl.logsumexp, logsumexp, (normal(dtype, count, 3),), step, (0, ~0))


@each_dtype
def test_two_outputs(dtype):
    for length in LENGTHS:
        arrays = normal(dtype, 3, length)
        dy, gate, up = arrays.astype(float)
        want = np.array([dy * up * (gate > 0), dy * np.maximum(gate, 0)]).astype(dtype)
        for gap in (0, ~0):
            placed = [fence.place(x, 1, gap) for fence, x in zip(FENCES, arrays, strict=True)]
            assert_array_equal(np.array(nl.reglu.vjp(*placed), float), want.astype(float))
