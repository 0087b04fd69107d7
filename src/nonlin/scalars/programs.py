"""The program that Numba or SciPy runs for an activation, and the checks of its parameters."""

from collections.abc import Collection

import numpy as np

from nonlin.api.base import Activation
from nonlin.api.reduction import Loss
from nonlin.api.requirements import parse_requirement
from nonlin.graph.node import Node, const, number
from nonlin.graph.program import Program


def preset_numbers(f: Activation) -> dict[str, float]:
    """Return the default or bound value of each parameter that has one, unless it is an array."""
    values = f.definition.defaults | f.bound
    return {name: float(np.asarray(value)) for name, value in values.items() if np.ndim(value) == 0}


def scalar_program(f: Activation, given: Collection[str], order: int) -> tuple[Program, dict[str, Node]]:
    """Return the program of `f` or its derivative, and a node for each requirement that is 1 where it holds.

    Preset numbers are compiled in, unless their names are in `given`.
    """
    definition = f.definition
    if definition.program.spans_rows:
        raise TypeError(f"{f.__name__} works along an axis: compiled code can call elementwise and gated activations")
    if definition.program.returns.is_tuple or definition.program.returns.integer:
        raise TypeError(
            f"{f.__name__} gives a tuple or an index: compiled code can call activations of one float result"
        )
    if isinstance(f, Loss):
        raise TypeError(
            f"{f.__name__} reduces its terms, which compiled code cannot: call a formula of your own that passes it "
            'reduction="none"'
        )
    if order not in (0, 1, 2):
        raise ValueError(f"order must be 0, 1 or 2, not {order!r}")
    if order and len(f.inputs) > 1:
        raise TypeError(f"{f.__name__} is not an elementwise function of one input, so it has no derivative of its own")
    numbers = {name: value for name, value in preset_numbers(f).items() if name not in given}
    program = definition.program.fixed(numbers)
    inputs, requirements = {node.attr.name: node for node in program.inputs}, {}
    for text in map(str, definition.requires):
        names, holds, *_ = parse_requirement(text)
        if not inputs.keys().isdisjoint(names):
            requirements[text] = number(holds(*(inputs[x] if x in inputs else const(numbers[x]) for x in names)))
    return program.derivative(order) if order else program, requirements
