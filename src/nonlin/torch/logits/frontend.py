"""The front end for calls that take `Logits`. It checks the call, and picks one of three routes.

| route | when |
|---|---|
| the whole product, then an ordinary call | chunks would save nothing, or a stored graph must take any number of rows |
| one loop over chunks, with its own autograd node | plain tensors, in eager mode or under torch.compile |
| an ordinary call for each chunk | transforms, exports, tensor subclasses and other devices |
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from nonlin.frontends.base import Array
from nonlin.frontends.lazy import LazyArray
from nonlin.frontends.pytorch import internals
from nonlin.frontends.pytorch.frontend import TorchFrontend, without_symbolic_numbers
from nonlin.frontends.pytorch.operands import device_of, shape_of, tensors_in
from nonlin.frontends.pytorch.state import (
    PLAIN_TENSOR_TYPES,
    is_eager,
    is_jit_tracing,
    is_recording_to_store,
    require_memory_if_eager,
)
from nonlin.graph.program import Program
from nonlin.runtime.call import Call, OutputSpec, Request, common_shape
from nonlin.torch.logits.autograd import run_differentiably, run_with_autograd
from nonlin.torch.logits.operands import RowOperand, as_matrix, is_worth_chunking, row_operand


def _is_logits(x: Array) -> bool:
    return isinstance(x, LazyArray)


def _logits_in(operands: Sequence[Array]) -> list[Any]:
    return [x for x in operands if _is_logits(x)]


def _inputs_for_logits(operands: Sequence[Array]) -> list[Array]:
    """Replace each `Logits` by its layer's input, which has the same dtype, device and number of axes."""
    return [x.x if _is_logits(x) else x for x in operands]


def _check_shapes(name: str, logits: Sequence[Any]) -> None:
    first, *others = [tuple(x.shape) for x in logits]
    for shape in others:
        if shape[-1] != first[-1]:
            raise ValueError(
                f"{name} was given Logits of {first[-1]} and of {shape[-1]} classes, but they must share a vocabulary. "
                f"If one is only padded, slice its weight: weight[:{min(first[-1], shape[-1])}]"
            )
        if any(a != b and a != 1 and b != 1 for a, b in zip(first[::-1], shape[::-1], strict=False)):
            raise ValueError(
                f"{name} was given Logits of shapes {first} and {shape}, which do not broadcast. Give them the same "
                "tokens, by slicing their inputs or the Logits, as in logits[:, :-1]"
            )


def _refuse_entries(name: str) -> NoReturn:
    raise TypeError(
        f"{name} gives a result for each entry, which would be as large as the logits, so it cannot take Logits. "
        "Reduce each row inside one formula, as with sum(-1), argmax(-1) or gather, or pass logits.to_tensor()"
    )


def _can_loop(tensors: Sequence[Tensor]) -> bool:
    """Whether the loop over chunks may take these tensors, directly or as an operator."""
    if internals.is_transformed() or is_recording_to_store() or not all(x.is_cpu or x.is_cuda for x in tensors):
        return False
    subclasses = [x for x in tensors if type(x) not in PLAIN_TENSOR_TYPES]
    if not subclasses:
        return not any(map(internals.is_legacy_batched, tensors))
    # A compiler's own tensors come with a mode. Unlike DTensor and its kin, they wrap no tensors that it traces.
    is_compiling = torch.compiler.is_compiling() or internals.has_dispatch_mode()
    return is_compiling and not any(hasattr(x, "__tensor_flatten__") for x in subclasses)


class LogitsFrontend(TorchFrontend):
    def fast_path(self, bound_values: tuple[Any, ...], **options: Any) -> Any:
        return None  # the matrix products take far longer than the plain path

    def as_array(self, x: Array) -> Any:
        return x if _is_logits(x) else super().as_array(x)

    def prepare(self, request: Request, values: Sequence[Array]) -> list[Array]:
        if not all(request.derived(request.program).per_row):
            _refuse_entries(request.program.name + ("" if request.mode == "value" else f".{request.mode}"))
        _check_shapes(request.program.name, _logits_in(values))
        operands = super().prepare(request, _inputs_for_logits(values))
        return [value if _is_logits(value) else x for value, x in zip(values, operands, strict=True)]

    def common_dtype(self, data: Sequence[Array]) -> str:
        return super().common_dtype(_inputs_for_logits(data))

    def split(self, x: Array, layout: Any) -> NoReturn:
        _refuse_entries("a gated activation")

    def write(self, call: Call, operands: Sequence[Array], out: Array) -> None:
        raise TypeError(f"{call.program.name} takes no out= with Logits: use the result that it returns")

    def run(self, program: Program, spec: OutputSpec, operands: Sequence[Array]) -> Sequence[Tensor]:
        if spec.axes != (-1,) or spec.sums:
            raise ValueError(
                f"{program.name} must work along the last axis of Logits, and along no other: leave axis out, and "
                "reduce its results afterwards"
            )
        logits = _logits_in(operands)
        tensors = tensors_in([*operands, *[t for x in logits for t in (x.x, x.weight, x.bias)]])
        device = device_of(tensors)
        require_memory_if_eager(tensors)
        can_loop = _can_loop(tensors)
        if is_jit_tracing() or (is_eager() and can_loop and not any(is_worth_chunking(x.x, x.weight) for x in logits)):
            return self._run_whole(program, spec, operands)
        *leading, classes = common_shape(program, [tuple(x.shape) if _is_logits(x) else shape_of(x) for x in operands])
        if logits[0].shape[-1] != classes or not (can_loop or all(type(size) is int for size in leading)):
            return self._run_whole(program, spec, operands)
        flat = [
            RowOperand(as_matrix(x.x, leading), x.weight, x.bias) if _is_logits(x) else row_operand(x, leading, device)
            for x in without_symbolic_numbers(operands)
        ]
        if can_loop:
            results = run_with_autograd(program, spec, flat, is_summed=all(x.is_summed for x in logits))
        else:
            results = run_differentiably(program, spec, flat)
        return [y.view(*leading, 1) for y in results]

    def _run_whole(self, program: Program, spec: OutputSpec, operands: Sequence[Any]) -> Sequence[Tensor]:
        return super().run(program, spec, [x.to_tensor() if _is_logits(x) else x for x in operands])


FRONTEND = LogitsFrontend()
