"""The shape and memory format of results. Real tensors and a compiler's fake ones get the same."""

import ctypes
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm

from nonlin.frontends.pytorch.operands import DTYPES, Operand, device_of, shape_of
from nonlin.frontends.pytorch.routes import untraced
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, common_shape

_WORTH_HUGE_PAGES = 1 << 22  # bytes
_ALLOCATORS: Any = guards  # what Inductor's code calls: they skip the dispatcher


def faster_sizes(x: Tensor) -> list[list[int]]:
    """For each axis, the sizes of those with smaller strides. Their product is its stride, if `x` is packed."""
    axes = list(zip(x.shape, x.stride(), strict=True))
    return [[size for size, other in axes if 0 < other < stride] for _, stride in axes]


class Results:
    """Allocates the outputs for any operands with the shapes and strides of these."""

    def __init__(self, program: Program, spec: OutputSpec, operands: Sequence[Operand]) -> None:
        self.dtypes, self.device = [DTYPES[name] for name in spec.dtypes], device_of(operands)
        self.shape = common_shape(program, list(map(shape_of, operands)))
        self.shapes, self._is_full = spec.shapes(program, self.shape), [not axes for axes in spec.collapsed(program)]
        # The operand whose memory format the whole outputs take.
        self.model = next((index for index, x in enumerate(operands) if self._is_whole(x)), None)

    def _is_whole(self, x: Operand) -> bool:
        if not isinstance(x, Tensor) or x.device != self.device or x.ndim != len(self.shape) or x.shape != self.shape:
            return False
        return all(size == 1 or stride != 0 for size, stride in zip(x.shape, x.stride(), strict=True))

    def allocate(self, operands: Sequence[Operand]) -> list[Tensor]:
        return [
            torch.empty_like(operands[self.model], dtype=dtype)  # type: ignore[arg-type]
            if is_full and self.model is not None
            else torch.empty(shape, dtype=dtype, device=self.device)
            for shape, dtype, is_full in zip(self.shapes, self.dtypes, self._is_full, strict=True)
        ]

    def order(self, output: int, operands: Sequence[Operand]) -> list[int]:
        """The axes of an output, from the slowest."""
        if self.model is None or not self._is_full[output]:
            return list(range(len(self.shapes[output])))
        with untraced():
            return compute_elementwise_output_logical_to_physical_perm(operands[self.model])[0]

    def factors(self, operands: Sequence[Operand]) -> list[list[list[int]]]:
        """For each stride of each output, the sizes whose product it is."""
        return [
            faster_sizes(operands[self.model])  # type: ignore[arg-type]
            if is_full and self.model is not None
            else [list(shape[axis + 1 :]) for axis in range(len(shape))]
            for shape, is_full in zip(self.shapes, self._is_full, strict=True)
        ]

    def allocator(self) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
        """For a shape, strides and a dtype. It serves outputs of up to about twice these sizes."""
        device = self.device

        def anywhere(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return ask_for_huge_pages(torch.empty_strided(shape, strides, dtype=dtype, device=device))

        def on_a_gpu(*layout: Any) -> Tensor:
            is_current = torch._C._cuda_getDevice() == device.index
            return _ALLOCATORS._empty_strided_cuda(*layout) if is_current else anywhere(*layout)

        if device.type == "cuda":
            return _ALLOCATORS._empty_strided_cuda if torch.cuda.device_count() == 1 else on_a_gpu
        is_small = 2 * math.prod(self.shape) * self.dtypes[0].itemsize < _WORTH_HUGE_PAGES
        return _ALLOCATORS._empty_strided_cpu if device.type == "cpu" and is_small else anywhere


def ask_for_huge_pages(fresh: Tensor) -> Tensor:
    """Faulting in small pages takes several times as long as a kernel. NumPy gives the same advice on its arrays."""
    if fresh.nbytes >= _WORTH_HUGE_PAGES and fresh.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        start = fresh.data_ptr()
        skipped = -start % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start + skipped), ctypes.c_size_t(fresh.nbytes - skipped), mmap.MADV_HUGEPAGE)
    return fresh


_LIBC = ctypes.pythonapi  # it holds every symbol of the process
