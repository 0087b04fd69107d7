"""Shapes, dtypes and autograd for each array library. No mathematics lives here."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.frontends import formula
from nonlin.frontends import numpy as numpy_frontend
from nonlin.frontends.base import Frontend
from nonlin.graph.node import Node

# The package that defines an array type, and the module whose FRONTEND serves it. Earlier ones wrap later ones.
_MODULES = {"torch": "torch"}
_PLAIN = (np.ndarray, float, int, bool)


def frontend_for(operands: Sequence[Any]) -> Frontend:
    """The front end for a call. It is imported only when one of its arrays arrives."""
    foreign = [type(operand) for operand in operands if type(operand) not in _PLAIN]
    if Node in foreign:
        return formula.FRONTEND
    if foreign:
        packages = {f"{base.__module__}." for kind in foreign for base in kind.__mro__}
        for package, module in _MODULES.items():
            if any(name.startswith(f"{package}.") for name in packages):
                return importlib.import_module(f"nonlin.frontends.{module}").FRONTEND  # type: ignore[no-any-return]
    return numpy_frontend.FRONTEND
