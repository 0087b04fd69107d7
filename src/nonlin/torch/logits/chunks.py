"""The loop over chunks of rows: a matrix product, the formula's kernels, and the products of the gradient.

Nothing here knows of autograd.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin.frontends.pytorch.autograd import apply
from nonlin.frontends.pytorch.operands import DTYPES
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, working_dtype
from nonlin.torch.kernels import results_and_gradients
from nonlin.torch.logits.operands import RowOperand, Rows, chunk_size, flattened, padded_classes, row_count
from nonlin.torch.logits.skipping import without_entries

_ROWS_AT_ONCE = 4096  # of a product that must be rounded before it is added


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _empty_gradients(operand: RowOperand, wanted: RowOperand) -> RowOperand:
    """Allocate the wanted gradients of an operand. Those that are added up over chunks have float32 at least."""
    values, by_values, by_weight, by_bias = operand.values, None, None, None
    if wanted.values:
        dtype = values.dtype if operand.has_own_rows else _at_least_float32(values.dtype)
        by_values = values.new_empty(values.shape, dtype=dtype)
    if wanted.weight:
        shape = padded_classes(operand.weight), values.shape[1]
        by_weight = values.new_empty(shape, dtype=_at_least_float32(values.dtype))
    if wanted.bias:
        by_bias = values.new_empty(padded_classes(operand.weight), dtype=_at_least_float32(values.dtype))
    return RowOperand(by_values, by_weight, by_bias)


def allocate(
    spec: OutputSpec, operands: Sequence[RowOperand], wanted: Sequence[RowOperand]
) -> tuple[list[Tensor], list[RowOperand]]:
    """Allocate the results and the gradients. A weight's and a bias's gradient include any padded classes."""
    x = next(operand.values for operand in operands if operand.is_logits)
    results = [x.new_empty((x.shape[0], 1), dtype=DTYPES[dtype]) for dtype in spec.dtypes]
    return results, list(map(_empty_gradients, operands, wanted))


def _add_product(total: Tensor, a: Tensor, b: Tensor, *, is_first: bool) -> None:
    """Compute total += a @ b, where `total` may have more digits than the others. The first product overwrites it."""
    beta = 0 if is_first else 1
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=beta)
    elif a.is_cuda:
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    else:
        for part, rows in zip(total.split(_ROWS_AT_ONCE), a.split(_ROWS_AT_ONCE), strict=True):  # type: ignore[no-untyped-call]
            (part.copy_ if is_first else part.add_)(rows @ b)


class _TensorChunks:
    """Gives the chunks of a tensor or a number, and gathers its gradient."""

    def __init__(self, operand: RowOperand, gradients: RowOperand) -> None:
        self.operand, self.gradients = operand, gradients
        self.is_differentiated = any(gradient is not None for gradient in gradients)
        for gradient in (gradients.values, gradients.bias):
            if gradient is not None:
                gradient.zero_()

    def read(self, rows: Rows) -> Any:
        return self.operand.rows(rows)

    def gradient_buffer(self, chunk: Tensor) -> Tensor:
        """Return the tensor for the gradient by the chunk that was just read."""
        return chunk.new_empty(chunk.shape, dtype=self.gradients.values.dtype)

    def add_gradient(self, rows: Rows, gradient: Tensor) -> None:
        total = self.gradients.values
        if self.operand.has_own_rows:
            total[rows] = gradient
        elif self.operand.index is None:
            total += gradient
        else:
            total.index_put_((self.operand.index[rows],), gradient, accumulate=True)


class _LogitsChunks(_TensorChunks):
    """Computes each chunk of logits in one buffer. Their gradient overwrites them, and then goes through the layer."""

    def __init__(self, operand: RowOperand, gradients: RowOperand, size: int) -> None:
        super().__init__(operand, gradients)
        x, self.classes, padded = operand.values, operand.weight.shape[0], padded_classes(operand.weight)
        self.weight, self.bias = operand.weight.to(x.dtype), None if operand.bias is None else operand.bias.to(x.dtype)
        if padding := padded - self.classes:  # the logits of the added classes are zeros, and serve as their gradients
            self.weight = functional.pad(self.weight, (0, 0, 0, padding))
            self.bias = None if self.bias is None else functional.pad(self.bias, (0, padding))
        self.buffer, self.is_first = x.new_empty(size, padded), True

    def read(self, rows: Rows) -> Tensor:
        self.x = self.operand.rows(rows)
        logits: Tensor = self.buffer[: len(self.x)]
        if self.bias is None:
            torch.mm(self.x, self.weight.t(), out=logits)
        else:
            torch.addmm(self.bias, self.x, self.weight.t(), out=logits)
        return logits[:, : self.classes]

    def gradient_buffer(self, chunk: Tensor) -> Tensor:
        return chunk

    def add_gradient(self, rows: Rows, gradient: Tensor) -> None:
        padded, (by_x, by_weight, by_bias, _) = self.buffer[: len(gradient)], self.gradients
        if by_x is not None:
            by_x[rows] = padded @ self.weight
        if by_weight is not None:
            _add_product(by_weight, padded.t(), self.x, is_first=self.is_first)
        if by_bias is not None:
            by_bias += padded.sum(0, dtype=by_bias.dtype)
        self.is_first = False


def _rows_to_compute(
    program: Program, spec: OutputSpec, operands: Sequence[RowOperand], results: Sequence[Tensor]
) -> Tensor | None:
    """Fill in the results that need no logits, and return the numbers of the other rows, or None for all of them."""
    short = without_entries(program)
    given = [operand for operand, node in zip(operands, program.inputs, strict=True) if not node.per_element]
    if short is None or not any(operand.has_own_rows for operand in given):
        return None
    short_spec = OutputSpec((), (working_dtype(spec.widest), *spec.dtypes), spec.widest)
    is_needed, *known = apply(short, short_spec, [operand.values for operand in given])
    for result, values in zip(results, known, strict=True):
        result.copy_(values)
    needed = is_needed[:, 0].nonzero()[:, 0]
    return None if len(needed) == len(is_needed) else needed


def _may_skip_rows(operands: Sequence[RowOperand], wanted: Sequence[RowOperand]) -> bool:
    """Counting the rows would stall a device. And a skipped row may still have a gradient by another operand."""
    return all(x.values.is_cpu if x.is_logits else not flags.values for x, flags in zip(operands, wanted, strict=True))


def _rows_in_a_chunk(operands: Sequence[RowOperand], wanted: Sequence[RowOperand]) -> int:
    layers = [(x, flags) for x, flags in zip(operands, wanted, strict=True) if x.is_logits]
    return max(
        chunk_size(x.weight, layers=len(layers), widens_gradient=flags.weight and x.values.itemsize < 4)
        for x, flags in layers
    )


def run_in_chunks(
    program: Program,
    spec: OutputSpec,
    operands: Sequence[RowOperand],
    cotangents: Sequence[Tensor | None],
    wanted: Sequence[RowOperand],
) -> tuple[list[Tensor], list[Tensor | None]]:
    """Return the results, each of shape (rows, 1), and a gradient or None for each field of each operand.

    `wanted` has a flag for each of those fields. `cotangents` has an entry for each result, which is None if unused.
    """
    results, gradients = allocate(spec, operands, wanted)
    with torch.autocast(results[0].device.type, enabled=False), torch.no_grad():
        needed = _rows_to_compute(program, spec, operands, results) if _may_skip_rows(operands, wanted) else None
        count, size = row_count(operands) if needed is None else len(needed), _rows_in_a_chunk(operands, wanted)
        sources = [
            _LogitsChunks(operand, own, min(size, count)) if operand.is_logits else _TensorChunks(operand, own)
            for operand, own in zip(operands, gradients, strict=True)
        ]
        for start in range(0, count, size):
            rows: Rows = slice(start, start + size) if needed is None else needed[start : start + size]
            for result, values in zip(results, _run_chunk(program, spec, sources, cotangents, rows), strict=True):
                result[rows] = values
        if not count:  # so no first product has overwritten these
            for by_weight in (own.weight for own in gradients if own.weight is not None):
                by_weight.zero_()
    return results, flattened(gradients)


def _run_chunk(
    program: Program, spec: OutputSpec, sources: Sequence[_TensorChunks], cotangents: Sequence[Any], rows: Rows
) -> Sequence[Tensor]:
    chunks = [source.read(rows) for source in sources]
    buffers = {i: source.gradient_buffer(chunks[i]) for i, source in enumerate(sources) if source.is_differentiated}
    if not buffers:
        return apply(program, spec, chunks)
    results = results_and_gradients(
        program, spec, chunks, [dy if dy is None else dy[rows] for dy in cotangents], buffers
    )
    for index, gradient in buffers.items():
        sources[index].add_gradient(rows, gradient)
    return results
