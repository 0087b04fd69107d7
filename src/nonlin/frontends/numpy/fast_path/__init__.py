"""The fast path for ndarrays: a cache of the calls that recur, which compiled code replays.

signature.py recognises a call, entry.py records what the plain path decided for it, and replay.py does that again.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from nonlin.cache import BoundedCache
from nonlin.frontends.base import Frontend
from nonlin.frontends.fast_path import FastPath, RecordedCall, Replay, decline
from nonlin.frontends.numpy.fast_path import call_slot
from nonlin.frontends.numpy.fast_path.entry import Entry, build_entry
from nonlin.frontends.numpy.fast_path.replay import ReplayPrinter
from nonlin.frontends.numpy.fast_path.signature import ArrayArguments, print_find_first_array, print_write_signature
from nonlin.runtime.cpu import internals
from nonlin.runtime.cpu.jit import Code
from nonlin.runtime.cpu.python_api import builtin_maker, keep_forever
from nonlin.targets.llvm.builder import module

_MAX_ENTRIES = 512


class _Builtins(NamedTuple):
    """Each of these makes a built-in function for a table."""

    replay: Callable[[Any], Replay]
    signature: Callable[[Any], Callable[..., bytes | None]]


@cache
def _compile(numpy: internals.NumPyFunctions) -> _Builtins:
    shared = print_find_first_array(), print_write_signature()
    replay = ReplayPrinter(ArrayArguments("replay", *shared), numpy).print()
    signature = ArrayArguments("signature", *shared).print_signature()
    code = keep_forever(Code(module(*shared, replay, signature), replay.name, signature.name))
    return _Builtins(builtin_maker(b"replay", code.addresses[0]), builtin_maker(b"signature", code.addresses[1]))


class _Compiled(NamedTuple):
    replay: Replay
    signature: Callable[..., bytes | None]
    entries: BoundedCache[bytes, Entry]
    spans_rows: bool  # what the signature assumes of every call


class NumPyFastPath(FastPath):
    """A call gets an entry when its signature comes for the second time, so calls that never recur cost little."""

    def __init__(self, frontend: Frontend, bound_values: tuple[Any, ...], *, is_single: bool) -> None:
        super().__init__(bound_values, is_single=is_single)
        self._frontend = frontend
        self._seen: BoundedCache[bytes, bool] = BoundedCache(_MAX_ENTRIES)
        self._has_had_a_call = False
        self._compiled: _Compiled | None = None

    def _start(self, spans_rows: bool) -> _Compiled | None:
        if not internals.object_layouts() or (numpy := internals.numpy_functions()) is None:
            return None
        builtins, entries = _compile(numpy), BoundedCache[bytes, Entry](_MAX_ENTRIES)
        table = entries, self.bound_values, spans_rows, [Entry(b"", b"", None)]
        return _Compiled(builtins.replay(table), builtins.signature(table), entries, spans_rows)

    def record(self, call: RecordedCall) -> None:
        if not self._has_had_a_call:  # it may be the only one, so compile nothing yet
            self._has_had_a_call = True
            return
        compiled = self._compiled = self._compiled or self._start(call.request.program.spans_rows)
        if compiled is None:
            return
        self.replay = compiled.replay
        exact = compiled.signature(call.args, call.options, False)
        if exact is None or exact in compiled.entries:
            return
        resizable = compiled.signature(call.args, call.options, True)
        if not self._seen.get(resizable or exact):
            self._seen.put(resizable or exact, True)
            return
        entry = build_entry(
            self._frontend, call, exact, resizable, is_single=self.is_single, spans_rows=compiled.spans_rows
        )
        if entry is not None:
            compiled.entries.put(entry.signature, entry)

    def install_fast_call(self, activation: Any) -> None:
        if self.replay is not decline:
            call_slot.install(activation, self.replay)
