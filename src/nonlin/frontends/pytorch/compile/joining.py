"""Join two steps of a graph into one program, where the second reads outputs of the first or shares its inputs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from nonlin.frontends.pytorch.compile.steps import Step, are_known_equal, aten, is_inside_row
from nonlin.graph.lowering import expand_rows
from nonlin.graph.node import Node, number, placeholder, substitute, walk
from nonlin.graph.ops import pick, where
from nonlin.graph.primitive import Machine, Precision
from nonlin.graph.program import Program
from nonlin.runtime.call import FLOATS, OutputSpec, widest, working_dtype

_MAX_OPERANDS = 16


def can_join(first: Step, second: Step) -> bool:
    """Whether one kernel can do both steps, and is likely to gain by that."""
    steps = first, second
    row_axes = {step.spec.axes for step in steps if step.program.spans_rows}
    summed_axes = {axis for step in steps for axes in step.spec.sums for axis in axes}
    return (
        are_known_equal(first.shape, second.shape)
        and len(row_axes) < 2
        and all(summed_axes.isdisjoint(axes) for axes in row_axes)
        and not all(step.program.spans_rows and step.keeps_kernel for step in steps)  # that would only crowd the cache
        and working_dtype(first.spec.widest) == working_dtype(second.spec.widest)
        and _can_pass_in_registers(first, second)
        and sum(len(step.operands) + len(step.outputs) for step in steps) <= _MAX_OPERANDS
    )


def _can_pass_in_registers(first: Step, second: Step) -> bool:
    """Whether each output of the first that the second reads has a value for each element, in the working type."""
    collapsed = first.spec.collapsed(first.program)
    for output, dtype, axes in zip(first.outputs, first.spec.dtypes, collapsed, strict=True):
        for operand, node in zip(second.operands, second.program.inputs, strict=True):
            is_working_type = dtype in FLOATS and working_dtype(dtype) == working_dtype(first.spec.widest)
            if operand is output and (axes or not node.per_element or not is_working_type):
                return False
    return True


def _picked_at_the_inputs(y: Node, index: Node, *, precision: Precision) -> Node:
    """`pick(y, index)`, moved down to the inputs. It then needs no pass of its own, and the rest runs once a row."""
    (y,) = expand_rows([y], Machine(precision), keep=("kept",))
    replacements = {}
    for node in walk([y], lambda node: node.args if node.per_element else ()):
        if not node.per_element:
            replacements[node] = node  # what belongs to the whole row still reads the whole row
        elif not node.args:
            picked = pick(number(node), index)
            replacements[node] = picked != 0 if node.is_logical else picked
    (value,) = substitute([y], replacements)
    return where(is_inside_row(index), value, math.nan)


class _Inputs:
    """The inputs of the joined program. A node that both steps read in the same way becomes one input."""

    def __init__(self) -> None:
        self.operands: dict[Node, Any] = {}  # for each input
        self._values: dict[tuple[Any, bool, bool], Node] = {}  # by FX node, per_element and is_logical

    def provide(self, node: fx.Node | None, value: Node) -> None:
        """Note that the program computes this node itself."""
        self._values[node, True, False] = value

    def bind(self, step: Step) -> dict[Node, Node]:
        """What stands for each input of the step."""
        bound = {}
        for node, x in zip(step.program.inputs, step.operands, strict=True):
            key = x, node.per_element, node.is_logical
            if key not in self._values or not isinstance(x, fx.Node):
                self._values[key] = placeholder(node.attr.name, node.attr.role, node.attr.extent)
                self.operands[self._values[key]] = x
            bound[node] = self._values[key]
        return bound


class _Output(NamedTuple):
    """An output of the joined program."""

    node: fx.Node | None
    value: Node
    dtype: str
    per_row: bool
    summed_axes: tuple[int, ...]


def _outputs_of(step: Step, values: Sequence[Node]) -> list[_Output]:
    sums = step.spec.sums or [()] * len(values)
    return list(map(_Output, step.outputs, values, step.spec.dtypes, step.program.per_row, sums))


def joined(first: Step, second: Step, kept: Sequence[fx.Node]) -> Step:
    """The step that does both. Its outputs are those of the second that are used, and those of the first in `kept`."""
    # Short polynomials serve only if each of our calls among the two would have had them.
    deciding_dtype = widest(*(step.spec.widest for step in (first, second) if step.is_our_call))
    inputs = _Inputs()
    first_values = substitute(first.program.outputs, inputs.bind(first))
    for node, value in zip(first.outputs, first_values, strict=True):
        inputs.provide(node, value)
    bound = inputs.bind(second)
    if second.node.target is aten.gather.default:
        second_values = [_picked_at_the_inputs(*bound.values(), precision=first.program.precision(deciding_dtype))]
    else:
        second_values = substitute(second.program.outputs, bound)
    outputs = [y for y in _outputs_of(second, second_values) if y.node is not None]
    outputs += [y for y in _outputs_of(first, first_values) if y.node in kept]

    words = f"{first.program.name} {second.program.name}".replace("_", " ").split()
    program = Program(
        "_".join(dict.fromkeys(words)),
        list(inputs.operands),
        [y.value for y in outputs],
        short=min(first.program.short, second.program.short),
        per_row=[y.per_row for y in outputs],
    )
    axes = (first if first.program.spans_rows else second).spec.axes
    sums = tuple([y.summed_axes for y in outputs])
    spec = OutputSpec(axes, tuple([y.dtype for y in outputs]), deciding_dtype, sums if any(sums) else ())
    return Step(second.node, program, spec, list(inputs.operands.values()), [y.node for y in outputs])
