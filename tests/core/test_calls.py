"""Arguments, dtypes, errors and the other manners of an activation."""

import copy
import inspect
import pickle
import pydoc
import tracemalloc
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import nonlin as nl
from nonlin.frontends.numpy.recycling import WORTH_RECYCLING  # such results are mapped, unseen by tracemalloc
from nonlin.runtime.cpu import jit

X = np.linspace(-3, 3, 12, dtype=np.float32).reshape(3, 4)
BF16 = ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("result", "kind"),
    [
        (lambda: nl.gelu(1), float),
        (lambda: nl.gelu(True), float),
        (lambda: nl.gelu.vjp(1, 2.5), float),
        (lambda: nl.gelu.jvp(1, 2.5), float),
        (lambda: nl.softmax(3), float),
        (lambda: nl.gelu(np.float32(1)), np.float32),
        (lambda: nl.gelu(np.array(1, np.float16)), np.float16),
        (lambda: nl.logsumexp(X, None), np.float32),
        (lambda: nl.prelu.vjp(X, X, 0.1, wrt="slope"), float),
    ],
)
def test_scalars(result, kind):
    assert type(result()) is kind


@pytest.mark.parametrize(
    ("result", "dtype"),
    [
        (lambda: nl.gelu([1, 2]), np.float64),
        (lambda: nl.gelu([10**30, 1]), np.float64),
        (lambda: nl.logsumexp.vjp(1.0, X[0]), np.float32),
        (lambda: nl.hard_tanh(X, -np.inf, np.inf), np.float32),
        (lambda: nl.gelu(range(3)), np.float64),
        (lambda: nl.gelu(X.astype(">f4")), np.float32),
        (lambda: nl.swiglu(X, 2.0), np.float32),
        (lambda: nl.swiglu(2, X.astype(BF16)), BF16),
        (lambda: nl.swiglu(X, X.astype(float)), np.float64),
        (lambda: nl.swiglu(X.astype(BF16), X.astype(np.float16)), np.float32),
        (lambda: nl.leaky_relu(X, np.float64(0.2)), np.float32),
        (lambda: nl.prelu(X.astype(np.float16), np.ones(4)), np.float16),
        (lambda: nl.prelu.vjp(X.astype(BF16), X.astype(BF16), np.ones(4, np.float32), wrt="slope"), np.float32),
        (lambda: nl.softmax(X, bias=np.zeros(4)), np.float32),
        (lambda: nl.softmax.jacobian(X.astype(BF16)), BF16),
        (lambda: nl.gated_mlp(*[X[:, :3].astype(BF16)] * 4), BF16),
    ],
)
def test_dtypes(result, dtype):
    assert result().dtype == np.dtype(dtype)


def test_results_keep_the_memory_order():
    assert nl.gelu(X.T).flags.f_contiguous and nl.softmax(X.T).flags.f_contiguous


def test_no_axes_make_rows_of_one_entry():
    nl.softmax(X)
    assert (nl.softmax(X, axis=()) == 1).all() and not nl.log_softmax.vjp(X, X, axis=()).any()


def test_a_huge_cap_leaves_a_tiny_input_alone():
    assert nl.softcap(np.float32(2.6e-26), 1e30) == np.float32(2.6e-26)


def test_memory_mapped_arrays(tmp_path):
    np.save(tmp_path / "x.npy", X)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", X.dtype, X.shape)
    assert nl.gelu(np.load(tmp_path / "x.npy", mmap_mode="r"), out=out) is out
    assert_array_equal(out, nl.gelu(X))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nl.gelu(1j), TypeError, "real numbers.*complex128"),
        (lambda: nl.gelu(["1"]), TypeError, "real numbers"),
        (lambda: nl.gelu("1"), TypeError, "real numbers"),
        (lambda: nl.gelu(None), TypeError, "real numbers.*object"),
        (lambda: nl.gelu(X.astype("m8[s]")), TypeError, "real numbers"),
        (lambda: nl.gelu(), TypeError, "missing x"),
        (lambda: nl.gelu(X, X), TypeError, "2 positional"),
        (lambda: nl.gelu(X, x=X), TypeError, "two values for x"),
        (lambda: nl.prelu(X), TypeError, "missing slope"),
        (lambda: nl.elu(X, alpah=2), TypeError, "Did you mean 'alpha'"),
        (lambda: nl.elu(X, "2"), TypeError, "argument alpha"),
        (lambda: nl.elu.bind(x=2), TypeError, "no parameter 'x'"),
        (lambda: nl.elu(X, np.nan), ValueError, "alpha is NaN"),
        (lambda: nl.prelu(X, np.nan), ValueError, "slope is NaN"),
        (lambda: nl.softcap(X, np.inf), ValueError, "cap must be finite"),
        (lambda: nl.softmax(X, scale=1e300), ValueError, "scale must be finite"),
        (lambda: nl.celu(X, 1e-50), ValueError, "alpha != 0 in float32"),
        (lambda: nl.softplus(torch.ones(2), torch.tensor(0.0)), ValueError, "beta != 0"),
        (lambda: nl.softmax(X, bias=X > 0), TypeError, "pass a mask as where"),
        (lambda: nl.hard_tanh(X, None), TypeError, "argument low.*None"),
        (lambda: nl.elu.bind(alpha="2"), TypeError, "argument alpha"),
        (lambda: nl.gelu.vjp(X, X, wrt=0), ValueError, "wrt must name"),
        (lambda: nl.celu(X, alpha=0), ValueError, "alpha != 0"),
        (lambda: nl.celu(X, np.array([1, 0, 1, 1])), ValueError, "alpha != 0"),
        (lambda: nl.celu.bind(alpha=0), ValueError, "alpha != 0"),
        (lambda: nl.gated(nl.celu)(X, X, alpha=0), ValueError, "alpha != 0"),
        (lambda: nl.hard_tanh(X, low=2), ValueError, "low <= high"),
        (lambda: nl.swiglu(X, X.T), ValueError, r"gate \(3, 4\), up \(4, 3\)"),
        (lambda: nl.gelu.vjp(np.ones((2, 3, 4)), X), ValueError, "dy has shape"),
        (lambda: nl.gelu.vjp(X), TypeError, "takes dy first"),
        (lambda: nl.webgpu.apply(nl.cross_entropy, X, [0, 1, 2]), TypeError, "inside a formula"),
        (lambda: nl.gelu.vjp(X, X, wrt="y"), ValueError, "wrt must name"),
        (lambda: nl.gelu.derivative(X, order=3), ValueError, "1 or 2"),
        (lambda: nl.softmax.derivative(X), TypeError, "use vjp"),
        (lambda: nl.swiglu.jvp(X, X, X), TypeError, "tuple of tangents"),
        (lambda: nl.softmax(X, axis=2), ValueError, "out of bounds"),
        (lambda: nl.softmax(X, axis=(1, -1)), ValueError, "repeated"),
        (lambda: nl.softmax(X, axis=1.0), TypeError, "axis must be"),
        (lambda: nl.softmax(X, where=X), TypeError, "boolean"),
        (lambda: nl.softmax.jacobian(X, axis=0), ValueError, "last axis"),
        (lambda: nl.logsumexp.vjp(X, X), ValueError, "dy has 2 axes"),
        (lambda: nl.softmax.jacobian(np.broadcast_to(0.0, 46_341)), ValueError, "use vjp"),
        (lambda: nl.gelu.jacobian(np.broadcast_to(0.0, (10**9, 2))), ValueError, "use vjp"),
        (lambda: nl.swiglu.packed(X), TypeError, "layout"),
        (lambda: nl.swiglu.packed(X, layout="first"), ValueError, "gate_first"),
        (lambda: nl.swiglu.packed.vjp(1.0, X, layout="gate_first", out=X.copy()), TypeError, "takes no out="),
        (lambda: nl.gelu.jacobian(X[0], out=X), TypeError, "takes no out="),
        (lambda: nl.swiglu.packed(X.T, layout="gate_first"), ValueError, "even"),
        (lambda: nl.gated(nl.softmax), ValueError, "elementwise"),
        (lambda: nl.gated_mlp(X, X.T, X.T, X), ValueError, r"\(hidden, in\)"),
        (lambda: nl.gated_mlp(X, X, X, X.T, nl.gelu), TypeError, "nl.gated"),
        (lambda: nl.set_num_threads(0), ValueError, "at least 1"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    nl.gelu(X), nl.celu(X, 2.0)  # so that the compiled shortcuts are in play
    with pytest.raises(error, match=message):
        call()


def read_only():
    out = np.ones_like(X)
    out.flags.writeable = False
    return out


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.ones((3, 4)), "dtype float64"),
        (np.ones((4, 3), np.float32), "shape"),
        (read_only(), "read-only"),
        (np.lib.stride_tricks.as_strided(np.ones(4, np.float32), (3, 4), (0, 4)), "overlaps itself"),
        (np.lib.stride_tricks.as_strided(np.ones(6, np.float32), (3, 4), (4, 4)), "overlaps itself"),
        ([1.0], "NumPy array"),
    ],
)
def test_a_bad_out_is_left_alone(out, message):
    for f in (nl.gelu, nl.softmax):
        f(X)
        with pytest.raises((TypeError, ValueError), match=message):
            f(X, out=out)
    assert (np.asarray(out) == 1).all()


def test_bindings():
    steep = nl.leaky_relu.bind(slope=0.25)
    for _ in range(2):
        assert_array_equal(steep(X), np.where(X > 0, X, X / 4))
        assert_array_equal(steep(X, 0.5), np.where(X > 0, X, X / 2))
        assert_array_equal(steep.vjp(X, X), steep(X))
        assert_array_equal(nl.gated(steep)(X, X), steep(X) * X)
        assert_array_equal(nl.softmax.bind(axis=0)(X), nl.softmax(X, 0))
        assert_array_equal(nl.softmax.bind(axis=0).vjp(X, X), nl.softmax.vjp(X, X, 0))
        assert_array_equal(nl.softmax.bind(where=None)(X), nl.softmax(X))
        assert_array_equal(nl.hard_tanh.bind(high=2.0)(X, -2.0), np.clip(X, -2, 2))
    assert nl.leaky_relu(-1.0) == -0.01


def test_new_parameter_values_and_shapes_compile_nothing(monkeypatch):
    def calls(value, size):
        x = np.ones((size, 50), np.float32)
        return nl.swish(x, value), nl.swish.bind(beta=value).vjp(x, x), nl.softmax(x, scale=value)

    for _ in range(3):  # the fast path compiles the checks of a parameter when it first records a call
        calls(0.5, 3), calls(0.5, 3000)
    monkeypatch.setattr(jit, "emit", None)
    for value, size in ((0.7, 5), (1, 77), (2.5, 9000)):
        assert calls(value, size)[0][0, 0] == pytest.approx(1 / (1 + np.exp(-value)))


def test_signatures_and_help():
    assert str(inspect.signature(nl.elu.bind(alpha=2))) == "(x, alpha=2, *, out=None, dtype=None)"
    assert str(inspect.signature(nl.swiglu)) == "(gate, up, beta=1, *, out=None, dtype=None)"
    text = pydoc.render_doc(nl.softplus, renderer=pydoc.plaintext)
    assert "softplus(x, beta=1, *, out=None, dtype=None)" in text and "no cut-off" in text
    assert all(nl.get(name).__doc__ and nl.get(name) is getattr(nl, name) for name in nl.names())


def test_pickles_and_copies():
    assert all(pickle.loads(pickle.dumps(nl.get(name))) is nl.get(name) for name in nl.names())
    own = nl.activation(lambda x, a=2.0: np.where(x > 0, nl.mish(a * x), np.sin(x)))
    for f in (nl.elu.bind(alpha=np.arange(4.0)), nl.softmax.bind(axis=0), own, own.bind(a=3)):
        for again in (pickle.loads(pickle.dumps(f)), copy.deepcopy(f)):
            assert_array_equal(again(X), f(X))
            assert_array_equal(again.vjp(X, X), f.vjp(X, X))
    assert_array_equal(pickle.loads(pickle.dumps(nl.gated(nl.celu)))(X, X, 2), nl.celu(X, 2) * X)


def test_no_floating_point_warnings_or_changed_modes():
    x = np.array([np.inf, -np.inf, np.nan, 1e-45, 3e38, -3e38, -100], np.float32)
    with np.errstate(all="raise"), warnings.catch_warnings(action="error"):
        for f in map(nl.get, set(nl.names()) - {"prelu", "cross_entropy", "sample"}):
            inputs = [x] * len(f.inputs)
            f.vjp(f(*inputs), *inputs, wrt=(*f.inputs, *(set(f.definition.defaults) - {"where", "top_k"})))
        assert (np.ones(3) * 2).sum() == 6
    assert np.float32(1e-38) / np.float32(100) > 0


@pytest.mark.parametrize(
    "call",
    [
        lambda x: nl.gelu(x.T),
        lambda x: nl.gelu(x[::-1, ::2]),
        lambda x: nl.gelu(x.view(">f4")),
        lambda x: nl.gelu(x.view(np.int32)),
        lambda x: nl.gelu(x, out=x)[:0],
        lambda x: nl.softmax(x, axis=0, where=np.ones(x.shape[1], bool), bias=np.zeros((len(x), 1))),
        lambda x: nl.softmax(x.reshape(40, 100, -1), axis=(0, 2)),
        lambda x: nl.softmax(x[:, 1:], axis=None),
        lambda x: nl.logsumexp(x[:, 1:], axis=None),
        lambda x: nl.softmax(x.T, axis=None),
        lambda x: nl.softmax(x, axis=None, where=np.ones(x.shape[1], bool)),
        lambda x: nl.swiglu.packed(x, layout="interleaved"),
        lambda x: nl.swiglu.packed.vjp(x[:, :2000], x, layout="gate_last"),
        lambda x: nl.prelu.vjp(x, x, x[0], wrt="slope"),
        lambda x: nl.swiglu.packed(x, layout="gate_first", out=x[:, :2000])[:0],
    ],
)
def test_no_large_temporaries(call):
    x = np.ones((4000, 4000), np.float32)
    call(x)
    tracemalloc.start()
    try:
        result = call(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - result.nbytes * (result.nbytes < WORTH_RECYCLING) < x.nbytes / 100 + 4e6


@pytest.mark.slow
def test_more_than_two_billion_values():
    rows = 524_416
    x = np.broadcast_to(np.arange(rows, dtype=np.float32)[:, None] / 1024, (rows, 4096))
    assert nl.logsumexp(x)[-1] == pytest.approx((rows - 1) / 1024 + np.log(4096))
    y = np.zeros(2**31 + 100, np.float16)
    y[-1] = 2
    nl.sigmoid(y, out=y)
    assert (y[0], y[2**31], y[-1]) == (0.5, 0.5, np.float16(0.8808))
