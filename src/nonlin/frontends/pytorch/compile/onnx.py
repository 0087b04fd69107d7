"""A call on its way to ONNX.

A built-in that ONNX has becomes that operator, alone or inside a user's formula. The rest is printed as arithmetic.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from nonlin.frontends.base import BUILT_IN_DEFINITIONS
from nonlin.frontends.pytorch.compile.aten import copy_in_order, decomposed
from nonlin.frontends.pytorch.compile.onnx_operators import ALONG_AN_AXIS, ELEMENTWISE, NoOperator, times
from nonlin.frontends.pytorch.operands import TensorOrFloat, tensors_in
from nonlin.frontends.pytorch.outputs import OutputLayout
from nonlin.frontends.pytorch.state import is_jit_tracing
from nonlin.graph.node import Node, make, substitute, walk
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec
from nonlin.targets.onnx import JitOnnxEmitter, OnnxEmitter

_MAX_PARAMETERS = 3  # of a built-in that is sought in formulas, since each subset of them gives another graph


def _as_operator(definition: Any, arguments: dict[str, Any], axes: tuple[int, ...]) -> Tensor:
    """The built-in on these arguments, by name. It raises `NoOperator` if ONNX cannot take them."""
    arguments = definition.defaults | arguments
    x = arguments.pop(definition.program.names[0])
    if not isinstance(x, Tensor) or (definition.program.spans_rows and len(axes) != 1):
        raise NoOperator
    if definition.program.spans_rows:
        return ALONG_AN_AXIS[definition.name](*axes, x, **arguments)
    function: Any = _elementwise_operator(definition.inner or definition)
    up = arguments.pop("up", None)
    y: Tensor = function(x, **arguments)
    return y if definition.inner is None else times(y, up)


@cache
def _elementwise_operator(definition: Any) -> Callable[..., Tensor] | None:
    """The built-in's own operator, or that of another with fixed parameters, as quick_gelu has swish's."""
    if definition.name in ELEMENTWISE or definition.defaults:
        return ELEMENTWISE.get(definition.name)
    general = [(each, each.program) for each in list(BUILT_IN_DEFINITIONS) if each.name in ELEMENTWISE]
    if match := _match(definition.program.outputs[0], general):
        other, (x, *parameters) = match[0], match[1].values()
        if x.op == "input" and all(value.op == "const" for value in parameters):
            values = {name: match[1][name].attr for name in other.program.names[1:]}
            return partial(ELEMENTWISE[other.name], **values)
    return None


def _has_operator(definition: Any) -> bool:
    return definition.name in ALONG_AN_AXIS or _elementwise_operator(definition.inner or definition) is not None


def _guess_inputs(pattern: Node, node: Node) -> dict[Node, Node]:
    """Walk two graphs in step as far as they agree, and note what stands where the pattern has an input."""
    found: dict[Node, Node] = {}
    pending, seen = [(pattern, node)], set()
    while pending:
        wanted, given = pending.pop()
        if wanted.op == "input":
            found.setdefault(wanted, given)
        elif wanted not in seen and (wanted.op, wanted.attr, len(wanted.args)) == (
            given.op,
            given.attr,
            len(given.args),
        ):
            seen.add(wanted)
            pending += reversed(list(zip(wanted.args, given.args, strict=True)))
    return found


def _patterns_for(program: Program) -> list[tuple[Any, Program]]:
    """The built-ins to look for in a program, each with a graph that it may have there. Larger graphs come first."""
    definitions = list(BUILT_IN_DEFINITIONS)
    with_operators = [each for each in definitions if _has_operator(each)]
    if re.sub("(_derivative|_vjp|_jvp)+$", "", program.name) in {each.name for each in definitions}:
        # A built-in is translated whole or not at all. Its bounds would not survive a runtime's Sigmoid or Tanh.
        return [(each, each.specialised(program.names)) for each in with_operators if each.name == program.name]
    patterns = []
    for definition in sorted(with_operators, key=lambda each: (-len(walk(each.program.outputs)), each.name)):
        if len(parameters := list(definition.defaults)) <= _MAX_PARAMETERS:
            for count in range(len(parameters) + 1):
                patterns += [(definition, definition.specialised(given)) for given in combinations(parameters, count)]
    return patterns


def _match(node: Node, patterns: Sequence[tuple[Any, Program]]) -> tuple[Any, dict[str, Node]] | None:
    """The built-in that this node is the result of, and its arguments. Nodes are interned, so `is` proves a guess."""
    for definition, pattern in patterns:
        inputs = _guess_inputs(pattern.outputs[0], node)
        if len(inputs) == len(pattern.inputs) and substitute(pattern.outputs, inputs)[0] is node:
            return definition, {name: inputs[x] for name, x in zip(pattern.names, pattern.inputs, strict=True)}
    return None


def _emitter_class() -> type[OnnxEmitter]:
    return JitOnnxEmitter if is_jit_tracing() else OnnxEmitter


class _BuiltInCall:
    """Stands in a graph for a built-in, as a primitive that the emitter is given a function for."""

    def __init__(self, name: str, definition: Any, numbers: dict[str, float], tensor_names: Sequence[str]) -> None:
        self.name, self.definition, self.numbers, self.tensor_names = name, definition, numbers, tensor_names
        if definition.program.spans_rows:
            self.reduces = definition.program.reduces

    def emit(self, spec: OutputSpec, layout: OutputLayout, *tensors: Tensor) -> Tensor:
        arguments: dict[str, Any] = self.numbers | dict(zip(self.tensor_names, tensors, strict=True))
        program = self.definition.specialised(arguments)
        try:
            x = arguments[program.names[0]]
            if not isinstance(x, Tensor) or x.ndim != len(layout.shape) or x.shape != layout.shape:
                raise NoOperator  # few operators broadcast their first input
            indices = [name for name in self.tensor_names if program.roles[program.names.index(name)] == "index"]
            return _as_operator(
                self.definition, arguments | {name: arguments[name].long() for name in indices}, spec.axes
            )
        except NoOperator:
            emitter = _emitter_class()(spec.precision(program), layout.shape, spec.axes, layout.device)
            return emitter.compute(program, [arguments[name] for name in program.names])[0]


def _with_built_in_calls(program: Program, operands: Sequence[TensorOrFloat]) -> tuple[Program, list[_BuiltInCall]]:
    """The program, with a call in the place of each built-in that ONNX has."""
    if any(node.op == "iterate" for node in walk(program.outputs)):  # a loop's body is evaluated on its own
        return program, []
    patterns = _patterns_for(program)
    numbers = {node: x for node, x in zip(program.inputs, operands, strict=True) if type(x) is float}
    calls: list[_BuiltInCall] = []
    rebuilt: dict[Node, Node] = {}
    for node in walk(program.outputs):
        rebuilt[node] = make(node.op, *(rebuilt[arg] for arg in node.args), attr=node.attr)
        if (match := _match(node, patterns)) is None:
            continue
        definition, arguments = match
        known = {name: x.attr if x.op == "const" else numbers.get(x) for name, x in arguments.items()}
        constants = {name: value for name, value in known.items() if value is not None}
        if tensors := {name: rebuilt[x] for name, x in arguments.items() if name not in constants}:
            calls.append(_BuiltInCall(f"{definition.name} {len(calls)}", definition, constants, list(tensors)))
            rebuilt[node] = make("call", *tensors.values(), attr=calls[-1])
    outputs = [rebuilt[y] for y in program.outputs]
    return Program(program.name, program.inputs, outputs, short=program.short, per_row=program.per_row), calls


def _alone_as_operator(call: _BuiltInCall, operands: dict[str, Any], spec: OutputSpec) -> Tensor:
    """A built-in that is the whole program. Unlike one in a formula, it stays in float16 if its tensors are."""
    arguments: dict[str, Any] = call.numbers | {name: operands[name] for name in call.tensor_names}
    floats = [x for x in tensors_in(arguments.values()) if x.is_floating_point()]
    is_half = spec.widest == "float16" and all(x.dtype == torch.float16 for x in floats)
    roles = dict(zip(call.definition.program.names, call.definition.program.roles, strict=True))
    for name in call.tensor_names:
        if roles[name] in ("data", "parameter"):  # ONNX has few operators in bfloat16
            arguments[name] = arguments[name].to(torch.float16 if is_half else torch.float32)
    return _as_operator(call.definition, arguments, spec.axes)


def translated(program: Program, spec: OutputSpec, operands: Sequence[TensorOrFloat]) -> list[Tensor]:
    """The outputs, from torch calls that the ONNX exporters translate without loss."""
    if spec.widest == "float64":  # ONNX Runtime has few of the operators in float64
        return decomposed(program, spec, operands, _emitter_class())
    layout = OutputLayout(program, spec, operands)
    rewritten, calls = _with_built_in_calls(program, operands)
    root, *other_outputs = rewritten.outputs
    is_alone = not other_outputs and root.attr in calls and [x.op for x in root.args] == ["input"] * len(root.args)
    if is_alone and layout.template == 0 and root.args[0] is rewritten.inputs[0] and not spec.sums:
        by_node = dict(zip(rewritten.inputs, operands, strict=True))
        tensors = dict(zip(root.attr.tensor_names, map(by_node.get, root.args), strict=True))
        try:
            y = _alone_as_operator(root.attr, tensors, spec)
            return [copy_in_order(y.to(layout.dtypes[0]), layout.axis_order(0, operands))]
        except NoOperator:
            return decomposed(program, spec, operands, _emitter_class())
    functions = {call.name: partial(call.emit, spec, layout) for call in calls}
    return decomposed(rewritten, spec, operands, partial(_emitter_class(), functions=functions))
