"""Run nonlin's CPU kernels inside XLA's programs, as custom calls.

A call names its plan by a hash, and not by an address, so JAX's compilation cache serves other processes too.
"""

import ctypes
import hashlib
from collections.abc import Sequence
from typing import Any

import jax

from nonlin.frontends.jax import internals
from nonlin.graph.program import Program
from nonlin.graph.storage import digest
from nonlin.probes import probe
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.cpu import plan as plans
from nonlin.runtime.cpu.executor import print_executor
from nonlin.runtime.cpu.jit import Code, setup_lock
from nonlin.runtime.cpu.planner import plan
from nonlin.runtime.cpu.python_api import keep_forever
from nonlin.runtime.cpu.team import prepare
from nonlin.runtime.cpu.threads import MAX_THREADS
from nonlin.runtime.layout import View
from nonlin.targets.llvm.builder import Function, module

# The handler finds plans in a hash table of linked lists, since it cannot take the GIL to read a dict.
_KEY, _PLAN, _NEXT = range(3)  # the words of an entry
_BUCKETS = 1024
_table = keep_forever((ctypes.c_int64 * _BUCKETS)())
_registered: dict[int, object] = keep_forever({})  # it is never emptied: XLA does not say when an executable is gone


def _c_string(text: bytes) -> int:
    return ctypes.addressof(keep_forever(ctypes.create_string_buffer(text)))


def _print_handler(run_steps: Function) -> Function:
    function = Function("handler", 1)
    frame = internals.CallFrame(function)
    frame.answer_version_query()
    key = frame.integer_attribute()
    entry = function.variable(function.constant(ctypes.addressof(_table)).read_shared(key % _BUCKETS))
    with function.repeat() as leave_if:
        with function.when(entry.word == 0):
            message = b"this program calls nonlin's kernels of another process: lower it again"
            frame.return_error(internals.NOT_FOUND, _c_string(message))
        leave_if(entry.word[_KEY] == key)
        entry.set(entry.word[_NEXT])
    arguments, results = frame.arguments(), frame.results()
    sources = function.stack(1 + arguments.count + results.count)  # source 0 is the plan's workspace
    for first, buffers in ((1, arguments), (1 + arguments.count, results)):
        with function.loop(0, buffers.count) as index:
            sources[first + index] = buffers.data(index)
    with function.when(function.call(run_steps, entry.word[_PLAN], sources, 0) == plans.NO_MEMORY):
        frame.return_error(internals.RESOURCE_EXHAUSTED, _c_string(b"nonlin has no memory for a row"))
    return function


@probe
def lowering_rule() -> Any:
    """Compile and register the one handler. Its lowering rule takes `plan=`, a key from `register_plan`."""
    if not internals.ffi_layout_is_known():
        return None
    *helpers, run_steps = print_executor(holds_gil=False)
    code = keep_forever(Code(module(*helpers, run_steps, _print_handler(run_steps)), "handler"))
    capsule = jax.ffi.pycapsule(code.addresses[0])  # type: ignore[no-untyped-call]
    jax.ffi.register_ffi_target("nonlin", capsule, platform="cpu")
    return jax.ffi.ffi_lowering("nonlin")


def register_plan(program: Program, spec: OutputSpec, views: Sequence[View]) -> int:
    """Plan a call on these inputs and outputs, and return the key by which the handler finds it."""
    key = int.from_bytes(hashlib.sha256(repr((digest(program), spec, views)).encode()).digest()[:8]) >> 1
    prepare(MAX_THREADS)
    with setup_lock:
        if key not in _registered:
            steps = plan(program, spec, views)
            words = (ctypes.c_int64 * (len(steps) // 8)).from_buffer_copy(steps)
            entry = (ctypes.c_int64 * 3)(key, ctypes.addressof(words), _table[key % _BUCKETS])
            _registered[key] = (program, steps, words, entry)
            _table[key % _BUCKETS] = ctypes.addressof(entry)
    return key
