"""Compile each kernel once for a device, and keep its launcher.

Triton's usual call inspects every argument to choose a specialisation. The plan has already done that, so kernels are
compiled for an explicit signature, and launched with plain addresses.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import torch

from nonlin.runtime.cuda import internals
from nonlin.runtime.cuda.tiling import Chip
from nonlin.targets.triton.source import Printed

# Triton unloads code that is freed, but a captured graph may replay it long after its activation has gone.
# At exit its finaliser would fail noisily, or unload code that an `atexit` handler still runs. So this is never freed.
_resident: dict[str, Any] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_resident))


class Kernel(NamedTuple):
    signature: dict[str, str]  # each argument, with its type in Triton's notation
    launcher: internals.Launcher


@cache
def chip_of(device: int) -> Chip:
    if device < 0:
        raise ValueError("a CUDA kernel needs tensors on one CUDA device, not cpu")
    facts = torch.cuda.get_device_properties(device)
    return Chip(facts.multi_processor_count, facts.shared_memory_per_block_optin, is_hopper=facts.major == 9)


def load_kernel(printed: Printed, device: int) -> Kernel:
    key = repr((printed, device))
    with torch.cuda.device(device):
        if key not in _resident:
            _resident.setdefault(key, internals.compile_kernel(printed))
        return Kernel(printed.signature, internals.launcher_of(_resident[key]))
