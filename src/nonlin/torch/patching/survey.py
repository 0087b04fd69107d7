"""Guesses from the names in a module's code. They can only leave a module alone, or have the report mention it."""

import inspect
import re
from collections.abc import Iterator, Sequence
from functools import cache
from types import CodeType, FunctionType
from typing import Any, cast

from torch import nn

from nonlin.torch.patching.operations import ACTIVATIONS, ROWS
from nonlin.torch.patching.report import ALREADY
from nonlin.torch.patching.standins import is_foreign
from nonlin.torch.patching.terms import Refusal

_CLASS_NAMES = re.compile(r"elu|silu|swish|mish|glu|activation$|rms_?norm|softmax|experts$", re.IGNORECASE)
_FUNCTIONS = {*ACTIVATIONS, *ROWS, "glu", "rms_norm", "rsqrt", "cross_entropy"} - {"threshold"}
_INDIRECT = {"getattr", "children", "named_children", "_modules"}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def names_in(function: Any) -> set[str]:
    """The attributes and globals that it mentions."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(_names(code)) if code else set()


@cache
def _names_in_class(kind: Any) -> set[str]:
    methods = [
        value.fget if isinstance(value, property) else value
        for base in kind.__mro__
        if base is not nn.Module
        for name, value in vars(base).items()
        if isinstance(value, FunctionType | property) and name != "__init__"
    ]
    return set().union(*map(names_in, methods))


def is_never_called(name: str, ancestors: Sequence[nn.Module]) -> bool:
    """Whether no code of the modules above mentions this child, or could reach it without its name."""
    forward = type(ancestors[-1]).forward
    if is_ligers(ancestors[-1]):
        return name not in names_in(ancestors[-1].forward)
    if forward is nn.Module.forward or hasattr(ancestors[-1], "__iter__") or names_in(forward) & _INDIRECT:
        return False
    return not any(name in _names_in_class(cast(type, type(module))) for module in ancestors)


def _home(module: nn.Module) -> str:
    return getattr(getattr(module.forward, "__func__", module.forward), "__module__", None) or ""


def is_ligers(module: nn.Module) -> bool:
    return _home(module).startswith("liger_kernel.")


def check_is_free(module: nn.Module, name: str) -> None:
    """Refuse a module whose method is the work of a library that patches, this one included."""
    if _home(module).startswith("nonlin.torch."):
        raise Refusal(ALREADY)
    if is_ligers(module):
        raise Refusal("it runs on Liger-Kernel")
    for method in (name, "forward"):
        if is_foreign(module, method):
            raise Refusal(f"its {method} was replaced on the instance")


def looks_like_ours(module: nn.Module) -> bool:
    """Whether a user would take it for an activation, an RMS norm or a gated layer."""
    if isinstance(module, nn.MultiheadAttention):
        return False
    by_class = any(
        _CLASS_NAMES.search(kind.__name__) or kind.__module__ == nn.modules.activation.__name__
        for kind in type(module).__mro__
    )
    return by_class or any(name.endswith("up_proj") and "gate" in "".join(module._modules) for name in module._modules)


def takes_one_tensor(method: Any) -> bool:
    """And besides that only numbers that it has defaults for."""
    arguments = list(inspect.signature(method).parameters.values())[1:] if inspect.isfunction(method) else []
    return bool(arguments) and all(isinstance(argument.default, int | float) for argument in arguments[1:])


def functions_called(module: nn.Module) -> list[str]:
    """The functions of ours that it takes from elsewhere, by name or through an attribute."""
    held = {getattr(value, "__name__", "") for value in vars(module).values() if inspect.isroutine(value)}
    named = names_in(type(module).forward) - module._modules.keys() - vars(module).keys()
    return sorted((held | named) & _FUNCTIONS)
