"""All that nonlin uses of Triton beyond its documented interface, behind probes.

If kernels cannot be compiled for an explicit signature, PyTorch's own operations run. If they cannot be launched
directly, they are launched as Triton's users launch them. If tensor descriptors fail, cuBLAS takes the gated product.
If spills cannot be seen, a kernel keeps its first limit on registers.
"""

import itertools
import linecache
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from nonlin import probes
from nonlin.targets.triton.writer import KernelSource

_OLDEST_VERSION = (3, 6)
_HOOKS = (None, None, None)  # a launch's metadata for profilers, and their two hooks

_serial_numbers = itertools.count()


class Launcher(NamedTuple):
    """Launch by `run(blocks, 1, 1, current_stream(device), *handles, *arguments)`, while the device is current."""

    run: Callable[..., None]
    handles: tuple[Any, ...]
    current_stream: Callable[[int], int | None]


class Resources(NamedTuple):
    """What one thread of a kernel takes. The smaller tuple is the better."""

    spilled: int  # bytes
    registers: int


def _jit_function(source: KernelSource) -> Any:
    """Triton reads a function's source through `inspect`, which looks in `linecache` before it looks for a file."""
    import triton
    import triton.language as tl

    filename = f"<nonlin kernel {next(_serial_numbers)}>"
    scope: dict[str, Any] = {"__name__": "nonlin_kernels", "tl": tl}
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    try:
        exec(compile(source.text, filename, "exec"), scope)
        return triton.jit(scope[source.name])
    finally:
        linecache.cache.pop(filename, None)


def compile_kernel(source: KernelSource, capability: int | None = None) -> Any:
    """Return Triton's `CompiledKernel` for the current device, or for a compute capability such as 90."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    names = list(source.signature)
    hints = {(names.index(name),): [["tt.divisibility", size]] for name, size in source.alignments.items()}
    ast_source = ASTSource(_jit_function(source), source.signature, attrs=hints)
    target = None if capability is None else GPUTarget("cuda", capability, 32)
    # Recipes state each fma, and rely on every other product being rounded.
    return triton.compile(ast_source, target=target, options={**source.options, "enable_fp_fusion": False})


def _compile_sample(kind: str, statement: str, alignments: dict[str, int]) -> Any:
    source = KernelSource("nonlin_probe", f"def nonlin_probe(x):\n    {statement}\n", {"x": kind}, alignments, {})
    return compile_kernel(source, capability=90)


@probes.probe
def can_compile() -> bool:
    """Whether `compile_kernel` works. It does not under TRITON_INTERPRET=1."""
    import triton

    version = tuple(map(int, triton.__version__.split(".")[:2]))
    probes.require(version >= _OLDEST_VERSION and not triton.knobs.runtime.interpret)
    compiled = _compile_sample("*fp32", "tl.store(x, tl.sum(tl.load(x + tl.arange(0, 4)), 0))", {"x": 16})
    probes.require(compiled.metadata.enable_fp_fusion is False)  # Triton ignores an option that it does not know
    return True


@probes.probe
def has_tensor_descriptors() -> bool:
    """Whether a signature can name a tensor descriptor, in the notation that the gated product uses."""
    _compile_sample("tensordesc<fp16[16, 16]>", "x.store([0, 0], x.load([16, 0]))", {})
    return True


@probes.probe
def _cuobjdump() -> str:
    """The path of the copy of NVIDIA's tool that Triton ships."""
    import triton

    path: str = triton.knobs.nvidia.cuobjdump.path
    probes.require(_read_resources(path, _compile_sample("*fp32", "tl.store(x, 1.0)", {})).registers > 0)
    return path


def _read_resources(cuobjdump: str, compiled: Any) -> Resources:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        text = subprocess.check_output([cuobjdump, "-res-usage", cubin], text=True)
    used = dict(re.findall(r"(REG|STACK):(\d+)", text))
    return Resources(spilled=int(used["STACK"]), registers=int(used["REG"]))


def resources_of(compiled: Any) -> Resources:
    """Return what ptxas has given each thread of a `CompiledKernel`, or zeros if that cannot be seen."""
    cuobjdump = _cuobjdump()
    return Resources(0, 0) if cuobjdump is None else _read_resources(cuobjdump, compiled)


@probes.probe
def _raw_current_stream() -> Callable[[int], int]:
    """Check that Triton's own launch passes `run` what `launcher_of` would. Return its way to find a stream."""
    import triton
    from triton.compiler import CompiledKernel

    calls: list[tuple[Any, ...]] = []
    kernel: Any = SimpleNamespace(function="function", packed_metadata="metadata", _init_handles=lambda: None)
    kernel.launch_metadata, kernel.run = lambda *_: None, lambda *arguments: calls.append(arguments)
    CompiledKernel.__getitem__(kernel, (7, 1, 1))("argument", stream="stream")
    hooks = (None, triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook)
    probes.require(calls == [(7, 1, 1, "stream", "function", "metadata", *hooks, "argument")])
    current_stream: Callable[[int], int] = triton.runtime.driver.active.get_current_stream
    return current_stream


def launcher_of(compiled: Any) -> Launcher:
    """Load a `CompiledKernel` onto the current device. Triton unloads it when it is freed."""
    compiled[1, 1, 1]  # this loads the code, and launches nothing
    current_stream = _raw_current_stream() if probes.FAST_PATH_ENABLED else None
    if current_stream is not None:
        return Launcher(compiled.run, (compiled.function, compiled.packed_metadata, *_HOOKS), current_stream)

    def run(x: int, y: int, z: int, _stream: None, *arguments: Any) -> None:
        compiled[x, y, z](*arguments)

    return Launcher(run, (), lambda device: None)
