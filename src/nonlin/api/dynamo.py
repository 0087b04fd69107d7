"""Calls as single nodes in the graphs of torch.compile and torch.export.

Dynamo reads Python bytecode, and cannot follow code that builds and compiles graphs. So it is handed each call whole.
The next stage runs that call on fake tensors, and records the operators that the PyTorch front end emits.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from nonlin.api.names import FUNCTIONS
from nonlin.frontends.wrappers import value_of

F = TypeVar("F", bound=Callable[..., Any])


def is_capturing() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def capture(name: str, activation: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Call a method of the activation, or a function in FUNCTIONS, with arguments that a graph can hold."""
    from nonlin.api.dynamo_node import nonlin_call

    bound, options = ({key: value_of(x) for key, x in each.items()} for each in (activation.bound, options))
    return nonlin_call(name, activation.kind, activation.definition.token, bound, tuple(map(value_of, args)), options)


def run_while_capturing(function: F) -> F:
    """torch.compiler.assume_constant_result, without the import of torch."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def one_node(function: F) -> F:
    """For a function whose first argument is an activation."""
    name = f"{function.__module__}.{function.__qualname__}"
    FUNCTIONS[name] = function

    @functools.wraps(function)
    def call(activation: Any, /, *args: Any, **options: Any) -> Any:
        return capture(name, activation, args, options) if is_capturing() else function(activation, *args, **options)

    return call  # type: ignore[return-value]
