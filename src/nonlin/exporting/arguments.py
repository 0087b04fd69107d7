"""Decide what an exported function takes: which parameters are fixed, and how many values each argument holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from nonlin.api.base import Activation
from nonlin.api.binding import suggestion
from nonlin.api.definition import Definition
from nonlin.api.loss import CrossEntropy
from nonlin.api.requirements import checks_of
from nonlin.frontends.wrappers import unwrap_variable
from nonlin.graph.guards import guarded
from nonlin.graph.node import Node, Operand
from nonlin.graph.ops import length
from nonlin.graph.program import Program
from nonlin.runtime.checks import fitted_checks
from nonlin.targets.source.routine import Span

SPANS: tuple[Span, ...] = get_args(Span)
# For each extent of a program's input, the spans that it can have. The first is the default.
_SPANS_OF_EXTENT: dict[str, tuple[Span, ...]] = {
    "element": ("element", "column", "row", "scalar"),
    "row": ("row", "scalar"),
    "dropped": ("row", "scalar"),
    "scalar": ("scalar",),
}
_ROW_LENGTH = "classes"  # the input by which the loss learns the length of a row


@dataclass(frozen=True, eq=False)
class Specialised:
    """An activation with its fixed parameters compiled in."""

    activation: Activation
    definition: Definition
    program: Program
    spans: Mapping[str, Span]  # of each input of the program
    chosen: Mapping[str, Span]  # those of them that the user named
    fixed: Mapping[str, Operand]
    is_summed: bool  # whether the result is the sum of the program's output over everything


def argument_names(activation: Activation) -> list[str]:
    """Return the inputs and parameters that `arguments` may name."""
    names = activation.definition.program.names
    return [name for name in names if name in activation.definition.signature.parameters]


def spans_by_function(arguments: Any, functions: Sequence[tuple[str, Activation]]) -> list[dict[str, Span]]:
    """Check the user's `arguments`, and return the part that applies to each function.

    A key is an argument's name, for every function that has it, or `function.name` for one function.
    """
    if not isinstance(arguments, Mapping):
        raise TypeError(f'arguments must be a dict, such as {{"weight": "column"}}, not {type(arguments).__name__}')
    known = [key for function, f in functions for name in argument_names(f) for key in (name, f"{function}.{name}")]
    for key, span in arguments.items():
        if key not in known:
            choices = ", ".join(dict.fromkeys(name for name in known if "." not in name))
            raise ValueError(
                f"arguments names {key!r}, which is no input or parameter of what is exported: those are {choices}."
                + suggestion(str(key), dict.fromkeys(known))
            )
        if hasattr(span, "shape") and not isinstance(span, str):
            raise ValueError(
                f"arguments gives {key} as an array, but exported code holds no arrays. The caller passes the values, "
                f"so say how many there are, with one of {', '.join(map(repr, SPANS))}."
            )
        if not isinstance(span, str) or span not in SPANS:
            raise ValueError(
                f"arguments gives {key} as {span!r}, but it must be one of {', '.join(map(repr, SPANS))}."
                + suggestion(str(span), SPANS)
            )
    found = []
    for function, f in functions:
        spans = {name: arguments.get(f"{function}.{name}", arguments.get(name)) for name in argument_names(f)}
        found.append({name: span for name, span in spans.items() if span is not None})
    return found


def fixed_values(activation: Activation, definition: Definition, chosen: Mapping[str, Span]) -> dict[str, Operand]:
    """Return the value of each parameter that has one and is not chosen. Any other stays an argument."""
    values: dict[str, Operand] = dict(definition.defaults)
    for name, bound in activation.bound.items():
        if name not in definition.program.names or name in chosen:
            continue
        if bound is None:
            values[name] = definition.if_none[name]
        elif np.size(value := unwrap_variable(bound)) == 1:
            values[name] = float(np.asarray(value).item())
        else:
            raise ValueError(
                f"cannot export {activation.__name__} with an array for {name}: bind one number, or let the caller "
                f'pass the array, as with arguments={{"{name}": "column"}}'
            )
    return {name: value for name, value in values.items() if name not in chosen}


def specialise(activation: Activation, chosen: Mapping[str, Span], dtype: str) -> Specialised:
    """Compile the fixed parameters in. A meaningless value for a chosen one makes the results that it feeds NaN."""
    name, definition = activation.__name__, activation.definition
    if definition.program.spans_rows and activation.bound.get("axis", -1) != -1:
        raise ValueError(f"exported {name} works on the last axis: export it with no axis bound")
    reduction = activation.bound.get("reduction", "none")
    if reduction == "mean":
        raise ValueError(
            f'cannot export {name} with reduction="mean", since exported code sees each row alone: bind '
            'reduction="sum" or "none", and divide by the weight of the rows that count'
        )
    if isinstance(activation, CrossEntropy) and chosen.get("labels") in ("element", "column"):
        definition = activation.forms.of_probabilities.definition
    fixed = fixed_values(activation, definition, chosen)
    program = definition.program.fixed(
        {_ROW_LENGTH: length(), **fixed} if isinstance(activation, CrossEntropy) else fixed
    )
    spans = {x.attr.name: _span(name, x, chosen) for x in program.inputs}
    if reduction == "sum" and "element" not in spans.values():
        raise ValueError(f'the sum of {name} needs something to run over: leave one of its inputs as "element"')

    checks = checks_of(name, definition.requirements, program.names, fixed)  # type: ignore[arg-type]
    conditions = [
        (check.positions, check.holds)
        for check in fitted_checks(checks, dtype)
        if check.needs_guard and any(program.names[at] in chosen for at in check.positions)
    ]
    if conditions:
        program = guarded(program, conditions)
    return Specialised(activation, definition, program, spans, chosen, fixed, reduction == "sum")


def _span(function: str, x: Node, chosen: Mapping[str, Span]) -> Span:
    allowed = _SPANS_OF_EXTENT[x.attr.extent]
    span = chosen.get(x.attr.name, allowed[0])
    if span not in allowed:
        amount = "one value for each row" if "row" in allowed else "one value"
        raise ValueError(
            f"{x.attr.name} of {function} holds at most {amount}, so it cannot be {span!r}: "
            f"choose {' or '.join(map(repr, allowed))}"
        )
    return span
