"""Values and gradients that share their work. No public call gives both, so these go beneath the public calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.api.base import Activation
from nonlin.catalogue.losses import cross_entropy
from nonlin.frontends.pytorch import FRONTEND
from nonlin.frontends.pytorch.autograd import apply
from nonlin.frontends.pytorch.backward import BackwardPlan
from nonlin.frontends.pytorch.fast_path.table import run_kernel
from nonlin.frontends.pytorch.operands import NAMES
from nonlin.frontends.pytorch.state import can_run_directly
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.checks import run_checks


def _apply(program: Program, spec: OutputSpec, operands: Sequence[Any], spent: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs take the memory of the `spent` operands, where nothing could notice."""
    if not spent or torch.is_grad_enabled() or not can_run_directly(operands):
        return apply(program, spec, operands)
    return run_kernel(program, spec, operands, spent)


def gradients_and_value(
    activation: Activation, dy: Tensor, gate: Tensor, up: Tensor, *, are_spent: bool = False
) -> Sequence[Tensor]:
    """In one kernel: the backward pass reads gate and up anyway, and has most of the value on hand."""
    request, (_, _, *numbers) = activation.resolve((gate, up), {})
    program, dtype = request.program, NAMES[gate.dtype]

    def build() -> Program:
        backward = program.vjp((0, 1))
        return Program(backward.name, backward.inputs, backward.outputs + program.outputs, short=backward.short)

    both, spec = program.cached("gradients and value", build), OutputSpec((), (dtype,) * 3, dtype)
    return _apply(both, spec, (dy, gate, up, *map(float, numbers)), (gate, up, dy) if are_spent else ())


def losses_leaving_gradient(dy: Tensor, logits: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
    """The loss of each row of a matrix, which is then overwritten with its gradient. Each row is summed only once."""
    loss = cross_entropy.analyse((logits, labels), options)
    request, values = loss.formula.resolve(loss.args, loss.options)
    operands = FRONTEND.prepare(request, values)
    call = FRONTEND.analyse(request, operands)
    run_checks(request.checks, values, FRONTEND.readable)
    aligned = call.aligned(operands)
    plan = BackwardPlan(call.program, call.spec, aligned, (0,), may_save=True)
    losses, *saved = apply(*plan.forward, aligned)
    backward = plan.kernel_for((0,))
    (gradient,) = _apply(backward.final, backward.spec, (dy[:, None], *aligned, *saved), [logits])
    if gradient is not logits:
        logits.copy_(gradient)
    return losses[:, 0]
