"""Calls on DTensors. Each rank computes its own shard.

Shards stay as they are. Only partial sums, rows that are cut, and operands that disagree are redistributed.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.frontends.pytorch.autograd import apply
from nonlin.frontends.pytorch.operands import TensorOrFloat
from nonlin.frontends.pytorch.outputs import OutputLayout
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, Shape


def is_distributed(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def apply_distributed(program: Program, spec: OutputSpec, operands: Sequence[Any]) -> Sequence[Tensor]:
    """Like `apply`, for operands of which some are DTensors."""
    dtensors = list(filter(is_distributed, operands))
    mesh = dtensors[0].device_mesh
    if any(x.device_mesh != mesh for x in dtensors):
        raise ValueError(f"{program.name}: the DTensors lie on different device meshes")
    sharded_axes = [_sharded_axis(dtensors, mesh_axis, spec.axes) for mesh_axis in range(mesh.ndim)]
    outputs = apply(program, spec, [_to_local(program, x, mesh, sharded_axes) for x in operands])
    shapes, sums = OutputLayout(program, spec, operands).shapes, spec.sums or [()] * len(outputs)
    return [_from_local(*output, mesh, sharded_axes) for output in zip(outputs, shapes, sums, strict=True)]


def _sharded_axis(dtensors: Sequence[Any], mesh_axis: int, row_axes: Sequence[int]) -> int | None:
    """The axis of the call, counted from the end, that stays sharded over this axis of the mesh."""
    from torch.distributed.tensor import Shard

    for x in dtensors:
        placement = x.placements[mesh_axis]
        if type(placement) is Shard and x.shape[placement.dim] != 1 and placement.dim - x.ndim not in row_axes:
            return int(placement.dim - x.ndim)
    return None


def _to_local(program: Program, x: Any, mesh: Any, sharded_axes: Sequence[int | None]) -> TensorOrFloat:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not isinstance(x, Tensor):
        return float(x)
    if not isinstance(x, DTensor):
        if x.ndim:
            raise TypeError(f"{program.name} got a DTensor and a plain tensor: distribute both")
        x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    placements: list[Any] = []
    gradient_placements: list[Any] = []
    for axis in sharded_axes:
        is_sharded = axis is not None and -axis <= x.ndim and x.shape[axis] != 1
        placements.append(Shard(x.ndim + axis) if is_sharded else Replicate())
        # Each rank sees only its share of the gradient by an operand that is broadcast along a sharded axis.
        gradient_placements.append(placements[-1] if is_sharded or axis is None else Partial())
    return x.redistribute(mesh, placements).to_local(grad_placements=gradient_placements)  # type: ignore[no-any-return]


def _from_local(
    y: Tensor, shape: Shape, summed_axes: Sequence[int], mesh: Any, sharded_axes: Sequence[int | None]
) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    placements: list[Any] = []
    for axis in sharded_axes:
        if axis is None:
            placements.append(Replicate())
        else:
            placements.append(Partial() if axis in summed_axes else Shard(len(shape) + axis))
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(y.contiguous(), mesh, placements, shape=whole.shape, stride=whole.stride())
