"""One sweep of the last layer and its loss over the tokens, a chunk at a time. Nothing here knows of autograd."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin.catalogue.losses import cross_entropy
from nonlin.torch.kernels import losses_leaving_gradient

# The least tokens in a chunk, which keep the products at full speed, and the logits that a chunk may have beyond that.
_CHUNKS = {"cuda": (2048, 1 << 28), "cpu": (256, 1 << 20)}
_FEW_LOGITS = 1 << 20  # which are not worth the fixed cost of a sweep
_ALIGNMENT = 64  # cuBLAS needs rows that start on 16 bytes for its fast kernels, and gains a little more from 128
_ROWS_AT_ONCE = 4096  # of a product that must be rounded before it is added
_NEUTRAL = {"scale": 1.0, "softcap": math.inf, "label_smoothing": 0.0, "z_loss": 0.0}


def options_of(numbers: Sequence[Any], weight: Tensor | None, ignore_index: int) -> dict[str, Any]:
    """For the loss, from scale, softcap, label_smoothing and z_loss. What is left out is not compiled into kernels."""
    options = {"weight": weight, "ignore_index": ignore_index}
    for (name, neutral), n in zip(_NEUTRAL.items(), numbers, strict=True):
        if n is not None and (not isinstance(n, (int, float)) or n != neutral):
            options[name] = n
    return options


def chunk_size(matrix: Tensor, is_widened: bool = False) -> int:
    """Where the matrix's gradient is added up in a wider dtype, each chunk costs a pass over that sum.

    A chunk may then be as large as the matrix, which is the memory that rounding the sum takes anyway.
    """
    least, logits = _CHUNKS.get(matrix.device.type, _CHUNKS["cuda"])
    tokens = max(logits // max(len(matrix), 1), matrix.shape[1] if is_widened else 0)
    return max(least, tokens // least * least)


def is_worthwhile(tokens: int, matrix: Tensor, is_widened: bool) -> bool:
    """Whether a sweep holds less than all the logits and their gradient would, or has faster products."""
    held = chunk_size(matrix, is_widened) + (2 * matrix.shape[1] if is_widened else 0)  # as so many tokens' logits
    return tokens * len(matrix) > _FEW_LOGITS and (held < 2 * tokens or _padded_size(matrix) > len(matrix))


def _padded_size(matrix: Tensor) -> int:
    classes = matrix.shape[0]
    return classes + -classes % _ALIGNMENT if matrix.is_cuda and classes % 8 else classes


def _add_product(total: Tensor, a: Tensor, b: Tensor, *, is_first: bool) -> None:
    """total += a @ b, where `total` may have more digits than the others. The first product overwrites it."""
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=int(not is_first))
    elif a.is_cuda:
        torch.addmm(total, a, b, total.dtype, beta=int(not is_first), out=total)
    else:
        for part, rows in zip(total.split(_ROWS_AT_ONCE), a.split(_ROWS_AT_ONCE), strict=True):  # type: ignore[no-untyped-call]
            (part.copy_ if is_first else part.add_)(rows @ b)


def _allocate(x: Tensor, matrix: Tensor, wanted: Sequence[bool], dtype: torch.dtype) -> list[Tensor]:
    """For the losses, and for the gradients by x, matrix and bias. The last two have a row for each padded class."""
    wide, rows = torch.promote_types(dtype, torch.float32), _padded_size(matrix)
    layouts = [(x.shape[:1], wide), (x.shape, dtype), ((rows, x.shape[1]), wide), ((rows,), wide)]
    return [
        x.new_empty(shape if is_wanted else (0,), dtype=own)
        for (shape, own), is_wanted in zip(layouts, [True, *wanted], strict=True)
    ]


def _chunks(labels: Tensor, ignore_index: int, size: int) -> Sequence[Tensor | slice]:
    """On the CPU, where finding them stalls nothing, ignored tokens such as prompts and padding are left out."""
    if labels.is_cpu and not labels.is_floating_point():
        return (labels.long() != ignore_index).nonzero()[:, 0].split(size)  # type: ignore[no-untyped-call, no-any-return]
    return [slice(start, start + size) for start in range(0, len(labels), size)]


def _sweep(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weight: Tensor | None,
    dy: Tensor | None,
    numbers: list[float],
    ignore_index: int,
    wanted: list[bool],
    dtype: torch.dtype,
) -> list[Tensor]:
    classes, padded, options = len(matrix), _padded_size(matrix), options_of(numbers, weight, ignore_index)
    losses, dx, dmatrix, dbias = results = _allocate(x, matrix, wanted, dtype)
    x, matrix, bias = x.to(dtype), matrix.to(dtype), None if bias is None else bias.to(dtype)
    if padded > classes:  # the logits of the added classes are zeros, which then serve as their gradients
        matrix = functional.pad(matrix, (0, 0, 0, padded - classes))
        bias = None if bias is None else functional.pad(bias, (0, padded - classes))
    size = chunk_size(matrix, wanted[1] and dmatrix.dtype != dtype)
    dy = torch.ones_like(losses) if dy is None else dy
    room = x.new_empty(min(size, len(x)), padded)
    for total in (losses, dx, dbias):
        total.zero_()
    for index, chunk in enumerate(_chunks(labels, ignore_index, size)):
        whole = room[: len(rows := x[chunk])]
        if bias is None:
            torch.mm(rows, matrix.t(), out=whole)
        else:
            torch.addmm(bias, rows, matrix.t(), out=whole)
        if any(wanted):
            losses[chunk] = losses_leaving_gradient(dy[chunk], whole[:, :classes], labels[chunk], options)
        else:
            losses[chunk] = cross_entropy(whole[:, :classes], labels[chunk], reduction="none", **options)
        if wanted[0]:
            dx[chunk] = whole @ matrix
        if wanted[1]:
            _add_product(dmatrix, whole.t(), rows, is_first=index == 0)
        if wanted[2]:
            dbias += whole.sum(0, dtype=dbias.dtype)
    return results


def _kernel(x: Tensor, *args: Any) -> list[Tensor]:
    with torch.autocast(x.device.type, enabled=False), torch.no_grad():
        return _sweep(x, *args)


def _fake_kernel(x: Tensor, matrix: Tensor, *args: Any) -> list[Tensor]:
    return _allocate(x, matrix, *args[-2:])


# A compiler would unroll the chunks, and be free to hold them all at once.
_LIBRARY: Any = torch.library.Library("nonlin", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define("linear_cross_entropy" + torch.library.infer_schema(_sweep, mutates_args=()))
_LIBRARY.impl("linear_cross_entropy", _kernel, "CompositeExplicitAutograd")
_OPERATOR = torch.ops.nonlin.linear_cross_entropy.default
torch.library.register_fake(_OPERATOR, _fake_kernel, lib=_LIBRARY)


def sweep(*args: Any) -> list[Tensor]:
    """Each token's loss, and the wanted gradients of their sum, weighted by `dy`. The arguments are `_sweep`'s."""
    return _OPERATOR(*args) if torch.compiler.is_compiling() else _kernel(*args)
