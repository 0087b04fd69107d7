"""The built-in function that runs a plan."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from nonlin.runtime.cpu import cpython, plan
from nonlin.runtime.cpu.jit import Code
from nonlin.runtime.cpu.team import print_team
from nonlin.runtime.cpu.threads import RUN_PLAN, settings
from nonlin.targets.llvm.builder import Function, Word, module


def data_of(function: Function, operand: Word) -> Word:
    """The address of an ndarray's elements, or of a float's value. NumPy's scalars keep theirs where a float does."""
    address = function.variable(operand + 8 * cpython.FLOAT_VALUE)
    with function.when(operand[cpython.TYPE] == id(np.ndarray)):
        address.set(operand[cpython.ARRAY_DATA])
    return address.word


def _print_launch(run_steps: Function) -> Function:
    function = Function("launch", 3)
    _, arguments, _ = function.arguments
    operands, as_address = arguments[1], cpython.python_api("PyLong_AsVoidPtr")
    count = operands[cpython.TUPLE_LENGTH]
    sources = function.stack(count + 1)
    with function.loop(0, count) as index:
        operand = operands[cpython.TUPLE_ITEMS + index]
        sources[index + 1] = data_of(function, operand)
        with function.when(operand[cpython.TYPE] == id(int)):
            sources[index + 1] = function.call(as_address, operand)
    outcome = function.call(
        run_steps, cpython.bytes_data(arguments[0]), sources, function.call(as_address, arguments[2])
    )
    with function.when(outcome == plan.NO_MEMORY):
        function.give(function.call(cpython.python_api("PyErr_NoMemory")))
    cpython.give_object(function, function.choose(outcome, id(False), id(True)))
    return function


@cache
def launcher() -> Callable[[bytes, tuple[Any, ...], int], bool]:
    """`launch(plan, operands, openmp_threads)` tells whether the plan's flags stayed at zero. It checks nothing.

    Each operand is exactly an ndarray, a float for the format "number", or an int that is an address.
    """
    team = print_team()
    run_steps = plan.print_run_steps(run_step := plan.print_run_step(team[-1]))
    text = module(*team, run_step, run_steps, _print_launch(run_steps))
    launch, settings[RUN_PLAN] = cpython.keep_forever(Code(text, "launch", run_steps.name)).addresses
    return cpython.builtin_maker(b"launch", launch)(None)
