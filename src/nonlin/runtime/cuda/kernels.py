"""Compile each variant of a program once, and keep its launcher.

Triton's usual call inspects every argument to choose a specialisation. The plan has already done that, so kernels are
compiled for an explicit signature, and launched with plain addresses.
"""

import itertools
import linecache
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.compiler import ASTSource

from nonlin.graph.program import Program
from nonlin.targets.triton.printer import Printed, print_kernel
from nonlin.targets.triton.variant import Variant

_serial_numbers = itertools.count()
_interpreting = threading.Lock()  # the interpreter patches Triton's modules while it runs
# Triton unloads code that is freed, but a captured graph may replay it long after its activation has gone.
_resident: dict[tuple[str, Variant, int], Any] = {}


class Kernel(NamedTuple):
    """Launch it by `run(blocks, 1, 1, stream, *handles, *arguments)`."""

    printed: Printed
    run: Callable[..., None]
    handles: tuple[Any, ...]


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


def compile_for(target: Any, printed: Printed, warps: int) -> Any:
    """Triton's `CompiledKernel` for a `GPUTarget`. This needs no device."""
    names = list(printed.signature)
    hints = {(names.index(name),): [["tt.divisibility", size]] for name, size in printed.alignments.items()}
    source = ASTSource(_function(printed, interpreted=False), printed.signature, attrs=hints)
    # Recipes state each fma, and rely on every other product being rounded.
    return triton.compile(source, target=target, options={"num_warps": warps, "enable_fp_fusion": False})


def _interpreted(printed: Printed) -> Kernel:
    function = _function(printed, interpreted=True)

    def run(blocks: int, _y: int, _z: int, _stream: None, *arguments: Any) -> None:
        # NumPy would warn of infinities and NaN.
        with _interpreting, warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            function[(blocks,)](*arguments)

    return Kernel(printed, run, ())


def loaded(program: Program, variant: Variant, device: int) -> Kernel:
    """The kernel on `device`, which must be the current one."""

    def build() -> Kernel:
        printed = print_kernel(program, variant)
        if variant.interpreted:
            return _interpreted(printed)
        if (key := (printed.text, variant, device)) not in _resident:
            target = triton.runtime.driver.active.get_current_target()
            fresh = compile_for(target, printed, variant.warps)
            _ = fresh.run  # reading this loads the code
            _resident.setdefault(key, fresh)
        compiled = _resident[key]
        return Kernel(printed, compiled.run, (compiled.function, compiled.packed_metadata, None, None, None))

    return program.cached((variant, device), build)
