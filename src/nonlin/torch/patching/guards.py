"""The values that a trace depends on, and a quick check that they are still the same."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from nonlin.torch.patching.sandbox import is_constant

_describe = operator.attrgetter("__class__", "dtype", "ndim")


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and is_constant(a) and is_constant(b) and bool(a == b))


class Guards:
    """Collects those values while a method is traced."""

    def __init__(self) -> None:
        self.attributes: dict[str, Any] = {}  # the value at each dotted path from the module
        self.tensors: dict[str, tuple[Any, ...]] = {}  # the type, dtype and rank of the tensor at each path
        self.presence: dict[tuple[str, str], bool] = {}  # whether the object at a path has an attribute of a name
        self._outside: dict[Hashable, tuple[Callable[[], Any], Any]] = {}  # how to read a value, and what it was

    def add_outside(self, key: Hashable, read: Callable[[], Any]) -> Any:
        """Guard a value that is not reached through the module, such as a global, and return it."""
        value = read()
        self._outside[key] = read, value
        return value

    def add_tensor(self, path: str, tensor: Tensor) -> None:
        self.tensors[path] = _describe(tensor)

    def copy(self) -> "Guards":
        copy = Guards()
        vars(copy).update({name: table.copy() for name, table in vars(self).items()})
        return copy

    def checker(self) -> Callable[[nn.Module], bool]:
        """Return a function that tells whether every guard holds for a module. It runs at each call of that module."""
        read_attributes = operator.attrgetter(*self.attributes) if self.attributes else lambda module: ()
        readers = [read for read, _ in self._outside.values()]
        expected = (*self.attributes.values(), *[value for _, value in self._outside.values()])
        tensors = [(operator.attrgetter(path), description) for path, description in self.tensors.items()]
        presence: list[tuple[Callable[[nn.Module], Any], str, bool]] = [
            (operator.attrgetter(path) if path else lambda module: module, name, exists)
            for (path, name), exists in self.presence.items()
        ]

        def check(module: nn.Module) -> bool:
            try:
                values = (*read_attributes(module), *map(operator.call, readers))
                for find_tensor, description in tensors:
                    if _describe(find_tensor(module)) != description:
                        return False
                for find, name, exists in presence:
                    if hasattr(find(module), name) != exists:
                        return False
            except AttributeError:
                return False
            return all(map(operator.is_, values, expected)) or all(map(_is_same, values, expected))

        return check
