"""The thread count, and the memory that Python shares with the compiled thread team."""

import ctypes
import operator
import os
from contextlib import suppress

from nonlin.runtime.cpu.cores import usable_cores
from nonlin.runtime.cpu.jit import setup_lock
from nonlin.runtime.cpu.python_api import keep_forever

MAX_THREADS = 256
LINE = 16  # words; counters this far apart never share a cache line

# The words of `settings`, which outlive a fork.
(
    THREADS,  # the limit, or 0 until it is known
    FEWEST_TILES,  # that a long plan should have; with one for each thread, some threads would get twice the work
    SHARE_STEP,  # the address of that function, once it is compiled
    OPENMP_PARALLEL,  # the address of GOMP_parallel
    OPENMP_THREAD_NUMBER,  # and of omp_get_thread_num
    SINGLE_THREADED,  # while this count is above zero, no call is shared
) = range(6)

# The words of `pool`, the state of our own workers.
(
    BUSY,  # a caller is using the workers
    CAPACITY,  # the largest team that `prepare` has been asked for
    STARTED,  # the workers that are running
    LAST_CALL,  # the time when a job last found a worker asleep
    TIMED_SLEEP_LOCK,  # always held, so that waiting for it is a portable short sleep
) = range(5)
ACTIVE_WORKERS = LINE  # those that may be reading the job
WORKERS = 2 * LINE  # worker i has these two words at WORKERS + i·LINE:
ASLEEP, WAKE_LOCK = range(2)
JOB = WORKERS + MAX_THREADS * LINE  # a line for all, and then one for each member, which workers.py lays out

settings = keep_forever((ctypes.c_int64 * LINE)())
pool = keep_forever((ctypes.c_int64 * (JOB + (1 + MAX_THREADS) * LINE))())
if hasattr(os, "register_at_fork"):  # the workers stay behind, so a child starts its own
    os.register_at_fork(after_in_child=lambda: ctypes.memset(pool, 0, ctypes.sizeof(pool)))

_IMPORTER = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def was_forked() -> bool:
    """Whether this process was forked, and so lacks its parent's threads. Linux also knows of a fork before import."""
    with suppress(OSError), open("/proc/self/stat", "rb") as status:
        if int(status.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
            return True
    return os.getpid() != _IMPORTER


def set_num_threads(count: int) -> None:
    """Use at most `count` threads, the caller's included, on NumPy arrays. Results do not depend on it."""
    if operator.index(count) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {count}")
    settings[THREADS] = min(count, MAX_THREADS)
    _set_fewest_tiles(count)


def _set_fewest_tiles(count: int) -> None:
    settings[FEWEST_TILES] = 4 * min(max(count, 2), MAX_THREADS)


def get_num_threads() -> int:
    """Return the limit on threads. By default it is NONLIN_NUM_THREADS, else OMP_NUM_THREADS, else the usable cores."""
    if not settings[THREADS]:
        with setup_lock:
            cores = usable_cores()
        set_num_threads(settings[THREADS] or cores)  # another thread may have set it meanwhile
    return int(settings[THREADS])


def _read_environment() -> None:
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if own := os.environ.get("NONLIN_NUM_THREADS", "").strip():
        if not own.isdecimal() or not int(own):
            raise ValueError(f"NONLIN_NUM_THREADS must be a positive integer, not {own!r}")
        set_num_threads(int(own))
    elif outermost.isdecimal() and int(outermost):
        set_num_threads(int(outermost))


_set_fewest_tiles(os.cpu_count() or 1)
_read_environment()
