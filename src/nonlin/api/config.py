"""An activation as the plain data that Keras saves. Loading imports nothing and runs no code from the file.

Keras truncates the old checkpoint before it asks for this, so no activation that can be called may be refused.
"""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import astuple
from numbers import Real
from typing import Any

import numpy as np

from nonlin.api.definition import Definition
from nonlin.api.names import KINDS
from nonlin.frontends.wrappers import unwrap_variable
from nonlin.graph.node import Input
from nonlin.graph.primitive import Primitive, find_primitive
from nonlin.graph.program import restore_program
from nonlin.runtime.call import dtype_name
from nonlin.targets.emitter import BIT_STEPS

_PACKAGE = "nonlin"


def register_with_keras() -> None:
    """Keras loads only the classes that it has been told of."""
    if saving := getattr(sys.modules.get("keras"), "saving", None):
        for kind in KINDS.values():
            saving.register_keras_serializable(_PACKAGE)(kind)


def to_config(definition: Definition, bound: Mapping[str, Any]) -> dict[str, Any]:
    register_with_keras()
    config: dict[str, Any] = {
        "to_load": "import nonlin.keras",  # Keras shows the config when it does not know the class
        "name": definition.name,
        "bound": {name: dtype_name(x) if name == "dtype" else _plain(x) for name, x in bound.items()},
    }
    if _built_in(definition.name) is not definition:
        _, nodes, *counts = definition.program.__reduce__()[1]
        config["formula"] = {
            "graph": _plain([[(op, repr(attr) if op == "const" else attr, args) for op, attr, args in nodes], *counts]),
            "arguments": [
                [entry.name, int(entry.kind), *([] if entry.default is entry.empty else [_plain(entry.default)])]
                for entry in definition.signature.parameters.values()
            ],
            "requires": [entry for entry in definition.requires if isinstance(entry, str)],
            "defaults": definition.defaults,
        }
    return config


def from_config(config: Mapping[str, Any]) -> tuple[Definition, dict[str, Any]]:
    name, formula = str(config["name"]), config.get("formula")
    bound = {key: np.array(x) if isinstance(x, list) and key != "axis" else x for key, x in config["bound"].items()}
    if formula is None:
        if (definition := _built_in(name)) is None:
            raise ValueError(f"this version of nonlin has no activation named {name!r}")
        return definition, bound
    nodes, *counts = formula["graph"]
    program = restore_program(name, [(_word(op), _attr(op, attr), args) for op, attr, args in nodes], *counts)
    arguments = [
        inspect.Parameter(argument, kind, default=default[0] if default else inspect.Parameter.empty)
        for argument, kind, *default in formula["arguments"]
    ]
    defaults = {key: float(value) for key, value in formula["defaults"].items()}
    return Definition(program, inspect.Signature(arguments), defaults, "", "", tuple(formula["requires"])), bound


def _built_in(name: str) -> Definition | None:
    return getattr(getattr(sys.modules[_PACKAGE], name, None), "definition", None)


def _plain(value: Any) -> Any:
    """Numbers, text and lists of those. A variable gives its present value."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Input | Primitive):
        return list(astuple(value)) if isinstance(value, Input) else value.name
    value = unwrap_variable(value)
    return (
        value if hasattr(value, "tolist") else np.asarray(value, float if isinstance(value, Real) else None)
    ).tolist()


def _attr(op: str, attr: Any) -> Any:
    if op == "input":
        name, role, extent, *others = attr
        return Input(*_word((name, role, extent)), *others)
    return float(attr) if op == "const" else find_primitive(attr) if op == "call" else _word(attr)


def _word(value: Any) -> Any:
    """Text in a graph is printed into source code, so a file may supply only names and operators."""
    if isinstance(value, list | tuple):
        return tuple(map(_word, value))
    if value is None or isinstance(value, int | float) or str(value).isidentifier() or value in list(BIT_STEPS):
        return value
    raise ValueError(f"the saved formula is damaged: {value!r} is not a name")
