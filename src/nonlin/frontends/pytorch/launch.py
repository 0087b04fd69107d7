"""Run a program on the memory of ordinary tensors. Nothing here knows of autograd."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from nonlin.frontends.pytorch import devices, threads
from nonlin.frontends.pytorch.operands import Operand, view_of
from nonlin.frontends.pytorch.results import Results, ask_for_huge_pages
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.cpu.launcher import launch
from nonlin.runtime.cpu.planner import plan
from nonlin.runtime.layout import View


def _no_memory() -> NoReturn:
    raise RuntimeError("a tensor has no memory: its storage was freed or never allocated")


def addresses_of(operands: Sequence[Operand]) -> tuple[Any, ...]:
    return tuple([x if type(x) is float else x.data_ptr() or (x.numel() and _no_memory()) for x in operands])  # type: ignore[union-attr]


def runs_plans(device: torch.device) -> bool:
    return device.type == "cpu"


class Launch:
    """A program, made ready for operands with the dtypes, shapes, strides and devices of these."""

    def __init__(self, program: Program, spec: OutputSpec, operands: Sequence[Operand]) -> None:
        self.program, self.spec, self.team_size = program, spec, threads.team_size
        self.results = results = Results(program, spec, operands)
        self.fill = None if runs_plans(results.device) else devices.filler(program, spec, operands, results)
        self._views = list(map(view_of, operands))
        self._plans: dict[tuple[View, ...], bytes] = {}

    def plan(self, outputs: tuple[View, ...]) -> bytes:
        if (steps := self._plans.get(outputs)) is None:
            steps = plan(self.program, self.spec, [*self._views, *outputs])
            self._plans = {**dict(list(self._plans.items())[:3]), outputs: steps}  # `out` can have any strides
        return steps

    def run(self, operands: Sequence[Operand]) -> tuple[Tensor, ...]:
        """Fresh outputs."""
        outputs = tuple(map(ask_for_huge_pages, self.results.allocate(operands)))
        self.run_into(operands, outputs)
        return outputs

    def run_into(self, operands: Sequence[Operand], outputs: Sequence[Tensor]) -> None:
        """An output may overlap an input only exactly."""
        if self.fill:
            self.fill(operands, outputs)
        else:
            launch(self.plan(tuple(map(view_of, outputs))), addresses_of((*operands, *outputs)), self.team_size())


def launch_for(program: Program, spec: OutputSpec, operands: Sequence[Any]) -> Launch:
    layouts = [None if type(x) is float else (x.dtype, x.shape, x.stride(), x.device) for x in operands]
    return program.recent((spec, threads.team_size, *layouts), lambda: Launch(program, spec, operands))
