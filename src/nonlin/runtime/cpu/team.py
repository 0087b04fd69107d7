"""Run a plan: on the caller's thread, or shared among a team, which is set up when a call first has work for it."""

import ctypes
import sys
from functools import cache

from nonlin.runtime.cpu import plan as plans
from nonlin.runtime.cpu.cores import unpinned
from nonlin.runtime.cpu.jit import Code, setup_lock
from nonlin.runtime.cpu.python_api import call_back, keep_forever, python_api
from nonlin.runtime.cpu.threads import (
    LINE,
    MAX_THREADS,
    NAP_LOCK,
    SEATS,
    SHARE_PLAN,
    SOLO,
    STARTED,
    THREADS,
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
    code = keep_forever(Code(module(*print_workers()), "share_plan", "worker", optimise=False))  # it mostly waits
    settings[SHARE_PLAN], worker = code.addresses
    return worker


def prepare(members: int) -> None:
    """Compile the team, and start the workers that it lacks. Those who do start take the share of any that cannot."""
    if sys.is_finalizing() or (members > 1 and (members := min(members, get_num_threads())) == 1):
        return
    with setup_lock:
        worker = _worker_address()
        pool[NAP_LOCK] = pool[NAP_LOCK] or _new_held_lock()
        if members > 1:
            with unpinned():
                for index in range(pool[STARTED] + 1, members):
                    wake_lock = WORKERS + index * LINE + WAKE_LOCK
                    pool[wake_lock] = pool[wake_lock] or _new_held_lock()
                    if _start_thread(worker, index) == -1:
                        break
                    pool[STARTED] = index
        pool[SEATS] = max(pool[SEATS], members)


def print_team(*, holds_gil: bool = True) -> list[Function]:
    """The last function is `run_plan(plan, addresses, openmp_threads)`. Without the GIL it cannot `prepare` a team.

    With `openmp_threads` at zero it uses our workers, and otherwise the OpenMP team named in `settings`.
    """
    run_tiles = plans.print_run_tiles()
    function = Function("run_plan", 3)
    plan, addresses, openmp_threads = function.arguments
    options, shared = (function.constant(ctypes.addressof(memory)) for memory in (settings, pool))
    tiles, cost = plan[plans.TILES], plan[plans.COST]
    useful = function.min(tiles, cost // MIN_SHARE)

    def count_members() -> Word:
        own = function.choose(options[SOLO], 1, function.choose(options[THREADS], options[THREADS], MAX_THREADS))
        return function.min(useful, function.choose(openmp_threads, openmp_threads, own))

    members = function.variable(count_members())
    seats = function.choose(openmp_threads, 1, members.word)
    with function.when((members.word > 1) & (seats > shared[SEATS])):
        if holds_gil:
            call_back(function, prepare, seats)
        members.set(function.choose(shared[SEATS], count_members(), 1) if holds_gil else shared[SEATS])

    thread_state = function.variable(0)
    with function.when((cost > _WORTH_RELEASING_GIL) & int(holds_gil)):
        thread_state.set(function.call(python_api("PyEval_SaveThread")))
    was_shared = function.variable(0)
    with function.when(members.word > 1):
        job = function.address_of(run_tiles), plan, addresses, members.word, openmp_threads
        was_shared.set(function.call(options[SHARE_PLAN], *job))
    with function.when(was_shared.word == 0):
        function.call(run_tiles, plan, addresses, 0, tiles)
    with function.when(thread_state.word):
        function.call(python_api("PyEval_RestoreThread"), thread_state.word)
    return [run_tiles, function]
