"""Compile each kernel once, and keep its launcher.

Triton's usual call inspects every argument to choose a specialisation. The plan has already done that, so kernels are
compiled for an explicit signature, and launched with plain addresses.
"""

import itertools
import linecache
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from nonlin.runtime.cuda.tiling import Chip
from nonlin.targets.triton.source import Printed

INTERPRETER = Chip(interpreted=True, patience=1)  # it runs one block at a time

_serial_numbers = itertools.count()
_interpreting = threading.Lock()  # the interpreter patches Triton's modules while it runs
# Triton unloads code that is freed, but a captured graph may replay it long after its activation has gone.
_resident: dict[str, Any] = {}


class Kernel(NamedTuple):
    """Launch it by `run(blocks, 1, 1, stream, *handles, *arguments)`."""

    printed: Printed
    run: Callable[..., None]
    handles: tuple[Any, ...]


def chip_of(device: int) -> Chip:
    """Under TRITON_INTERPRET=1 the device may be the CPU, which is -1."""
    if device < 0 and not triton.knobs.runtime.interpret:
        raise ValueError("a CUDA kernel needs tensors on one CUDA device, not cpu")
    return INTERPRETER if device < 0 else _gpu(device)


@cache
def _gpu(device: int) -> Chip:
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    driver = triton.runtime.driver.active
    facts, (major, _) = driver.utils.get_device_properties(device), driver.get_device_capability(device)
    return Chip(facts["multiprocessor_count"], facts["max_shared_mem"], is_hopper=major == 9)


def _function(printed: Printed, *, interpreted: bool) -> Any:
    """Triton reads a function's source through `inspect`, which looks in `linecache` before it looks for a file."""
    filename = f"<nonlin kernel {next(_serial_numbers)}>"
    scope: dict[str, Any] = {"__name__": "nonlin_kernels", "tl": tl}
    linecache.cache[filename] = (len(printed.text), None, printed.text.splitlines(keepends=True), filename)
    try:
        exec(compile(printed.text, filename, "exec"), scope)
        function = triton.jit(scope[printed.name])
        if interpreted:
            function.rewrite()
        return function
    finally:
        linecache.cache.pop(filename, None)


def compile_for(target: Any, printed: Printed) -> Any:
    """Triton's `CompiledKernel` for a `GPUTarget`. This needs no device."""
    names = list(printed.signature)
    hints = {(names.index(name),): [["tt.divisibility", size]] for name, size in printed.alignments.items()}
    source = ASTSource(_function(printed, interpreted=False), printed.signature, attrs=hints)
    # Recipes state each fma, and rely on every other product being rounded.
    return triton.compile(source, target=target, options={**printed.options, "enable_fp_fusion": False})


def _interpreted(printed: Printed) -> Kernel:
    function = _function(printed, interpreted=True)

    def run(blocks: int, _y: int, _z: int, _stream: None, *arguments: Any) -> None:
        # NumPy would warn of infinities and NaN.
        with _interpreting, warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            function[(blocks,)](*arguments)

    return Kernel(printed, run, ())


def loaded(printed: Printed, chip: Chip, device: int) -> Kernel:
    if chip.interpreted:
        return _interpreted(printed)
    if (key := repr((printed, device))) not in _resident:
        with torch.cuda.device(device):
            fresh = compile_for(triton.runtime.driver.active.get_current_target(), printed)
            _ = fresh.run  # reading this loads the code
        _resident.setdefault(key, fresh)
    compiled = _resident[key]
    return Kernel(printed, compiled.run, (compiled.function, compiled.packed_metadata, None, None, None))
