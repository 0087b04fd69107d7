"""Tensors that are made of other tensors: sharded ones, and nested ones. Each part is computed where it lies."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nonlin.frontends.pytorch.autograd import apply
from nonlin.frontends.pytorch.internals import known_length_range
from nonlin.frontends.pytorch.operands import TensorOrFloat, tensors_in
from nonlin.frontends.pytorch.outputs import OutputLayout
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, Request, row_axes


def is_distributed(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def apply_distributed(program: Program, spec: OutputSpec, operands: Sequence[Any]) -> Sequence[Tensor]:
    """Shards stay as they are. Only partial sums, rows that are cut, and operands that disagree are redistributed."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    results, spread = OutputLayout(program, spec, operands), list(filter(is_distributed, operands))
    rank, mesh = len(results.shape), spread[0].device_mesh
    if any(x.device_mesh != mesh for x in spread):
        raise ValueError(f"{program.name}: the DTensors lie on different device meshes")

    def cut_axis(mesh_axis: int) -> int | None:
        for x in spread:
            is_cut = type(placement := x.placements[mesh_axis]) is Shard and x.shape[placement.dim] != 1
            if is_cut and placement.dim - x.ndim not in spec.axes:
                return int(placement.dim + rank - x.ndim)
        return None

    cuts = [cut_axis(mesh_axis) for mesh_axis in range(mesh.ndim)]

    def local(x: Any) -> TensorOrFloat:
        if not isinstance(x, Tensor):
            return float(x)
        if not isinstance(x, DTensor):
            if x.ndim:
                raise TypeError(f"{program.name} got a DTensor and a plain tensor: distribute both")
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        own = [None if cut is None else cut - rank + x.ndim for cut in cuts]
        places = [Replicate() if axis is None or axis < 0 or x.shape[axis] == 1 else Shard(axis) for axis in own]
        # Each rank sees only its share of the gradient by an operand that is broadcast across the cut.
        sums = [Partial() if cut is not None and p.is_replicate() else p for cut, p in zip(cuts, places, strict=True)]
        return x.redistribute(mesh, places).to_local(grad_placements=sums)  # type: ignore[no-any-return]

    def assembled(y: Tensor, shape: tuple[int, ...], summed: tuple[int, ...]) -> Tensor:
        places = [Replicate() if cut is None else Partial() if cut - rank in summed else Shard(cut) for cut in cuts]
        whole = torch.empty(shape, device="meta")
        return DTensor.from_local(y.contiguous(), mesh, places, shape=whole.shape, stride=whole.stride())

    outputs = apply(program, spec, list(map(local, operands)))
    return list(map(assembled, outputs, results.shapes, spec.sums or [()] * len(outputs)))


Evaluate: TypeAlias = Callable[[Request, list[Any]], Sequence[Tensor]]


def _ragged_axis(jagged: Tensor) -> int:
    sizes: Sequence[Any] = jagged.shape
    return next(axis for axis, size in enumerate(sizes) if isinstance(size, torch.SymInt) and size.node.is_nested_int())


def map_nested(evaluate: Evaluate, request: Request, operands: Sequence[Any]) -> tuple[Tensor, ...]:
    """A call on nested tensors of one structure, and on what broadcasts against each of their entries."""
    nested, name = [x for x in tensors_in(operands) if x.is_nested], request.program.name
    first: Any = nested[0]
    is_jagged, rank = first.layout == torch.jagged, first.dim()
    ragged = _ragged_axis(first) if is_jagged else 0
    if any(
        x.layout != first.layout or x.dim() != rank or (is_jagged and x.shape[ragged] != first.shape[ragged])
        for x in nested
    ):
        raise ValueError(f"{name}: nested tensors must have the same structure")
    if any(not x.is_nested and x.ndim >= rank - ragged for x in tensors_in(operands)):
        raise ValueError(f"{name}: a dense tensor beside a nested one may have only the axes after the ragged one")
    if request.mode == "vjp" and not all(
        getattr(operands[request.seeds + at], "is_nested", False) for at in request.by
    ):
        raise TypeError(f"{name}.vjp takes nested tensors only for gradients by those: use autograd for the others")
    axes = row_axes(request.axis, rank) if request.program.spans_rows else ()
    if 0 in axes:
        raise ValueError(f"{name}: a row cannot run across the entries of a nested tensor, which are its axis 0")
    if axes:
        request = request.changed(axis=tuple([axis - rank for axis in axes]))

    def with_parts(parts: Sequence[Tensor]) -> Sequence[Tensor]:
        replacements = dict(zip(map(id, nested), parts, strict=True))
        return evaluate(request, [replacements.get(id(x), x) for x in operands])

    def jagged(values: Tensor, offsets: Tensor, lengths: Tensor | None) -> Tensor:
        return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, ragged, *known_length_range(first))

    if is_jagged and all(axis > ragged for axis in axes):
        return tuple(jagged(y, first.offsets(), first.lengths()) for y in with_parts([x.values() for x in nested]))
    results = list(zip(*map(with_parts, zip(*(x.unbind() for x in nested), strict=True)), strict=True))
    if not is_jagged:
        return tuple(torch.nested.as_nested_tensor(list(parts)) for parts in results)
    lengths = first.lengths()
    offsets = first.offsets() if lengths is None else torch.nn.functional.pad(lengths.cumsum(0), (1, 0))

    def joined(parts: Sequence[Tensor], is_per_row: bool) -> Tensor:
        if is_per_row and ragged in axes:  # every entry gives one shape
            return torch.stack(list(parts))
        return jagged(torch.cat(list(parts), ragged - 1), offsets, None)

    return tuple(map(joined, results, request.derived(request.program).per_row))
