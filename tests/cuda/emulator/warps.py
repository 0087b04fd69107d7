"""The registers of the warps that the emulator runs in step."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .arithmetic import BITS, Array
from .memory import POISON, WARP, Fault, Launch, SharedMemory

Mask: TypeAlias = Array | None  # None stands for every thread of the group
Reader: TypeAlias = Callable[["WarpGroup"], Array]


class WarpGroup:
    """Some warps of a block, with their registers."""

    def __init__(self, launch: Launch, block: int, shared: SharedMemory, warps: Sequence[int]) -> None:
        self.launch, self.shared, self.size = launch, shared, WARP * len(warps)
        self.threads = (WARP * np.array(warps)[:, None] + np.arange(WARP)).ravel()
        self.copies: list[list[tuple[Array, ...]]] = [[]]  # the groups of cp.async on their way
        special = {"tid.x": self.threads, "laneid": self.threads % WARP, "ctaid.x": block, "ntid.x": launch.threads}
        special |= {"nctaid.x": launch.blocks, "ctaid.y": 0, "ctaid.z": 0, "tid.y": 0, "tid.z": 0}
        self.registers = {f"%{name}": np.full(self.size, value).astype(np.uint32) for name, value in special.items()}

    def get(self, name: str, dtype: np.dtype[Any]) -> Array:
        if (value := self.registers.get(name)) is None:
            return np.full(self.size * dtype.itemsize, 1 if dtype.kind == "b" else POISON, np.uint8).view(dtype)
        return value.view(dtype) if value.itemsize == dtype.itemsize else value.astype(dtype)

    def set(self, name: str, value: Array, mask: Mask) -> None:
        """Arrays are never changed in place, so registers may share them."""
        value = value if value.dtype == bool else value.view(BITS[value.itemsize])
        value = value if len(value) == self.size else np.broadcast_to(value, self.size)
        self.registers[name] = value if mask is None else np.where(mask, value, self.get(name, value.dtype))

    def places(self, address: Reader, size: int, mask: Mask) -> tuple[Array, Array]:
        addresses, threads = address(self), self.threads
        if mask is not None:
            addresses, threads = addresses[mask], threads[mask]
        if (addresses & size - 1).any():
            raise Fault(f"misaligned access of {size} bytes")
        return addresses, threads

    def whole_warps(self, mask: Mask) -> None:
        if mask is not None and (mask.reshape(-1, WARP) != mask[::WARP, None]).any():
            raise Fault("only part of a warp reached an instruction that needs all of it")
