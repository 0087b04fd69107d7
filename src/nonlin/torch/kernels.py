"""Values and gradients that share their work. No public call gives both, so these go beneath the public calls."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.api.base import Activation
from nonlin.frontends.pytorch.autograd import apply
from nonlin.frontends.pytorch.fast_path.table import run_kernel
from nonlin.frontends.pytorch.operands import NAMES, shape_of
from nonlin.frontends.pytorch.saved_values import with_saved_values
from nonlin.frontends.pytorch.state import can_run_directly
from nonlin.graph.ops import frozen
from nonlin.graph.program import Program
from nonlin.graph.saving import saving
from nonlin.runtime.call import OutputSpec, common_shape


def _apply(program: Program, spec: OutputSpec, operands: Sequence[Any], spent: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run a program. Its outputs are written to the `spent` tensors, unless autograd or a mode could notice."""
    if not spent or torch.is_grad_enabled() or not can_run_directly(operands):
        return apply(program, spec, operands)
    return run_kernel(program, spec, operands, spent)


def gradients_and_value(
    activation: Activation, dy: Tensor, gate: Tensor, up: Tensor, *, are_spent: bool = False
) -> Sequence[Tensor]:
    """Return both gradients and the value from one kernel, since the gradients share most of their work with it."""
    request, (_, _, *numbers) = activation.resolve((gate, up), {})
    program, dtype = request.program, NAMES[gate.dtype]

    def build() -> Program:
        backward = program.vjp((0, 1))
        return Program(backward.name, backward.inputs, backward.outputs + program.outputs, short=backward.short)

    both, spec = program.cached("gradients and value", build), OutputSpec((), (dtype,) * 3, dtype)
    return _apply(both, spec, (dy, gate, up, *map(float, numbers)), (gate, up, dy) if are_spent else ())


def _differentiating_only(program: Program, used: tuple[bool, ...]) -> Program:
    """Return the same program, but with no gradient through the outputs that are not used."""

    def build() -> Program:
        outputs = [y if is_used else frozen(y) for y, is_used in zip(program.outputs, used, strict=True)]
        return program.rewritten(program.inputs, outputs)

    return program if all(used) else program.cached(("differentiating only", used), build)


def results_and_gradients(
    program: Program,
    spec: OutputSpec,
    operands: Sequence[Any],
    cotangents: Sequence[Tensor | None],
    gradients: Mapping[int, Tensor],
) -> Sequence[Tensor]:
    """Return the results of a row formula, and fill `gradients`, which are keyed by the position of their operand.

    A gradient may be its operand itself. The backward kernel reuses the sums that the forward one took over each row.
    """
    program, by = _differentiating_only(program, tuple([dy is not None for dy in cotangents])), tuple(gradients)
    outputs = apply(*with_saved_values(program, spec, by), operands)
    results, saved = outputs[: len(cotangents)], outputs[len(cotangents) :]
    backward = saving(program, by, spec.precision(program)).backward
    shape = common_shape(program, list(map(shape_of, operands)))
    shapes, dtypes = [shape_of(y) for y in gradients.values()], [NAMES[y.dtype] for y in gradients.values()]
    targets = [y[(None,) * (len(shape) - y.ndim)] if y.ndim < len(shape) else y for y in gradients.values()]
    arguments = *[0.0 if dy is None else dy for dy in cotangents], *operands, *saved
    found = _apply(backward, spec.of_gradients(backward, shapes, shape, dtypes), arguments, targets)
    for target, gradient in zip(targets, found, strict=True):
        if gradient is not target:
            target.copy_(gradient)
    return results
