"""Compile each kernel once for a device, and keep its launcher.

Triton's usual call inspects every argument to choose a specialisation. The plan has already done that, so kernels are
compiled for an explicit signature, and launched with plain addresses.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import torch

from nonlin.runtime.cuda import internals
from nonlin.runtime.cuda.tiling import DeviceLimits
from nonlin.targets.triton.variant import WARP
from nonlin.targets.triton.writer import KernelSource

_REGISTER_FILE, _MOST_REGISTERS = 65536, 255  # of a multiprocessor, and of a thread
_USEFUL_LIMITS = (128, 168)  # the registers with which a multiprocessor holds 16 warps, and 12

# Triton unloads code that is freed, but a captured graph may replay it long after its activation has gone.
# At exit its finaliser would fail noisily, or unload code that an `atexit` handler still runs. So this is never freed.
_resident: dict[str, Any] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_resident))


class LoadedKernel(NamedTuple):
    signature: dict[str, str]  # each argument, with its type in Triton's notation
    launcher: internals.Launcher


@cache
def limits_of(device: int) -> DeviceLimits:
    if device < 0:
        raise ValueError("a CUDA kernel needs tensors on one CUDA device, not cpu")
    facts: Any = torch.cuda.get_device_properties(device)  # its stub lacks the opt-in size
    return DeviceLimits(facts.multi_processor_count, facts.shared_memory_per_block_optin, is_hopper=facts.major == 9)


def compile_without_spills(source: KernelSource, capability: int | None = None) -> Any:
    """Compile a kernel. If it spills, try other limits on its registers, and take the fewest that spill the least."""

    def compile_under(limit: int | None) -> tuple[internals.Resources, Any]:
        compiled = internals.compile_kernel(source._replace(options=source.options | {"maxnreg": limit}), capability)
        return internals.resources_of(compiled), compiled

    first_limit, threads = source.options.get("maxnreg"), (source.options["num_warps"] or 1) * WARP
    best, compiled = compile_under(first_limit)
    if not best.spilled:
        return compiled
    most = min(_REGISTER_FILE // threads, _MOST_REGISTERS)
    higher = sorted({limit for limit in (*_USEFUL_LIMITS, most) if best.registers < limit <= most})
    # Under a limit ptxas takes all that it may, and under none it may take fewer.
    for limit in higher if first_limit is None else [None, *higher]:
        if limit is not None and not best.spilled and best.registers <= limit:
            break
        resources, candidate = compile_under(limit)
        if resources < best:
            best, compiled = resources, candidate
    return compiled


def load_kernel(source: KernelSource, device: int) -> LoadedKernel:
    key = repr((source, device))
    with torch.cuda.device(device):
        if key not in _resident:
            _resident.setdefault(key, compile_without_spills(source))
        return LoadedKernel(source.signature, internals.launcher_of(_resident[key]))
