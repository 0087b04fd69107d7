"""Objects that hold more than numbers. What they add is kept, or the call is refused: none is unwrapped at a loss."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

_CPU = 1  # DLPack's device type
_DEEPEST = 64  # NumPy's limit on axes
_BARE = (float, int, bool, complex, str, bytes, bytearray, memoryview, range, array, np.ndarray)


def is_variable(value: Any) -> bool:
    """Whether it is a framework's holder of an array, as Keras's and Flax's variables are."""
    if isinstance(value, np.ndarray):  # torch.compile cannot look into its type
        return False
    kind = type(value)
    return hasattr(kind, "__jax_array__" if hasattr(kind, "get_value") else "trainable") and hasattr(kind, "value")


def unwrap_variable(value: Any) -> Any:
    """The array that a variable holds just now, which carries its gradient. Anything else is left as it is."""
    if not is_variable(value):
        return value
    held = value.get_value() if hasattr(type(value), "get_value") else value.value
    return held[...] if type(held).__name__ == "Ref" else held


def is_masked(x: Any) -> bool:
    """Whether it is a masked array, or a Dask array of them."""
    return hasattr(type(getattr(x, "_meta", x)), "harden_mask")  # without the import of numpy.ma


def type_name(value: Any) -> str:
    library, name = type(value).__module__.partition(".")[0], type(value).__name__
    return name if library == "builtins" else f"{library}.{name}"


def _own(value: Any, name: str) -> Any:
    """An attribute that its library gives it. Some also answer to the name of any column, or of any metadata."""
    return getattr(value, name, None) if hasattr(type(value), name) or name in getattr(value, "__dict__", ()) else None


def _has_unit(value: Any) -> bool:
    units = _own(value, "unit"), _own(value, "units")
    return any(unit is not None and str(unit) not in ("", "dimensionless") for unit in units)


def _has_mask(value: Any) -> bool:
    mask = _own(value, "mask")
    return bool(mask.any()) if isinstance(mask, np.ndarray | np.bool_) else is_masked(value)


def _has_nulls(value: Any) -> bool:
    if _own(value, "null_count") is not None and hasattr(value, "is_null"):  # Arrow and Polars
        return bool(np.any(np.asarray(value.is_null())))
    marker = getattr(_own(value, "dtype"), "na_value", np.nan)  # pandas, where a marker that is NaN is not lost
    return not isinstance(marker, float) and bool(np.any(value.isna()))


_LOSSES: dict[str, Callable[[Any], Any]] = {
    "unit: convert it to a pure number first": _has_unit,
    "mask: pass one numpy.ma.MaskedArray, beside NumPy or Dask arrays": _has_mask,
    "missing values: fill them, or pass a numpy.ma.MaskedArray or a pandas or Polars Series": _has_nulls,
    "place in the model: use keras.layers.Activation, or call this inside a layer": lambda value: (
        type(value).__name__ == "KerasTensor"
    ),
    "uncertainty: pass its data": lambda value: _own(value, "uncertainty") is not None,
    "gradient: pass one PyTorch tensor or JAX array, beside others of its kind": lambda value: (
        is_variable(value) or _own(value, "requires_grad") or _own(value, "trainable")
    ),
}


def _contents(value: Any) -> Iterable[Any]:
    """The arrays inside a wrapper or a table."""
    if isinstance(value, np.ndarray) and is_masked(value):
        return [np.ma.getdata(value)]
    if type(value).__module__.startswith("pandas"):
        return [column for _, column in value.items()] if value.ndim == 2 else []
    for columns in ("itercolumns", "iter_columns"):  # Arrow and Polars
        if method := _own(value, columns):
            return list(method())
    if type(value).__module__.startswith("polars") and value.dtype.is_nested():
        return [value.struct.unnest() if hasattr(value.dtype, "fields") else value.explode()]
    is_xarray = _own(value, "dims") is not None
    return [x for name in ("magnitude", "_meta", *["data"] * is_xarray) if (x := _own(value, name)) is not None]


def _is_on_device(value: Any) -> bool:
    try:
        if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != _CPU:
            return True
    except TypeError:  # Arrow answers only for plain numbers
        pass
    return "cpu" not in str(_own(value, "device") or "cpu").lower() or hasattr(value, "__cuda_array_interface__")


@lru_cache(maxsize=256)
def _is_bare(kind: type) -> bool:
    return kind in _BARE or issubclass(kind, np.generic)


def require_lossless_conversion(value: Any, outer: Any = None) -> None:
    """Raise unless np.asarray gives all that `value` holds, where it is. `outer` is what the caller passed."""
    entries = [value]
    for _ in range(_DEEPEST):  # a level of nesting at a time, since a list may hold millions of short ones
        if not (kinds := {kind for kind in set(map(type, entries)) if not _is_bare(kind)}):
            return
        nested = {kind for kind in kinds if issubclass(kind, Sequence) and not hasattr(kind, "__array__")}
        if nested != kinds:
            for entry in entries:
                if type(entry) in kinds and type(entry) not in nested:
                    _refuse_own_loss(entry, value if outer is None else outer)
        entries = list(chain.from_iterable([entry for entry in entries if type(entry) in nested]))


def _refuse_own_loss(value: Any, outer: Any) -> None:
    name = type_name(value) if value is outer else f"{type_name(value)}, in {type_name(outer)},"
    for loss, is_held in _LOSSES.items():
        if is_held(value):
            raise TypeError(f"reading {name} as a NumPy array would drop its {loss}")
    if _is_on_device(value):
        raise TypeError(
            f"{name} lives on a device, and nonlin will not copy it off silently: "
            "pass a torch tensor (torch.from_dlpack), or copy it to NumPy yourself"
        )
    if hasattr(type(value), "__array__"):
        require_lossless_conversion(_contents(value), outer)
