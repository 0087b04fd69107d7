"""Run a program on the memory of ordinary tensors. Nothing here knows of autograd."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._dynamo import guards
from torch.autograd import forward_ad

from nonlin.frontends.pytorch import portable, threads
from nonlin.frontends.pytorch.operands import NAMES, Form, Operand, shapes_of
from nonlin.frontends.pytorch.pullback import Pullback
from nonlin.frontends.pytorch.results import WORTH_HUGE_PAGES, Results, ask_for_huge_pages
from nonlin.graph.program import Program
from nonlin.runtime.cpu import planner as cpu
from nonlin.runtime.layout import Layout, ScatteredRowError
from nonlin.targets.llvm.formats import NUMBER

_empty_on_cpu = guards._empty_strided_cpu  # type: ignore[attr-defined]  # what Inductor's code calls: no dispatcher


def _no_memory() -> NoReturn:
    raise RuntimeError("a tensor has no memory: its storage was freed or never allocated")


def _unguarded(*tensors: Any) -> bool:
    return False


def _byte_strides(x: Operand, rank: int) -> tuple[int, ...]:
    if not isinstance(x, Tensor):
        return (0,) * rank
    own = [stride * x.itemsize if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]
    return (0,) * (rank - len(own)) + tuple(own)


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)


class Launch:
    """A program, made ready for operands with the dtypes, shapes, strides and devices of these."""

    def __init__(self, program: Program, form: Form, operands: Sequence[Operand]) -> None:
        self.program, self.form = program, form
        self.results = results = Results(program, form, operands)
        self.precision = program.precision(NAMES[form.widest])
        self.by = tuple([index for index, x in enumerate(operands) if isinstance(x, Tensor) and x.requires_grad])
        self._shapes = shapes_of(operands)
        self._count = len(operands)
        # Whether the result can take the place of the first operand, with no check of overlap.
        first, others = operands[0], self._shapes[1:]
        is_alone = results.model == 0 and others.count(None) == len(others)
        self.suits_in_place = is_alone and form.dtypes == (first.dtype,) and _is_dense(first)  # type: ignore[union-attr,arg-type]
        self._numbers = [index for index, shape in enumerate(self._shapes) if shape is None]
        places = [index for index in range(self._count) if index not in self._numbers]
        self._tensors = itemgetter(*places) if len(places) > 1 else lambda operands: [operands[i] for i in places]
        self._check: Callable[..., bool] = _unguarded
        self._plans: dict[Any, bytes] = {}
        # Known after the first call on the CPU: the plan for fresh outputs, and their shapes, strides and dtypes.
        self._fresh: tuple[bytes, list[tuple[Any, ...]]] | None = None
        self._device = results.device.type
        self._is_empty = 0 in results.full_shape
        self._is_large = self._device == "cpu" and math.prod(results.shape) * form.widest.itemsize >= WORTH_HUGE_PAGES
        if self._device == "cpu":
            self._start = cpu.launcher()
        elif self._device == "cuda":
            from nonlin.runtime.cuda import launch as cuda

            self._fill = partial(cuda.launch, program, self.precision)
            if any(isinstance(x, Tensor) and x.is_cpu for x in operands):
                self._fill = partial(self._with_host_scalars, self._fill)
        else:
            self._fill = partial(portable.run, program, self.precision)

    @cached_property
    def pullback(self) -> Pullback:
        return Pullback(self.program, self.form, self._shapes, self.by)

    def guard(self, tensors: Sequence[Tensor]) -> None:
        """Have `fits` accept tensors like these, while the thread's tracers and transforms stay as they are now."""
        self._check = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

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
        plan, layouts = self._fresh
        addresses: tuple[Any, ...] = ()
        outputs: tuple[Tensor, ...] = ()
        for x in operands:
            addresses += (x if type(x) is float else x.data_ptr() or _no_memory(),)
        for layout in layouts:
            y = _empty_on_cpu(*layout)
            outputs += (y,)
            addresses += (y.data_ptr(),)
        self._start(plan, addresses, threads.team_size())
        return outputs

    def _allocate_and_run(self, operands: Sequence[Operand]) -> tuple[Tensor, ...]:
        outputs = self.results.allocate(operands)
        if self._is_large:
            for y in outputs:
                ask_for_huge_pages(y)
        if (plan := self.run_into(operands, outputs)) and not self._is_large:
            self._fresh = plan, [(tuple(y.shape), y.stride(), y.dtype) for y in outputs]
        return tuple(outputs)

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
            addresses = [x.data_ptr() or _no_memory() if isinstance(x, Tensor) else x for x in every]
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


def launch_for(program: Program, how: Hashable, operands: Sequence[Any], make_form: Any = None) -> Launch:
    """`how` is the form, or else determines the one that `make_form` gives."""
    key: tuple[Any, ...] = (Launch, how)
    for x in operands:
        key += (None,) if type(x) is float else (x.dtype, x.shape, x.stride(), x.device, x.requires_grad)
    return program.recent(key, lambda: Launch(program, make_form() if make_form else how, operands))  # type: ignore[arg-type]
