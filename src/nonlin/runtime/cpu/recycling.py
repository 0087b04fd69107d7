"""Reuse the memory of large results.

malloc maps each large array afresh, and faulting its pages in takes longer than most kernels. So a dropped result's
memory waits a moment for the next call. Meanwhile the system may take it back, so it never causes a shortage.
"""

import mmap
import os
import queue
import sys
import threading
import time
import weakref
from collections import deque
from functools import cache
from typing import Any

import numpy as np

WORTH_RECYCLING = 20 << 20 if hasattr(mmap, "MADV_FREE") else sys.maxsize  # bytes; malloc reuses smaller blocks itself
_PATIENCE = 1.0  # seconds
_HUGE_PAGE = 1 << 21

_idle: deque[tuple[float, mmap.mmap]] = deque()  # the oldest first, with the time when each is given up


def _release_stale_blocks(returns: queue.SimpleQueue[float]) -> None:
    while True:
        time.sleep(max(returns.get() - time.monotonic(), 0))
        for _ in range(len(_idle)):
            if (entry := _take()) is not None and entry[0] > time.monotonic():
                _idle.append(entry)
        entry = None


def _take() -> tuple[float, mmap.mmap] | None:
    try:
        return _idle.popleft()
    except IndexError:  # another thread was quicker
        return None


@cache
def _returns() -> queue.SimpleQueue[float]:
    """Deadlines, for a thread that sleeps until there is one. Only this kind of queue may be used in a finalizer."""
    returns: queue.SimpleQueue[float] = queue.SimpleQueue()
    threading.Thread(target=_release_stale_blocks, args=(returns,), name="nonlin-recycling", daemon=True).start()
    return returns


def _give_back(block: mmap.mmap, owner: int, returns: queue.SimpleQueue[float]) -> None:
    if owner == os.getpid():
        block.madvise(mmap.MADV_FREE)
        _idle.append((deadline := time.monotonic() + _PATIENCE, block))
        returns.put(deadline)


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
    weakref.finalize(memory, _give_back, block, os.getpid(), _returns()).atexit = False
    return memory


def _start_afresh() -> None:
    _idle.clear()
    _returns.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
