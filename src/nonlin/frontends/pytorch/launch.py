"""The plain way to run a program on the memory of tensors. Nothing here knows of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.cache import BoundedCache
from nonlin.frontends.pytorch import devices, threads
from nonlin.frontends.pytorch.operands import TensorOrFloat, require_memory, tensors_in, view_of
from nonlin.frontends.pytorch.outputs import OutputLayout, ask_for_huge_pages
from nonlin.frontends.pytorch.state import profiled
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.cpu import launcher
from nonlin.runtime.cpu.planner import plan
from nonlin.runtime.layout import View


def runs_plans(device: torch.device) -> bool:
    """Whether our CPU kernels serve this device."""
    return device.type == "cpu"


def _address_or_number(x: TensorOrFloat) -> int | float:
    if not isinstance(x, Tensor):
        return x
    if not x.data_ptr() and x.numel():
        raise RuntimeError("a tensor has no memory: its storage was never allocated")
    return x.data_ptr()


class Launch:
    """A program, made ready for operands with the dtypes, shapes, strides and devices of these."""

    def __init__(self, program: Program, spec: OutputSpec, operands: Sequence[TensorOrFloat]) -> None:
        self.program, self.spec = program, spec
        self.layout = OutputLayout(program, spec, operands)
        # The function that fills the outputs on a device, or None on the CPU.
        self.fill = None if runs_plans(self.layout.device) else devices.filler(program, spec, operands, self.layout)
        self._input_views = list(map(view_of, operands))
        self._plans: BoundedCache[tuple[View, ...], bytes] = BoundedCache(4)  # `out` can have any strides

    def plan(self, outputs: tuple[View, ...]) -> bytes:
        """The CPU's plan, for outputs that lie like these."""
        return self._plans.get_or_build(outputs, lambda: plan(self.program, self.spec, [*self._input_views, *outputs]))

    def run(self, operands: Sequence[TensorOrFloat], outputs: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """Fill the outputs, or new ones if none are given. An output may overlap an input only exactly."""
        require_memory(tensors_in((*operands, *outputs)))
        outputs = outputs or tuple(map(ask_for_huge_pages, self.layout.allocate(operands)))
        with profiled(self.program.name):
            if self.fill:
                self.fill(operands, outputs)
            else:
                sources = list(map(_address_or_number, (*operands, *outputs)))
                launcher.launch(self.plan(tuple(map(view_of, outputs))), sources, threads.team_size())
        return outputs


def launch_for(program: Program, spec: OutputSpec, operands: Sequence[Any]) -> Launch:
    layouts = [None if type(x) is float else (x.dtype, x.shape, x.stride(), x.device) for x in operands]
    return program.recent((spec, threads.team_size, *layouts), lambda: Launch(program, spec, operands))
