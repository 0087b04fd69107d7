"""The compiled code of the thread team, which shares the tiles of one step of a plan.

Each member starts on its own range of tiles, which keeps data in its cache from call to call, and then steals from the
others' ranges. The caller is a member, so it never waits for a worker that has not started. Workers are native threads
that never touch the interpreter. They spin briefly after a job, and then sleep on a lock.

A cache line takes as long to pass between cores as a kernel takes for a thousand values. So a job is handed over in few
lines, and those are fetched together.
"""

import ctypes
import sys

from nonlin.graph.float_mode import C_LIBRARY
from nonlin.runtime.cpu import plan as plans
from nonlin.runtime.cpu.jit import instruction_set
from nonlin.runtime.cpu.python_api import python_api
from nonlin.runtime.cpu.threads import (
    ACTIVE_WORKERS,
    ASLEEP,
    BUSY,
    JOB,
    LAST_CALL,
    LINE,
    OPENMP_PARALLEL,
    OPENMP_THREAD_NUMBER,
    TIMED_SLEEP_LOCK,
    WAKE_LOCK,
    WORKERS,
    pool,
    settings,
)
from nonlin.targets.llvm.builder import Function, Word, WordLike
from nonlin.targets.llvm.memory import CACHE_LINE

# In nanoseconds.
_WORTH_WAKING = 100_000
_SPIN = 100_000  # short, so that a matrix product that follows has the cores
_WORTH_STEALING = 10_000  # a member's share of the work, below which only the caller looks at the others' ranges

# Words of a job. Workers watch _EPOCH, a count of jobs.
# Member i's next tile is at _CURSORS + i·LINE, and the next word says that it has started.
_RUN_TILES, _STEP, _ADDRESSES, _MEMBERS, _IS_OPEN, _EPOCH = range(6)
_CURSORS, _HAS_STARTED = LINE, LINE + 1
_STEP_LINES = 6  # that a usual step takes
_CLOCK = C_LIBRARY["_timespec64_get" if sys.platform == "win32" else "timespec_get"]


def _now(function: Function) -> Word:
    time = function.stack(2)
    function.call(ctypes.cast(_CLOCK, ctypes.c_void_p).value or 0, time, 1)
    return time[0] * 1_000_000_000 + time.int32(1)


def _longer_than(since: Word, now: Word, limit: Word | int) -> Word:
    return (now - since > limit) | (now < since)  # the clock may be set back


def _poll(function: Function, shared: Word, index: int) -> Word:
    if instruction_set().family == "x86_64":
        function.intrinsic("x86.sse2.pause", "void")
    return shared.read_shared(index)


def _shared_job(function: Function) -> Word:
    """The job of our own workers, whose first words must share a cache line."""
    return function.constant((ctypes.addressof(pool) + 8 * JOB + CACHE_LINE - 1) & -CACHE_LINE)


def _prefetch_job(function: Function, job: Word, member: Word) -> None:
    function.prefetch(job.pointer(8 * (_CURSORS + member * LINE)), to_write=True)
    function.prefetch(job.read_shared(_ADDRESSES).pointer())
    step = job.read_shared(_STEP)
    for line in range(_STEP_LINES):
        function.prefetch(step.pointer(line * CACHE_LINE))


def _print_work() -> Function:
    function = Function("work", 2)
    job, member = function.arguments
    run_tiles, step, addresses, members = job[_RUN_TILES], job[_STEP], job[_ADDRESSES], job[_MEMBERS]
    tiles, batch = step[plans.TILES], step[plans.BATCH]
    job.publish(_HAS_STARTED + member * LINE, 1)
    steals = (member == 0) | (step[plans.COST] > members * _WORTH_STEALING)
    with function.loop(0, function.choose(steals, members, 1)) as turn:
        owner = (member + turn) % members
        end = tiles * (owner + 1) // members
        with function.repeat() as leave_if:
            # A member that has started keeps its last batch: moving that data between cores takes longer than waiting.
            cursor = job.read_shared(_CURSORS + owner * LINE)
            is_kept = (turn > 0) & (cursor + batch >= end) & job.read_shared(_HAS_STARTED + owner * LINE)
            leave_if((cursor >= end) | is_kept)
            first = job.update(_CURSORS + owner * LINE, "add", batch)
            leave_if(first >= end)
            function.call(run_tiles, step, addresses, first, function.min(first + batch, end))
    return function


def _print_worker(work: Function) -> Function:
    function = Function("worker", 1)
    (member,) = function.arguments
    shared = function.constant(ctypes.addressof(pool))
    own, job = shared + 8 * (WORKERS + member * LINE), _shared_job(function)
    seen, idle_since = function.variable(0), function.variable(0)
    with function.repeat():
        with function.loop(0, 32), function.when((epoch := _poll(function, job, _EPOCH)) != seen.word):
            seen.set(epoch)
            with function.when(member < job.read_shared(_MEMBERS)):
                _prefetch_job(function, job, member)
                shared.update(ACTIVE_WORKERS, "add", 1)
                # That job may have closed meanwhile, and another may have opened.
                with function.when(job.read_shared(_IS_OPEN)), function.when(member < job[_MEMBERS]):
                    function.call(work, job, member)
                    idle_since.set(0)
                shared.update(ACTIVE_WORKERS, "sub", 1)
        now = _now(function)
        idle_since.set(function.choose(idle_since.word, idle_since.word, now))
        with function.when(_longer_than(idle_since.word, now, _SPIN)):
            own.update(ASLEEP, "xchg", 1)
            function.call(python_api("PyThread_acquire_lock"), own[WAKE_LOCK], 1)
            idle_since.set(0)
    return function


def _wake_workers(function: Function, shared: Word, members: Word, cost: Word) -> Word:
    """Wake the workers, if the job is long or closely follows the last. Tells whether any was asleep."""
    has_sleepers = function.variable(0)
    with function.loop(1, members) as index:
        has_sleepers.set(has_sleepers.word | shared.read_shared(WORKERS + index * LINE + ASLEEP))
    with function.when(has_sleepers.word):
        is_isolated = _longer_than(shared[LAST_CALL], _now(function), _SPIN // 2)
        with function.when((is_isolated == 0) | (cost > _WORTH_WAKING)), function.loop(1, members) as index:
            own = shared + 8 * (WORKERS + index * LINE)
            with function.when(own.update(ASLEEP, "xchg", 0)):
                function.call(python_api("PyThread_release_lock"), own[WAKE_LOCK])
    return has_sleepers.word


def _wait_for_workers(function: Function, shared: Word) -> None:
    spins, since = function.variable(0), function.variable(0)
    with function.repeat() as leave_if:
        leave_if(_poll(function, shared, ACTIVE_WORKERS) == 0)
        spins.set(spins.word + 1)
        with function.when((spins.word & 63) == 0):
            now = _now(function)
            since.set(function.choose(since.word, since.word, now))
            with function.when(_longer_than(since.word, now, _SPIN)):  # a worker has lost its core, so offer this one
                function.call(python_api("PyThread_acquire_lock_timed"), shared[TIMED_SLEEP_LOCK], 20, 0)


def _print_openmp_member(work: Function) -> Function:
    function = Function("openmp_member", 1)
    (job,) = function.arguments
    member = function.call(function.constant(ctypes.addressof(settings))[OPENMP_THREAD_NUMBER]) & 0xFFFFFFFF
    with function.when(member < job[_MEMBERS]):  # the team may be larger than the job, which has no words for the rest
        _prefetch_job(function, job, member)
        function.call(work, job, member)
    return function


def print_workers() -> list[Function]:
    """Print `worker(index)`, the main function of a worker thread, and `share_step`, which a caller runs.

    `share_step(run_tiles, step, addresses, members, openmp_threads)` gives 0 if the workers are busy with another job.
    """
    work = _print_work()
    openmp_member = _print_openmp_member(work)
    function = Function("share_step", 5)
    run_tiles, step, addresses, members, openmp_threads = function.arguments
    options, shared = (function.constant(ctypes.addressof(memory)) for memory in (settings, pool))
    tiles = step[plans.TILES]

    def write_job(job: Word, callers_first: WordLike) -> None:
        job[_CURSORS], job[_HAS_STARTED] = callers_first, 1
        with function.loop(1, members) as member:
            job[_CURSORS + member * LINE] = tiles * member // members
            job[_HAS_STARTED + member * LINE] = 0
        for word, value in ((_RUN_TILES, run_tiles), (_STEP, step), (_ADDRESSES, addresses), (_MEMBERS, members)):
            job.publish(word, value)

    with function.when(openmp_threads):  # a full team, since libgomp ends the threads that a smaller one leaves out
        write_job(job := function.stack(_CURSORS + members * LINE), 0)
        function.call(options[OPENMP_PARALLEL], function.address_of(openmp_member), job, openmp_threads, 0)
        function.give(1)
    with function.when(shared.update(BUSY, "xchg", 1)):
        function.give(0)
    # The caller's first tiles are its own from the start. Claiming them would wait for the stores of the job.
    write_job(job := _shared_job(function), reserved := function.min(step[plans.BATCH], tiles // members))
    job.publish(_IS_OPEN, 1)
    job.publish(_EPOCH, job[_EPOCH] + 1)
    had_sleepers = _wake_workers(function, shared, members, step[plans.COST])
    function.call(run_tiles, step, addresses, 0, reserved)
    function.call(work, job, 0)
    function.prefetch(shared.pointer(8 * ACTIVE_WORKERS))
    job.update(_IS_OPEN, "xchg", 0)
    _wait_for_workers(function, shared)
    with function.when(had_sleepers):
        shared[LAST_CALL] = _now(function)
    shared.update(BUSY, "xchg", 0)
    function.give(1)
    return [work, _print_worker(work), openmp_member, function]
