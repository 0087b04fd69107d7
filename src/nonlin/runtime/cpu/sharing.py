"""Share the cores with other libraries: give way to a task scheduler, and obey threadpoolctl."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nonlin.runtime.cpu.threads import SOLO, get_num_threads, set_num_threads, settings

_lock = threading.Lock()


def _forget_tasks() -> None:
    global _lock
    _lock, settings[SOLO] = threading.Lock(), 0


if hasattr(os, "register_at_fork"):  # the tasks stay behind with their threads
    os.register_at_fork(after_in_child=_forget_tasks)


@contextmanager
def solo() -> Iterator[None]:
    """Keep calls on their callers' threads meanwhile, because a scheduler is filling the other cores itself."""
    with _lock:
        settings[SOLO] += 1
    try:
        yield
    finally:
        with _lock:
            settings[SOLO] -= 1


def _register(threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # before 3.2; its import must not fail on our account
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "nonlin"
        # threadpoolctl knows a pool by a loaded shared library. Our kernels have none, so NumPy's core stands for them.
        filename_prefixes = ("_multiarray_umath",)

        def get_num_threads(self) -> int:
            return get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            set_num_threads(num_threads)

        def get_version(self) -> str:
            return str(sys.modules["nonlin"].__version__)

    threadpoolctl.register(Controller)


class _RegisterOnImport:
    """A finder that lets the others find threadpoolctl, and registers with it once it has loaded."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "threadpoolctl":
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        _register(module)


def answer_to_threadpoolctl() -> None:
    """Register now or whenever threadpoolctl is imported. Importing it here would set KMP_DUPLICATE_LIB_OK."""
    if (loaded := sys.modules.get("threadpoolctl")) is not None:
        _register(loaded)
    else:
        sys.meta_path.insert(0, _RegisterOnImport())
