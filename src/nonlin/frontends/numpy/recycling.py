"""Reuse the memory of large results.

malloc maps each large array afresh, and faulting its pages in takes longer than most kernels. So a dropped result's
memory waits a moment for the next call. If none comes at once, the system may take it back meanwhile.
"""

import mmap
import os
import queue
import sys
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

WORTH_RECYCLING = 20 << 20 if hasattr(mmap, "MADV_FREE") else sys.maxsize  # bytes; malloc reuses smaller blocks itself
_SECONDS_UNTIL_ADVICE = 0.05  # MADV_FREE lets the system take a block back, but doubles the time of its next use
_SECONDS_UNTIL_RELEASE = 1.0
_HUGE_PAGE = 1 << 21

_idle: deque[tuple[float, mmap.mmap]] = deque()  # with the time when each was dropped


def _release_idle_blocks(returns: queue.SimpleQueue[None]) -> None:
    while True:
        returns.get()
        while _idle:
            time.sleep(_SECONDS_UNTIL_ADVICE)
            while not returns.empty():
                returns.get()
            for _ in range(len(_idle)):
                _age_one_block()


def _age_one_block() -> None:
    if (entry := _take()) is not None and (age := time.monotonic() - entry[0]) < _SECONDS_UNTIL_RELEASE:
        if age > _SECONDS_UNTIL_ADVICE:
            entry[1].madvise(mmap.MADV_FREE)
        _idle.append(entry)


def _take() -> tuple[float, mmap.mmap] | None:
    try:
        return _idle.popleft()
    except IndexError:  # another thread was quicker
        return None


@cache
def _returns() -> queue.SimpleQueue[None]:
    """The queue that wakes the releasing thread. Only this kind of queue may be used in a finalizer."""
    returns: queue.SimpleQueue[None] = queue.SimpleQueue()
    threading.Thread(target=_release_idle_blocks, args=(returns,), name="nonlin-recycling", daemon=True).start()
    return returns


def _give_back(block: mmap.mmap, owner: int, returns: queue.SimpleQueue[None]) -> None:
    if owner == os.getpid():
        _idle.append((time.monotonic(), block))
        returns.put(None)


def _block(size: int) -> mmap.mmap:
    for _ in range(len(_idle)):
        if (entry := _take()) is not None:
            if size <= len(entry[1]) <= size + size // 100 + _HUGE_PAGE:
                return entry[1]
            _idle.append(entry)
    entry = None
    _idle.clear()  # so that we never hold more than the results once needed together
    try:
        block = mmap.mmap(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size:,} bytes for the result") from error
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def recycled_bytes(size: int) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """Uninitialised memory, which is reused once this array and all its views are gone."""
    block = _block(size)
    memory = np.frombuffer(block, np.uint8, size)
    with suppress(RuntimeError):  # no thread can start, so nothing would release an idle block
        weakref.finalize(memory, _give_back, block, os.getpid(), _returns()).atexit = False
    return memory


def _reset_after_fork() -> None:
    _idle.clear()
    _returns.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
