"""Turn what users pass into tensors and floats, and work out the dtype and device of a call."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from nonlin.frontends.numpy import operands as numpy_operands
from nonlin.runtime import call
from nonlin.runtime.layout import View
from nonlin.targets.emitter import NUMBER

Operand: TypeAlias = Tensor | float
SYMBOLS = (torch.SymFloat, torch.SymInt)  # numbers that vary under a compiler

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in (*call.FLOATS, *call.INTEGERS, "bool")}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = tuple(DTYPES[name] for name in call.FLOATS)


def tensors_in(operands: Sequence[Any]) -> list[Tensor]:
    return [x for x in operands if isinstance(x, Tensor)]


def shape_of(operand: Operand) -> tuple[int, ...]:
    return tuple(operand.shape) if isinstance(operand, Tensor) else ()


def view_of(x: Operand) -> View:
    if not isinstance(x, Tensor):
        return View(NUMBER)
    return View(NAMES[x.dtype], x.shape, tuple([stride * x.itemsize for stride in x.stride()]))


def restored(y: Tensor, axes: Sequence[int]) -> Tensor:
    """`y` with these axes, which count from the end, put back."""
    for axis in sorted(axes, reverse=True):
        y = y.unsqueeze(axis)
    return y


def shares_storage(a: Tensor, b: Tensor) -> bool:
    """By address, since two storages may wrap the same memory."""
    first, second = a.untyped_storage(), b.untyped_storage()
    return -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()


def device_of(operands: Sequence[Any]) -> torch.device:
    """As in PyTorch, a CPU tensor with no axes goes with any device."""
    devices = {x.device for x in tensors_in(operands) if x.ndim or not x.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"expected all tensors on one device, but got {' and '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else torch.device("cpu")


def to_tensor(value: Any, device: torch.device) -> Tensor:
    """A copy of a NumPy array or a list."""
    array = numpy_operands.to_array(value)
    name = numpy_operands.dtype_format(array.dtype.newbyteorder("="))
    copy = torch.from_numpy(np.array(array, np.float32 if name == "bfloat16" else name))
    return copy.to(device, torch.float32 if name == "float64" and device.type == "mps" else getattr(torch, name))


def common_dtype(data: Sequence[Operand]) -> torch.dtype:
    """As in PyTorch, integers and tensors with no axes do not widen it."""
    floats = [x for x in tensors_in(data) if x.dtype in FLOATS]
    deciding = [x.dtype for x in floats if x.ndim] or [x.dtype for x in floats] or [torch.get_default_dtype()]
    return reduce(torch.promote_types, deciding)
