"""The memory that PyTorch's CPU tensors take."""

import itertools
from collections.abc import Callable

import torch


def peak_bytes(step: Callable[[], object]) -> int:
    """Return the peak of the bytes that the step has allocated and not yet freed."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))
