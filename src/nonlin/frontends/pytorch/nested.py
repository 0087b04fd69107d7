"""Calls on nested tensors: one call on all the values where that is right, and else one for each entry."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nonlin.frontends.pytorch.internals import known_length_range
from nonlin.frontends.pytorch.operands import tensors_in
from nonlin.runtime.call import Request, row_axes

Evaluate: TypeAlias = Callable[[Request, list[Any]], Sequence[Tensor]]


def _ragged_axis(x: Tensor) -> int:
    """The axis on which a jagged tensor's entries differ. For the other layout it is 0: they may differ on any."""
    if x.layout != torch.jagged:
        return 0
    sizes: Sequence[Any] = x.shape
    return next(axis for axis, size in enumerate(sizes) if isinstance(size, torch.SymInt) and size.node.is_nested_int())


def _check_operands(request: Request, operands: Sequence[Any], first: Tensor, ragged: int) -> None:
    name, rank = request.program.name, first.dim()
    for x in tensors_in(operands):
        if x.is_nested:
            if x.layout != first.layout or x.dim() != rank or (ragged and x.shape[ragged] != first.shape[ragged]):
                raise ValueError(f"{name}: nested tensors must have the same structure")
        elif x.ndim >= rank - ragged:
            raise ValueError(f"{name}: a dense tensor beside a nested one may have only the axes after the ragged one")
    differentiated = [operands[request.seeds + position] for position in request.by]
    if request.mode == "vjp" and not all(getattr(x, "is_nested", False) for x in differentiated):
        raise TypeError(f"{name}.vjp takes nested tensors only for gradients by those: use autograd for the others")


def map_nested(evaluate: Evaluate, request: Request, operands: Sequence[Any]) -> list[Tensor]:
    """A call on nested tensors of one structure, and on what broadcasts against each of their entries."""
    nested = [x for x in tensors_in(operands) if x.is_nested]
    first: Any = nested[0]
    is_jagged, rank, ragged = first.layout == torch.jagged, first.dim(), _ragged_axis(first)
    _check_operands(request, operands, first, ragged)
    axes = row_axes(request.axis, rank) if request.program.spans_rows else ()
    if 0 in axes:
        raise ValueError(
            f"{request.program.name}: a row cannot run across the entries of a nested tensor, which are its axis 0"
        )
    if axes:
        request = request.changed(axis=tuple([axis - rank for axis in axes]))

    def evaluate_on(dense: Sequence[Tensor]) -> Sequence[Tensor]:
        replacements = dict(zip(map(id, nested), dense, strict=True))
        return evaluate(request, [replacements.get(id(x), x) for x in operands])

    def jagged(values: Tensor, offsets: Tensor, lengths: Tensor | None) -> Tensor:
        return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, ragged, *known_length_range(first))

    if is_jagged and all(axis > ragged for axis in axes):
        return [jagged(y, first.offsets(), first.lengths()) for y in evaluate_on([x.values() for x in nested])]

    by_entry = [evaluate_on(entries) for entries in zip(*(x.unbind() for x in nested), strict=True)]
    results = []
    for index, is_per_row in enumerate(request.derived(request.program).per_row):
        entries = [outputs[index] for outputs in by_entry]
        if not is_jagged:
            results.append(torch.nested.as_nested_tensor(entries))
        elif is_per_row and ragged in axes:  # every entry gives one shape
            results.append(torch.stack(entries))
        else:
            lengths = first.lengths()  # if there are any, the values had holes, and these have none
            offsets = first.offsets() if lengths is None else torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
            results.append(jagged(torch.cat(entries, ragged - 1), offsets, None))
    return results
