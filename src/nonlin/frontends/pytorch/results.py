"""The shape and memory format of results. Real tensors and a compiler's fake ones get the same."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from nonlin.frontends.pytorch.operands import DTYPES, Operand, device_of, shape_of
from nonlin.graph.program import Program
from nonlin.runtime.call import Form, common_shape

HUGE_PAGE = 1 << 21
WORTH_HUGE_PAGES = 2 * HUGE_PAGE  # bytes


class Results:
    """Allocates the outputs for any operands with the shapes and strides of these."""

    def __init__(self, program: Program, form: Form, operands: Sequence[Operand]) -> None:
        self.dtypes, self.device = [DTYPES[name] for name in form.dtypes], device_of(operands)
        self.shape = common_shape(program, list(map(shape_of, operands)))
        self.shapes, self._is_full = form.shapes(program, self.shape), [not axes for axes in form.collapsed(program)]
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


def ask_for_huge_pages(fresh: Tensor) -> None:
    """Faulting in small pages takes several times as long as a kernel. NumPy gives the same advice on its arrays."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = fresh.data_ptr()
        skipped = -start % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start + skipped), ctypes.c_size_t(fresh.nbytes - skipped), mmap.MADV_HUGEPAGE)


_LIBC = ctypes.pythonapi  # it holds every symbol of the process
