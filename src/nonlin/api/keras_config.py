"""Convert an activation to and from the plain data that Keras saves.

Loading imports nothing and runs no code from the file.
Keras truncates the old checkpoint before it asks for this, so no activation that can be called may be refused.
"""

import inspect
import sys
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from nonlin.api.definition import Definition
from nonlin.api.graph_references import KINDS
from nonlin.frontends.wrappers import unwrap_variable
from nonlin.graph import storage
from nonlin.runtime.call import dtype_name

_PACKAGE = "nonlin"


def register_with_keras() -> None:
    """Register the classes of activations with Keras, which loads only the classes that it knows."""
    if saving := getattr(sys.modules.get("keras"), "saving", None):
        for kind in KINDS.values():
            saving.register_keras_serializable(_PACKAGE)(kind)


def to_config(definition: Definition, bound: Mapping[str, Any]) -> dict[str, Any]:
    """A built-in is saved by its name, and any other activation with its graph."""
    register_with_keras()
    config: dict[str, Any] = {
        "to_load": "import nonlin.keras",  # Keras shows the config when it does not know the class
        "name": definition.name,
        "bound": {name: dtype_name(x) if name == "dtype" else _plain(x) for name, x in bound.items()},
    }
    if _built_in(definition.name) is not definition:
        config["formula"] = {
            "graph": storage.to_data(definition.program),
            "arguments": list(map(_plain_argument, definition.signature.parameters.values())),
            "requires": [entry for entry in definition.requires if isinstance(entry, str)],
            "defaults": definition.defaults,
        }
    return config


def from_config(config: Mapping[str, Any]) -> tuple[Definition, dict[str, Any]]:
    """The definition and the bound values that `to_config` described."""
    name, formula = str(config["name"]), config.get("formula")
    bound = {key: np.array(x) if isinstance(x, list) and key != "axis" else x for key, x in config["bound"].items()}
    if formula is None:
        if (definition := _built_in(name)) is None:
            raise ValueError(f"this version of nonlin has no activation named {name!r}")
        return definition, bound
    program = storage.from_data(name, formula["graph"])
    arguments = [
        inspect.Parameter(argument, kind, default=default[0] if default else inspect.Parameter.empty)
        for argument, kind, *default in formula["arguments"]
    ]
    defaults = {key: float(value) for key, value in formula["defaults"].items()}
    return Definition(program, inspect.Signature(arguments), defaults, "", "", tuple(formula["requires"])), bound


def _built_in(name: str) -> Definition | None:
    return getattr(getattr(sys.modules[_PACKAGE], name, None), "definition", None)


def _plain_argument(argument: inspect.Parameter) -> list[Any]:
    """The name and the kind of an argument, and then its default if it has one."""
    described = [argument.name, int(argument.kind)]
    return described if argument.default is argument.empty else [*described, _plain(argument.default)]


def _plain(value: Any) -> Any:
    """Convert a value to numbers, text and lists of those. A variable gives its present value."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    value = unwrap_variable(value)
    if not hasattr(value, "tolist"):
        value = np.asarray(value, float if isinstance(value, Real) else None)
    return value.tolist()
