"""Tensors that are made of other tensors: sharded ones, and nested ones. Each part is computed where it lies."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.frontends.pytorch.autograd import apply
from nonlin.frontends.pytorch.operands import Operand, tensors_in
from nonlin.frontends.pytorch.results import Results
from nonlin.graph.program import Program
from nonlin.runtime.call import Form


def is_distributed(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def apply_distributed(program: Program, form: Form, operands: Sequence[Any]) -> Sequence[Tensor]:
    """Shards stay as they are. Only partial sums, rows that are cut, and operands that disagree are redistributed."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    results, spread = Results(program, form, operands), list(filter(is_distributed, operands))
    rank, mesh = len(results.shape), spread[0].device_mesh
    if any(x.device_mesh != mesh for x in spread):
        raise ValueError(f"{program.name}: the DTensors lie on different device meshes")

    def cut_axis(mesh_axis: int) -> int | None:
        for x in spread:
            is_cut = type(placement := x.placements[mesh_axis]) is Shard and x.shape[placement.dim] != 1
            if is_cut and placement.dim - x.ndim not in form.axes:
                return int(placement.dim + rank - x.ndim)
        return None

    cuts = [cut_axis(mesh_axis) for mesh_axis in range(mesh.ndim)]

    def local(x: Any) -> Operand:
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

    outputs = apply(program, form, list(map(local, operands)))
    return list(map(assembled, outputs, results.shapes, form.sums or [()] * len(outputs)))


def map_nested(evaluate: Callable[[list[Any]], Sequence[Tensor]], operands: Sequence[Any]) -> tuple[Tensor, ...]:
    """An elementwise call on nested tensors of one structure, and on numbers."""
    tensors = [x for x in tensors_in(operands) if x.is_nested or x.ndim]
    first: Any = tensors[0]
    is_jagged = first.layout == torch.jagged
    if any(not x.is_nested or x.layout != first.layout or (is_jagged and x.shape != first.shape) for x in tensors):
        raise ValueError("a nested tensor combines only with numbers, and with nested tensors of the same structure")

    def with_parts(parts: Sequence[Tensor]) -> Sequence[Tensor]:
        replacements = dict(zip(map(id, tensors), parts, strict=True))
        return evaluate([replacements.get(id(x), x) for x in operands])

    if not is_jagged:
        entries = [with_parts(parts) for parts in zip(*(x.unbind() for x in tensors), strict=True)]
        return tuple(torch.nested.as_nested_tensor(list(parts)) for parts in zip(*entries, strict=True))
    structure = first.offsets(), first.lengths(), first._ragged_idx, first._maybe_min_seqlen, first._maybe_max_seqlen
    return tuple(
        torch.nested.nested_tensor_from_jagged(y, *structure) for y in with_parts([x.values() for x in tensors])
    )
