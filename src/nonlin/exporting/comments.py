"""The sentences in the comment of an exported function: its formula, its fixed parameters and its error bound."""

import math
from collections.abc import Mapping

from nonlin.api.base import Activation
from nonlin.exporting.arguments import Specialised
from nonlin.graph.node import Node, Operand, walk
from nonlin.graph.primitive import DOUBLE, Machine
from nonlin.graph.program import Program
from nonlin.targets.source.dialect import Dialect, Expression
from nonlin.targets.source.scope import Scope
from nonlin.targets.source.simplify import simplify
from nonlin.targets.source.text import NamePool

_LONGEST_FORMULA = 40  # nodes; beyond this the code says it better than a comment
_SHADER_BOUND = "Relative error: under 1e-4 down to results of 1e-30, away from its zeros."
_IN_ASCII = str.maketrans({"·": " * ", "−": "-", "ε": " eps", "α": "alpha"})
MASK = "Entries whose mask is 0 are left out."


def summary(activation: Activation, fixed: Mapping[str, Operand]) -> list[str]:
    """Return the docstring's first paragraph, which for a built-in holds the formula, and the fixed parameters."""
    definition, program = activation.definition, activation.definition.program
    paragraphs = [definition.doc.split("\n\n")[0]]
    if definition.ulp is None and len(walk(program.outputs)) <= _LONGEST_FORMULA and not program.spans_rows:
        paragraphs.append(_formula(program))
    # A parameter whose default is None has no effect, and neither has the default scale of logits.
    neutral = [name for name, entry in definition.signature.parameters.items() if entry.default is None]
    if "mask" in program.roles:
        neutral.append("scale")
    shown = [
        f"{name} = {'None' if isinstance(value, Node) else format(value, '.16g')}"
        for name, value in fixed.items()
        if name in activation.bound or name not in neutral
    ]
    return [*paragraphs, f"Here {', '.join(shown)}."] if shown else paragraphs


def _formula(program: Program) -> str:
    known = {node: Expression(node.attr.name) for node in program.inputs}
    scope = Scope(Dialect(), NamePool(program.names.__contains__), {}, known)
    lines, results = scope.evaluate(simplify(program.outputs, Machine(DOUBLE)).roots)
    steps = f", with {' '.join(lines).removesuffix(';')}" if lines else ""
    return f"Formula: {', '.join(results)}{steps}."


def value_bound(function: Specialised, to: str) -> str:
    definition = function.activation.definition
    if definition.ulp is None:
        return "Error: a few ULP for each function in it, which its algebra may magnify. `nonlin check` measures it."
    if to == "wgsl" and not function.program.returns.integer:
        return _SHADER_BOUND
    if definition.bound:
        return f"Error bound, at any row length: {definition.bound.text.translate(_IN_ASCII)}."
    if definition.rounds({**function.fixed, **dict.fromkeys(function.chosen, math.nan)}):
        return f"Error: at most {definition.ulp:g} ULP + 4 eps * |x * f'(x)|."
    return f"Error: at most {definition.ulp:g} ULP."


def slope(name: str, activation: Activation, to: str) -> str:
    if activation.definition.ulp is None:
        return f"The slope of {name}."
    bound = _SHADER_BOUND if to == "wgsl" else "Error: at most 8 ULP + 4 eps * |x * f''(x)|."
    return f"The slope of {name}. {bound}"


def layout(function: Specialised) -> str:
    """Return the sentences that say how the rows of a function along an axis lie, and which entries count."""
    sentences = [f"{function.program.names[0]} holds rows of cols entries, one after another."]
    if "mask" in function.definition.program.roles:
        sentences.append("Entries of -infinity are left out.")
    if "mask" in function.program.roles:
        sentences.append(MASK)
    return " ".join(sentences)
