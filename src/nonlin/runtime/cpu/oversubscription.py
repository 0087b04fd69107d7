"""Avoid running more threads than cores: give way to a task scheduler, and obey threadpoolctl."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nonlin.runtime.cpu.cores import threadpoolctl
from nonlin.runtime.cpu.threads import SINGLE_THREADED, get_num_threads, set_num_threads, settings

_lock = threading.Lock()


def _reset_after_fork() -> None:
    global _lock
    _lock, settings[SINGLE_THREADED] = threading.Lock(), 0


if hasattr(os, "register_at_fork"):  # the tasks stay behind with their threads
    os.register_at_fork(after_in_child=_reset_after_fork)


@contextmanager
def single_threaded() -> Iterator[None]:
    """Keep calls on their callers' threads meanwhile, because a scheduler is filling the other cores itself."""
    with _lock:
        settings[SINGLE_THREADED] += 1
    try:
        yield
    finally:
        with _lock:
            settings[SINGLE_THREADED] -= 1


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "nonlin"
    # threadpoolctl knows a pool by a loaded shared library. Our kernels have none, so NumPy's core stands for them.
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        set_num_threads(num_threads)

    def get_version(self) -> str:
        return str(getattr(sys.modules["nonlin"], "__version__", ""))


def register_with_threadpoolctl() -> None:
    threadpoolctl.register(_Controller)
