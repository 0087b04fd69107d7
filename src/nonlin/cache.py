"""The one bounded cache, for keys that never run out, such as shapes."""

from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """A dict that empties itself when it is full.

    Each step is a single dict operation, so it needs no lock, with or without the GIL and after `fork`. Read it with
    `get`: another thread may empty it between a test with `in` and a subscript.
    """

    __slots__ = ("limit",)

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def put(self, key: K, value: V) -> V:
        """Store the value, and return it."""
        if len(self) >= self.limit:
            self.clear()
        self[key] = value
        return value

    def get_or_build(self, key: K, build: Callable[[], V]) -> V:
        """Return the stored value, or store and return the result of `build`. Racing threads may each build one."""
        found = self.get(key)
        return self.put(key, build()) if found is None else found
