"""Run one step of a plan on the caller's thread, or share it among a team of threads that starts at first need."""

import ctypes
import sys
from functools import cache

from nonlin.runtime.cpu import plan as plans
from nonlin.runtime.cpu.cores import unpinned
from nonlin.runtime.cpu.jit import Code, setup_lock
from nonlin.runtime.cpu.python_api import call_back, keep_forever, python_api
from nonlin.runtime.cpu.threads import (
    CAPACITY,
    LINE,
    MAX_THREADS,
    SHARE_STEP,
    SINGLE_THREADED,
    STARTED,
    THREADS,
    TIMED_SLEEP_LOCK,
    WAKE_LOCK,
    WORKERS,
    get_num_threads,
    pool,
    settings,
)
from nonlin.runtime.cpu.workers import print_workers
from nonlin.targets.llvm.builder import Function, Word, module

# In nanoseconds.
MIN_SHARE = 1_500  # the least work that pays for a member that is already awake
_MIN_OPENMP_SHARE = 3_000  # its team takes longer to start, and ends at a barrier
_WORTH_RELEASING_GIL = 20_000

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(python_api("PyThread_allocate_lock"))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(python_api("PyThread_acquire_lock"))
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
    python_api("PyThread_start_new_thread")
)


def _new_held_lock() -> int:
    if not (lock := _new_lock()):
        raise MemoryError
    _acquire(lock, 1)
    return int(lock)


@cache
def _worker_address() -> int:
    code = keep_forever(Code(module(*print_workers()), "share_step", "worker", optimise=False))  # it mostly waits
    settings[SHARE_STEP], worker = code.addresses
    return worker


def prepare(members: int) -> None:
    """Compile the workers' code, and start enough of them. If one cannot start, the others do its share."""
    if sys.is_finalizing():
        return
    if members > 1:  # a team of one is OpenMP's, which needs only the code
        members = min(members, get_num_threads())
        if members == 1:
            return
    with setup_lock:
        worker = _worker_address()
        pool[TIMED_SLEEP_LOCK] = pool[TIMED_SLEEP_LOCK] or _new_held_lock()
        if members > 1:
            with unpinned():
                for index in range(pool[STARTED] + 1, members):
                    wake_lock = WORKERS + index * LINE + WAKE_LOCK
                    pool[wake_lock] = pool[wake_lock] or _new_held_lock()
                    if _start_thread(worker, index) == -1:
                        break
                    pool[STARTED] = index
        pool[CAPACITY] = max(pool[CAPACITY], members)


def print_dispatch_step(run_tiles: Function, *, holds_gil: bool) -> Function:
    """Print `dispatch_step(step, addresses, openmp_threads)`, which has one thread or a team call `run_tiles`.

    With `openmp_threads` at zero it uses our workers, and otherwise the OpenMP team named in `settings`. If its caller
    does not hold the GIL, it cannot call `prepare`, and uses only the workers that have started.
    """
    function = Function("dispatch_step", 3)
    step, addresses, openmp_threads = function.arguments
    options, shared = (function.constant(ctypes.addressof(memory)) for memory in (settings, pool))
    tiles, cost = step[plans.TILES], step[plans.COST]
    useful = function.min(tiles, cost // function.choose(openmp_threads, _MIN_OPENMP_SHARE, MIN_SHARE))

    def count_members() -> Word:
        limit = function.choose(options[THREADS], options[THREADS], MAX_THREADS)
        own = function.choose(options[SINGLE_THREADED], 1, limit)
        return function.min(useful, function.choose(openmp_threads, openmp_threads, own))

    members = function.variable(count_members())
    capacity = function.choose(openmp_threads, 1, members.word)
    with function.when((members.word > 1) & (capacity > shared[CAPACITY])):
        if holds_gil:
            call_back(function, prepare, capacity)  # it also finds the thread limit, so count again
            members.set(function.choose(shared[CAPACITY], count_members(), 1))
        else:
            members.set(shared[CAPACITY])

    thread_state = function.variable(0)
    if holds_gil:
        with function.when(cost > _WORTH_RELEASING_GIL):
            thread_state.set(function.call(python_api("PyEval_SaveThread")))
    was_shared = function.variable(0)
    with function.when(members.word > 1):
        job = function.address_of(run_tiles), step, addresses, members.word, openmp_threads
        was_shared.set(function.call(options[SHARE_STEP], *job))
    with function.when(was_shared.word == 0):
        function.call(run_tiles, step, addresses, 0, tiles)
    with function.when(thread_state.word):
        function.call(python_api("PyEval_RestoreThread"), thread_state.word)
    return function
