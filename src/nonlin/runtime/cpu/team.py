"""The compiled thread team, which shares the tiles of a plan.

Each member starts on its own stretch of tiles, which keeps data in its cache from call to call, and then helps with
the others'. The caller is a member, so it never waits for a worker that has not started. Workers are native threads
that never touch the interpreter. They spin briefly after a job, and then sleep on a lock.
"""

import ctypes
import sys

from nonlin.runtime.cpu import plan as plans
from nonlin.runtime.cpu.cpython import python_api
from nonlin.runtime.cpu.jit import instruction_set
from nonlin.runtime.cpu.threads import (
    ASLEEP,
    BUSY,
    EPOCH,
    INSIDE,
    JOB,
    LAST_CALL,
    LINE,
    NAP_LOCK,
    OPENMP_PARALLEL,
    OPENMP_THREAD_NUMBER,
    SOLO,
    STARTED,
    THREADS,
    WAKE_LOCK,
    WORKERS,
    pool,
    settings,
)
from nonlin.targets.llvm.builder import Function, Word

# In nanoseconds.
SHARE = 1_500  # the least work that pays for a member that is already awake
_WORTH_WAKING = 100_000
_SPIN = 100_000  # short, so that a matrix product that follows has the cores
_WORTH_RELEASING_GIL = 20_000

# Words of a job. Member i's next tile is at _CURSORS + i·LINE.
_PLAN, _ADDRESSES, _MEMBERS = range(3)
_CURSORS = LINE


def _now(function: Function) -> Word:
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    time = function.stack(2)
    function.call(ctypes.cast(library.timespec_get, ctypes.c_void_p).value or 0, time, 1)
    return time[0] * 1_000_000_000 + time.int32(1)


def _longer_than(since: Word, now: Word, limit: Word | int) -> Word:
    return (now - since > limit) | (now < since)  # the clock may be set back


def _pause(function: Function) -> None:
    if instruction_set().family == "x86_64":
        function.intrinsic("x86.sse2.pause", "void")


def _new_held_lock(function: Function) -> Word:
    lock = function.call(python_api("PyThread_allocate_lock"))
    with function.when(lock):
        function.call(python_api("PyThread_acquire_lock"), lock, 1)
    return lock


def _print_work(run_tiles: Function) -> Function:
    function = Function("work", 2)
    job, me = function.arguments
    plan, members = job[_PLAN], job[_MEMBERS]
    tiles, batch = plan[plans.TILES], plan[plans.BATCH]
    with function.loop(0, members) as turn:
        owner = (me + turn) % members
        end = tiles * (owner + 1) // members
        with function.repeat() as leave_if:
            first = job.update(_CURSORS + owner * LINE, "add", batch)
            leave_if(first >= end)
            function.call(run_tiles, plan, job[_ADDRESSES], first, function.min(first + batch, end))
    return function


def _print_worker(work: Function) -> Function:
    function = Function("worker", 1)
    (me,) = function.arguments
    shared = function.constant(ctypes.addressof(pool))
    own = shared + 8 * (WORKERS + me * LINE)
    seen, idle_since = function.variable(0), function.variable(_now(function))
    with function.repeat():
        with function.loop(0, 32), function.when((epoch := _spin_once(function, shared)) != seen.word):
            seen.set(epoch)
            shared.update(INSIDE, "add", 1)
            with function.when(job := shared.read_shared(JOB)), function.when(me < job[_MEMBERS]):
                function.call(work, job, me)
                idle_since.set(0)
            shared.update(INSIDE, "sub", 1)
        now = _now(function)
        idle_since.set(function.choose(idle_since.word, idle_since.word, now))
        with function.when(_longer_than(idle_since.word, now, _SPIN)):
            own.update(ASLEEP, "xchg", 1)
            function.call(python_api("PyThread_acquire_lock"), own[WAKE_LOCK], 1)
            idle_since.set(0)
    return function


def _spin_once(function: Function, shared: Word) -> Word:
    _pause(function)
    return shared.read_shared(EPOCH)


def _muster(function: Function, shared: Word, worker: Function, members: Word, cost: Word) -> Word:
    """Start or wake the workers, if the job is long or closely follows the last. Tells whether any was missing."""
    missing = function.variable(shared[STARTED] + 1 < members)
    with function.loop(1, members) as index:
        missing.set(missing.word | shared.read_shared(WORKERS + index * LINE + ASLEEP))
    with function.when(missing.word):
        is_lone = _longer_than(shared[LAST_CALL], _now(function), _SPIN // 2)
        with function.when((is_lone == 0) | (cost > _WORTH_WAKING)), function.loop(1, members) as index:
            own = shared + 8 * (WORKERS + index * LINE)
            with function.when(own.update(ASLEEP, "xchg", 0)):
                function.call(python_api("PyThread_release_lock"), own[WAKE_LOCK])
            with function.when(shared[STARTED] + 1 == index):
                with function.when(own[WAKE_LOCK] == 0):
                    own[WAKE_LOCK] = _new_held_lock(function)
                with function.when(own[WAKE_LOCK]):
                    thread = function.call(python_api("PyThread_start_new_thread"), function.address_of(worker), index)
                    shared[STARTED] = index - ((thread & 0xFFFFFFFF) == 0xFFFFFFFF)
    return missing.word


def _wait_for_workers(function: Function, shared: Word) -> None:
    spins = function.variable(0)
    with function.repeat() as leave_if:
        leave_if(shared.read_shared(INSIDE) == 0)
        _pause(function)
        spins.set(spins.word + 1)
        with function.when(spins.word > 4096):  # a worker has lost its core, so offer this one
            with function.when(shared[NAP_LOCK] == 0):
                shared[NAP_LOCK] = _new_held_lock(function)
            with function.when(shared[NAP_LOCK]):
                function.call(python_api("PyThread_acquire_lock_timed"), shared[NAP_LOCK], 20, 0)


def _print_openmp_member(work: Function) -> Function:
    function = Function("openmp_member", 1)
    number = function.call(function.constant(ctypes.addressof(settings))[OPENMP_THREAD_NUMBER])
    function.call(work, function.arguments[0], number & 0xFFFFFFFF)
    return function


def print_team() -> list[Function]:
    """The last function is `run_plan(plan, addresses, openmp_threads)`, to be called with the GIL.

    With `openmp_threads` at zero it uses our workers, and otherwise the OpenMP team named in `settings`.
    """
    run_tiles = plans.print_run_tiles()
    work = _print_work(run_tiles)
    worker, openmp_member = _print_worker(work), _print_openmp_member(work)
    function = Function("run_plan", 3)
    plan, addresses, openmp_threads = function.arguments
    options, shared = (function.constant(ctypes.addressof(memory)) for memory in (settings, pool))
    tiles, cost = plan[plans.TILES], plan[plans.COST]
    limit = function.choose(openmp_threads, openmp_threads, function.choose(options[SOLO], 1, options[THREADS]))
    members = function.max(function.min(function.min(limit, tiles), cost // SHARE), 1)
    job = function.stack(_CURSORS + members * LINE)
    job[_PLAN], job[_ADDRESSES], job[_MEMBERS] = plan, addresses, members
    with function.loop(0, members) as member:
        job[_CURSORS + member * LINE] = tiles * member // members

    def alone() -> None:
        function.call(run_tiles, plan, addresses, 0, tiles)

    def with_workers() -> None:
        shared.update(JOB, "xchg", job)
        shared.update(EPOCH, "add", 1)
        was_short_handed = _muster(function, shared, worker, members, cost)
        function.call(work, job, 0)
        shared.update(JOB, "xchg", 0)
        _wait_for_workers(function, shared)
        with function.when(was_short_handed):
            shared[LAST_CALL] = _now(function)
        shared.update(BUSY, "xchg", 0)

    def together() -> None:
        function.either(
            openmp_threads,
            # A full team, since libgomp ends the threads that a smaller one leaves out.
            lambda: function.call(options[OPENMP_PARALLEL], function.address_of(openmp_member), job, limit, 0),
            lambda: function.either(shared.update(BUSY, "xchg", 1), alone, with_workers),
        )

    thread_state = function.variable(0)
    with function.when(cost > _WORTH_RELEASING_GIL):
        thread_state.set(function.call(python_api("PyEval_SaveThread")))
    function.either(members > 1, together, alone)
    with function.when(thread_state.word):
        function.call(python_api("PyEval_RestoreThread"), thread_state.word)
    return [run_tiles, work, worker, openmp_member, function]
