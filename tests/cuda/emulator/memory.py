"""Global and shared memory, with checks of bounds and races. Global memory is this process's own."""

import ctypes
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .arithmetic import Array

WARP = 32
POISON = 0x7F  # in every byte: huge as an integer, a float32 or a bfloat16, so neither sums nor maxima hide it
_LOWEST = 4096
_MEMORY = np.frombuffer((ctypes.c_char * (2**48 - _LOWEST)).from_address(_LOWEST), np.uint8)


class Fault(Exception):
    """The kernel did what a GPU forbids, or leaves undefined."""


@dataclass
class Launch:
    """One grid, and what it has done."""

    blocks: int
    threads: int
    shared_bytes: int
    arguments: dict[str, bytes]
    allocations: Sequence[tuple[int, int]]  # the start and end of each
    executed: Counter[str] = field(default_factory=Counter)  # how often a warp has run each instruction
    moved: Counter[str] = field(default_factory=Counter)  # the bytes of global memory "read" and "written"
    log: list[tuple[str, Array, int]] | None = None  # if given, it gains each access's verb, addresses and size

    def cells(self, addresses: Array, size: int, verb: str) -> tuple[Array, Array]:
        """Check an access. Return global memory as an array of cells of this size, and the indices into it."""
        low, high = int(addresses.min()), int(addresses.max()) + size
        if not any(start <= low and high <= end for start, end in self.allocations):
            inside = sum((start <= addresses) & (addresses + size <= end) for start, end in self.allocations)
            if not np.all(inside):
                raise Fault(f"{addresses[inside == 0][0]:#x} is {verb}, outside every allocation")
        self.moved[verb] += size * len(addresses)
        if self.log is not None:
            self.log.append((verb, addresses, size))
        return _MEMORY.view(f"V{size}"), (addresses - _LOWEST) // size


class SharedMemory:
    """A block's shared memory. For each byte it keeps the warps that have read or written it since the last barrier."""

    def __init__(self, size: int) -> None:
        self.data = np.full(size, POISON, np.uint8)
        self.readers, self.writers = np.zeros((2, size), np.int64)

    def synchronise(self) -> None:
        self.readers[:] = self.writers[:] = 0

    def _bytes(self, addresses: Array, size: int, threads: Array) -> tuple[Array, Array]:
        if addresses.min() < 0 or addresses.max() + size > len(self.data):
            raise Fault("an access outside shared memory")
        return addresses[:, None] + np.arange(size), (1 << threads // WARP)[:, None]

    def read(self, addresses: Array, size: int, threads: Array) -> Array:
        places, warps = self._bytes(addresses, size, threads)
        if ((self.writers[places] != 0) & (self.writers[places] & warps == 0)).any():
            raise Fault("shared memory race: reads what another warp wrote since the last barrier")
        np.bitwise_or.at(self.readers, places, warps)
        return self.data[places]

    def write(self, addresses: Array, data: Array, threads: Array) -> None:
        places, warps = self._bytes(addresses, data.shape[1], threads)
        is_contested = (self.readers[places] | self.writers[places]) & ~warps != 0
        changes = self.data[places] != data
        self.data[places] = data
        if (is_contested & changes).any() or (self.data[places] != data).any():
            raise Fault("shared memory race: changes what another thread uses, with no barrier between")
        np.bitwise_or.at(self.writers, places, warps)
