"""The nodes of a compiler's graph that a program can stand for: our operator, and the arithmetic around it."""

import math
import operator
from collections.abc import Callable, Sequence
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
from nonlin.graph.node import Node, const, placeholder, walk
from nonlin.graph.ops import length, position, row_sum, where
from nonlin.graph.primitive import SINGLE, Machine
from nonlin.graph.program import Program
from nonlin.runtime.call import LONGEST_IN_FLOAT32, OutputSpec, common_shape

aten = torch.ops.aten
_ARITHMETIC: dict[Any, Callable[..., Node]] = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.neg.default: operator.neg,
    aten.where.self: where,
    torch.ops.prims.convert_element_type.default: lambda x, dtype: x,
}
_LONG_ROW = 8192  # beyond this, Inductor's GPU code reads a row more than once
_ANY_ORDER = 3  # arithmetic has no polynomials, short or long


def fake_value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def is_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Of sizes that may be symbolic, without a guard."""
    return statically_known_true(sym_eq(tuple(first), tuple(second)))


@dataclass
class Step:
    """`outputs` has the node that stands for each output of the program, or None if that is unused."""

    node: fx.Node
    program: Program
    spec: OutputSpec
    operands: list[Any]  # nodes and floats
    outputs: list[fx.Node | None]

    @cached_property
    def shape(self) -> Sequence[Any]:
        return common_shape(self.program, [getattr(fake_value(x), "shape", ()) for x in self.operands])

    @cached_property
    def keeps_kernel(self) -> bool:
        """Whether it is a call that our kernel does faster than Inductor's code would."""
        if self.node.target is not OPERATOR:
            return False
        program, device = self.program, device_of(list(map(fake_value, self.operands)))
        if device.type == "cpu":  # all but piecewise arithmetic
            return program.spans_rows or any(node.op == "call" and node.args for node in walk(program.outputs))
        is_long = statically_known_true(math.prod(self.shape[axis] for axis in self.spec.axes) > _LONG_ROW)
        searches = any(node.op == "iterate" for node in walk(expand_rows(program.outputs, Machine(SINGLE))))
        return searches or (is_long and devices.runs_kernels(device))

    @property
    def users(self) -> list[fx.Node]:
        return sorted({user for y in self.outputs if y is not None for user in y.users})

    def is_whole(self, x: Any) -> bool:
        """Whether it takes a whole pass over memory."""
        y = fake_value(x)
        return isinstance(y, Tensor) and is_same(y.shape, self.shape) and not any(is_same([s], [0]) for s in y.stride())

    def erase(self) -> None:
        for node in dict.fromkeys([*filter(None, self.outputs), self.node]):
            node.graph.erase_node(node)


def pick(values: Node, index: Node) -> Node:
    return row_sum(where(position() == index, values, 0))


def is_inside(index: Node) -> Node:
    return (index >= 0) & (index < length())


def step_of(node: Any) -> Step | None:
    if node.target is operator.getitem and node.args[0].target is OPERATOR:
        node = node.args[0]
    if node.target is OPERATOR:
        program, spec, operands = decode_arguments(*node.args)
        items = {user.args[1]: user for user in node.users}
        outputs = [items.get(index) for index in range(len(spec.dtypes))]
        return Step(node, program, spec, list(operands), outputs) if len(items) == len(node.users) else None
    if node.kwargs or getattr(fake_value(node), "dtype", None) not in FLOATS:
        return None
    if node.target in _ARITHMETIC:
        return _arithmetic(node)
    if node.target is aten.sum.dim_IntList and node.args[1] and node.args[2:] == (True,):
        x, axes = placeholder("x"), _from_the_end(node.args[0], node.args[1])
        return _step(node, {node.args[0]: x}, x, sums=(axes,))
    return _indexing(node) if node.target in (aten.gather.default, aten.scatter_add.default) else None


def _from_the_end(node: fx.Node, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(axis - fake_value(node).ndim * (axis >= 0) for axis in axes))


def _step(node: fx.Node, inputs: dict[fx.Node, Node], y: Node, axes: Any = (), sums: Any = ()) -> Step | None:
    data = [fake_value(x) for x, each in inputs.items() if each.attr.role == "data"]
    if not all(isinstance(x, Tensor) and x.dtype in FLOATS for x in data):
        return None
    dtype = NAMES[fake_value(node).dtype]
    spec = OutputSpec(
        axes, (dtype,), "float64" if any(x.dtype == torch.float64 and x.ndim for x in data) else dtype, sums
    )
    return Step(node, Program("", list(inputs.values()), [y], short=_ANY_ORDER), spec, list(inputs), [node])


def _arithmetic(node: fx.Node) -> Step | None:
    inputs: dict[fx.Node, Node] = {}

    def argument(x: Any, role: Any) -> Any:
        if role == "data" and getattr(x, "target", None) is aten.full.default and not x.args[0]:
            x = x if isinstance(x.args[1], fx.Node) else x.args[1]
        if isinstance(x, fx.Node):
            return inputs.setdefault(x, placeholder("x", role))
        return x if isinstance(x, torch.dtype) else const(x)

    roles = ["mask"] * (node.target is aten.where.self) + ["data"] * 2
    y = _ARITHMETIC[node.target](*map(argument, node.args, roles))
    return _step(node, inputs, y) if inputs else None


def _indexing(node: Any) -> Step | None:
    """A gather of one entry from each row, or its backward pass."""
    rows, axis, indices, *source = node.args
    shape = list(fake_value(rows).shape)
    if (
        not shape
        or not statically_known_true(shape[axis] > 1)
        or not statically_known_true(shape[axis] <= LONGEST_IN_FLOAT32)
    ):
        return None
    shape[axis], axes, index = 1, _from_the_end(rows, [axis]), placeholder("index", "index", "row")
    if not all(isinstance(x, fx.Node) and is_same(fake_value(x).shape, shape) for x in (indices, *source)):
        return None
    x = placeholder("x", "data", "row" if source else "element")
    if not source:
        return _step(node, {rows: x, indices: index}, pick(x, index), axes)
    if rows.target is not aten.full.default or rows.args[1] != 0:
        return None
    if step := _step(node, {source[0]: x, indices: index}, where(position() == index, x, 0), axes):
        step.shape = tuple(fake_value(rows).shape)  # which no operand of its own has
    return step
