"""However an array lies in memory, it gives the bits of a packed copy."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin.accuracy.inputs import numpy_dtype

dtypes = st.sampled_from(["float32", "float32", "float64", "float16", "bfloat16"]).map(numpy_dtype)
shapes = st.lists(st.sampled_from([1, 2, 3, 9, 17, 40, 70]), min_size=1, max_size=3).map(tuple)


@st.composite
def views(draw, shape, dtype, *, writable=False):
    """An array of that shape, with axes permuted, stepped, reversed or broadcast, perhaps misaligned or swapped."""
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2, 3] + [0] * (not writable))) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    extents = [max(shape[axis] * abs(steps[axis]), 1) for axis in order]
    if dtype.kind == "f" and draw(st.integers(0, 7)) == 7:
        dtype = dtype.newbyteorder()
    offset, size = draw(st.sampled_from([0, 0, 1])), int(np.prod(extents))
    base = np.zeros(size * dtype.itemsize + offset, np.uint8)[offset:].view(dtype).reshape(extents)
    values = np.random.default_rng(draw(st.integers(0, 99))).normal(0, 3, extents)
    base[...] = values > -2 if dtype.kind == "b" else values
    view = base.transpose(np.argsort(order))[tuple(slice(None, None, step or 1) for step in steps)]
    return view if writable else np.broadcast_to(view, shape)


def packed(x):
    return np.array(x, dtype=x.dtype.type, order="C")


def same(a, b):
    assert (a.shape, a.dtype.type) == (b.shape, b.dtype.type)
    assert_array_equal(a.astype(np.float64), b.astype(np.float64))


def near(got, want):
    """`want` is from NumPy or SciPy, so a fault that a view shares with its copy still shows."""
    tolerance = {8: 1e-12, 4: 1e-5, 2: 1e-2}[got.dtype.itemsize]
    assert_allclose(got.astype(np.float64), want, rtol=tolerance, atol=tolerance)


@settings(max_examples=60)
@given(st.data(), shapes, dtypes)
def test_gated(data, shape, dtype):
    gate, up, dy = (data.draw(views(shape, dtype)) for _ in range(3))
    out = data.draw(views(shape, dtype, writable=True))
    assert nl.swiglu(gate, up, out=out) is out
    same(out, nl.swiglu(packed(gate), packed(up)))
    near(out, gate.astype(float) * scipy.special.expit(gate.astype(float)) * up.astype(float))
    for got, want in zip(nl.reglu.vjp(dy, gate, up), nl.reglu.vjp(*map(packed, (dy, gate, up))), strict=True):
        same(got, want)


@settings(max_examples=50)
@given(st.data(), shapes, dtypes, st.sampled_from([nl.softmax, nl.softmax, nl.log_softmax, nl.logsumexp]))
def test_rows(data, shape, dtype, f):
    axes = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))
    last = tuple(range(-len(axes), 0))
    x = data.draw(views(shape, dtype))
    options = {"where": data.draw(views(shape, np.dtype(bool)))} if data.draw(st.booleans()) else {}

    def as_rows(array):
        moved = np.moveaxis(array, axes, last)
        return packed(moved).reshape(*moved.shape[: -len(axes)], -1)

    keep = {"keepdims": True} if f is nl.logsumexp else {}
    plain = {name: as_rows(value) for name, value in options.items()}
    y = f(x, axes, **options, **keep)
    same(as_rows(y), f(as_rows(x), **plain, **keep))
    logits = np.where(options.get("where", True), x.astype(float), -np.inf)
    total = np.logaddexp.reduce(logits, axes, keepdims=True)
    log_probability = logits - np.where(total == -np.inf, 0, total)
    near(y, {nl.softmax: np.exp(log_probability), nl.log_softmax: log_probability, nl.logsumexp: total}[f])
    if data.draw(st.integers(0, 2)) == 2:
        dy = data.draw(views(y.shape, dtype))
        same(as_rows(f.vjp(dy, x, axes, **options, **keep)), f.vjp(as_rows(dy), as_rows(x), **plain, **keep))


@pytest.mark.parametrize("length", [2, 6, 7, 31, 32, 33, 64, 129, 1025, 5000])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_row_has_the_same_bits_whatever_the_other_rows(length, dtype, thread_count):
    x, dy = np.random.default_rng(length).normal(0, 3, (2, 75, length)).astype(dtype)
    for f in (nl.softmax, nl.log_softmax):
        alone = np.array([f(row) for row in x])
        near(alone, getattr(scipy.special, f.__name__)(x.astype(float), -1))
        for threads in (1, 3):
            thread_count(threads)
            same(f(x), alone)
            same(f(x.T.copy(), axis=0).T, alone)
    same(nl.softmax.vjp(dy.T.copy(), x.T.copy(), axis=0).T, np.array(list(map(nl.softmax.vjp, dy, x))))


slices = st.tuples(st.integers(0, 60), st.sampled_from([1, 1, 2, -1]))


@settings(max_examples=80)
@given(slices, slices, slices, st.sampled_from([1, 7, 40, 9000]), st.booleans())
def test_an_output_may_overlap_its_inputs(first, second, third, length, is_row):
    memory = np.random.default_rng(0).normal(size=2 * length + 60).astype(np.float32)
    a, b, out = (memory[start:][: length * abs(step)][::step] for start, step in (first, second, third))
    f = (lambda x, bias, **out: nl.log_softmax(x, bias=bias, **out)) if is_row else nl.geglu
    want = f(a.copy(), b.copy())
    same(f(a, b, out=out), want)


def test_an_output_may_overlap_a_broadcast_or_transposed_input():
    x = np.random.default_rng(0).normal(size=(70, 70))
    for function, operands in (
        (nl.swiglu, lambda x: (x, x[0])),
        (nl.gelu, lambda x: (x.T,)),
        (nl.softmax, lambda x: (x.T,)),
    ):
        target = x.copy()
        same(function(*operands(target), out=target), function(*operands(x)))
    target = x.copy()
    same(nl.logsumexp(target, axis=0, out=target[3]), nl.logsumexp(x, axis=0))


@pytest.mark.parametrize("layout", ["gate_first", "gate_last", "interleaved"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_packed_layouts(layout, dtype):
    gate, up, dy = np.random.default_rng(0).normal(size=(3, 5, 37)).astype(dtype)

    def pack(gate, up):
        if layout == "interleaved":
            return np.stack([gate, up], -1).reshape(*gate.shape[:-1], -1)
        return np.concatenate([gate, up] if layout == "gate_first" else [up, gate], -1)

    f, x = nl.swiglu, pack(gate, up)
    same(f.packed(x, layout=layout, beta=2), f(gate, up, beta=2))
    same(f.packed.vjp(dy, x, layout=layout), pack(*f.vjp(dy, gate, up)))
    same(f.packed.jvp(pack(dy, up), x, layout=layout), f.jvp((dy, up), gate, up))
    same(f.packed.jacobian(x, layout=layout), pack(*f.jacobian(gate, up)))
    same(f.packed(x, layout=layout, out=x[:, :37]), f(gate, up))


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", ">u2", "i4", "u4", ">i8", "u8"])
def test_integers_become_float64(dtype):
    x = (np.arange(-20, 21) * 3).astype(dtype)
    same(nl.softsign(x), nl.softsign(x.astype(np.float64)))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_outputs_that_bypass_the_cache(dtype):
    row = np.random.default_rng(0).normal(size=3001).astype(dtype)
    x = np.tile(row, (20_000_000 // row.nbytes, 1))
    want = np.tile(nl.silu(row), len(x)).tobytes()
    assert nl.silu(x).tobytes() == nl.silu(np.broadcast_to(row, x.shape)).tobytes() == want
    assert nl.silu(x.ravel(), out=np.empty(x.size + 1, dtype)[1:]).tobytes() == nl.silu(x, out=x).tobytes() == want


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_that_bypass_the_cache(dtype):
    row = np.random.default_rng(0).normal(size=3000).astype(dtype)
    x = np.tile(row, (20_000_000 // row.nbytes, 1))
    want, unaligned = np.tile(nl.softmax(row), len(x)).tobytes(), np.empty(x.size + 1, dtype)[1:].reshape(x.shape)
    assert nl.softmax(x).tobytes() == nl.softmax(x, out=unaligned).tobytes() == nl.softmax(x, out=x).tobytes() == want


@pytest.mark.parametrize(
    ("shape", "axes", "view"),
    [
        ((600_011,), (0,), np.s_[:]),
        ((600_011, 2), (0,), np.s_[:]),
        ((130, 2, 1500), (0, 2), np.s_[:]),
        ((9000, 21), (0, 1), np.s_[:, 1:]),
        ((5, 7, 40, 3, 50), (0, 1, 2, 3, 4), np.s_[:, ::-1]),
    ],
)
def test_rows_that_are_cut_into_segments(shape, axes, view, thread_count):
    x, dy = (array[view] for array in np.random.default_rng(0).normal(0, 3, (2, *shape)))
    mask = np.arange(x.shape[-1]) % 7 != 3
    weights = np.exp(x) * mask
    p = weights / weights.sum(axes, keepdims=True)
    np.testing.assert_allclose(y := nl.softmax(x, axes, where=mask), p, rtol=1e-12)
    np.testing.assert_allclose(nl.logsumexp(x, axes, where=mask), np.log(weights.sum(axes)), rtol=1e-13)
    want = p * (dy - (p * dy).sum(axes, keepdims=True))
    np.testing.assert_allclose(nl.softmax.vjp(dy, x, axes, where=mask), want, rtol=1e-9, atol=1e-18)
    thread_count(1)
    same(nl.softmax(x, axes, where=mask, out=x), y)
