"""Run a function so that it can reach nothing outside its arguments but the operations that a trace records."""

import builtins
import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from nonlin.torch.patching.operations import LEFT, TRACED
from nonlin.torch.patching.terms import Refusal

_BUILT_INS = ("isinstance", "getattr", "len", "range", "tuple", "float", "int", "abs", "min", "max")
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_HARMLESS = ("Tensor", "finfo", "promote_types", "is_tensor", "is_grad_enabled")


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


def library_of(value: Any) -> str:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    return home.partition(".")[0]


def admitted(name: str, value: Any) -> Any:
    """What confined code gets in the place of a function, a class or a module that it knows by this name."""
    library, own_name = library_of(value), getattr(value, "__name__", "").strip("_")
    if isinstance(value, functools.partial) and is_constant((*value.args, *value.keywords.values())):
        return functools.partial(admitted(name, value.func), *value.args, **value.keywords)
    if isinstance(value, ModuleType) and library in ("torch", "math"):
        return _Library(value)
    if isinstance(value, FunctionType | BuiltinFunctionType | type) and library in ("torch", "math"):
        if library == "math" or own_name in TRACED or own_name in _HARMLESS:
            return value
        raise Refusal(LEFT.get(own_name, f"it uses {name}"))
    if isinstance(value, FunctionType):
        return confined(value)
    if isinstance(value, nn.Module) and not value.state_dict():  # as Transformers keeps its `gelu`
        return functools.partial(confined(type(value).forward), value)
    raise Refusal(f"it uses {name}, which is not an operation of PyTorch")


class _Library:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return value if is_constant(value) else admitted(name, value)


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self.real = real

    def __missing__(self, name: str) -> Any:
        value = self.real.get(name, getattr(builtins, name, None))
        is_fixed = (name.isupper() and is_constant(value)) or (name in _BUILT_INS and name not in self.real)
        return value if is_fixed else admitted(name, value)


def confined(function: Any) -> Callable[..., Any]:
    if not isinstance(function, FunctionType) or set(function.__code__.co_freevars) - {"__class__"}:
        raise Refusal("its code is wrapped, or uses variables of an enclosing function")

    def call(*args: Any, **options: Any) -> Any:
        names = _Globals(function.__globals__)
        twin = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
        twin.__kwdefaults__ = function.__kwdefaults__
        result = twin(*args, **options)
        if len(names) > 1:
            raise Refusal("it sets a global variable")
        return result

    return call
