"""The quick route of a call on ordinary tensors that is like an earlier one."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch.autograd.graph import increment_version

from nonlin.frontends.pytorch import threads
from nonlin.frontends.pytorch.autograd import record
from nonlin.frontends.pytorch.launch import addresses_of, launch_for, signature
from nonlin.frontends.pytorch.operands import Operand, tensors_in, view_of
from nonlin.frontends.pytorch.routes import is_ordinary
from nonlin.runtime.call import Call, Request, run_checks
from nonlin.runtime.cpu.launcher import launcher
from nonlin.runtime.cpu.planner import plan_checks


class _Route:
    """For operands that lie like these."""

    def __init__(self, request: Request, call: Call, operands: Sequence[Operand]) -> None:
        self.request, self.call, aligned = request, call, call.aligned(operands)
        self.launch = launch_for(call.program, call.form, aligned)
        self.is_plain = not (request.checks or call.restored or any(call.squeezed))
        self._plan = b""
        if any(
            x.is_cpu
            for check in request.checks
            for x in tensors_in([operands[request.seeds + i] for i in check.positions])
        ):
            views = [view_of(x) if not isinstance(x, Tensor) or x.is_cpu else None for x in aligned[request.seeds :]]
            self._plan = plan_checks(request.program, request.checks, views, request.seeds)

    def passes(self, operands: Sequence[Operand]) -> bool:
        if self._plan:
            return launcher()(self._plan, addresses_of(operands), threads.team_size())
        run_checks(self.request.checks, operands[self.request.seeds :], lambda x: None)
        return True


def learn(request: Request, call: Call, operands: Sequence[Operand]) -> None:
    """After a call that succeeded, on operands that needed no converting."""
    if is_ordinary(operands):
        request.recent((_Route, signature(operands)), lambda: _Route(request, call, operands))


def shortcut(request: Request, operands: Sequence[Any], out: Any = None) -> Sequence[Tensor] | None:
    route = request.latest
    if route is None or route.call.restored or not route.launch.fits(operands):
        if not is_ordinary(operands) or (found := request.recall((_Route, signature(operands)))) is None:
            return None
        if found is route and not found.call.restored:
            found.launch.guarded(operands)
        route = request.latest = found
    launch = route.launch
    if not route.is_plain:
        if request.checks and not route.passes(operands):
            return None
        operands = route.call.aligned(operands)
    if out is not None:
        is_tracked, is_frozen = launch.by and is_grad_enabled(), not is_inference_mode_enabled()
        if out is not operands[0] or is_tracked or not launch.suits_in_place or (is_frozen and out.is_inference()):
            return None
        launch.run_into(operands, (out,))
        increment_version(out)
        return (out,)
    outputs = record(launch, *operands) if launch.by and is_grad_enabled() else launch.run(operands)
    if route.is_plain:
        return outputs
    return [reduce(Tensor.squeeze, axes, y) for y, axes in zip(outputs, route.call.squeezed, strict=True)]
