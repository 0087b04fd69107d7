"""Let a call on an object reach its shortcut with no Python frame, which would take longer than a small kernel.

The class keeps its `__call__`, which tracers read and which does all that the shortcut declines.
"""

import ctypes
import sys
from functools import cache

import numpy as np

from nonlin.runtime.cpu import cpython
from nonlin.runtime.cpu.cpython import TUPLE_ITEMS, TUPLE_LENGTH, TYPE, python_api
from nonlin.runtime.cpu.jit import Code, setup_lock
from nonlin.targets.llvm.builder import Function, module


class _Callable:
    """Its slot holds the function with which CPython looks up and calls any `__call__`."""

    def __call__(self) -> None: ...


def _slot_of(kind: type) -> ctypes.c_size_t:
    return ctypes.c_size_t.from_address(id(kind) + 8 * cpython.TYPE_CALL)


@cache
def _compiled(path: tuple[str, ...]) -> int:
    function = Function("call_slot", 3)
    owner, args, options = function.arguments
    no_options, *names = cpython.keep_forever(({}, *map(sys.intern, path)))
    with function.when(args[TUPLE_LENGTH]):
        kind = args[TUPLE_ITEMS][TYPE]
        with function.when((kind == id(np.ndarray)) | (kind == id(float))):
            found = owner
            for name in names:
                holder, found = found, function.call(python_api("PyObject_GetAttr"), found, id(name))
                if holder is not owner:
                    function.call(python_api("Py_DecRef"), holder)
                with function.when(found == 0):
                    function.give(0)
            result = cpython.call_object(function, found, args, function.choose(options, options, id(no_options)))
            function.call(python_api("Py_DecRef"), found)
            with function.when(result != id(None)):
                function.give(result)
            function.call(python_api("Py_DecRef"), result)
    function.give(function.call(_slot_of(_Callable).value, owner, args, options))
    return cpython.keep_forever(Code(module(function), "call_slot", optimise=False)).addresses[0]


def try_first(kind: type, *path: str) -> None:
    """Give calls that begin with an ndarray or a float to the instance's `path(args, options)`, which may decline."""
    with setup_lock:
        _slot_of(kind).value = _compiled(path)
