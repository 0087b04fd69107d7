"""The shape and memory format of results. Real tensors and a compiler's fake ones get the same."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from nonlin.frontends.pytorch.operands import Form, Operand, common_shape, device_of
from nonlin.graph.program import Program

HUGE_PAGE = 1 << 21
WORTH_HUGE_PAGES = 2 * HUGE_PAGE  # bytes


class Results:
    """Allocates the outputs for any operands with the shapes and strides of these."""

    def __init__(self, program: Program, form: Form, operands: Sequence[Operand]) -> None:
        self.dtypes, self.device = form.dtypes, device_of(operands)
        self.full_shape = self.shape = common_shape(program, operands)
        rank = len(self.shape)
        self.axes = tuple(axis + rank for axis in form.axes) if program.spans_rows else ()
        self.model: int | None = None  # the operand whose memory format they take
        if program.reduces:
            self.shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))
        else:
            self.model = next((index for index, x in enumerate(operands) if self._is_whole(x)), None)

    def _is_whole(self, x: Operand) -> bool:
        if not isinstance(x, Tensor) or x.device != self.device or x.ndim != len(self.shape) or x.shape != self.shape:
            return False
        return all(size == 1 or stride != 0 for size, stride in zip(x.shape, x.stride(), strict=True))

    def allocate(self, operands: Sequence[Operand]) -> list[Tensor]:
        if self.model is None:
            return [torch.empty(self.shape, dtype=dtype, device=self.device) for dtype in self.dtypes]
        return [torch.empty_like(operands[self.model], dtype=dtype) for dtype in self.dtypes]  # type: ignore[arg-type]


def ask_for_huge_pages(fresh: Tensor) -> None:
    """Faulting in small pages takes several times as long as a kernel. NumPy gives the same advice on its arrays."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = fresh.data_ptr()
        skipped = -start % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start + skipped), ctypes.c_size_t(fresh.nbytes - skipped), mmap.MADV_HUGEPAGE)


_LIBC = ctypes.pythonapi  # it holds every symbol of the process
