"""A program as plain torch operations, for devices that have no kernel of ours."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.frontends.pytorch.operands import Operand
from nonlin.graph.node import COMPARISONS, Node
from nonlin.graph.primitive import Machine, Precision
from nonlin.graph.program import Program
from nonlin.targets.interpreter import interpret

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "neg", "abs", "sqrt", "copysign", "round")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": torch.where,
    "fma": lambda a, b, c: a * b + c,
    "min": lambda a, b: torch.where(b < a, b, a),
    "max": lambda a, b: torch.where(b > a, b, a),
}
_BIT_STEPS = {"<<": operator.lshift, "&": operator.and_, "|": operator.or_, "+": operator.add}


def _edit_bits(x: Tensor, steps: Sequence[tuple[str, int]]) -> Tensor:
    """torch has only signed integers, so constants wrap around, and a right shift needs a mask."""
    width = 8 * x.itemsize
    pattern, half = x.view(torch.int64 if width == 64 else torch.int32), 1 << (width - 1)
    for step, amount in steps:
        if step == ">>":
            pattern = (pattern >> amount) & ((1 << (width - amount)) - 1)
        else:
            pattern = _BIT_STEPS[step](pattern, (amount + half) % (2 * half) - half)
    return pattern.view(x.dtype)


def run(
    program: Program,
    precision: Precision,
    inputs: Sequence[Operand],
    outputs: Sequence[Tensor],
    axes: tuple[int, ...],
) -> None:
    """Fill `outputs`, which are not empty."""
    device, working = outputs[0].device, torch.float64 if precision.width == 64 else torch.float32

    def constant(value: float) -> Tensor:
        return torch.full((), precision.round(value), dtype=working, device=device)

    values = [
        x.to(device, torch.bool if role == "mask" else working) if isinstance(x, Tensor) else constant(x)
        for x, role in zip(inputs, program.roles, strict=True)
    ]

    def apply(node: Node, *arguments: Tensor) -> Any:
        match node.op:
            case "const":
                return constant(node.attr)
            case "truth":
                return torch.full((), node.attr, device=device)
            case "bits":
                return _edit_bits(arguments[0], node.attr)
            case "row_sum" | "row_max":
                whole = torch.broadcast_tensors(arguments[0], *values)[0]  # type: ignore[no-untyped-call]
                return (whole.sum if node.op == "row_sum" else whole.amax)(axes, keepdim=True) if axes else whole
        return _OPERATIONS[node.op](*arguments)

    machine = Machine(precision, fused=False, reorders=True)  # a lazy device hands these operations to a compiler
    for output, result in zip(outputs, interpret(program, machine, values, apply), strict=True):
        output.copy_(result)
