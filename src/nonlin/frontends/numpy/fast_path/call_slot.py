"""Let `activation(array)` reach its replay with no Python frame, which would take longer than a small kernel.

The class keeps its `__call__`, which tracers read, and which gets every call that the replay declines.
"""

import sys
from functools import cache
from typing import Any

import numpy as np

from nonlin.frontends.fast_path import Replay, decline
from nonlin.runtime.cpu import internals
from nonlin.runtime.cpu.internals import TUPLE_ITEMS, TUPLE_LENGTH, TYPE
from nonlin.runtime.cpu.jit import Code
from nonlin.runtime.cpu.python_api import call_object, keep_forever, python_api
from nonlin.targets.llvm.builder import Function, module

_ATTRIBUTE = keep_forever(sys.intern("_replay_on_arrays"))
_NO_OPTIONS: dict[str, Any] = keep_forever({})


@cache
def _compile_slot(generic_call: int) -> int:
    function = Function("call_slot", 3)
    activation, args, options = function.arguments
    with function.when(args[TUPLE_LENGTH]):
        kind = args[TUPLE_ITEMS][TYPE]
        with function.when((kind == id(np.ndarray)) | (kind == id(float))):
            replay = function.call(python_api("PyObject_GetAttr"), activation, id(_ATTRIBUTE))
            with function.when(replay == 0):
                function.give(0)
            result = call_object(function, replay, args, function.choose(options, options, id(_NO_OPTIONS)))
            function.call(python_api("Py_DecRef"), replay)
            with function.when(result != id(None)):
                function.give(result)
            function.call(python_api("Py_DecRef"), result)
    function.give(function.call(generic_call, activation, args, options))
    return keep_forever(Code(module(function), function.name, optimise=False)).addresses[0]


def install(activation: Any, replay: Replay) -> None:
    """Offer `replay` each call of the activation that begins with an ndarray or a float."""
    if (generic_call := internals.generic_call_slot()) is None:
        return
    cls, address = type(activation), _compile_slot(generic_call)
    if not hasattr(cls, _ATTRIBUTE):
        setattr(cls, _ATTRIBUTE, staticmethod(decline))  # for the instances that have recorded nothing
    setattr(activation, _ATTRIBUTE, replay)
    internals.set_call_slot(cls, address)
