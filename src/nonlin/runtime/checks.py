"""Test the parameters of a call on the host. `api.requirements` makes the tests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

# "range": a limit on the value. "not nan": any number passes. "enforced": the formula itself gives NaN on a failure.
# "position": enforced too, and the functions of the test take the row's length as the keyword `length`.
CheckKind: TypeAlias = Literal["range", "not nan", "enforced", "position"]
Readable: TypeAlias = Callable[[Any], Any]  # gives a NumPy array, or None where reading would stall a device or a trace

_SCALARS = ("float", "SymFloat", "SymInt")  # testing a compiler's symbol leaves it a guard


@dataclass(frozen=True)
class _WithLength:
    """A function with its keyword `length` given. Equal ones compare equal, so they share a compiled test."""

    function: Callable[..., Any]
    length: Any

    def __call__(self, *values: Any) -> Any:
        return self.function(*values, length=self.length)


class Check(NamedTuple):
    """A test of the inputs at some positions.

    As it is made, it holds for every call: it has float32's limits, and takes the row to be empty. `fitted` gives the
    test for one call, which lets more pass.
    """

    positions: tuple[int, ...]
    holds: Callable[..., Any]  # takes numbers, arrays or nodes
    complaint: Callable[..., str]  # from the numbers that fail
    spares_arrays: bool = False  # only a Python number is tested, since an array is like data
    kind: CheckKind = "range"
    in_float64: Check | None = None  # if float64 has other limits
    ignored: float | None = None  # for a position: a constant that passes, though it is out of range

    def fitted(self, dtype: str, length: Any = None) -> Check:
        """The test for a call that computes for this dtype, on rows of this length."""
        if self.kind != "position":
            return self.in_float64 or self if dtype == "float64" else self
        if length is None or (isinstance(length, float) and length != length):  # Dask's unknown sizes are NaN
            return self
        holds, complaint = _WithLength(self.holds, length), _WithLength(self.complaint, length)
        return self._replace(holds=holds, complaint=complaint, kind="enforced")

    def shifted(self, count: int) -> Check:
        """The same test for a program that takes `count` more inputs first."""
        positions = tuple([position + count for position in self.positions])
        return self._replace(positions=positions, in_float64=self.in_float64 and self.in_float64.shifted(count))

    @property
    def needs_guard(self) -> bool:
        """Whether a failure would give plausible results, unless the program is guarded."""
        return self.kind in ("range", "not nan") and not self.spares_arrays


def fitted_checks(checks: Sequence[Check], dtype: str, length: Any = None) -> tuple[Check, ...]:
    return tuple([check.fitted(dtype, length) for check in checks])


def _is_scalar(value: Any) -> bool:
    return type(value).__name__ in _SCALARS


def unreadable_checks(checks: Sequence[Check], operands: Sequence[Any], readable: Readable) -> tuple[Check, ...]:
    """The checks that `run_checks` cannot run on these operands, and that a guard must stand in for."""

    def is_readable(check: Check) -> bool:
        return all(_is_scalar(operands[at]) or readable(operands[at]) is not None for at in check.positions)

    return tuple([check for check in checks if check.needs_guard and not is_readable(check)])


def run_checks(checks: Sequence[Check], operands: Sequence[Any], readable: Readable) -> bool:
    """Raise ValueError if an operand that can be read fails its check, and return whether no check had to be left.

    A position is checked only once it is fitted.
    """
    ran_all = True
    for check in checks:
        values = [operands[position] for position in check.positions]
        if check.kind == "position":
            ran_all = False
        elif all(map(_is_scalar, values)):
            if not check.holds(*values):
                raise ValueError(check.complaint(*values))
        elif not check.spares_arrays or all(isinstance(value, int | float | np.number) for value in values):
            arrays = [value if type(value) is float else readable(value) for value in values]
            if any(array is None for array in arrays):
                ran_all = False
            else:
                _check_arrays(check, arrays)
    return ran_all


def _check_arrays(check: Check, arrays: Sequence[Any]) -> None:
    """Test a piece at a time, so that no array is copied whole. Masked entries pass."""
    masks = reduce(np.logical_or, [getattr(array, "mask", False) for array in arrays])
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    pieces = np.nditer([*arrays, masks], flags, op_dtypes=[np.float64] * (len(arrays) + 1), casting="unsafe")
    with np.errstate(all="ignore"):
        for *values, is_masked in pieces:
            passes = check.holds(*values) | (is_masked != 0)
            if not passes.all():
                raise ValueError(check.complaint(*(float(value[passes.argmin()]) for value in values)))
