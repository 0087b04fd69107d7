"""The shapes and memory formats of outputs. Real tensors and a compiler's fake ones get the same."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from nonlin.frontends.pytorch.internals import jit_tracing_paused
from nonlin.frontends.pytorch.operands import DTYPES, TensorOrFloat, device_of, faster_sizes, shape_of
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, common_shape

HUGE_PAGES_FROM = 1 << 22  # bytes
_PROCESS_SYMBOLS = ctypes.pythonapi  # it finds the C library's too


class OutputLayout:
    """How the outputs lie in memory, for any operands with the shapes and strides of these."""

    def __init__(self, program: Program, spec: OutputSpec, operands: Sequence[TensorOrFloat]) -> None:
        self.dtypes = [DTYPES[name] for name in spec.dtypes]
        self.device = device_of(operands)
        self.shape = common_shape(program, list(map(shape_of, operands)))  # of the operands together
        self.shapes = spec.shapes(program, self.shape)
        self._is_full_size = [not axes for axes in spec.collapsed(program)]
        # The position of the operand whose memory format the outputs of full size take.
        self.template = next((index for index, x in enumerate(operands) if self._fills_shape(x)), None)

    def _fills_shape(self, x: TensorOrFloat) -> bool:
        if not isinstance(x, Tensor) or x.device != self.device or x.ndim != len(self.shape) or x.shape != self.shape:
            return False
        return all(size == 1 or stride != 0 for size, stride in zip(x.shape, x.stride(), strict=True))

    def _template_for(self, output: int, operands: Sequence[TensorOrFloat]) -> Tensor | None:
        """The operand that this output lies like, or None if the output is contiguous."""
        if self.template is None or not self._is_full_size[output]:
            return None
        return operands[self.template]  # type: ignore[return-value]

    def allocate(self, operands: Sequence[TensorOrFloat]) -> list[Tensor]:
        outputs = []
        for index, (shape, dtype) in enumerate(zip(self.shapes, self.dtypes, strict=True)):
            if (template := self._template_for(index, operands)) is None:
                outputs.append(torch.empty(shape, dtype=dtype, device=self.device))
            else:
                outputs.append(torch.empty_like(template, dtype=dtype))
        return outputs

    def axis_order(self, output: int, operands: Sequence[TensorOrFloat]) -> list[int]:
        """The axes of an output, from the largest stride to the smallest."""
        if (template := self._template_for(output, operands)) is None:
            return list(range(len(self.shapes[output])))
        with jit_tracing_paused():
            return list(template.dim_order())

    def stride_factors(self, output: int, operands: Sequence[TensorOrFloat]) -> list[list[int]]:
        """For each stride of an output, the sizes whose product it is."""
        if (template := self._template_for(output, operands)) is None:
            shape = self.shapes[output]
            return [list(shape[axis + 1 :]) for axis in range(len(shape))]
        return faster_sizes(template)


def ask_for_huge_pages(fresh: Tensor) -> Tensor:
    """Advise Linux to use huge pages, as NumPy does. Faulting in small ones takes several times as long as a kernel."""
    if fresh.nbytes >= HUGE_PAGES_FROM and fresh.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(fresh.data_ptr() + skipped), ctypes.c_size_t(fresh.nbytes - skipped)
        _PROCESS_SYMBOLS.madvise(start, size, mmap.MADV_HUGEPAGE)
    return fresh
