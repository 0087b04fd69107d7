"""The operands of a call on `Logits`, each flattened to a list of rows, and how many rows make a chunk."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from nonlin.torch.state import autocast_dtype

Rows: TypeAlias = slice | Tensor  # some of the rows: a range, or their numbers


class _ChunkLimits(NamedTuple):
    rows: int  # keep the matrix products at full speed
    fewest_rows: int  # cost them a few percent, which several Logits in one call pay to share that memory
    logits: int  # that the chunks of a call may hold, where that gives more rows


_CHUNK_LIMITS = {"cuda": _ChunkLimits(2048, 2048, 1 << 28), "cpu": _ChunkLimits(256, 128, 1 << 20)}
_FEW_LOGITS = 1 << 20  # which are not worth the fixed cost of the loop
_ALIGNMENT = 64  # cuBLAS needs rows that start on 16 bytes for its fast kernels, and gains a little more from 128


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute the layer in the dtype of `x`, whatever autocast says now."""
    if autocast_dtype(x) not in (None, x.dtype):
        with torch.autocast(x.device.type, enabled=False):
            return linear(x, weight, bias)
    if weight.dtype is not x.dtype or (bias is not None and bias.dtype is not x.dtype):
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return functional.linear(x, weight, bias)


class RowOperand(NamedTuple):
    """One operand, in one of four forms:

    | form | `values` | other fields |
    |---|---|---|
    | logits | the layer's input, (rows, width) | `weight`, and perhaps `bias` |
    | a tensor with rows | (rows, classes) or (rows, 1) | |
    | a tensor whose rows repeat | (fewer rows, classes) | `index` gives the row of `values` for each row |
    | shared by all rows | a number, or a tensor with at most one axis | |
    """

    values: Any
    weight: Any = None
    bias: Any = None
    index: Any = None

    @property
    def is_logits(self) -> bool:
        return self.weight is not None

    @property
    def has_own_rows(self) -> bool:
        """Whether each row of the call reads a row of `values` that no other row reads."""
        return isinstance(self.values, Tensor) and self.values.ndim == 2 and self.index is None

    def rows(self, rows: Rows) -> Any:
        """Return what these rows read of `values`."""
        if self.index is not None:
            return self.values[self.index[rows]]
        return self.values[rows] if self.has_own_rows else self.values

    def computed(self, rows: Rows) -> Any:
        """Return the operand for these rows, by differentiable operations."""
        return linear(self.rows(rows), self.weight, self.bias) if self.is_logits else self.rows(rows)


FIELDS = len(RowOperand._fields)


def flattened(operands: Sequence[RowOperand]) -> list[Any]:
    """List the fields of all the operands, since autograd and operators take no nested tensors."""
    return [field for operand in operands for field in operand]


def grouped(fields: Sequence[Any]) -> list[RowOperand]:
    """Undo `flattened`. It also groups gradients or flags, of which there is one for each field."""
    return [RowOperand(*fields[start : start + FIELDS]) for start in range(0, len(fields), FIELDS)]


def as_matrix(x: Tensor, leading: Sequence[int]) -> Tensor:
    return x.expand(*leading, x.shape[-1]).reshape(math.prod(leading), x.shape[-1])


def row_operand(x: Any, leading: Sequence[int], device: torch.device) -> RowOperand:
    """Flatten a tensor or a number, for a call whose rows have the shape `leading`."""
    if isinstance(x, Tensor) and x.requires_grad:
        x = x.to(device)  # a scalar may be on the CPU, but its gradient is computed here
    if not isinstance(x, Tensor) or x.ndim < 2:
        return RowOperand(x)
    own_rows = math.prod(x.shape[:-1])
    if own_rows == 1:
        return RowOperand(x.reshape(-1))
    if own_rows == math.prod(leading) or x.shape[-1] == 1:
        return RowOperand(as_matrix(x, leading))
    # Repeating these rows, as of a mask for each sequence, would take as much memory as the logits.
    index = torch.arange(own_rows, device=x.device).view(x.shape[:-1]).expand(*leading).reshape(-1)
    return RowOperand(x.reshape(own_rows, x.shape[-1]), index=index)


def row_count(operands: Sequence[RowOperand]) -> int:
    return next(operand.values.shape[0] for operand in operands if operand.is_logits)  # type: ignore[no-any-return]


def padded_classes(weight: Tensor) -> int:
    """Return the number of classes that the matrix products are given."""
    classes = weight.shape[0]
    return classes + -classes % _ALIGNMENT if weight.is_cuda and classes % 8 else classes


def chunk_size(weight: Tensor, *, layers: int = 1, widens_gradient: bool = False) -> int:
    """Return the number of rows in a chunk, for a call on so many layers.

    Where the weight's gradient is added up in a wider dtype, each chunk costs a pass over that sum. A chunk may then be
    as large as the weight, which is the memory that rounding the sum takes anyway.
    """
    classes, width = weight.shape
    limits = _CHUNK_LIMITS.get(weight.device.type, _CHUNK_LIMITS["cuda"])
    step = max(limits.rows // layers, limits.fewest_rows)
    rows = max(limits.logits // layers // max(classes, 1), width if widens_gradient else 0)
    return max(step, rows // step * step)


def is_worth_chunking(x: Tensor, weight: Tensor) -> bool:
    """Whether chunks hold less than all the logits and their gradient would, or have faster products."""
    (classes, width), rows = weight.shape, math.prod(x.shape[:-1])
    if rows * classes <= _FEW_LOGITS:
        return False
    widens_gradient = weight.requires_grad and torch.is_grad_enabled() and x.itemsize < 4
    held_rows = chunk_size(weight, widens_gradient=widens_gradient) + (2 * width if widens_gradient else 0)
    return held_rows < 2 * rows or padded_classes(weight) > classes
