"""Run kernels on PyTorch's own OpenMP team, so that no second pool competes with it for the cores."""

import os

import torch

from nonlin.frontends.pytorch import internals
from nonlin.runtime.cpu.threads import OPENMP_PARALLEL, OPENMP_THREAD_NUMBER, settings, was_forked


def _join_team() -> bool:
    """Tell the compiled code where PyTorch's OpenMP is. False if that is not known."""
    if (functions := internals.openmp_functions()) is None:
        return False
    settings[OPENMP_PARALLEL], settings[OPENMP_THREAD_NUMBER] = functions
    return True


def _own_workers() -> int:
    return 1 if torch.get_num_threads() == 1 else 0


def _leave_team() -> None:
    """Use our own workers after a fork, where OpenMP would wait for threads that stayed behind."""
    global team_size
    team_size = _own_workers


# It gives the launcher's count of OpenMP threads, where 0 means our own workers. Whatever is cached for a call holds
# this function and is keyed by it, so replacing the function retires all of that.
team_size = torch.get_num_threads if not was_forked() and _join_team() else _own_workers
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_team)
