"""The loop over chunks as one operator. A compiler would unroll the loop, and be free to hold all chunks at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.frontends.pytorch.compile.encoding import encode_call, parse_call
from nonlin.graph.program import Program
from nonlin.graph.storage import decode_program, encode_program
from nonlin.runtime.call import OutputSpec
from nonlin.torch.logits.chunks import allocate, run_in_chunks
from nonlin.torch.logits.operands import RowOperand, flattened, grouped


def _decoded(fields: Sequence[Any], call: str) -> tuple[OutputSpec, list[RowOperand]]:
    decoded = parse_call(call)
    pairs = zip(grouped(fields), decoded.operands, strict=True)
    return decoded.spec, [operand if number is None else RowOperand(number) for operand, number in pairs]


def _kernel(fields: list[Any], cotangents: list[Any], wanted: list[bool], program: str, call: str) -> list[Tensor]:
    results, gradients = run_in_chunks(decode_program(program), *_decoded(fields, call), cotangents, grouped(wanted))
    return results + [gradient for gradient in gradients if gradient is not None]


def _fake_kernel(fields: list[Any], cotangents: list[Any], wanted: list[bool], program: str, call: str) -> list[Tensor]:
    results, gradients = allocate(*_decoded(fields, call), grouped(wanted))
    return results + [gradient for gradient in flattened(gradients) if gradient is not None]


_LIBRARY: Any = torch.library.Library("nonlin", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(
    "evaluate_in_chunks(Tensor?[] fields, Tensor?[] cotangents, bool[] wanted, str program, str call) -> Tensor[]"
)
_LIBRARY.impl("evaluate_in_chunks", _kernel, "CompositeExplicitAutograd")
_OPERATOR = torch.ops.nonlin.evaluate_in_chunks.default
torch.library.register_fake(_OPERATOR, _fake_kernel, lib=_LIBRARY)


def run_as_operator(
    program: Program,
    spec: OutputSpec,
    operands: Sequence[RowOperand],
    cotangents: Sequence[Tensor | None],
    wanted: Sequence[RowOperand],
) -> tuple[list[Tensor], list[Tensor | None]]:
    """Do what `run_in_chunks` does, through the operator."""
    tensors, flags = [x if isinstance(x, Tensor) else None for x in flattened(operands)], flattened(wanted)
    call = encode_call(spec, [operand.values for operand in operands])
    outputs = _OPERATOR(tensors, list(cotangents), flags, encode_program(program), call)
    results, gradients = outputs[: len(spec.dtypes)], iter(outputs[len(spec.dtypes) :])
    return results, [next(gradients) if is_wanted else None for is_wanted in flags]
