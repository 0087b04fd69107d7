"""Plans as custom calls in XLA's programs for the CPU. The offsets follow xla/ffi/api/c_api.h, whose ABI is stable.

A call names its plan by a hash, and not by an address, so JAX's compilation cache serves other processes too.
"""

import ctypes
import hashlib
import pickle
from collections.abc import Sequence
from functools import cache

from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.cpu import plan as plans
from nonlin.runtime.cpu.internals import bytes_data
from nonlin.runtime.cpu.jit import Code, setup_lock
from nonlin.runtime.cpu.planner import plan
from nonlin.runtime.cpu.python_api import keep_forever
from nonlin.runtime.cpu.team import prepare, print_team
from nonlin.runtime.cpu.threads import MAX_THREADS
from nonlin.runtime.layout import View
from nonlin.targets.llvm.builder import Function, Word, module

# In words: of a call frame; of its lists of arguments and of results; and of the structures that those lead to.
_EXTENSION, _API, _ARGUMENTS, _RESULTS, _ATTRIBUTES = 1, 2, 5, 10, 20
_COUNT, _BUFFERS = 2, 4
_BUFFER_DATA, _SCALAR_VALUE, _CREATE_ERROR, _EXTENSION_TYPE, _METADATA, _VERSION = 3, 1, 6, 1, 3, 3
_ASKS_FOR_METADATA, _NOT_FOUND, _RESOURCE_EXHAUSTED = 1, 5, 8
_API_VERSION = 1 << 32  # 0.1, as two ints

_KEY, _PLAN, _NEXT = range(3)  # an entry in a bucket
_BUCKETS = 1024
_table = keep_forever((ctypes.c_int64 * _BUCKETS)())
_kept: dict[int, object] = keep_forever({})  # XLA never says that an executable is gone


def _fail(function: Function, frame: Word, code: int, message: bytes) -> None:
    error = function.stack(4)
    error[0], error[1], error[2], error[3] = 28, 0, bytes_data(function.constant(id(keep_forever(message)))), code
    function.give(function.call(frame[_API][_CREATE_ERROR], error))


def _print_handler(run_steps: Function) -> Function:
    function = Function("handler", 1)
    (frame,) = function.arguments
    extension = frame[_EXTENSION]
    with function.when(extension), function.when(extension.int32(_EXTENSION_TYPE) == _ASKS_FOR_METADATA):
        extension[_METADATA][_VERSION] = _API_VERSION
        function.give()
    key = frame[_ATTRIBUTES][0][_SCALAR_VALUE][0]
    entry = function.variable(function.constant(ctypes.addressof(_table)).read_shared(key % _BUCKETS))
    with function.repeat() as leave_if:
        with function.when(entry.word == 0):
            _fail(
                function, frame, _NOT_FOUND, b"this program calls nonlin's kernels of another process: lower it again"
            )
        leave_if(entry.word[_KEY] == key)
        entry.set(entry.word[_NEXT])
    inputs, outputs = frame[_ARGUMENTS + _COUNT], frame[_RESULTS + _COUNT]
    sources = function.stack(1 + inputs + outputs)
    for first, count, buffers in ((1, inputs, _ARGUMENTS), (1 + inputs, outputs, _RESULTS)):
        with function.loop(0, count) as index:
            sources[first + index] = frame[buffers + _BUFFERS][index][_BUFFER_DATA]
    with function.when(function.call(run_steps, bytes_data(entry.word[_PLAN]), sources, 0) == plans.NO_MEMORY):
        _fail(function, frame, _RESOURCE_EXHAUSTED, b"nonlin has no memory for a row")
    return function


@cache
def handler() -> int:
    """The address of the one target of all these calls. Its attribute is a key from `enter`."""
    team = print_team(holds_gil=False)
    run_steps = plans.print_run_steps(run_step := plans.print_run_step(team[-1]))
    return keep_forever(Code(module(*team, run_step, run_steps, _print_handler(run_steps)), "handler")).addresses[0]


def enter(program: Program, spec: OutputSpec, views: Sequence[View]) -> int:
    """The key of the plan for these inputs and outputs."""
    graph = program.cached("pickled", lambda: pickle.dumps(program))
    key = int.from_bytes(hashlib.sha256(graph + repr((spec, views)).encode()).digest()[:8]) >> 1
    prepare(MAX_THREADS)
    with setup_lock:
        if key not in _kept:
            steps = plan(program, spec, views)
            entry = (ctypes.c_int64 * 3)(key, id(steps), _table[key % _BUCKETS])
            _kept[key], _table[key % _BUCKETS] = (program, steps, entry), ctypes.addressof(entry)
    return key
