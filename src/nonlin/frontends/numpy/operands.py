"""Turn what users pass into arrays and floats that a kernel can read, and refuse the rest."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from nonlin.graph.program import Program
from nonlin.targets.llvm.formats import NUMBER, SWAPPED

NDArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Operand: TypeAlias = NDArray | float

_FLOAT_NAMES = ("float64", "float32", "float16", "bfloat16")
_CPU = 1  # DLPack's device type


@lru_cache(maxsize=64)
def dtype_format(dtype: np.dtype[Any]) -> str:
    if dtype.name not in _FLOAT_NAMES and dtype.kind not in "biu":
        raise TypeError(
            f"expected real numbers (float64, float32, float16, bfloat16, integers or booleans), not {dtype}"
        )
    return dtype.name if dtype.isnative else SWAPPED + dtype.name


def format_of(operand: Operand) -> str:
    return NUMBER if isinstance(operand, float) else dtype_format(operand.dtype)


def to_array(value: Any) -> NDArray:
    if type(value) is np.ndarray:
        return value
    if not isinstance(value, np.ndarray | np.generic | list | tuple | int | float):
        has_device = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != _CPU
        device = str(getattr(value, "device", None) or "cpu").lower()
        if has_device or "cpu" not in device or hasattr(value, "__cuda_array_interface__"):
            raise TypeError(
                f"{type(value).__name__} lives on a device, and nonlin will not copy it off silently: "
                "pass a torch tensor (torch.from_dlpack), or copy it to NumPy yourself"
            )
    array = np.asarray(value)
    has_huge_integers = array.dtype == object and all(type(entry) in (int, float) for entry in array.flat)
    return array.astype(np.float64) if has_huge_integers and isinstance(value, list | tuple) else array


def prepare(program: Program, values: Sequence[Any]) -> tuple[Operand, ...]:
    operands: list[Operand] = []
    for value, name, role in zip(values, program.names, program.roles, strict=True):
        if type(value) in (float, int, bool) and role != "mask":
            operands.append(float(value))
            continue
        array = to_array(value)
        try:
            format = dtype_format(array.dtype)
        except TypeError as error:
            raise TypeError(f"{program.name}, argument {name}: {error}") from None
        if role == "mask" and format != "bool":
            raise TypeError(f"{name} must be boolean, not {array.dtype}: pass an additive mask as bias, or {name} != 0")
        operands.append(array)
    return tuple(operands)


def result_dtype(program: Program, operands: Sequence[Operand]) -> np.dtype[Any]:
    """The common type of the data arrays. Integers and booleans count as float64."""
    data = [x for x, role in zip(operands, program.roles, strict=True) if role == "data" and not isinstance(x, float)]
    return _promote(*(x.dtype for x in data))


@lru_cache(maxsize=256)
def _promote(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    floats = {np.dtype(dtype.type if dtype.name in _FLOAT_NAMES else np.float64) for dtype in dtypes}
    widest = max(floats, key=lambda dtype: dtype.itemsize, default=np.dtype(np.float64))
    return np.dtype(np.float32) if len(floats) > 1 and widest.itemsize == 2 else widest


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that arithmetic is done in, for results of `dtype`."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def shape_of(operand: Operand) -> tuple[int, ...]:
    return () if isinstance(operand, float) else operand.shape


def common_shape(program: Program, operands: Sequence[Operand]) -> tuple[int, ...]:
    shapes = [shape_of(operand) for operand in operands]
    rank = max(map(len, shapes))
    common = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        if len(distinct := set(sizes) - {1}) > 1:
            listed = ", ".join(
                f"{name} {tuple(shape)}" for name, shape in zip(program.names, shapes, strict=True) if shape
            )
            raise ValueError(f"{program.name}: the shapes do not broadcast together: {listed}")
        common.append(distinct.pop() if distinct else 1)
    return tuple(common)


def broadcast_strides(operand: Operand, rank: int) -> tuple[int, ...]:
    if isinstance(operand, float):
        return (0,) * rank
    own = (stride if size > 1 else 0 for size, stride in zip(operand.shape, operand.strides, strict=True))
    return (0,) * (rank - operand.ndim) + tuple(own)


def check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if out.dtype.type is not dtype.type:
        raise TypeError(f"out has dtype {out.dtype}, but the result is {dtype}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if not out.flags.forc and _overlaps_itself(out):
        raise ValueError("out overlaps itself, as a broadcast view does, so it cannot hold every result")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    return np.asarray(out)


def _overlaps_itself(array: NDArray) -> bool:
    reach = array.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(array.strides, array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def would_clobber(out: NDArray, operand: Operand) -> bool:
    """Whether writing `out` could change an element of `operand` that is yet to be read."""
    if isinstance(operand, float) or not np.may_share_memory(out, operand):
        return False
    same_places = broadcast_strides(operand, out.ndim) == broadcast_strides(out, out.ndim) and operand.size == out.size
    if same_places and operand.itemsize == out.itemsize and operand.ctypes.data == out.ctypes.data:
        return False
    try:
        return bool(np.shares_memory(out, operand, max_work=1000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
