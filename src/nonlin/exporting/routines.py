"""What is printed for an activation: its routines, with their names and comments."""

import numpy as np

from nonlin.api.base import Activation
from nonlin.exporting.int8 import Quantization, int8_table
from nonlin.graph.node import walk
from nonlin.graph.primitive import DOUBLE, Machine
from nonlin.graph.program import Program
from nonlin.targets.source.c.tables import Table
from nonlin.targets.source.dialect import Dialect, Expression
from nonlin.targets.source.printer import Routine
from nonlin.targets.source.scope import Scope
from nonlin.targets.source.simplify import simplify
from nonlin.targets.source.text import Names, variable_name

_LONGEST_FORMULA = 40  # nodes; beyond this the code says it better than a comment
_SHADER_BOUND = "Relative error: under 1e-4 down to results of 1e-30, away from its zeros."
_IN_ASCII = str.maketrans({"·": " * ", "−": "-", "ε": " eps"})
_MASK = (
    "Entries whose mask is 0 are left out. The mask holds whole rows. If it has fewer than x, it repeats: one row or "
    "one causal matrix serves a whole batch."
)


def routines_of(name: str, activation: Activation, to: str, derivatives: bool) -> list[Routine]:
    values = _parameters(activation)
    general = activation.definition.program
    if any(x.attr.role == "index" and x.attr.name not in values for x in general.inputs):
        raise ValueError(f"cannot export {activation.__name__}, which takes integers: export log_softmax instead")
    program, comment = general.fixed(values), [*_formula(activation, values), _value_bound(activation, values, to)]
    if not program.spans_rows:
        slopes = _derivatives(name, activation, program, to) if derivatives else []
        return [Routine(name, program, comment), *slopes]
    layout = "x holds rows of cols entries, one after another" + ", and y one result for each" * program.reduces
    has_mask = "mask" in general.roles
    routines = [Routine(name, program, [*comment, f"{layout}." + " Entries of -infinity are left out." * has_mask])]
    if to == "wgsl" and has_mask:
        masked = general.fixed({key: value for key, value in values.items() if key != "where"})
        routines.append(Routine(f"{name}_masked", masked, [f"{name} with a mask.", _MASK]))
    return [
        *routines,
        *(_backward(each, by) for each in routines for by in range(len(activation.inputs) * derivatives)),
    ]


def table_of(name: str, activation: Activation, quantization: Quantization) -> Table:
    entries, q = int8_table(activation, quantization).tolist(), quantization
    codes = (
        f"The input is {float(q.input_scale)!r} * (code - {q.input_zero_point}), and the output "
        f"{float(q.output_scale)!r} * (code - {q.output_zero_point}). Error: at most half a step, unless it saturates."
    )
    return Table(name, entries, [*_formula(activation, _parameters(activation)), codes.replace("- -", "+ ")])


def _parameters(activation: Activation) -> dict[str, float]:
    """The value of each parameter that has one. Any other stays an argument."""
    values = dict(activation.definition.defaults)
    if activation.definition.program.spans_rows and activation.bound.get("axis", -1) != -1:
        raise ValueError(f"exported {activation.__name__} works on the last axis: export it with no axis bound")
    for name, value in activation.bound.items():
        if name in activation.definition.program.names and value is not None:
            if np.size(value) != 1:
                raise ValueError(f"cannot export {activation.__name__} with an array for {name}: bind one number")
            values[name] = float(np.asarray(value).item())
    return values


def _formula(activation: Activation, values: dict[str, float]) -> list[str]:
    """The summary of the docstring, which for a built-in holds the formula, and the parameters."""
    definition = activation.definition
    paragraphs = [definition.doc.split("\n\n")[0]]
    if (
        definition.ulp is None
        and len(walk(definition.program.outputs)) <= _LONGEST_FORMULA
        and not definition.program.spans_rows
    ):
        program = definition.program
        known = {node: Expression(node.attr.name) for node in program.inputs}
        scope = Scope(Dialect(), Names(program.names.__contains__), {}, known)
        lines, (result,) = scope.evaluate(simplify(program.outputs, Machine(DOUBLE)).roots)
        paragraphs.append(f"Formula: {result}" + f", with {' '.join(lines)[:-1]}" * bool(lines) + ".")
    unstated = ("scale", "bias", "where", "top_k") if "mask" in definition.program.roles else ()
    shown = [name for name in values if name in activation.bound or name not in unstated]
    if shown:
        paragraphs.append(f"Here {', '.join(f'{name} = {values[name]:.16g}' for name in shown)}.")
    return paragraphs


def _value_bound(activation: Activation, values: dict[str, float], to: str) -> str:
    definition = activation.definition
    if definition.ulp is None:
        return "Error: a few ULP for each function in it, which its algebra may magnify. `nonlin check` measures it."
    if to == "wgsl":
        return _SHADER_BOUND
    if definition.bound:
        return f"Error bound, at any row length: {definition.bound.text.translate(_IN_ASCII)}."
    return f"Error: at most {definition.ulp:g} ULP" + " + 4 eps * |x * f'(x)|" * definition.rounds(values) + "."


def _derivatives(name: str, activation: Activation, program: Program, to: str) -> list[Routine]:
    if len(activation.inputs) > 1:
        return [
            Routine(
                f"{name}_derivative_{variable_name(x)}", program.derivative(1, by), [f"The slope of {name} by {x}."]
            )
            for by, x in enumerate(activation.inputs)
        ]
    bound = _SHADER_BOUND if to == "wgsl" else "Error: at most 8 ULP + 4 eps * |x * f''(x)|."
    comment = f"The slope of {name}." + f" {bound}" * (activation.definition.ulp is not None)
    return [Routine(f"{name}_derivative", program.derivative(), [comment])]


def _backward(forward: Routine, by: int) -> Routine:
    x, is_only = variable_name(forward.program.names[by]), forward.program.roles.count("data") == 1
    comment = (
        f"The backward pass of {forward.name}: the gradient d{x} by its input {x}, from the gradient dy by its result."
    )
    notes = [comment, *["dy has one entry for each row."] * forward.program.reduces]
    return Routine(f"{forward.name}_vjp" + f"_{x}" * (not is_only), forward.program.vjp((by,)), notes, f"d{x}")
