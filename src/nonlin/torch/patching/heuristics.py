"""Guesses from the names in a module's code. They can only leave a module alone, or have the report mention it."""

import inspect
import re
from collections.abc import Iterator, Sequence
from functools import cache
from types import CodeType, FunctionType
from typing import Any, cast

from torch import nn

from nonlin.frontends.pytorch.internals import children_of
from nonlin.torch.overrides import has_foreign_method
from nonlin.torch.patching.operations import ACTIVATIONS, ROWS
from nonlin.torch.patching.report import ALREADY_PATCHED
from nonlin.torch.patching.terms import Unsupported

_CLASS_NAMES = re.compile(r"elu|silu|swish|mish|glu|activation$|rms_?norm|softmax|experts$", re.IGNORECASE)
_FUNCTIONS = {*ACTIVATIONS, *ROWS, "glu", "rms_norm", "rsqrt", "cross_entropy"} - {"threshold"}
_INDIRECT_ACCESS = re.compile(r"getattr|(named_)?children|_?modules")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def names_in(function: Any) -> set[str]:
    """Return the attributes and globals that a function mentions."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(_names(code)) if code else set()


@cache
def _names_in_class(kind: Any) -> set[str]:
    names: set[str] = set()
    for base in kind.__mro__:
        if base is not nn.Module:
            for name, value in vars(base).items():
                if isinstance(value, FunctionType | property) and name != "__init__":
                    names |= names_in(value.fget if isinstance(value, property) else value)
    return names


def is_never_called(name: str, ancestors: Sequence[nn.Module]) -> bool:
    """Whether no code of the modules above mentions this child, or could reach it without its name."""
    parent = ancestors[-1]
    forward = type(parent).forward
    if runs_on_liger(parent):
        return name not in names_in(parent.forward)
    has_indirect_access = any(map(_INDIRECT_ACCESS.fullmatch, names_in(forward)))
    if forward is nn.Module.forward or hasattr(parent, "__iter__") or has_indirect_access:
        return False
    return not any(name in _names_in_class(cast(type, type(module))) for module in ancestors)


def _home_of_forward(module: nn.Module) -> str:
    return getattr(getattr(module.forward, "__func__", module.forward), "__module__", None) or ""


def runs_on_liger(module: nn.Module) -> bool:
    return _home_of_forward(module).startswith("liger_kernel.")


def check_is_unpatched(module: nn.Module, name: str) -> None:
    """Refuse a module whose method comes from a library that patches, this one included."""
    if _home_of_forward(module).startswith("nonlin.torch."):
        raise Unsupported(ALREADY_PATCHED)
    if runs_on_liger(module):
        raise Unsupported("it runs on Liger-Kernel")
    for method in (name, "forward"):
        if has_foreign_method(module, method):
            raise Unsupported(f"its {method} was replaced on the instance")


def looks_patchable(module: nn.Module) -> bool:
    """Whether a user would take the module for an activation, an RMS norm or a gated layer."""
    if isinstance(module, nn.MultiheadAttention):
        return False
    for kind in type(module).__mro__:
        if _CLASS_NAMES.search(kind.__name__) or kind.__module__ == nn.modules.activation.__name__:
            return True
    children = children_of(module)
    return any(name.endswith("up_proj") for name in children) and any("gate" in name for name in children)


def takes_one_tensor(method: Any) -> bool:
    """Whether the method takes one argument, and besides that only numbers that it has defaults for."""
    arguments = list(inspect.signature(method).parameters.values())[1:] if inspect.isfunction(method) else []
    return bool(arguments) and all(isinstance(argument.default, int | float) for argument in arguments[1:])


def functions_called(module: nn.Module) -> list[str]:
    """List the functions that nonlin has too, and that the module calls by name or holds in an attribute."""
    held = {getattr(value, "__name__", "") for value in vars(module).values() if inspect.isroutine(value)}
    named = names_in(type(module).forward) - children_of(module).keys() - vars(module).keys()
    return sorted((held | named) & _FUNCTIONS)
