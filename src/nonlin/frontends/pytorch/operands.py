"""Turn what users pass into tensors and floats, and read their dtypes, devices and layouts."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from nonlin.frontends.numpy import operands as numpy_operands
from nonlin.runtime import call
from nonlin.runtime.layout import View
from nonlin.targets.emitter import NUMBER

TensorOrFloat: TypeAlias = Tensor | float
SYMBOLIC_NUMBERS = (torch.SymFloat, torch.SymInt)  # Python numbers that vary under a compiler

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in (*call.FLOATS, *call.INTEGERS, "bool")}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = tuple(DTYPES[name] for name in call.FLOATS)


def tensors_in(operands: Iterable[Any]) -> list[Tensor]:
    return [x for x in operands if isinstance(x, Tensor)]


def shape_of(operand: TensorOrFloat) -> tuple[int, ...]:
    return tuple(operand.shape) if isinstance(operand, Tensor) else ()


def shape_and_dtype(x: TensorOrFloat) -> tuple[torch.Size, torch.dtype] | None:
    """All that the analysis of a call reads of an operand, as part of a key."""
    return (x.shape, x.dtype) if isinstance(x, Tensor) else None


def view_of(x: TensorOrFloat) -> View:
    if not isinstance(x, Tensor):
        return View(NUMBER)
    return View(NAMES[x.dtype], x.shape, tuple([stride * x.itemsize for stride in x.stride()]))


def cast(x: Tensor, dtype: str) -> Tensor:
    return x.to(DTYPES[dtype])


def unsqueezed(y: Tensor, axes: Sequence[int]) -> Tensor:
    """`y` with these axes, which count from the end, put back."""
    for axis in sorted(axes, reverse=True):
        y = y.unsqueeze(axis)
    return y


def faster_sizes(x: Tensor) -> list[list[int]]:
    """For each axis, the sizes of the axes with smaller strides. If `x` has no gaps, their product is its stride."""
    axes = list(zip(x.shape, x.stride(), strict=True))
    return [[size for size, other in axes if 0 < other < stride] for _, stride in axes]


def has_no_gaps(x: Tensor) -> bool:
    """Whether `x` is contiguous in some order of its axes, apart from axes that are broadcast."""
    axes = zip(x.shape, x.stride(), faster_sizes(x), strict=True)
    return all(size == 1 or stride in (0, math.prod(factors)) for size, stride, factors in axes)


def shares_storage(a: Tensor, b: Tensor) -> bool:
    """Whether the two storages overlap. Addresses are compared, since two storages may wrap the same memory."""
    first, second = a.untyped_storage(), b.untyped_storage()
    return -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()


def _bytes_spanned(x: Tensor) -> int:
    return x.itemsize * (1 + sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)]))


def require_memory(tensors: Iterable[Tensor]) -> None:
    """Raise if a tensor reaches beyond its storage. FSDP leaves such views behind when it frees a parameter."""
    for x in tensors:
        try:
            held = x.untyped_storage().nbytes()
        except RuntimeError:  # a transform's wrapper, whose contents are checked once they are unwrapped
            continue
        needed = x.storage_offset() * x.itemsize + (x.nbytes if x.is_contiguous() else _bytes_spanned(x))
        if needed > held and x.numel() and x.device.type in ("cpu", "cuda", "mps", "xpu"):  # others may be lazy
            raise RuntimeError(
                f"a tensor of shape {tuple(x.shape)} has no memory: it needs {needed} bytes of its storage, "
                f"which was freed or resized to {held}"
            )


def device_of(operands: Sequence[Any]) -> torch.device:
    """The device of a call. As in PyTorch, a CPU tensor with no axes goes with any device."""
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


def common_dtype(data: Sequence[TensorOrFloat]) -> torch.dtype:
    """The dtype of a result. As in PyTorch, integers and tensors with no axes do not widen it."""
    floats = [x for x in tensors_in(data) if x.dtype in FLOATS]
    deciding = [x.dtype for x in floats if x.ndim] or [x.dtype for x in floats] or [torch.get_default_dtype()]
    return reduce(torch.promote_types, deciding)
