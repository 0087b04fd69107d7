"""Run a program on the memory of ordinary tensors. Nothing here knows of autograd."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, empty_like

from nonlin.frontends.torch import portable, threads
from nonlin.frontends.torch.operands import NAMES, Form, Operand
from nonlin.frontends.torch.results import WORTH_HUGE_PAGES, Results, ask_for_huge_pages
from nonlin.graph.program import Program
from nonlin.runtime import cpu
from nonlin.runtime.layout import Layout, ScatteredRowError
from nonlin.targets.llvm.formats import NUMBER


def signature(operands: Sequence[Operand]) -> tuple[Any, ...]:
    return tuple([(x.dtype, x.shape, x.stride(), x.device) if isinstance(x, Tensor) else None for x in operands])


def addresses_of(operands: Sequence[Operand]) -> list[Any]:
    addresses = [x.data_ptr() if isinstance(x, Tensor) else x for x in operands]
    if any(type(address) is int and not address for address in addresses):
        raise RuntimeError("a tensor has no memory: its storage was freed or never allocated")
    return addresses


def _byte_strides(x: Operand, rank: int) -> tuple[int, ...]:
    if not isinstance(x, Tensor):
        return (0,) * rank
    own = [stride * x.itemsize if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]
    return (0,) * (rank - len(own)) + tuple(own)


class Launch:
    """A program, made ready for operands with the dtypes, shapes, strides and devices of these."""

    def __init__(self, program: Program, form: Form, operands: Sequence[Operand]) -> None:
        self.program, self.form = program, form
        self.results = results = Results(program, form, operands)
        self.precision = program.precision(NAMES[form.widest])
        self.pullbacks: dict[tuple[bool, ...], Any] = {}  # see autograd
        self._plans: dict[Any, bytes] = {}
        self._plan = b""  # for fresh outputs, once the first call has made it
        self._device = results.device.type
        self._is_empty = 0 in results.full_shape
        self._is_large = self._device == "cpu" and math.prod(results.shape) * form.widest.itemsize >= WORTH_HUGE_PAGES
        model = None if results.model is None else operands[results.model]
        is_alike = isinstance(model, Tensor) and set(form.dtypes) == {model.dtype} and not self._is_large
        self._model = results.model if is_alike else None
        if self._device == "cpu":
            self._start = cpu.launcher()
        elif self._device == "cuda":
            from nonlin.runtime import cuda

            self._fill = partial(cuda.launch, program, self.precision)
            if any(isinstance(x, Tensor) and x.is_cpu for x in operands):
                self._fill = partial(self._with_host_scalars, self._fill)
        else:
            self._fill = partial(portable.run, program, self.precision)

    def run(self, operands: Sequence[Any], addresses: list[Any] | None = None) -> list[Tensor]:
        """Fresh outputs. A caller that has read the addresses already may hand its list over."""
        if self._model is None:
            outputs = self.results.allocate(operands)
            if self._is_large:
                for y in outputs:
                    ask_for_huge_pages(y)
        else:
            outputs = []
            for _ in self.form.dtypes:
                outputs.append(empty_like(operands[self._model]))
        if self._plan and addresses:
            for y in outputs:
                addresses.append(y.data_ptr())
            self._start(self._plan, tuple(addresses), threads.team_size())
        else:
            self._plan = self.run_into(operands, outputs)
        return outputs

    def run_into(self, operands: Sequence[Operand], outputs: Sequence[Tensor]) -> bytes:
        """An output may overlap an input only exactly. Gives the CPU plan, if one did the whole job."""
        if self._is_empty:
            if self.program.reduces:
                for y in outputs:
                    y.fill_(self.program.of_empty_row)
        elif self._device != "cpu":
            self._fill(operands, outputs, self.results.axes)
        else:
            every = (*operands, *outputs)
            addresses = addresses_of(every)
            try:
                plan = self._plan_for(every, tuple([y.stride() for y in outputs]))
            except ScatteredRowError:
                self._run_on_gathered_rows(operands, outputs)
            else:
                self._start(plan, tuple(addresses), threads.team_size())
                return plan
        return b""

    def _plan_for(self, every: Sequence[Operand], output_strides: tuple[Any, ...]) -> bytes:
        if (plan := self._plans.get(output_strides)) is None:
            shape = self.results.full_shape
            formats = tuple([NAMES[x.dtype] if isinstance(x, Tensor) else NUMBER for x in every])
            layout = Layout(shape, formats, tuple([_byte_strides(x, len(shape)) for x in every]), self.results.axes)
            plan = cpu.plan(self.program, self.precision, layout)
            self._plans = {**dict(list(self._plans.items())[:3]), output_strides: plan}  # `out` can have any strides
        return plan

    @torch.no_grad()
    def _run_on_gathered_rows(self, operands: Sequence[Operand], outputs: Sequence[Tensor]) -> None:
        shape, axes = self.results.full_shape, self.results.axes
        last = tuple(range(-len(axes), 0))
        packed = [x.expand(shape).movedim(axes, last).contiguous() if isinstance(x, Tensor) else x for x in operands]
        results = launch_for(self.program, self.form._replace(axes=last), packed).run(packed)
        for output, result in zip(outputs, results, strict=True):
            output.data.copy_(result.movedim(last, axes))  # versions are the caller's business

    def _with_host_scalars(self, fill: Any, operands: Sequence[Operand], *rest: Any) -> None:
        """A CPU tensor with no axes travels as a kernel argument, which needs no copy and no synchronisation."""

        def moved(x: Operand, role: str) -> Operand:
            if not isinstance(x, Tensor) or not x.is_cpu:
                return x
            return torch.full((), x.item(), device=self.results.device) if role == "mask" else float(x.item())

        fill(list(map(moved, operands, self.program.roles)), *rest)


def launch_for(program: Program, form: Form, operands: Sequence[Operand]) -> Launch:
    return program.recent((form, signature(operands)), lambda: Launch(program, form, operands))
