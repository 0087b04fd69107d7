"""A call that recurs is replayed in compiled code. It must give, or refuse, just what the plain path does."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import nonlin as nl
from nonlin.api.method import Method
from nonlin.runtime.cpu import internals

pytestmark = pytest.mark.fast_path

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
    "derivative": lambda: nl.tanh.derivative(X, order=2),
    "jvp": lambda: nl.softmax.jvp(X, X, 0),
    "packed": lambda: nl.swiglu.packed(X, layout="interleaved"),
    "loss": lambda: nl.cross_entropy(X, LABELS),
}


@contextmanager
def counting_plain_calls():
    with mock.patch.object(Method, "evaluate", autospec=True, side_effect=Method.evaluate) as evaluate:
        yield evaluate


def replayed(call):
    """The result of a call that the fast path must take."""
    with counting_plain_calls() as plain:
        result = call()
    assert not plain.called
    return result


def recorded(call):
    """Repeat a call until the fast path takes it."""
    for _ in range(3):
        call()
    return replayed(call)


def bits(result):
    if isinstance(result, tuple):
        return list(map(bits, result))
    array = np.asarray(result)
    strides = [stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
    return type(result), array.dtype, array.shape, strides, array.tobytes()


def plainly(f):
    """The same activation with nothing recorded, so that its first call takes the plain path."""
    return f.bind()


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_agrees_with_the_plain_path_and_leaks_nothing(name):
    with mock.patch.object(Method, "call", lambda method, args, options, _=None: method.evaluate(args, options)):
        want = bits(CALLS[name]())
    assert bits(recorded(CALLS[name])) == want
    gc.collect()
    counts = sys.getrefcount(X), sys.getrefcount(SLOPES)
    assert [bits(replayed(CALLS[name])) for _ in range(4)] == [want] * 4
    assert (sys.getrefcount(X), sys.getrefcount(SLOPES)) == counts


@pytest.mark.parametrize("f", [nl.silu, nl.softmax])
@pytest.mark.parametrize(("rows", "length"), [(1, 2), (64, 4), (16, 128), (256, 1024), (2, 65_536)])
def test_a_plan_is_resized_for_shapes_that_were_never_seen(f, rows, length):
    random, fast = np.random.default_rng(1), f.bind()
    recorded(lambda: fast(np.ones((rows, length), "float32")))
    for _ in range(4):
        # The same count of elements, or of rows and columns, to a factor of two.
        shape = random.integers(rows * 3 // 4, rows) + 1, random.integers(length * 3 // 4, length) + 1
        x = random.normal(size=shape).astype("float32")
        assert bits(replayed(lambda x=x: fast(x))) == bits(plainly(f)(x))


@pytest.mark.parametrize("f", [nl.swiglu, nl.prelu, nl.rms_norm])
@pytest.mark.parametrize(("rows", "length"), [(2, 2), (2, 40), (64, 17), (64, 40), (512, 1000)])
def test_a_plan_with_a_row_of_parameters_is_resized_for_other_counts_of_rows(f, rows, length):
    random, fast = np.random.default_rng(2), f.bind()
    ones = np.ones((rows, length), "float32")
    recorded(lambda: fast(ones, ones[0], out=np.empty_like(ones)))
    for _ in range(4):
        x = random.normal(size=(random.integers(rows // 2, rows) + 1, length)).astype("float32")
        assert bits(replayed(lambda x=x: fast(x, x[0], out=np.empty_like(x)))) == bits(plainly(f)(x, x[0]))


def test_a_formula_may_have_rows_in_some_calls_only():
    f = nl.activation(lambda x, centre=0.0: np.where(centre > 0, x - x.max(-1, keepdims=True), x))
    assert bits(recorded(lambda: f(X))) == bits(X)
    assert bits(recorded(lambda: f(X, 1.0))) == bits(X - X.max(-1, keepdims=True))


def test_a_long_row_keeps_its_kernels_while_other_shapes_come_and_go():
    x = np.linspace(1, 2, 600_000, dtype=np.float32)
    want = bits(recorded(lambda: nl.rms_norm(x)))
    for length in range(2, 200):
        nl.rms_norm(x[length::-1])
    gc.collect()
    nl.activation(lambda x: x + 1)(x)  # a compile frees the code of dead programs
    assert bits(replayed(lambda: nl.rms_norm(x))) == want


def test_parameters_are_checked_on_every_call():
    slopes, labels, alpha = SLOPES.copy(), LABELS.copy(), [0.5]
    calls = {
        "alpha != 0": lambda: nl.celu(X, alpha[0]),
        "slope must be finite in float32": lambda: nl.prelu(X, slopes),
        "labels holds 40": lambda: nl.cross_entropy(X, labels),
    }
    for call in calls.values():
        recorded(call)
    alpha[0], slopes[7], labels[3] = 0.0, 1e39, 40
    for cause, call in calls.items():
        with pytest.raises(ValueError, match=cause):
            call()
    with pytest.raises(ValueError, match="alpha is NaN"):
        nl.celu(X, np.nan)


@pytest.mark.parametrize("source", [np.s_[:50], np.s_[58:8:-1]])
def test_an_out_is_checked_on_every_call(source):
    memory = np.arange(100.0)
    recorded(lambda: nl.softsign(memory[source], out=np.empty(50)))
    want = nl.softsign(memory[source].copy())
    assert nl.softsign(memory[source], out=memory[9:59]).tolist() == want.tolist()
    with pytest.raises(ValueError, match="read-only"):
        nl.softsign(memory[source], out=np.frombuffer(bytes(400)))


@pytest.mark.parametrize("holder", [np.array, np.int64, lambda axis: [axis], lambda axis: (np.array(axis),)])
def test_an_axis_is_read_anew_whatever_holds_it(holder):
    x, f = np.random.default_rng(3).normal(size=(4, 4, 4, 4)), nl.log_softmax.bind()
    for axis in [0, 0, 0, 0, 1, 2, 3]:
        assert bits(f(x, axis=holder(axis))) == bits(plainly(f)(x, axis=axis))


@pytest.mark.parametrize("holder", [float, np.float32, np.array])
def test_keepdims_is_read_anew_whatever_holds_it(holder):
    f = nl.logsumexp.bind()
    assert [f(X, keepdims=holder(keeps)).ndim for keeps in (1, 1, 1, 1, 0)] == [2, 2, 2, 2, 1]


def test_a_bound_axis_that_is_changed_in_place_is_read_anew():
    axis, x = np.array(0), X[:, :6]
    f = nl.softmax.bind(axis=axis)
    for _ in range(4):
        f(x)
    axis[()] = 1
    assert bits(f(x)) == bits(plainly(f)(x))


# The choices for each thing about a call. Sizes repeat, so that some calls differ only in the order of their axes.
CHOICES = {
    "shape": [(6, 6), (5, 6), (6, 5), (1, 6), (6, 1), (36,), (2, 3, 6), (40, 300), (0, 6)],
    "dtype": ["float32", "float64", ">f4"],
    "layout": ["contiguous", "transposed", "reversed", "gaps", "broadcast"],
    "parameter": [None, 0.5, 0.25, 2, 3, np.float32(1.5), "row", "whole", "no axes"],
    "by keyword": [False, True],
    "axis": [-1, 0, (0,), None, np.array(0), np.array(-1)],
    "keepdims": [False, True, 0.0, 1.0],
    "out": [None, "fresh", "in place"],
    "result dtype": [None, np.float64],
    "method": ["value", "vjp", "vjp by the parameter"],
}


def laid_out(values, layout):
    match layout:
        case "transposed":
            return np.asfortranarray(values)
        case "reversed":
            return values[..., ::-1]
        case "gaps":
            return np.repeat(values, 2, axis=-1)[..., ::2]
        case "broadcast":
            return np.broadcast_to(values[:1], values.shape)
    return values


def outcome(f, name, state, seed):
    """The bits of the call that `state` describes, or the type of its error."""
    random, shape = np.random.default_rng(seed), state["shape"]
    x = laid_out(random.normal(size=shape).astype(state["dtype"]), state["layout"])
    args, options, parameter = [x], {"dtype": state["result dtype"]}, state["parameter"]
    if isinstance(parameter, str):
        parameter = np.array(random.uniform(0.5, 2, {"row": shape[-1:], "whole": shape, "no axes": ()}[parameter]))
    is_along_axis = isinstance(f, nl.RowActivation)
    if parameter is not None and (state["by keyword"] or is_along_axis):
        options[name] = parameter
    elif parameter is not None:
        args.append(parameter)
    if is_along_axis:
        options["axis"] = state["axis"]
    if f.__name__ == "logsumexp":
        options["keepdims"] = state["keepdims"]
    try:
        like_result = np.array(plainly(f)(*args, **options))
        if state["method"] != "value":
            return bits(f.vjp(like_result, *args, **options, wrt="x" if state["method"] == "vjp" else name))
        return bits(f(*args, **options, out={"fresh": 0 * like_result, "in place": x}.get(state["out"])))
    except (TypeError, ValueError) as error:
        return type(error)


@pytest.mark.parametrize(("f", "parameter"), [(nl.leaky_relu, "slope"), (nl.softmax, "scale"), (nl.logsumexp, "scale")])
@pytest.mark.parametrize("steps", [25, pytest.param(300, marks=pytest.mark.slow)])
def test_calls_that_differ_in_one_thing_agree_with_the_plain_path(f, parameter, steps):
    random, fast, replays = np.random.default_rng(steps), f.bind(), 0
    first = {thing: choices[0] for thing, choices in CHOICES.items()}
    for step in range(steps):
        if step % 5 == 0:  # a long walk would soon hold nothing but refusals
            state = first
        thing = random.choice(list(CHOICES))
        state = state | {thing: CHOICES[thing][random.integers(len(CHOICES[thing]))]}
        for seed in range(4):  # the first meets the entries of earlier calls, and the last its own
            with counting_plain_calls() as plain:
                got = outcome(fast, parameter, state, seed)
            replays += plain.call_count == 1 and not isinstance(got, type)  # one plain call finds the result's shape
            assert got == outcome(plainly(f), parameter, state, seed), state
    assert replays > steps // 2


def test_a_replay_needs_no_python_frame_and_keeps_its_references():
    f, x, frames = nl.activation(lambda x, a=1.0: a * x), np.ones(5), []
    for _ in range(4):
        f(x), f(x, a=2.0), f(3.0)
    held = f, x, f._replay_on_arrays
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
    assert recorded(lambda: f(np.ones(3)).sum() + nl.relu(np.ones(3)).sum()) == 9


@pytest.mark.parametrize("f", [nl.relu, nl.softmax], ids=["its own class", "a subclass"])
@pytest.mark.parametrize("calls_before", [0, 5])
def test_a_wrapper_on_call_sees_every_call(f, calls_before):
    f = f.bind()
    for _ in range(calls_before):
        f(X)
    with mock.patch.object(nl.Activation, "__call__", autospec=True, side_effect=nl.Activation.__call__) as wrapper:
        recorded(lambda: f(X))
        replayed(lambda: f(X))
    assert wrapper.call_count == 5


def test_threads_may_empty_the_cache_under_each_other():
    x, f = np.random.default_rng(4).normal(size=(41, 41)), nl.relu.bind()

    def work(seed):
        for rows, columns in np.random.default_rng(seed).integers(1, 41, (600, 2)):
            view = x[:rows, :columns]
            for _ in range(4):
                assert np.array_equal(f(view), np.maximum(view, 0))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    recorded(lambda: f(x[:3, :3]))


@pytest.mark.parametrize(
    ("probe", "wrong", "is_replayed"),
    [
        (internals.object_layouts, {"FLOAT_VALUE": 0}, False),
        (internals.object_layouts, {"ARRAY_DTYPE": internals.ARRAY_DATA}, False),
        (internals.numpy_functions, {"_NUMPY_ABI": 3 << 24}, False),
        (internals.generic_call_slot, {"_TP_CALL": internals.TYPE}, True),
    ],
)
def test_a_failed_probe_costs_only_speed(probe, wrong, is_replayed):
    f, want = nl.gelu.bind(), bits(plainly(nl.gelu)(X))
    probe.cache_clear()
    try:
        with mock.patch.multiple(internals, **wrong):
            assert probe() is None
        assert [bits(f(X)) for _ in range(4)] == [want] * 4
        with counting_plain_calls() as plain:
            f(X)
        assert plain.called != is_replayed
        assert "_replay_on_arrays" not in vars(f)
    finally:
        probe.cache_clear()
    assert probe() is not None


def test_the_environment_turns_the_fast_path_off():
    script = """
import numpy as np, nonlin as nl
from nonlin.runtime.cpu import internals
print({nl.gelu(np.float32([1, 2])).tobytes().hex() for _ in range(5)}, internals.object_layouts.cache_info().currsize)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"NONLIN_FAST_PATH": "0"})
    assert printed.decode().strip() == f"{ {nl.gelu(np.float32([1, 2])).tobytes().hex()} } 0"
