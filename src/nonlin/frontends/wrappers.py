"""Objects that hold more than numbers. What they add is kept, or the call is refused: none is unwrapped at a loss."""

from typing import Any

import numpy as np

_CPU = 1  # DLPack's device type
_BARE = (np.ndarray, float, int, bool)
# What an object would lose in np.asarray, by the attributes that its library gives it; and what to do instead.
_LOSSES = {
    ("unit", "units"): "its unit: convert it to a pure number first",
    ("mask",): "its mask: pass one numpy.ma.MaskedArray",
    ("requires_grad", "trainable"): "its gradient: pass one PyTorch tensor or JAX array",
    ("null_count", "hasnans", "_hasna"): "its missing values: fill them, or pass a numpy.ma.MaskedArray",
}


def is_variable(value: Any) -> bool:
    """Whether it is a framework's holder of an array, as Keras's and Flax's variables are."""
    kind = type(value)
    return (hasattr(kind, "get_value") and hasattr(kind, "__jax_array__")) or (
        isinstance(getattr(kind, "value", None), property) and hasattr(kind, "trainable")
    )


def value_of(variable: Any) -> Any:
    return variable.get_value() if hasattr(type(variable), "get_value") else variable.value


def _has(value: Any, attribute: str) -> bool:
    found = getattr(value, attribute, None)
    if attribute == "null_count" and callable(found):
        found = np.sum(found().to_numpy()) if hasattr(value, "columns") else found()
    if attribute == "mask":
        return found is not None and not callable(found) and bool(np.any(found))
    if attribute in ("unit", "units"):
        return found is not None and str(found) not in ("", "dimensionless")
    return bool(found)


def refuse_loss(value: Any) -> None:
    """Raise unless np.asarray gives all that `value` holds, where it is."""
    if isinstance(value, list | tuple):
        if not all(kind in _BARE or issubclass(kind, np.generic) for kind in set(map(type, value))):
            for entry in value:
                refuse_loss(entry)
        return
    if type(value) in _BARE or isinstance(value, np.generic):
        return
    name = type(value).__name__
    for attributes, loss in _LOSSES.items():
        if any(_has(value, attribute) for attribute in attributes):
            raise TypeError(f"reading this {name} as a NumPy array would drop {loss}")
    has_device = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != _CPU
    device = str(getattr(value, "device", None) or "cpu").lower()
    if has_device or "cpu" not in device or hasattr(value, "__cuda_array_interface__"):
        raise TypeError(
            f"{name} lives on a device, and nonlin will not copy it off silently: "
            "pass a torch tensor (torch.from_dlpack), or copy it to NumPy yourself"
        )
