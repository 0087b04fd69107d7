"""The operator `nonlin::evaluate`, beneath autograd. It takes tensors, and a program and a call as text.

Stored graphs name it and hold those texts, so its schema never changes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from nonlin.frontends.pytorch.compile.encoding import decode_call, parse_call
from nonlin.frontends.pytorch.fast_path.table import run_kernel
from nonlin.frontends.pytorch.operands import TensorOrFloat, require_memory, shape_of
from nonlin.frontends.pytorch.outputs import OutputLayout
from nonlin.frontends.pytorch.saved_values import with_saved_values
from nonlin.graph.program import Program
from nonlin.graph.storage import decode_program
from nonlin.runtime.call import OutputSpec

LIBRARY: Any = torch.library.Library("nonlin", "DEF")  # type: ignore[no-untyped-call]
LIBRARY.define(
    "evaluate(Tensor[] tensors, str program, str call) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
OPERATOR = torch.ops.nonlin.evaluate.default


@lru_cache(maxsize=1024)
def _program_and_spec(text: str, call: str) -> tuple[Program, OutputSpec]:
    program, (spec, _, saves_for) = decode_program(text), parse_call(call)
    return with_saved_values(program, spec, saves_for) if saves_for else (program, spec)


def decode_arguments(tensors: Sequence[Any], text: str, call: str) -> tuple[Program, OutputSpec, list[TensorOrFloat]]:
    """What a call of the operator computes, saved values included."""
    program, spec = _program_and_spec(text, call)
    has_no_numbers = len(tensors) == len(program.inputs)
    return program, spec, list(tensors) if has_no_numbers else decode_call(call, tensors).operands


def _as_number_if_scalar(x: TensorOrFloat) -> TensorOrFloat:
    """A compiler passes a Python number that varies as a float64 tensor. As a number, it keeps all its digits."""
    if isinstance(x, float) or x.dtype is not torch.float64 or x.ndim or not x.is_cpu:
        return x
    require_memory([x])
    return x.item()


def evaluate(tensors: list[Tensor], text: str, call: str) -> list[Tensor]:
    """The operator's kernel, for every device."""
    program, spec, operands = decode_arguments(tensors, text, call)
    if len(tensors) > 1:
        operands = list(map(_as_number_if_scalar, operands))
    return list(run_kernel(program, spec, operands))


def _evaluate_fake(tensors: list[Tensor], text: str, call: str) -> list[Tensor]:
    program, spec, operands = decode_arguments(tensors, text, call)
    return OutputLayout(program, spec, operands).allocate(operands)


def batch_first(operands: Sequence[Any], batch_axes: Sequence[int | None]) -> list[Any]:
    """Move each batch axis in front of every axis that any operand has. Broadcasting then does the rest."""
    pairs = list(zip(operands, batch_axes, strict=True))
    rank = max(len(shape_of(x)) + 1 if axis is None else x.ndim for x, axis in pairs)  # with the batch axis
    return [x if axis is None else x.movedim(axis, 0)[:, *[None] * (rank - x.ndim)] for x, axis in pairs]


def _evaluate_batched(info: Any, batch_axes: Any, tensors: list[Tensor], text: str, call: str) -> tuple[Any, ...]:
    outputs = OPERATOR(batch_first(tensors, batch_axes[0]), text, call)
    return outputs, [0] * len(outputs)


LIBRARY.impl("evaluate", evaluate, "CompositeExplicitAutograd")
torch.library.register_fake(OPERATOR, _evaluate_fake, lib=LIBRARY)
torch.library.register_vmap(OPERATOR, _evaluate_batched, lib=LIBRARY)
