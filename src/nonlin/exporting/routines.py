"""The routines that are printed for an activation: its value, its slopes and its backward passes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nonlin.api.base import Activation
from nonlin.api.reduction import Loss
from nonlin.exporting import comments
from nonlin.exporting.arguments import Specialised, fixed_values, specialise
from nonlin.exporting.int8 import Quantization, int8_table
from nonlin.graph.node import Node, placeholder, substitute
from nonlin.graph.ops import row_sum
from nonlin.graph.program import Program
from nonlin.targets.source.c.tables import LookupTable
from nonlin.targets.source.routine import Argument, Routine, Span, kind_of
from nonlin.targets.source.text import variable_name

_LAYOUTS = {
    "gate_first": "its cols gate values, then its cols up values",
    "gate_last": "its cols up values, then its cols gate values",
    "interleaved": "cols pairs of a gate value and an up value",
}


def routines_of(
    name: str, activation: Activation, chosen: Mapping[str, Span], to: str, dtype: str, *, derivatives: bool
) -> list[Routine]:
    function = specialise(activation, chosen, dtype)
    comment = [*comments.summary(activation, function.fixed), comments.value_bound(function, to)]
    if function.program.spans_rows:
        comment.append(comments.layout(function))
    variants = {name: (function, comment)}
    if to == "wgsl" and "where" in function.fixed and "mask" in function.definition.program.roles:
        masked = specialise(activation, {**chosen, "where": "element"}, dtype)  # a shader cannot rely on infinities
        variants[f"{name}_masked"] = masked, [f"{name} with a mask.", comments.MASK]
    routines = [_forward(each, variant, notes, to) for each, (variant, notes) in variants.items()]
    if derivatives and routines[0].has_function:
        routines += _slopes(name, function, to)
    if derivatives and (chosen or isinstance(activation, Loss) or not routines[0].has_function):
        for each, (variant, _) in variants.items():
            routines += [_backward(each, variant, (by,), to) for by in _differentiable(variant)]
    return routines


def packed_routines_of(
    name: str, activation: Activation, chosen: Mapping[str, Span], to: str, dtype: str, *, derivatives: bool
) -> list[Routine]:
    """Return the routines of `activation.packed`, for each layout."""
    function = specialise(activation, chosen, dtype)
    if any(function.spans[x] != "element" for x in activation.inputs):
        raise ValueError(f"{name} takes gate and up from one array, so arguments cannot name either")
    routines = []
    for layout, contents in _LAYOUTS.items():
        comment = [*comments.summary(activation, function.fixed), comments.value_bound(function, to)]
        unpacked = [_forward(f"{name}_{layout}", function, [*comment, f"Each row of x holds {contents}."], to)]
        if derivatives:
            gradients = [(0, 1), *((by,) for by in _differentiable(function)[2:])]
            unpacked += [_backward(f"{name}_{layout}", function, by, to, is_packed=True) for by in gradients]
        for routine in unpacked:
            inputs, outputs = _pack(routine.inputs, "", layout), _pack(routine.outputs, "d", layout)
            routines.append(replace(routine, inputs=inputs, outputs=outputs, has_rows=True, has_function=False))
    return routines


def table_of(name: str, activation: Activation, quantization: Quantization) -> LookupTable:
    entries, q = int8_table(activation, quantization).tolist(), quantization
    codes = (
        f"The input is {float(q.input_scale)!r} * (code - {q.input_zero_point}), and the output "
        f"{float(q.output_scale)!r} * (code - {q.output_zero_point}). Error: at most half a step, unless it saturates."
    )
    summary = comments.summary(activation, fixed_values(activation, activation.definition, {}))
    return LookupTable(name, entries, [*summary, codes.replace("- -", "+ ")])


def _pack(arguments: Sequence[Argument], prefix: str, layout: str) -> tuple[Argument, ...]:
    """Join the arguments for the gate and the up values, whose names start with `prefix`, into one."""
    names = [x.name for x in arguments]
    if f"{prefix}gate" not in names:
        return tuple(arguments)
    at = names.index(f"{prefix}gate")
    packed = Argument(f"{prefix}x", (*arguments[at].nodes, *arguments[at + 1].nodes), layout=layout)
    return (*arguments[:at], packed, *arguments[at + 2 :])


def _differentiable(function: Specialised) -> list[int]:
    """Return the positions of the inputs that have a backward pass."""
    program = function.program
    if len(program.returns.integer) == len(program.outputs):
        return []
    return [at for at, role in enumerate(program.roles) if role in ("data", "parameter")]


def _result_spans(function: Specialised) -> list[Span]:
    return ["scalar" if function.is_summed else "row" if flag else "element" for flag in function.program.per_row]


def _result_names(function: Specialised) -> list[str]:
    count = len(function.program.outputs)
    return [f"y{index}" for index in range(count)] if count > 1 else ["y"]


def _forward(name: str, function: Specialised, comment: Sequence[str], to: str) -> Routine:
    program = function.program
    outputs = [
        Argument(result, (), span, "index" if index in program.returns.integer else "real")
        for index, (result, span) in enumerate(zip(_result_names(function), _result_spans(function), strict=True))
    ]
    if function.is_summed:
        comment = [*comment, "y is the sum of the losses."]
    elif isinstance(function.activation, Loss):
        comment = [*comment, f"It gives the value for each {outputs[0].span}, and takes no mean."]
    routine = _routine(name, function, program, outputs, comment, to)
    is_all_real = all(x.kind == "real" for x in routine.arguments)
    return replace(routine, has_function=routine.is_elementwise and len(outputs) == 1 and is_all_real)


def _inputs(function: Specialised) -> list[Argument]:
    inputs = function.program.inputs
    return [Argument(x.attr.name, (), function.spans[x.attr.name], kind_of(x)) for x in inputs]


def _slopes(name: str, function: Specialised, to: str) -> list[Routine]:
    inputs, routines = function.activation.inputs, []
    for by, x in enumerate(inputs):
        if len(inputs) == 1:
            spelled, comment = f"{name}_derivative", comments.slope(name, function.activation, to)
        else:
            spelled, comment = f"{name}_derivative_{variable_name(x)}", f"The slope of {name} by {x}."
        slope = function.program.derivative(1, by)
        routine = _routine(spelled, function, slope, [Argument("y", ())], [comment], to)
        routines.append(replace(routine, has_function=True))
    return routines


def _backward(name: str, function: Specialised, by: tuple[int, ...], to: str, *, is_packed: bool = False) -> Routine:
    """Return the backward pass for the inputs at these positions. It takes a cotangent for each real result."""
    program = function.program
    real = tuple(index for index in range(len(program.outputs)) if index not in program.returns.integer)
    results, spans = _result_names(function), _result_spans(function)
    cotangents = [Argument(f"d{results[index]}", (), spans[index]) for index in real]
    inputs = _inputs(function)
    gradients = [Argument(f"d{inputs[at].name}", (), inputs[at].span) for at in by]

    is_main = by[0] == 0 and (is_packed or program.roles.count("data") == 1)
    x = "x" if is_main and is_packed else variable_name(program.names[by[0]])
    comment = [
        f"The backward pass of {name}: the gradient d{x} by its input {x}, from the gradient by each result"
        f" ({', '.join(dy.name for dy in cotangents)})."
    ]
    if not gradients[0].varies_across_rows:
        comment.append(f"d{x} is overwritten with the sum over the rows, and may not overlap an input.")
    spelled = f"{name}_vjp" if is_main else f"{name}_vjp_{x}"
    return _routine(spelled, function, program.select(real).vjp(by), gradients, comment, to, cotangents)


def _routine(
    name: str,
    function: Specialised,
    program: Program,
    outputs: Sequence[Argument],
    comment: Sequence[str],
    to: str,
    cotangents: Sequence[Argument] = (),
) -> Routine:
    """Return the routine for the function's own program, or for one derived from it. The arguments get their nodes."""
    inputs = [*cotangents, *_inputs(function)]
    shared = tuple(at for at, x in enumerate(program.inputs) if x.per_element and not inputs[at].varies_along_row)
    # An output with a value for each entry is summed along the row, if its argument has room for only one.
    is_summed = [not (flag or y.varies_along_row) for y, flag in zip(outputs, program.per_row, strict=True)]
    if program.spans_rows:
        program = program.sharing(shared)
        input_nodes, output_nodes = list(program.inputs), list(program.outputs)
    else:  # such a program keeps no extents
        new = {x: placeholder(x.attr.name, x.attr.role, "row") for x in map(program.inputs.__getitem__, shared)}
        input_nodes, output_nodes = substitute(program.inputs, new), substitute(program.outputs, new)
    output_nodes = [row_sum(y) if flag else y for y, flag in zip(output_nodes, is_summed, strict=True)]
    is_elementwise = not function.program.spans_rows and all(y.span == "element" for y in outputs)
    has_rows = function.program.spans_rows or any(x.span in ("row", "column") for x in inputs)
    if to == "wgsl" and not is_elementwise:  # workgroups share a sum by rows
        has_rows = True
    arguments = _with_nodes(inputs, input_nodes), _with_nodes(outputs, output_nodes)
    return Routine(name, *arguments, comment, has_rows=has_rows, is_elementwise=is_elementwise)


def _with_nodes(arguments: Sequence[Argument], nodes: Sequence[Node]) -> tuple[Argument, ...]:
    return tuple(argument._replace(nodes=(node,)) for argument, node in zip(arguments, nodes, strict=True))
