"""Evaluate a program with an array library's own operations, for devices that have no kernel of ours."""

from collections.abc import Callable, Sequence
from typing import Any

from nonlin.graph.lowering import lower
from nonlin.graph.node import Node, walk
from nonlin.graph.primitive import Machine
from nonlin.graph.program import Program


def interpret(program: Program, machine: Machine, inputs: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
    """The outputs. `apply(node, *arguments)` does one operation of the lowered graph; see `graph.node` for the list."""
    outputs = program.cached(("lowered", machine), lambda: lower(program.outputs, machine))
    nodes = walk(outputs)
    last_use = {arg: node for node in nodes for arg in node.args} | dict.fromkeys(outputs)
    values: dict[Node, Any] = dict(zip(program.inputs, inputs, strict=True))
    for node in nodes:
        if node.op != "input":
            values[node] = values[node.args[0]] if node.op == "kept" else apply(node, *(values[a] for a in node.args))
            for arg in node.args:  # an eager library holds a whole array for each live value
                if last_use[arg] is node:
                    values.pop(arg, None)
    return [values[output] for output in outputs]
