"""Run kernels on PyTorch's own OpenMP team, so that no second pool competes with it for the cores."""

import ctypes
import os

import torch

from nonlin.runtime.cpu.threads import OPENMP_PARALLEL, OPENMP_THREAD_NUMBER, settings, was_forked


def _join_team() -> bool:
    """A symbol is looked up in the libraries that torch is linked to. Builds for macOS and Windows have another ABI."""
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return False
    for word, function in (
        (OPENMP_PARALLEL, library.GOMP_parallel),
        (OPENMP_THREAD_NUMBER, library.omp_get_thread_num),
    ):
        settings[word] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return True


def _own_workers() -> int:
    return 1 if torch.get_num_threads() == 1 else 0


def _leave_team() -> None:
    """After a fork, OpenMP would wait for threads that stayed behind."""
    global team_size
    team_size = _own_workers


# The last argument of the launcher, for which 0 means nonlin's own workers.
team_size = torch.get_num_threads if not was_forked() and _join_team() else _own_workers
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_team)
