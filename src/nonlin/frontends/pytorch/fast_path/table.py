"""A table of recorded calls, which compiled code replays."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nonlin.cache import BoundedCache
from nonlin.frontends.fast_path import Replay, decline
from nonlin.frontends.pytorch.fast_path.entry import Entry, Positions, make_entry
from nonlin.frontends.pytorch.fast_path.replay import TableFunctions, TableState, functions_for
from nonlin.frontends.pytorch.fast_path.task import Operands, PreparedTask, Task
from nonlin.frontends.pytorch.launch import launch_for
from nonlin.frontends.pytorch.operands import shares_storage, tensors_in
from nonlin.frontends.pytorch.state import PLAIN_TENSOR_TYPES
from nonlin.graph.program import Program
from nonlin.probes import FAST_PATH_ENABLED
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.cpu.arguments import FLOAT_TYPES, MAX_VALUES, is_described_fully

NO_OPTIONS: dict[str, Any] = {}
_MAX_SIGNATURES = 256
_MAX_ENTRIES_OF_A_SIGNATURE = 32


def _has_tied_strides(x: Tensor) -> bool:
    """Whether two axes have one stride. Sizes then decide the order of an output's axes, and a signature has none."""
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if stride and size > 1]
    return len(set(strides)) < len(strides)


def _is_read_anew(operand: Any, value: Any) -> bool:
    """Whether a replay gets this operand from this value, as the plain path did."""
    return operand is value or (type(operand) is float and isinstance(value, (int, *FLOAT_TYPES)))


def overlaps_an_operand(outputs: Sequence[Tensor], operands: Operands) -> bool:
    """Whether an output shares its storage with an operand that is another tensor."""
    return any(x is not y and shares_storage(x, y) for x in tensors_in(operands) for y in outputs)


class Table:
    """`replay(args, options)` gives the results of a call of a class that was recorded, and None for any other."""

    def __init__(self, bound_values: tuple[Any, ...] = (), *, is_single: bool = False) -> None:
        self._entries: BoundedCache[bytes, tuple[Entry, ...]] = BoundedCache(_MAX_SIGNATURES)
        self._state = TableState(self._entries, bound_values, is_single)
        self._functions: TableFunctions | None = None
        self.replay: Replay = decline

    def signature(self, args: tuple[Any, ...], options: Mapping[str, Any]) -> bytes | None:
        """The class of a call, or None if no call like it can be replayed."""
        if self._functions is None and FAST_PATH_ENABLED:
            with suppress(PermissionError):  # executable memory is denied, so skip the fast path
                self._functions = functions_for(self._state)
        return None if self._functions is None else self._functions.signature(args, options)

    def record(self, task: Task, operands: Operands, outputs: Sequence[Tensor] = ()) -> None:
        """Record the call `replay((*operands, *outputs), NO_OPTIONS)`."""
        args = (*operands, *outputs)
        positions = Positions(range(len(operands)), range(len(operands), len(args)))
        self.record_call(task, args, NO_OPTIONS, operands, positions)

    def record_call(
        self, task: Task, args: tuple[Any, ...], options: Mapping[str, Any], operands: Operands, positions: Positions
    ) -> None:
        """Record a call, if its signature settles what to do. No output of its class may overlap itself."""
        if (signature := self.signature(args, options)) is None:
            return
        values = (*args, *options.values(), *self._state.bound_values)
        others = [x for x in values if type(x) not in PLAIN_TENSOR_TYPES]
        given = [(x, values[at]) for x, at in zip(operands, positions.operands, strict=True) if at < len(values)]
        if (
            max(len(operands), len(task.spec.dtypes)) > MAX_VALUES
            or not all(is_described_fully(x) or type(x) is torch.dtype for x in others)
            or not all(_is_read_anew(operand, value) for operand, value in given)
            or any(map(_has_tied_strides, tensors_in(operands)))
        ):
            return
        with suppress(PermissionError):  # checks are compiled too
            prepared = PreparedTask(task, operands, [values[at] for at in positions.outputs])
            entry = make_entry(prepared, values, operands, positions, in_signature=(*options, *others))
            earlier = self._entries.get(signature, ())
            self._entries.put(signature, (entry, *earlier[: _MAX_ENTRIES_OF_A_SIGNATURE - 1]))
            self.replay = self._functions.replay  # type: ignore[union-attr]


def run_kernel(
    program: Program, spec: OutputSpec, operands: Operands, outputs: Sequence[Tensor] = ()
) -> Sequence[Tensor]:
    """Run a program beneath autograd, by its table if that knows the call.

    The outputs are new, unless they are given. A given one may overlap an operand only exactly.
    """
    table = program.cached((Table, spec), Table)
    results: Sequence[Tensor] | None = table.replay((*operands, *outputs), NO_OPTIONS)
    if results is None:
        results = launch_for(program, spec, operands).run(operands, outputs)
        if not overlaps_an_operand(outputs, operands):
            table.record(Task(program, spec), operands, outputs)
    return results
