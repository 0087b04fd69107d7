"""Turn what users pass into arrays that a kernel can read, and check an `out`."""

import importlib
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from nonlin.frontends.base import numpy_name
from nonlin.frontends.wrappers import require_lossless_conversion, type_name
from nonlin.runtime.call import FLOATS, INTEGERS
from nonlin.runtime.layout import View
from nonlin.targets.emitter import NUMBER
from nonlin.targets.llvm.formats import SWAPPED

NDArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
ArrayOrFloat: TypeAlias = NDArray | float


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)
    return dtype


def is_real(dtype: np.dtype[Any]) -> bool:
    return numpy_name(dtype) in (*FLOATS, *INTEGERS, "bool")


def not_real(found: object) -> TypeError:
    return TypeError(f"expected real numbers (float64, float32, float16, bfloat16, integers or booleans), not {found}")


@lru_cache(maxsize=64)
def dtype_format(dtype: np.dtype[Any]) -> str:
    if not is_real(dtype):
        raise not_real(dtype)
    return numpy_name(dtype) if dtype.isnative else SWAPPED + numpy_name(dtype)


def view_of(x: ArrayOrFloat) -> View:
    return View(NUMBER) if isinstance(x, float) else View(dtype_format(x.dtype), x.shape, x.strides)


def to_array(value: Any) -> NDArray:
    if type(value) is np.ndarray:
        return value
    require_lossless_conversion(value)
    array: NDArray = np.asanyarray(value)
    if type(array) is not np.ndarray:
        require_lossless_conversion(array, value)  # a file's variable may be read as a masked array
        array = np.asarray(array)
    if is_real(array.dtype):
        return array
    if isinstance(value, list | tuple) and all(type(entry) in (int, float) for entry in array.flat):
        return array.astype(np.float64)  # integers beyond 64 bits
    strays = (type_name(x) for x in array.flat if not isinstance(x, int | float))
    held = next(strays, "objects") if array.dtype == object else array.dtype
    is_one_object = array.dtype == object and not array.ndim
    raise not_real(f"an object of type {held}" if is_one_object else f"{type_name(value)} that holds {held}")


def check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type_name(out)}")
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
    """Whether two indices may name the same memory."""
    reach = array.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(array.strides, array.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def has_same_layout(out: NDArray, x: NDArray) -> bool:
    """Whether `x`, if it began where `out` does, would have each element where its result goes."""
    spreads = [View("", each.shape, each.strides).spread(max(out.ndim, x.ndim)) for each in (out, x)]
    return spreads[0] == spreads[1] and (x.size, x.itemsize) == (out.size, out.itemsize)


def would_clobber(out: NDArray, operand: ArrayOrFloat) -> bool:
    """Whether writing `out` could change an element of `operand` that is yet to be read."""
    if isinstance(operand, float) or not np.may_share_memory(out, operand):
        return False
    if has_same_layout(out, operand) and operand.ctypes.data == out.ctypes.data:
        return False
    try:
        return bool(np.shares_memory(out, operand, max_work=1000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
