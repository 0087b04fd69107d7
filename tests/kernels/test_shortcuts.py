"""A call that recurs is done in compiled code. It must give what the first one gave, and refuse what that refused."""

import gc
import sys

import numpy as np
import pytest

import nonlin as nl

X = np.random.default_rng(0).normal(size=(6, 40)).astype(np.float32)
SLOPES, LABELS = np.linspace(0.1, 0.9, 40), np.arange(6)
BOUND = nl.prelu.bind(slope=SLOPES)
CALLS = {
    "keyword": lambda: nl.leaky_relu(X, slope=0.3),
    "integer": lambda: nl.elu(X, 2),
    "scalars": lambda: nl.hard_tanh(X, np.float32(-0.5), np.float64(0.25)),
    "view": lambda: nl.gelu(X.T[::-2]),
    "broadcast": lambda: nl.swiglu(X, X[0]),
    "bound array": lambda: BOUND(X),
    "number": lambda: nl.sigmoid(0.5),
    "no axes": lambda: nl.logsumexp(X, axis=None),
    "axes": lambda: nl.softmax(X.reshape(3, 2, 40), (0, 2), where=X[0] > 0),
    "dtype": lambda: nl.logsumexp(X, 0, keepdims=True, dtype=np.float64),
    "out": lambda: nl.swiglu(X, X[0], out=np.empty((40, 6), np.float32).T),
    "sums": lambda: nl.prelu.vjp(X, X, SLOPES, wrt=("x", "slope")),
    "batch of one": lambda: nl.prelu.vjp(X[:1], X[:1], SLOPES, wrt=("x", "slope")),
    "dropped dy": lambda: nl.logsumexp.vjp(X[:, 0], X),
    "jvp": lambda: nl.softmax.jvp(X, X, 0),
    "loss": lambda: nl.cross_entropy(X, LABELS),
}


def facts(result):
    if isinstance(result, tuple):
        return list(map(facts, result))
    return type(result), np.shape(result), np.asarray(result).strides, np.asarray(result).tobytes()


@pytest.mark.parametrize("name", CALLS)
def test_later_calls_agree_with_the_first_and_leak_nothing(name):
    first = facts(CALLS[name]())
    assert [facts(CALLS[name]()) for _ in range(4)] == [first] * 4
    counts = sys.getrefcount(X), sys.getrefcount(SLOPES)
    assert [facts(CALLS[name]()) for _ in range(4)] == [first] * 4
    assert (sys.getrefcount(X), sys.getrefcount(SLOPES)) == counts


@pytest.mark.parametrize("f", [nl.silu, nl.softmax])
def test_a_plan_is_fitted_to_other_sizes(f):
    random, fresh = np.random.default_rng(1), f.bind()
    for rows, length in ((1, 2), (64, 4), (16, 128), (256, 1024), (2, 65_536)):
        for _ in range(6):
            x = random.normal(size=[random.integers(size // 2, size) + 1 for size in (rows, length)]).astype("float32")
            assert fresh(x).tobytes() == f.bind()(x).tobytes()


@pytest.mark.parametrize("f", [nl.swiglu, nl.prelu, nl.rms_norm])
def test_a_plan_with_a_row_of_parameters_is_fitted_to_other_counts_of_rows(f):
    random, fresh = np.random.default_rng(2), f.bind()
    for rows, length in ((1, 40), (2, 2), (2, 40), (64, 3), (64, 40), (512, 1000)):
        for _ in range(6):
            x = random.normal(size=(random.integers(rows // 2, rows) + 1, length)).astype("float32")
            assert fresh(x, x[0], out=np.empty_like(x)).tobytes() == f.bind()(x, x[0]).tobytes()


def test_a_formula_may_have_rows_in_some_calls_only():
    f = nl.activation(lambda x, centre=0.0: np.where(centre > 0, x - x.max(-1, keepdims=True), x))
    for args, want in (((), X), ((1.0,), X - X.max(-1, keepdims=True))):
        assert [f(X, *args).tobytes() for _ in range(4)] == [want.tobytes()] * 4


def test_a_long_row_keeps_its_kernels_while_other_shapes_come_and_go():
    x = np.linspace(1, 2, 600_000, dtype=np.float32)
    first, *_ = [nl.rms_norm(x) for _ in range(4)]
    for length in range(2, 200):
        nl.rms_norm(x[length::-1])
    gc.collect()
    nl.activation(lambda x: x + 1)(x)  # a compile frees the code of dead programs
    assert nl.rms_norm(x).tobytes() == first.tobytes()


def test_parameters_are_checked_on_every_call():
    slopes, labels = SLOPES.copy(), LABELS.copy()
    for _ in range(4):
        nl.celu(X, 0.5), nl.prelu(X, slopes), nl.cross_entropy(X, labels)
    slopes[7], labels[3] = 1e39, 40
    for call, cause in (
        (lambda: nl.celu(X, 0.0), "alpha != 0"),
        (lambda: nl.celu(X, np.nan), "alpha is NaN"),
        (lambda: nl.prelu(X, slopes), "slope must be finite in float32"),
        (lambda: nl.cross_entropy(X, labels), "labels holds 40"),
    ):
        with pytest.raises(ValueError, match=cause):
            call()


def test_an_out_is_checked_on_every_call():
    memory = np.arange(100.0)
    for _ in range(4):
        nl.softsign(memory[:50], out=np.empty(50)), nl.softsign(memory[:50][::-1], out=np.empty(50))
    for source in (np.s_[:50], np.s_[58:8:-1]):
        want = nl.softsign(memory[source].copy())
        assert nl.softsign(memory[source], out=memory[9:59]).tolist() == want.tolist()
    with pytest.raises(ValueError, match="read-only"):
        nl.softsign(memory[:50], out=np.frombuffer(bytes(400)))


def test_a_learned_call_needs_no_python_frame_and_keeps_its_references():
    f, x, frames = nl.activation(lambda x, a=1.0: a * x), np.ones(5), []
    for _ in range(4):
        f(x), f(x, a=2.0), f(3.0)
    held = f, x, f._value, f._replay_on_arrays
    counts = list(map(sys.getrefcount, held))
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    results = f(x), f(x, a=2.0), f(3.0)
    sys.setprofile(None)
    assert not frames
    assert [np.sum(y) for y in results] == [5, 10, 3]
    with pytest.raises(TypeError, match="no parameter 'b'"):
        f(x, b=1)
    gc.collect()
    assert list(map(sys.getrefcount, held)) == counts


def test_a_subclass_keeps_its_own_call():
    class Doubled(nl.Activation):
        def __call__(self, x):
            return 2 * super().__call__(x)

    f = Doubled(nl.relu.definition)
    assert [f(np.ones(3)).sum() + nl.relu(np.ones(3)).sum() for _ in range(6)] == [9] * 6
