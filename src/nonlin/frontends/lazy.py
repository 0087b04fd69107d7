"""Arrays of our own that are never computed whole, such as `nonlin.torch.Logits`. Each brings its front end."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from nonlin.frontends.base import Frontend

_KINDS: dict[str, type["LazyArray"]] = {}


class LazyArray:
    """The base of such arrays. All their state is in the attributes that `FIELDS` names."""

    FIELDS: ClassVar[tuple[str, ...]] = ("is_summed",)
    frontend: ClassVar[Frontend]
    is_summed = False  # whether a call's results for its rows are only added up, so that all get one cotangent

    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__] = cls

    def replaced(self, **changes: Any) -> Self:
        """Return a copy in which these fields have other values."""
        copy = object.__new__(type(self))
        for name in self.FIELDS:
            setattr(copy, name, changes[name] if name in changes else getattr(self, name))
        return copy


def for_total(x: Any) -> Any:
    """Return the argument for a call whose results are only added up. A lazy array can then save work."""
    return x.replaced(is_summed=True) if isinstance(x, LazyArray) else x


def to_graph_argument(x: Any) -> Any:
    """Make a lazy array a dict, since a captured graph can hold only tensors, constants and plain containers."""
    if not isinstance(x, LazyArray):
        return x
    return {"lazy array": type(x).__name__, **{name: getattr(x, name) for name in x.FIELDS}}


def from_graph_argument(x: Any) -> Any:
    """Undo `to_graph_argument`."""
    if not isinstance(x, Mapping) or "lazy array" not in x:
        return x
    return object.__new__(_KINDS[x["lazy array"]]).replaced(**x)
