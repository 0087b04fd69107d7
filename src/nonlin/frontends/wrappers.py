"""Recognise wrappers that hold more than numbers: a gradient, a mask, nulls or a unit.

`np.asarray` would drop those silently, so a call either keeps them or raises.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

_CPU = 1  # DLPack's device type
_MAX_DEPTH = 64  # NumPy's limit on axes
_PLAIN_TYPES = (float, int, bool, complex, str, bytes, bytearray, memoryview, range, array, np.ndarray)


def is_variable(value: Any) -> bool:
    """Whether the value is a framework's variable that holds an array, as in Keras or Flax."""
    if isinstance(value, np.ndarray):  # torch.compile cannot look into its type
        return False
    kind = type(value)
    return hasattr(kind, "value") and (hasattr(kind, "__jax_array__") or hasattr(kind, "trainable"))


def unwrap_variable(value: Any) -> Any:
    """Return the array that a variable holds now, which carries its gradient. Return anything else unchanged."""
    if not is_variable(value):
        return value
    held = value.get_value() if hasattr(type(value), "get_value") else value.value
    return held[...] if type(held).__name__ == "Ref" else held


def is_masked(x: Any) -> bool:
    """Whether `x` is a masked array, or a Dask array of them."""
    return hasattr(type(getattr(x, "_meta", x)), "harden_mask")  # without the import of numpy.ma


def type_name(value: Any) -> str:
    library, name = type(value).__module__.partition(".")[0], type(value).__name__
    return name if library == "builtins" else f"{library}.{name}"


def _attribute(value: Any, name: str) -> Any:
    """Return a real attribute or None. `getattr` alone would also find a table's columns and xarray's metadata."""
    return getattr(value, name, None) if hasattr(type(value), name) or name in getattr(value, "__dict__", ()) else None


def _has_unit(value: Any) -> bool:
    units = _attribute(value, "unit"), _attribute(value, "units")
    return any(unit is not None and str(unit) not in ("", "dimensionless") for unit in units)


def _has_mask(value: Any) -> bool:
    mask = _attribute(value, "mask")
    return bool(mask.any()) if isinstance(mask, np.ndarray | np.bool_) else is_masked(value)


def _has_nulls(value: Any) -> bool:
    if _attribute(value, "null_count") is not None and hasattr(value, "is_null"):  # Arrow and Polars
        return bool(np.any(np.asarray(value.is_null())))
    marker = getattr(_attribute(value, "dtype"), "na_value", np.nan)  # pandas, where a marker that is NaN is not lost
    return not isinstance(marker, float) and bool(np.any(value.isna()))


# What a conversion would drop, with advice, and the test of whether a value holds it.
_LOSS_TESTS: dict[str, Callable[[Any], Any]] = {
    "unit: convert it to a pure number first": _has_unit,
    "mask: pass one numpy.ma.MaskedArray, beside NumPy or Dask arrays": _has_mask,
    "missing values: fill them, or pass a numpy.ma.MaskedArray or a pandas or Polars Series": _has_nulls,
    "place in the model: use keras.layers.Activation, or call this inside a layer": lambda value: (
        type(value).__name__ == "KerasTensor"
    ),
    "uncertainty: pass its data": lambda value: _attribute(value, "uncertainty") is not None,
    "gradient: pass one PyTorch tensor or JAX array, beside others of its kind": lambda value: (
        is_variable(value) or _attribute(value, "requires_grad") or _attribute(value, "trainable")
    ),
}


def _contents(value: Any) -> Iterable[Any]:
    """Return the arrays inside a wrapper or a table."""
    if isinstance(value, np.ndarray) and is_masked(value):
        return [np.ma.getdata(value)]
    if type(value).__module__.startswith("pandas"):
        return [column for _, column in value.items()] if value.ndim == 2 else []
    for columns in ("itercolumns", "iter_columns"):  # Arrow and Polars
        if method := _attribute(value, columns):
            return list(method())
    if type(value).__module__.startswith("polars") and value.dtype.is_nested():
        return [value.struct.unnest() if hasattr(value.dtype, "fields") else value.explode()]
    names = ["magnitude", "_meta"]  # Pint and Dask
    if _attribute(value, "dims") is not None:  # xarray
        names.append("data")
    return [x for name in names if (x := _attribute(value, name)) is not None]


def _is_on_device(value: Any) -> bool:
    try:
        if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != _CPU:
            return True
    except TypeError:  # Arrow answers only for plain numbers
        pass
    return "cpu" not in str(_attribute(value, "device") or "cpu").lower() or hasattr(value, "__cuda_array_interface__")


@lru_cache(maxsize=256)
def _is_plain_type(kind: type) -> bool:
    return kind in _PLAIN_TYPES or issubclass(kind, np.generic)


def require_lossless_conversion(value: Any, outer: Any = None) -> None:
    """Raise TypeError if `np.asarray(value)` would drop something, or copy from a device.

    `outer` is the object that the user passed, if `value` was found inside it.
    """
    entries = [value]
    for _ in range(_MAX_DEPTH):  # a level of nesting at a time, since a list may hold millions of short ones
        if not (kinds := {kind for kind in set(map(type, entries)) if not _is_plain_type(kind)}):
            return
        nested = {kind for kind in kinds if issubclass(kind, Sequence) and not hasattr(kind, "__array__")}
        if nested != kinds:
            for entry in entries:
                if type(entry) in kinds and type(entry) not in nested:
                    _check_wrapper(entry, value if outer is None else outer)
        entries = list(chain.from_iterable([entry for entry in entries if type(entry) in nested]))


def _check_wrapper(value: Any, outer: Any) -> None:
    name = type_name(value) if value is outer else f"{type_name(value)}, in {type_name(outer)},"
    for loss, is_held in _LOSS_TESTS.items():
        if is_held(value):
            raise TypeError(f"reading {name} as a NumPy array would drop its {loss}")
    if _is_on_device(value):
        raise TypeError(
            f"{name} lives on a device, and nonlin will not copy it off silently: "
            "pass a torch tensor (torch.from_dlpack), or copy it to NumPy yourself"
        )
    if hasattr(type(value), "__array__"):
        require_lossless_conversion(_contents(value), outer)
