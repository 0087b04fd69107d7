"""Read the nodes of an FX graph that a program can stand for: our operator, and the arithmetic around it."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from nonlin.frontends.pytorch import devices
from nonlin.frontends.pytorch.compile.operator import OPERATOR, decode_arguments
from nonlin.frontends.pytorch.operands import FLOATS, NAMES, device_of
from nonlin.graph.lowering import expand_rows
from nonlin.graph.node import TORCH_FUNCTIONS, Node, Role, const, placeholder, walk
from nonlin.graph.ops import length, pick, position, where
from nonlin.graph.primitive import SINGLE, Machine
from nonlin.graph.program import Program
from nonlin.runtime.call import LONGEST_IN_FLOAT32, OutputSpec, common_shape

aten = torch.ops.aten
# The operators that may be fused, by their names in the table of what PyTorch's functions mean.
_ARITHMETIC = {
    aten.add.Tensor: "add",
    aten.sub.Tensor: "sub",
    aten.mul.Tensor: "mul",
    aten.div.Tensor: "div",
    aten.neg.default: "neg",
    aten.where.self: "where",
}
_CAST = torch.ops.prims.convert_element_type.default
_LONG_ROW = 8192  # beyond this, Inductor's GPU code reads a row more than once
_SHORT_AT_ANY_ORDER = 3  # arithmetic has no polynomials, so it never forbids the short ones


def operator_calls(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=OPERATOR)


def fake_value(node: Any) -> Any:
    """The fake tensor that a node gave when it was traced. A number stands for itself."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def are_known_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Compare sizes that may be symbolic, without adding a guard."""
    return statically_known_true(sym_eq(tuple(first), tuple(second)))


@dataclass
class Step:
    """A node of the graph, as a call of a program."""

    node: fx.Node
    program: Program
    spec: OutputSpec
    operands: list[Any]  # nodes and floats
    outputs: list[fx.Node | None]  # for each output of the program, the node that stands for it, if it is used

    @cached_property
    def shape(self) -> Sequence[Any]:
        """That of the operands together."""
        return common_shape(self.program, [getattr(fake_value(x), "shape", ()) for x in self.operands])

    @property
    def is_our_call(self) -> bool:
        return self.node.target is OPERATOR

    @cached_property
    def keeps_kernel(self) -> bool:
        """Whether it is a call that our kernel does faster than Inductor's code would."""
        if not self.is_our_call:
            return False
        program, device = self.program, device_of(list(map(fake_value, self.operands)))
        if device.type == "cpu":  # all but piecewise arithmetic
            return program.spans_rows or any(node.op == "call" and node.args for node in walk(program.outputs))
        is_long = statically_known_true(math.prod(self.shape[axis] for axis in self.spec.axes) > _LONG_ROW)
        searches = any(node.op == "iterate" for node in walk(expand_rows(program.outputs, Machine(SINGLE))))
        return searches or (is_long and devices.runs_kernels(device))

    @property
    def used_outputs(self) -> list[fx.Node]:
        return [y for y in self.outputs if y is not None]

    @property
    def users(self) -> list[fx.Node]:
        """The nodes that read any output, in the graph's order."""
        return sorted({user for y in self.used_outputs for user in y.users})

    def is_full_size(self, x: Any) -> bool:
        """Whether reading or writing this value takes a whole pass over memory."""
        y = fake_value(x)
        if not isinstance(y, Tensor) or not are_known_equal(y.shape, self.shape):
            return False
        return not any(statically_known_true(stride == 0) for stride in y.stride())

    def erase(self) -> None:
        for node in dict.fromkeys([*self.used_outputs, self.node]):
            node.graph.erase_node(node)


def is_inside_row(index: Node) -> Node:
    return (index >= 0) & (index < length())


def step_of(node: Any) -> Step | None:
    """The step that gives this node, or None if no program can stand for it."""
    if node.target is operator.getitem and node.args[0].target is OPERATOR:
        node = node.args[0]
    if node.target is OPERATOR:
        return _our_call(node)
    if node.kwargs or getattr(fake_value(node), "dtype", None) not in FLOATS:
        return None
    if node.target in _ARITHMETIC or node.target is _CAST:
        return _arithmetic(node)
    if node.target is aten.sum.dim_IntList:
        return _sum(node, *node.args)
    if node.target in (aten.gather.default, aten.scatter_add.default):
        return _gather_or_its_gradient(node, *node.args)
    return None


def _our_call(node: Any) -> Step | None:
    program, spec, operands = decode_arguments(*node.args)
    items = {user.args[1]: user for user in node.users}
    if len(items) < len(node.users):  # two nodes stand for one output
        return None
    return Step(node, program, spec, list(operands), [items.get(index) for index in range(len(spec.dtypes))])


def _from_the_end(node: fx.Node, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(axis - fake_value(node).ndim if axis >= 0 else axis for axis in axes))


def _aten_step(node: fx.Node, inputs: dict[fx.Node, Node], y: Node, axes: Any = (), sums: Any = ()) -> Step | None:
    """The step whose one output is `y`. `inputs` has the placeholder for each node that it reads."""
    data = [fake_value(x) for x, each in inputs.items() if each.attr.role == "data"]
    if not all(isinstance(x, Tensor) and x.dtype in FLOATS for x in data):
        return None
    dtype = NAMES[fake_value(node).dtype]
    widest = "float64" if any(x.dtype == torch.float64 and x.ndim for x in data) else dtype
    program = Program("", list(inputs.values()), [y], short=_SHORT_AT_ANY_ORDER)
    return Step(node, program, OutputSpec(axes, (dtype,), widest, sums), list(inputs), [node])


def _is_constant_scalar(x: Any) -> bool:
    return getattr(x, "target", None) is aten.full.default and not x.args[0] and not isinstance(x.args[1], fx.Node)


def _arithmetic(node: Any) -> Step | None:
    inputs: dict[fx.Node, Node] = {}

    def argument(x: Any, role: Role = "data") -> Node:
        if role == "data" and _is_constant_scalar(x):
            return const(x.args[1])
        return inputs.setdefault(x, placeholder("x", role)) if isinstance(x, fx.Node) else const(x)

    if node.target is _CAST:
        y = argument(node.args[0])
    elif node.target is aten.where.self:
        y = TORCH_FUNCTIONS["where"](argument(node.args[0], "mask"), *map(argument, node.args[1:]))
    else:
        y = TORCH_FUNCTIONS[_ARITHMETIC[node.target]](*map(argument, node.args))
    return _aten_step(node, inputs, y) if inputs else None


def _sum(node: fx.Node, terms: fx.Node, axes: Sequence[int] | None, keepdim: bool = False) -> Step | None:
    if not axes or not keepdim:
        return None
    x = placeholder("x")
    return _aten_step(node, {terms: x}, x, sums=(_from_the_end(terms, axes),))


def _gather_or_its_gradient(node: fx.Node, rows: Any, axis: int, indices: Any, *scattered: Any) -> Step | None:
    """A gather of one entry from each row, or a `scatter_add` of one entry into each row of zeros."""
    shape = list(fake_value(rows).shape)
    if not shape or not statically_known_true(shape[axis] > 1):
        return None
    if not statically_known_true(shape[axis] <= LONGEST_IN_FLOAT32):  # a position must be exact as a float
        return None
    shape[axis] = 1
    if not all(isinstance(x, fx.Node) and are_known_equal(fake_value(x).shape, shape) for x in (indices, *scattered)):
        return None
    axes, index = _from_the_end(rows, [axis]), placeholder("index", "index", "row")
    if not scattered:
        x = placeholder("x")
        return _aten_step(node, {rows: x, indices: index}, pick(x, index), axes)
    if rows.target is not aten.full.default or rows.args[1] != 0:
        return None
    x = placeholder("x", "data", "row")
    if step := _aten_step(node, {scattered[0]: x, indices: index}, where(position() == index, x, 0), axes):
        step.shape = tuple(fake_value(rows).shape)  # which none of its operands has
    return step
