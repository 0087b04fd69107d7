"""Run by test_load.py, as load_scenarios.py is. These need the limits that Linux can put on a process."""

import atexit
import ctypes
import mmap
import os
import resource
import signal
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import psutil
import pytest
from load_scenarios import X, _is_right

import nonlin as nl

_PR_SET_MDWE, _REFUSE_EXEC_GAIN = 65, 1


def failed_allocations_and_limits_under_a_memory_cap():
    large = np.zeros(10**8, np.float32)
    nl.gelu(X), nl.swiglu.vjp(X, X, X)
    in_use = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 600 * 10**6, -1))
    calls = [
        (MemoryError, lambda: nl.swiglu.vjp(large, large, large)),  # the second output fails
        (MemoryError, lambda: (nl.gelu(large), nl.gelu(large))),
        (MemoryError, lambda: nl.gelu(np.broadcast_to(X, (10**6, *X.shape)))),
        (ValueError, lambda: nl.softmax.jacobian(large)),
        (ValueError, lambda: nl.activation(lambda x: sum(x * step for step in range(10**12)))),
    ]
    for error, call in calls:
        try:
            call()
        except error:
            continue
        raise AssertionError(f"no {error.__name__}")
    nl.set_num_threads(200)  # most of these cannot get a stack
    assert np.array_equal(nl.tanh(np.tile(X, 10))[:, :1000], nl.tanh(X))


def compiles_when_free_pages_lie_far_apart():
    nl.tanh(X)
    plugs = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(20_000)]  # these fill the gaps that there are
    reserved = mmap.mmap(-1, 60 << 32, mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    start = np.frombuffer(reserved, np.uint8).ctypes.data
    plugs += [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(1000)]
    for hole in range(1, 60):  # single free pages, 4 GB apart
        ctypes.CDLL(None).munmap(ctypes.c_void_p(start + (hole << 32)), ctypes.c_size_t(mmap.PAGESIZE))
    for step in range(20):
        assert _is_right(nl.activation(lambda x: np.tanh(x) + step * 1e-12)(X))  # noqa: B023
    print("finished", flush=True)
    os._exit(0)  # closing the reservation would unmap the code in its holes


def a_quota_limits_the_threads():
    threads = psutil.Process().num_threads()
    with mock.patch("proclimits.get_cpu_limit", return_value=0.5):
        assert all(_is_right(nl.tanh(X)) for _ in range(3))
    assert nl.get_num_threads() == 1 and psutil.Process().num_threads() == threads


def interrupt_while_the_team_is_set_up():
    out = np.zeros_like(X)
    try:
        with mock.patch("proclimits.get_cpu_limit", side_effect=KeyboardInterrupt):
            nl.tanh(X, out=out)
    except KeyboardInterrupt:
        assert _is_right(out) and _is_right(nl.tanh(X))
    else:
        raise AssertionError("the interrupt was lost")


def no_executable_memory():
    nl.tanh(X)
    if ctypes.CDLL(None).prctl(_PR_SET_MDWE, *map(ctypes.c_ulong, (_REFUSE_EXEC_GAIN, 0, 0, 0))) != 0:
        print("this kernel, from before 6.3, cannot forbid it", file=sys.stderr)
        return
    with pytest.raises(PermissionError, match="executable memory"):
        nl.gelu(X)
    assert _is_right(nl.tanh(X))


def large_results_when_no_thread_can_start():
    def work():
        threading.stack_size(1 << 60)
        with pytest.raises(RuntimeError):
            threading.Thread().start()
        for _ in range(2):
            assert _is_right(nl.tanh(np.tile(X, 20))[:, -1000:])
        os._exit(0)

    nl.set_num_threads(3)
    atexit.register(work)
    print("finished", flush=True)
    sys.exit(1)


def an_import_leaves_the_allocator_alone():
    script = """
import numpy as np, psutil, nonlin
before = psutil.Process().memory_info().rss
arrays, small = [np.ones(1 << 20) for _ in range(50)], np.ones(1000)
del arrays
print((psutil.Process().memory_info().rss - before) >> 20)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 20  # MiB, of 400


def first_tensor_call_after_fork():
    import torch

    torch.set_num_threads(2)
    x = torch.from_numpy(X)
    x.exp()
    for forgets_nonlin in (False, True):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            for name in [name for name in sys.modules if forgets_nonlin and name.startswith("nonlin")]:
                del sys.modules[name]
            os._exit(0 if _is_right(__import__("nonlin").tanh(x).numpy()) else 1)
        assert os.waitpid(child, 0)[1] == 0


_BOUND = """
import ctypes, os, numpy as np
cores = os.sched_getaffinity(0)
ctypes.CDLL("libgomp.so.1")
assert len(pinned := os.sched_getaffinity(0)) == 1
import nonlin as nl, proclimits
proclimits.get_cpu_limit = lambda: None
assert nl.get_num_threads() == len(cores)
nl.set_num_threads(2)
before = set(os.listdir("/proc/self/task"))
nl.tanh(np.ones(1 << 20))
(worker,) = set(os.listdir("/proc/self/task")) - before
assert os.sched_getaffinity(int(worker)) == cores and os.sched_getaffinity(0) == pinned
"""


def workers_escape_the_pin_of_openmp_but_not_that_of_taskset():
    for cores in (os.sched_getaffinity(0), {max(os.sched_getaffinity(0))}):
        os.sched_setaffinity(0, cores)
        subprocess.run([sys.executable, "-c", _BOUND], env={**os.environ, "OMP_PROC_BIND": "true"}, check=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("finished")
