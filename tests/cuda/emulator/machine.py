"""A machine with emulated GPUs, as Triton and PyTorch see it."""

import contextlib
import ctypes
import random
import threading
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton

from . import libcuda
from .kernel import Kernel, Schedule, parameters_of
from .memory import Launch

CAPABILITIES = [(9, 0), (9, 0), (8, 0)]  # of each device
AMPERE = 2

_WORD = ctypes.c_void_p
_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long, *[ctypes.c_uint] * 3, _WORD, ctypes.POINTER(_WORD))
_parsed = lru_cache(64)(Kernel)


class Module(NamedTuple):
    """A kernel that Triton has loaded."""

    name: str
    device: int
    ptx: str
    cubin_path: str


class Record(NamedTuple):
    module: Module
    launch: Launch
    device: int  # the current one
    stream: int


def span_of(x: torch.Tensor) -> tuple[int, int]:
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (reach + 1) * x.itemsize


class Machine:
    """Kernels run as they are launched, and may touch only the tensors that `allow` has been given."""

    def __init__(self) -> None:
        from triton.backends.nvidia.driver import CudaDriver

        self.modules: dict[int, Module] = {}
        self._library, self._folder = libcuda.load()
        self._callback, self._lock = _Callback(self._on_launch), threading.RLock()
        self._allocations: list[tuple[int, int]] = []
        self._tensors: list[torch.Tensor] = []  # a recorded launch may run later, so its workspace is kept
        self._error: BaseException | None = None
        self.reset()
        driver = CudaDriver()
        driver.get_current_device = lambda: self.device
        driver.get_current_stream = lambda device: self.streams[device]
        driver.get_device_capability = CAPABILITIES.__getitem__
        triton.runtime.driver.set_active(driver)
        triton.knobs.runtime.kernel_load_end_hook.add(self._on_load)

    def reset(self, seed: int = 0) -> None:
        self.device, self.streams = 0, dict.fromkeys(range(len(CAPABILITIES)), 0)
        self.records: list[Record] = []
        self.schedule: Schedule | None = None  # None draws one for each launch
        self.executes = True  # or else launches are only recorded
        self.logs_accesses = False
        self._chance = random.Random(seed)
        _WORD.in_dll(self._library, "on_launch").value = ctypes.cast(self._callback, _WORD).value

    def ignore_launches(self) -> None:
        """Let the driver return at once, so that only the host's work takes time."""
        _WORD.in_dll(self._library, "on_launch").value = None

    def torch_functions(self) -> dict[str, Any]:
        """Stand-ins for those of `torch.cuda`."""

        @contextlib.contextmanager
        def device(index: int) -> Iterator[None]:
            """Like PyTorch's, it makes no context current unless the device changes."""
            before = self.device
            if index != before:
                self.device = index
                self._library.cuCtxSetCurrent(_WORD(1))
            try:
                yield
            finally:
                self.device = before

        def get_device_properties(index: int) -> Any:
            major = CAPABILITIES[index][0]
            return SimpleNamespace(major=major, multi_processor_count=132, shared_memory_per_block_optin=227 * 1024)

        return {"device": device, "get_device_properties": get_device_properties, "current_device": lambda: self.device}

    def allow(self, x: torch.Tensor) -> torch.Tensor:
        start, end = span_of(x)
        for other in [(low, high) for low, high in self._allocations if low < end and start < high]:
            self._allocations.remove(other)
            start, end = min(start, other[0]), max(end, other[1])
        self._allocations.append((start, end))
        self._tensors.append(x)
        return x

    @contextlib.contextmanager
    def launching(self, *tensors: Any) -> Iterator[None]:
        """Allow these tensors alone, and raise the fault of any kernel that is launched meanwhile."""
        with self._lock:
            self._allocations.clear()
            self._error = None
            for x in filter(torch.is_tensor, tensors):
                self.allow(x)
            try:
                yield
            finally:
                self._tensors.clear()
                if self._error:
                    raise self._error

    def _on_load(self, module: int, function: int, name: str, files: dict[str, str], key: str) -> None:
        paths = {Path(path).suffix: path for path in files.values()}
        self.modules[function] = Module(name, self.device, Path(paths[".ptx"]).read_text(), paths[".cubin"])

    def _random_schedule(self) -> Schedule:
        """With few resident blocks, some of a long row's give up waiting for the others."""
        pick = self._chance.choice
        return Schedule(pick([2, 5, 64]), pick([1, 1, 2]), pick([True, False]), self._chance.getrandbits(32))

    def _on_launch(self, function: int, blocks: int, threads: int, shared: int, stream: int, pointers: Any) -> int:
        try:
            module = self.modules[function]
            sizes = parameters_of(module.ptx)
            arguments = {name: ctypes.string_at(pointers[index], sizes[name]) for index, name in enumerate(sizes)}
            launch = Launch(blocks, threads, shared, arguments, self._allocations)
            launch.log = [] if self.logs_accesses else None
            self.records.append(Record(module, launch, self.device, stream or 0))
            if self.executes:
                _parsed(module.ptx).run(launch, self.schedule or self._random_schedule())
        except BaseException as error:  # it cannot pass through C
            self._error = error
            return 1
        return 0


the_machine = cache(Machine)  # a process has one driver
