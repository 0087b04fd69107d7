"""The cores that this process may use."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Importing threadpoolctl would switch off a safety check of OpenMP, in this process and in its children.
_had_setting = "KMP_DUPLICATE_LIB_OK" in os.environ
import threadpoolctl as threadpoolctl  # noqa: E402

if not _had_setting:
    os.environ.pop("KMP_DUPLICATE_LIB_OK", None)


def _openmp_places() -> Iterator[int]:
    """The cores of OpenMP's places, if it binds threads. It then pins the main thread to the first."""
    for pool in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
        library = pool.dynlib
        if hasattr(library, "omp_get_num_places") and library.omp_get_proc_bind():
            for place in range(library.omp_get_num_places()):
                cores = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, cores)
                yield from cores


@contextmanager
def unpinned() -> Iterator[None]:
    """Let this thread, and so the threads that it starts, run on all the process's cores."""
    if sys.platform != "linux" or len(own := os.sched_getaffinity(0)) == os.cpu_count():
        yield
        return
    try:
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(0, {*own, *os.sched_getaffinity(os.getpid()), *_openmp_places()})
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, own)


def usable_cores() -> int:
    """The number of cores that this process may use, within a container's quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    import proclimits  # slow to import, and small calls never need it

    with unpinned():
        count = len(os.sched_getaffinity(0))
    return min(count, math.ceil(proclimits.get_cpu_limit() or count))
