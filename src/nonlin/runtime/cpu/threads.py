"""The thread count, and the memory that Python shares with the compiled thread team."""

import ctypes
import operator
import os

MAX_THREADS = 256
LINE = 16  # words; counters this far apart never share a cache line

# Words of `settings`, which outlive a fork.
THREADS, RUN_PLAN, OPENMP_PARALLEL, OPENMP_THREAD_NUMBER, SOLO = range(5)  # while SOLO is set, no call is shared
# Words of `pool`. Worker i owns the line at WORKERS + i·LINE.
BUSY, STARTED, LAST_CALL, NAP_LOCK = range(4)
EPOCH, JOB, INSIDE, WORKERS = LINE, LINE + 1, 2 * LINE, 3 * LINE
ASLEEP, WAKE_LOCK = range(2)

settings = (ctypes.c_int64 * LINE)()
pool = (ctypes.c_int64 * (WORKERS + MAX_THREADS * LINE))()
for _memory in (settings, pool):  # workers may read it while the interpreter shuts down
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_memory))
if hasattr(os, "register_at_fork"):  # the workers stay behind, so a child starts its own
    os.register_at_fork(after_in_child=lambda: ctypes.memset(pool, 0, ctypes.sizeof(pool)))


def set_num_threads(count: int) -> None:
    """Use at most `count` threads, the caller's included, on NumPy arrays. Results do not depend on it."""
    if operator.index(count) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {count}")
    settings[THREADS] = min(count, MAX_THREADS)


def get_num_threads() -> int:
    """The thread limit: NONLIN_NUM_THREADS, else OMP_NUM_THREADS, else the usable cores, until it is set."""
    return int(settings[THREADS])


def _default_count() -> int:
    if own := os.environ.get("NONLIN_NUM_THREADS", "").strip():
        if not own.isdecimal() or not int(own):
            raise ValueError(f"NONLIN_NUM_THREADS must be a positive integer, not {own!r}")
        return int(own)
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        return int(outermost)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


set_num_threads(_default_count())
