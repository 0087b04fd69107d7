"""Turn what users pass into tensors and floats, and work out the dtype, shape and device of a call."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from nonlin.frontends.base import Rows
from nonlin.frontends.numpy import operands as numpy_operands
from nonlin.graph.program import Program

Operand: TypeAlias = Tensor | float

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in (*FLOATS, *_INTEGERS, torch.bool)}


class Form(NamedTuple):
    """What a call needs beside a program and operands. Axes count from the end, so that vmap leaves it as it is."""

    axes: tuple[int, ...]  # of a row, in ascending order
    dtypes: tuple[torch.dtype, ...]  # of the outputs

    @property
    def widest(self) -> torch.dtype:
        return reduce(torch.promote_types, self.dtypes)


def tensors_in(operands: Sequence[Any]) -> list[Tensor]:
    return [x for x in operands if isinstance(x, Tensor)]


def shape_of(operand: Operand) -> tuple[int, ...]:
    return operand.shape if isinstance(operand, Tensor) else ()


def shapes_of(operands: Sequence[Operand]) -> list[tuple[int, ...] | None]:
    """With None for a number."""
    return [tuple(x.shape) if isinstance(x, Tensor) else None for x in operands]


def device_of(operands: Sequence[Any]) -> torch.device:
    """As in PyTorch, a CPU tensor with no axes goes with any device."""
    devices = {x.device for x in tensors_in(operands) if x.ndim or not x.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"expected all tensors on one device, but got {' and '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else torch.device("cpu")


def common_shape(program: Program, operands: Sequence[Operand]) -> tuple[int, ...]:
    shapes = [shape_of(x) for x in operands]
    if all(type(size) is int for shape in shapes for size in shape):
        return numpy_operands.common_shape(program, operands)  # type: ignore[arg-type]
    return tuple(torch.broadcast_shapes(*shapes))  # type: ignore[no-untyped-call]  # sizes that a compiler keeps symbolic


def to_tensor(value: Any, device: torch.device) -> Tensor:
    """A copy of a NumPy array or a list."""
    array = numpy_operands.to_array(value)
    name = numpy_operands.dtype_format(array.dtype.newbyteorder("="))
    copy = torch.from_numpy(np.array(array, np.float32 if name == "bfloat16" else name))
    return copy.to(device, torch.float32 if name == "float64" and device.type == "mps" else getattr(torch, name))


def prepare(program: Program, values: Sequence[Any]) -> list[Operand]:
    operands: list[Operand] = []
    for value, role in zip(values, program.roles, strict=True):
        if isinstance(value, Tensor):
            operands.append(value)
        elif role != "mask" and isinstance(
            value, float | int | np.floating | np.integer | torch.SymFloat | torch.SymInt
        ):
            operands.append(float(value))
        else:
            tensor = to_tensor(value, device_of(values))
            is_untyped = role == "data" and isinstance(value, list | tuple)
            operands.append(tensor.to(torch.get_default_dtype()) if is_untyped else tensor)
    return operands


def _check(program: Program, operands: Sequence[Operand]) -> None:
    for x, name, role in zip(operands, program.names, program.roles, strict=True):
        dtype = x.dtype if isinstance(x, Tensor) else torch.float64
        if dtype not in NAMES:
            raise TypeError(
                f"{program.name}, argument {name}: expected real numbers "
                f"(float64, float32, float16, bfloat16, integers or booleans), not {dtype}"
            )
        if role == "mask" and dtype != torch.bool:
            raise TypeError(f"{name} must be boolean, not {dtype}: pass an additive mask as bias, or {name} != 0")
        if isinstance(x, Tensor) and x.layout != torch.strided:
            raise TypeError(
                f"{program.name}, argument {name}: expected a dense tensor, not {x.layout}: use .to_dense()"
            )


def result_dtype(program: Program, operands: Sequence[Operand]) -> torch.dtype:
    """The common type of the data. As in PyTorch, integers and tensors with no axes do not widen it."""
    data = tensors_in([x for x, role in zip(operands, program.roles, strict=True) if role == "data"])
    floats = [x for x in data if x.dtype in FLOATS]
    deciding = [x.dtype for x in floats if x.ndim] or [x.dtype for x in floats] or [torch.get_default_dtype()]
    return reduce(torch.promote_types, deciding)


def form_of(program: Program, operands: Sequence[Operand], rows: Rows | None) -> Form:
    """The form of a user's call. It refuses operands that no kernel can read."""
    _check(program, operands)
    rank = max(len(shape_of(x)) for x in operands)
    axes = tuple(axis - rank for axis in rows.axes(rank)) if rows else ()
    return Form(axes, (result_dtype(program, operands),) * len(program.outputs))
