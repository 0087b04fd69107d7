"""What a fast path is. Each array library may have one.

The plain path does every call, and defines what is right. After each, it shows the call to the library's fast path,
which may record what was decided. A later call of the same kind is then replayed in compiled code. A fast path decides
nothing itself, and may always decline.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nonlin.runtime.call import Request

# It takes a call's positional and keyword arguments, and gives the result, or None to decline.
Replay: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def decline(args: tuple[Any, ...], options: dict[str, Any]) -> None:
    """The replay of a fast path that has recorded nothing."""


def _is_constant(setting: Any) -> bool:
    if type(setting) is tuple:
        return all(type(entry) is int for entry in setting)
    is_dtype = isinstance(setting, type | np.dtype) or type(setting).__name__ == "dtype"  # the last is PyTorch's
    return setting is None or isinstance(setting, int | str) or is_dtype


class RecordedCall(NamedTuple):
    """A call that the plain path has done. A position counts among `values`; one beyond them is that of a default."""

    args: tuple[Any, ...]
    options: Mapping[str, Any]
    values: tuple[Any, ...]  # positional, keyword and bound
    request: Request
    operands: Sequence[Any]
    operand_positions: Sequence[int]
    out_position: int | None

    @property
    def out(self) -> Any:
        return None if self.out_position is None else self.values[self.out_position]

    def has_constant_settings(self) -> bool:
        """Whether each setting, such as the axis, is of a kind whose value a signature holds.

        A signature holds only the layout of an array and the type of a float, so a setting in one of those could
        change unseen.
        """
        read_anew = {*self.operand_positions, self.out_position}
        return all(_is_constant(value) for position, value in enumerate(self.values) if position not in read_anew)


class FastPath(ABC):
    """The calls that one method of one activation has had on one library's arrays."""

    def __init__(self, bound_values: tuple[Any, ...], *, is_single: bool) -> None:
        """`is_single` says that a call gives one array, and not a tuple."""
        self.bound_values, self.is_single = bound_values, is_single
        self.replay: Replay = decline

    @abstractmethod
    def record(self, call: RecordedCall) -> None:
        """Take note of a call that succeeded. This may replace `replay`."""

    def install_fast_call(self, activation: Any) -> None:  # noqa: B027 (most libraries cannot)
        """Let `activation(...)` reach `replay` with no Python frame, if this library's calls allow that."""
