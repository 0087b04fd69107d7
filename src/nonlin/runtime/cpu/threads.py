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

# Words of `settings`, which outlive a fork. THREADS is 0 until it is known. While SOLO is set, no call is shared.
# A plan should have FEWEST_TILES tiles, if it is long enough. With about one each, some threads get twice the work.
THREADS, FEWEST_TILES, SHARE_PLAN, OPENMP_PARALLEL, OPENMP_THREAD_NUMBER, SOLO = range(6)
# Words of `pool`. It is ready for SEATS members, of which STARTED are workers. Worker i owns line WORKERS + i·LINE.
BUSY, SEATS, STARTED, LAST_CALL, NAP_LOCK = range(5)
EPOCH, JOB, INSIDE, WORKERS = LINE, LINE + 1, 2 * LINE, 3 * LINE
ASLEEP, WAKE_LOCK = range(2)

settings = keep_forever((ctypes.c_int64 * LINE)())
pool = keep_forever((ctypes.c_int64 * (WORKERS + MAX_THREADS * LINE))())
if hasattr(os, "register_at_fork"):  # the workers stay behind, so a child starts its own
    os.register_at_fork(after_in_child=lambda: ctypes.memset(pool, 0, ctypes.sizeof(pool)))

_IMPORTER = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def was_forked() -> bool:
    """Whether this process is a copy of another, whose threads stayed behind. Linux recalls one before our import."""
    with suppress(OSError), open("/proc/self/stat", "rb") as status:
        if int(status.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
            return True
    return os.getpid() != _IMPORTER


def set_num_threads(count: int) -> None:
    """Use at most `count` threads, the caller's included, on NumPy arrays. Results do not depend on it."""
    if operator.index(count) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {count}")
    settings[THREADS] = min(count, MAX_THREADS)
    _expect_threads(count)


def _expect_threads(count: int) -> None:
    settings[FEWEST_TILES] = 4 * min(max(count, 2), MAX_THREADS)


def get_num_threads() -> int:
    """The thread limit: NONLIN_NUM_THREADS, else OMP_NUM_THREADS, else the usable cores, until it is set."""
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


_expect_threads(os.cpu_count() or 1)
_read_environment()
