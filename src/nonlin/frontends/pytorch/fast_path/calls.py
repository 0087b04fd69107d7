"""Record a user's call on tensors: turn the plain path's decisions for it into a task."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from nonlin.cache import BoundedCache
from nonlin.frontends.base import Frontend
from nonlin.frontends.fast_path import FastPath, RecordedCall
from nonlin.frontends.pytorch import in_place
from nonlin.frontends.pytorch.autograd import attach_node, gradient_positions, requiring_grad
from nonlin.frontends.pytorch.backward import BackwardPlan
from nonlin.frontends.pytorch.fast_path.entry import Positions
from nonlin.frontends.pytorch.fast_path.table import Table, overlaps_an_operand
from nonlin.frontends.pytorch.fast_path.task import Operands, Task
from nonlin.frontends.pytorch.operands import FLOATS, TensorOrFloat, has_no_gaps, tensors_in, unsqueezed
from nonlin.frontends.pytorch.state import can_run_directly
from nonlin.runtime.call import Call, Request


def _task_with_new_outputs(call: Call, operands: Operands) -> Task:
    if not (by := gradient_positions(call.spec, operands)):
        return Task(call.program, call.spec)
    plan = BackwardPlan(call.program, call.spec, call.aligned(operands), by, may_save=True, squeezed=call.squeezed)

    def align_and_attach(outputs: Sequence[Tensor], *operands: TensorOrFloat) -> Sequence[Tensor]:
        return attach_node(plan, outputs, *call.aligned(operands))

    return Task(*plan.forward, finish=align_and_attach if call.restored else partial(attach_node, plan))


def _count_the_change(outputs: tuple[Tensor, ...], *operands: TensorOrFloat) -> tuple[Tensor, ...]:
    increment_version(outputs)
    return outputs


def _task_with_out(call: Call, operands: Operands, out: Tensor) -> Task:
    may_be_refused = out.is_inference() and not torch.is_inference_mode_enabled()
    if not (may_be_refused or requiring_grad([*operands, out])):
        return Task(call.program, call.spec, finish=_count_the_change)
    # What autograd allows depends on the history of `out`, which no signature holds. So the plain path writes it.
    by = gradient_positions(call.spec, operands)
    plan = in_place.InPlacePlan(call.program, call.spec, call.aligned(operands), by) if by else None

    def write(outputs: tuple[Tensor, ...], *operands: TensorOrFloat) -> tuple[Tensor, ...]:
        outs = list(map(unsqueezed, outputs, call.squeezed))
        in_place.write(call.program, call.spec, call.aligned(operands), outs, plan)
        return outputs

    return Task(call.program, call.spec, finish=write, finish_runs_kernel=True)


def _depends_on_exact_length(request: Request) -> bool:
    """Whether the formula states the length of its rows, or a check compares a position with that."""
    is_stated = any(x.attr.length is not None for x in request.program.inputs)
    return is_stated or any(check.kind == "position" for check in request.checks)


class TensorFastPath(FastPath):
    """The table of one method of one activation. It records a class of calls when it has seen two of them."""

    def __init__(self, frontend: Frontend, bound_values: tuple[Any, ...], *, is_single: bool) -> None:
        super().__init__(bound_values, is_single=is_single)
        self._frontend, self._table = frontend, Table(bound_values, is_single=is_single)
        self._seen: BoundedCache[bytes, bool] = BoundedCache(512)  # a signature holds ints, which may never repeat

    def record(self, call: RecordedCall) -> None:
        outs = [] if call.out is None else [call.out]
        has_array_to_convert = any(hasattr(x, "__len__") and not isinstance(x, Tensor) for x in (*call.operands, *outs))
        if has_array_to_convert or not can_run_directly(tensors_in(call.values)):
            return
        if (signature := self._table.signature(call.args, call.options)) is None:
            return
        if self._seen.get(signature):
            self._record(call, outs)
        else:
            self._seen.put(signature, True)

    def _record(self, recorded: RecordedCall, outs: list[Tensor]) -> None:
        request = recorded.request
        operands = self._frontend.prepare(request, recorded.operands)
        data = tensors_in(x for x, role in zip(operands, request.roles, strict=True) if role == "data")
        if not any(x.dtype in FLOATS for x in data):  # the result then has the default dtype, which may change
            return
        if not can_run_directly(operands) or not all(map(has_no_gaps, outs)) or overlaps_an_operand(outs, operands):
            return
        call = self._frontend.analyse(request, operands)
        task = _task_with_out(call, operands, *outs) if outs else _task_with_new_outputs(call, operands)
        task = task._replace(
            checks=tuple([check.shifted(request.seeds) for check in call.checks]),
            needs_exact_length=_depends_on_exact_length(request),
            align=call.aligned if call.restored else None,
            squeezed=call.squeezed,
        )
        positions = Positions(recorded.operand_positions, [recorded.out_position] if outs else [])  # type: ignore[list-item]
        self._table.record_call(task, recorded.args, recorded.options, operands, positions)
        self.replay = self._table.replay
