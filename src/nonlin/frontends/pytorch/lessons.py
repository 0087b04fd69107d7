"""The task that a user's call on ordinary tensors comes to, for the shortcuts to learn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from nonlin.cache import BoundedCache
from nonlin.frontends.base import Frontend
from nonlin.frontends.fast_path import FastPath, RecordedCall
from nonlin.frontends.pytorch import in_place
from nonlin.frontends.pytorch.autograd import requiring_grad, task_for
from nonlin.frontends.pytorch.operands import DTYPES, FLOATS, Operand, restored, shares_storage, tensors_in
from nonlin.frontends.pytorch.pullback import Pullback
from nonlin.frontends.pytorch.routes import is_ordinary
from nonlin.frontends.pytorch.shortcuts import Shortcuts, Task, is_packed
from nonlin.runtime.call import Call, Request

_KEPT = 512


def _bump(context: Any, outputs: tuple[Tensor, ...], *operands: Operand) -> tuple[Tensor, ...]:
    increment_version(outputs)
    return outputs


def _write(known: tuple[Call, Any], outputs: tuple[Tensor, ...], *operands: Operand) -> tuple[Tensor, ...]:
    call, pullback = known
    in_place.write(call.program, call.spec, call.aligned(operands), restored(outputs[0], call.squeezed[0]), pullback)
    return outputs


def task_of(frontend: Frontend, request: Request, operands: Sequence[Operand], out: Any) -> Task | None:
    """None if the class of the operands does not settle what to do."""
    if out is not None and not isinstance(out, Tensor):
        return None
    data = tensors_in([x for x, role in zip(operands, request.roles, strict=True) if role == "data"])
    # Without floats the default dtype counts, and that may change.
    if not any(x.dtype in FLOATS for x in data) or not is_ordinary(operands if out is None else (*operands, out)):
        return None
    tensors = tensors_in(operands)
    if out is not None and (not is_packed(out) or any(x is not out and shares_storage(x, out) for x in tensors)):
        return None
    call = frontend.analyse(request, operands)
    align = call.aligned if call.restored else None
    if out is None:
        task = task_for(call.program, call.spec, call.aligned(operands))
        if record := task.finish:
            task.context.squeezed = call.squeezed if any(call.squeezed) else ()
            task = task._replace(finish=lambda *given: record(*given[:2], *align(given[2:]))) if align else task
    else:
        in_place.check_out(out, call.result_shape(0), DTYPES[call.spec.dtypes[0]], operands)
        if requiring_grad([*tensors, out]) or (out.is_inference() and not torch.is_inference_mode_enabled()):
            by = requiring_grad(operands)
            pullback = Pullback(call.program, call.spec, call.aligned(operands), by) if by else None
            task = Task(call.program, call.spec, _write, (call, pullback), is_left_to_finish=True)
        else:
            task = Task(call.program, call.spec, _bump)
    return task._replace(squeezed=call.squeezed, align=align, checked=request)


class TensorFastPath(FastPath):
    """A call is recorded when its signature comes for the second time."""

    def __init__(self, frontend: Frontend, bound_values: tuple[Any, ...], *, is_single: bool) -> None:
        super().__init__(bound_values, is_single=is_single)
        self._frontend, self._shortcuts = frontend, Shortcuts(bound_values, is_single=is_single)
        self._seen: BoundedCache[bytes, bool] = BoundedCache(_KEPT)

    def record(self, call: RecordedCall) -> None:
        shortcuts = self._shortcuts
        if is_ordinary(call.operands) and (signature := shortcuts.signature(call.args, call.options)):
            if not self._seen.get(signature):
                self._seen.put(signature, True)
            elif task := task_of(self._frontend, call.request, call.operands, call.out):
                places = [*call.operand_positions, *([] if call.out_position is None else [call.out_position])]
                shortcuts.learn_call(task, call.args, call.options, call.operands, places)
        self.replay = shortcuts.call
