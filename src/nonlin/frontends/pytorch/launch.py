"""Run a program on the memory of ordinary tensors. Nothing here knows of autograd."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._dynamo import guards
from torch.autograd import forward_ad

from nonlin.frontends.pytorch import devices, threads
from nonlin.frontends.pytorch.operands import Operand, view_of
from nonlin.frontends.pytorch.pullback import Pullback, needed
from nonlin.frontends.pytorch.results import WORTH_HUGE_PAGES, Results, ask_for_huge_pages
from nonlin.graph.program import Program
from nonlin.runtime.call import Form
from nonlin.runtime.cpu.launcher import launcher
from nonlin.runtime.cpu.planner import plan

_empty_on_cpu = guards._empty_strided_cpu  # type: ignore[attr-defined]  # what Inductor's code calls: no dispatcher


def _no_memory() -> NoReturn:
    raise RuntimeError("a tensor has no memory: its storage was freed or never allocated")


def _unguarded(*tensors: Any) -> bool:
    return False


def addresses_of(operands: Sequence[Operand]) -> tuple[Any, ...]:
    return tuple([x if type(x) is float else x.data_ptr() or (x.numel() and _no_memory()) for x in operands])  # type: ignore[union-attr]


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)


class Launch:
    """A program, made ready for operands with the dtypes, shapes, strides and devices of these."""

    def __init__(self, program: Program, form: Form, operands: Sequence[Operand]) -> None:
        self.program, self.form = program, form
        self.results = results = Results(program, form, operands)
        self.by = needed([isinstance(x, Tensor) and x.requires_grad for x in operands])
        self._pullback: Pullback | None = None
        self._saving: Launch | None = None
        self._count = len(operands)
        # Whether the result can take the place of the first operand, with no check of overlap.
        self._numbers = [index for index, x in enumerate(operands) if not isinstance(x, Tensor)]
        first, is_alone = operands[0], results.model == 0 and len(self._numbers) == self._count - 1
        is_alike = is_alone and results.dtypes == [first.dtype] and results.shapes == [results.shape]  # type: ignore[union-attr]
        self.suits_in_place = is_alike and _is_dense(first)  # type: ignore[arg-type]
        places = [index for index in range(self._count) if index not in self._numbers]
        self._tensors = itemgetter(*places) if len(places) > 1 else lambda operands: [operands[i] for i in places]
        self._check: Callable[..., bool] = _unguarded
        self._plans: dict[Any, bytes] = {}
        # Known after the first call on the CPU: the plan for fresh outputs, and their shapes, strides and dtypes.
        self._fresh: tuple[bytes, list[tuple[Any, ...]]] | None = None
        self._is_on_cpu = results.device.type == "cpu"
        self._is_large = self._is_on_cpu and math.prod(results.shape) * results.dtypes[0].itemsize >= WORTH_HUGE_PAGES
        if self._is_on_cpu:
            self._start = launcher()
        else:
            self._fill = devices.filler(program, form, operands, results)

    def record(self, ctx: Any, operands: Sequence[Operand]) -> tuple[Tensor, ...]:
        """Fresh outputs. `ctx` gets what their backward pass needs."""
        if (pullback := self._pullback) is None:
            pullback = Pullback(self.program, self.form, operands, self.by, may_save=True)
            self._saving = Launch(*pullback.forward, operands) if pullback.saving else None
            self._pullback = pullback
        outputs = (self._saving or self).run(operands)
        pullback.remember(ctx, operands, outputs)
        return outputs[: pullback.results]

    def guarded(self, operands: Sequence[Operand]) -> "Launch":
        """Have `fits` accept operands like these, while the thread's tracers and transforms stay as they are now."""
        tensors = self._tensors(operands)
        self._check = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return self

    def fits(self, operands: Sequence[Any]) -> bool:
        """One call of Dynamo's compiled check replaces a dozen attribute reads. It overlooks modes and forward mode."""
        if len(operands) != self._count or forward_ad._current_level >= 0 or _len_torch_dispatch_stack():
            return False
        if not self._numbers:
            return self._check(*operands)
        for index in self._numbers:
            if type(operands[index]) is not float:
                return False
        return self._check(*self._tensors(operands))

    def run(self, operands: Sequence[Any]) -> tuple[Tensor, ...]:
        """Fresh outputs."""
        if self._fresh is None:
            return self._allocate_and_run(operands)
        steps, layouts = self._fresh
        addresses: tuple[Any, ...] = ()
        outputs: tuple[Tensor, ...] = ()
        for x in operands:
            addresses += (x if type(x) is float else x.data_ptr() or _no_memory(),)
        for layout in layouts:
            y = _empty_on_cpu(*layout)
            outputs += (y,)
            addresses += (y.data_ptr(),)
        self._start(steps, addresses, threads.team_size())
        return outputs

    def _allocate_and_run(self, operands: Sequence[Operand]) -> tuple[Tensor, ...]:
        outputs = self.results.allocate(operands)
        for y in outputs if self._is_large else ():
            if y.nbytes >= WORTH_HUGE_PAGES:
                ask_for_huge_pages(y)
        if (steps := self.run_into(operands, outputs)) and not self._is_large and 0 not in self.results.shape:
            self._fresh = steps, [(tuple(y.shape), y.stride(), y.dtype) for y in outputs]
        return tuple(outputs)

    def run_into(self, operands: Sequence[Operand], outputs: Sequence[Tensor]) -> bytes:
        """An output may overlap an input only exactly. Gives the plan, on the CPU."""
        if not self._is_on_cpu:
            self._fill(operands, outputs)
            return b""
        every, strides = (*operands, *outputs), tuple([y.stride() for y in outputs])
        if (steps := self._plans.get(strides)) is None:
            steps = plan(self.program, self.form, list(map(view_of, every)))
            self._plans = {**dict(list(self._plans.items())[:3]), strides: steps}  # `out` can have any strides
        self._start(steps, addresses_of(every), threads.team_size())
        return steps


def signature(operands: Sequence[Any]) -> tuple[Any, ...]:
    key: tuple[Any, ...] = ()
    for x in operands:
        key += (None,) if type(x) is float else (x.dtype, x.shape, x.stride(), x.device, x.requires_grad)
    return key


def launch_for(program: Program, form: Form, operands: Sequence[Any]) -> Launch:
    key = form, signature(operands)
    return program.recall(key) or program.recent(key, lambda: Launch(program, form, operands))
