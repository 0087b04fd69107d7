"""Run by test_load.py, one public function to a process."""

import atexit
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import nonlin as nl

X = np.random.default_rng(0).normal(size=(300, 1000)).astype(np.float32)


def _is_right(y):
    return np.allclose(y, np.tanh(X), atol=1e-6)


def _in_background(work):
    def forever():
        while True:
            work()

    threading.Thread(target=forever, daemon=True).start()


def _resident_megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def _tanh_is_right(f):
    return _is_right(f(X))


def many_threads_compile_and_call():
    names = [name for name in nl.names() if name not in ("prelu", "sample")]
    functions = [f for f in map(nl.get, names) if len(f.inputs) == 1]

    def work(index):
        own = nl.activation(lambda x: x + index)
        assert np.array_equal(own(X), X + np.float32(index))
        return [hash(f(X if turn else X.T.copy().T).tobytes()) for f in functions for turn in range(2)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(8)))
    assert all(result == work(0) for result in results)


def more_threads_than_cores():
    for count in (64, 3, 1000, 1, 7):
        nl.set_num_threads(count)
        assert all(_is_right(nl.tanh(X)) for _ in range(40))


def a_call_of_a_million_values_has_work_for_sixteen_threads():
    x = np.ones(1 << 20, np.float32)
    threads = psutil.Process().num_threads()
    for count, call in ((12, lambda: nl.relu(x)), (16, lambda: nl.relu(x[::-1]))):
        nl.set_num_threads(count)
        assert call().all() and call().all()
        assert psutil.Process().num_threads() == threads + count - 1


def fork_during_calls_and_compiles():
    _in_background(lambda: nl.tanh(X))
    _in_background(lambda: nl.activation(lambda x: np.sin(x) * time.time())(X))
    for _ in range(15):
        time.sleep(0.013)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if _is_right(nl.tanh(X)) and _is_right(nl.activation(lambda x: np.tanh(x))(X)) else 1)
        assert os.waitpid(child, 0)[1] == 0


def spawn():
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        assert all(pool.map(_tanh_is_right, [nl.tanh, nl.activation(lambda x: np.tanh(x))]))


def interrupt_in_a_long_call():
    """As with a ufunc, the call ends first, so that an array is never left half changed."""
    rows = np.broadcast_to(X[0], (10**6, 1000))
    out = np.zeros(len(rows), np.float32)
    nl.logsumexp(rows[:1000])
    _in_background(lambda: out[0] and (os.kill(os.getpid(), signal.SIGINT), time.sleep(1000)))
    try:
        nl.logsumexp(rows, out=out)
        time.sleep(100)
    except KeyboardInterrupt:
        assert (out == nl.logsumexp(X[0])).all()
        assert _is_right(nl.tanh(X))
    else:
        raise AssertionError("the call was not interrupted")


def interrupt_between_the_steps_of_a_call():
    """Rows whose axes do not merge are copied and computed a few at a time."""
    x = np.ones((64, 8000, 64), np.float32)
    _in_background(lambda: x[0, 0, 0] < 1 and (os.kill(os.getpid(), signal.SIGINT), time.sleep(1000)))
    try:
        nl.softmax(x, axis=(0, 2), out=x)
        time.sleep(100)
    except KeyboardInterrupt:
        assert (x == 2.0**-12).all()
    else:
        raise AssertionError("the call was not interrupted")


def exit_while_calls_are_running():
    atexit.register(lambda: (_is_right(nl.tanh(X)) and nl.mish(1.0)) or os._exit(1))
    for _ in range(3):
        _in_background(lambda: nl.gelu(X))
    _in_background(lambda: nl.activation(lambda x: x * time.time())(X))
    time.sleep(0.5)


def small_calls_start_no_thread_and_read_no_quota():
    threads = psutil.Process().num_threads()
    nl.softmax(nl.gelu(X[:2]))
    assert psutil.Process().num_threads() == threads and "proclimits" not in sys.modules


def compiles_and_calls_on_a_small_stack():
    def deep(x):
        for _ in range(500):
            x = 0.999 * x + 1e-3
        return x

    def work():
        assert _is_right(nl.tanh(X)) and np.allclose(nl.activation(deep)(X), deep(X), atol=1e-3)
        assert np.allclose(nl.softmax(X, 0).sum(0), 1, atol=1e-4) and np.allclose(nl.softmax(X).sum(1), 1)
        for dtype in ("float32", "float16"):
            assert np.allclose(nl.softmax(np.zeros((9, 32_000), dtype)), 1 / 32_000, rtol=2e-3)
        assert np.allclose(nl.layer_norm.vjp(np.ones_like(X), X, axis=0), 0, atol=1e-5)

    nl.set_num_threads(256)  # the caller's stack holds a line for each member
    threading.stack_size(128 << 10)  # the workers get this size too
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def large_calls_release_the_gil():
    out, seen = np.zeros(2 * 10**5, np.float32), []
    endless = np.broadcast_to(X[0], (len(out), 1000))
    nl.logsumexp(endless[:1000])
    _in_background(lambda: seen.append(0 < np.count_nonzero(out) < len(out)))
    nl.logsumexp(endless, out=out)
    assert any(seen)


def idle_workers_use_no_processor():
    nl.set_num_threads(4)
    threads = psutil.Process().num_threads()
    nl.gelu(np.tile(X, 10))
    assert psutil.Process().num_threads() == threads + 3
    time.sleep(0.5)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.01


def large_results_are_recycled_and_then_released():
    large = np.tile(X, 100)
    nl.tanh(X)
    before = _resident_megabytes()
    first = nl.tanh(large)
    address, kept = first.ctypes.data, memoryview(first.T[:1000].T)
    del first
    second = nl.relu(large)
    assert second.ctypes.data != address and _is_right(np.asarray(kept))
    del kept
    third = nl.tanh(large)
    assert third.ctypes.data == address and all(map(_is_right, np.hsplit(third, 100)))
    if (child := os.fork()) == 0:
        third[:] = 0
        del third
        os._exit(0 if _is_right(nl.tanh(large)[:, :1000]) else 1)
    assert os.waitpid(child, 0)[1] == 0 and _is_right(third[:, :1000])
    del second, third
    time.sleep(3)
    assert _resident_megabytes() - before < 20


def a_million_calls_leave_memory_flat():
    def calls(start, stop):
        for step in range(start, stop, 20):
            x = X[0, : step // 20 % 997 + 1]
            for _ in range(6):
                nl.gelu(x), nl.reglu.vjp(x, x, x), nl.leaky_relu(x, step / 7)
            nl.elu.bind(alpha=step / 3)(x)
            nl.softmax(X[: step % 7 + 1, : len(x)], scale=step)

    calls(0, 100_000)
    before = _resident_megabytes()
    calls(100_000, 1_100_000)
    assert _resident_megabytes() - before < 5


def throwaway_activations_leave_memory_flat():
    def use(steps):
        for step in steps:
            assert nl.activation(lambda x: x + step)(X[0, :3])[0] == X[0, 0] + np.float32(step)  # noqa: B023

    use(range(300))
    count, growths = int(os.environ.get("THROWAWAY_COUNT", "700")), []
    for _ in range(3):
        before = _resident_megabytes()
        use(range(count))
        growths.append(_resident_megabytes() - before)
    print(growths, file=sys.stderr)
    # A leak shows in every round. A single step, such as the heap's taking a huge page, shows in one.
    assert sorted(growths)[1] < count / 1000  # a kilobyte for each


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("finished")
