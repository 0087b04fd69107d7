"""Calls as single nodes in the graphs of torch.compile, torch.export and torch.fx.

Dynamo reads Python bytecode, and cannot follow code that builds and compiles graphs. So it is handed each call whole.
The next stage runs that call on fake tensors, and records the operators that the PyTorch front end emits.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from nonlin.api.names import FUNCTIONS, text_of

F = TypeVar("F", bound=Callable[..., Any])


def is_capturing() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def proxy_in(*groups: Any) -> Any:
    """The first of these values that stands for a tensor in torch.fx.symbolic_trace, or None."""
    if kind := getattr(sys.modules.get("torch.fx"), "Proxy", None):
        for values in groups:
            for value in values:
                if isinstance(value, kind):
                    return value
    return None


def is_traced(activation: Any, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Whether a call is to become a node."""
    return is_capturing() or proxy_in(args, options.values(), activation.bound.values()) is not None


def run_while_capturing(function: F) -> F:
    """torch.compiler.assume_constant_result, without the import of torch."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_capturing
def _text_of(token: str) -> str:
    return text_of(token)


def capture(name: str, activation: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Call a method of the activation, or a function in FUNCTIONS, with arguments that a graph can hold."""
    from nonlin.api.dynamo_node import nonlin_call

    call = name, activation.kind, _text_of(activation.definition.token), dict(activation.bound), args, options
    if is_capturing():
        return nonlin_call(*call)
    tracer = proxy_in(args, options.values(), activation.bound.values()).tracer
    return tracer.create_proxy("call_function", nonlin_call, call, {}, activation.__name__)


def one_node(function: F) -> F:
    """For a function whose first argument is an activation."""
    name = f"{function.__module__}.{function.__qualname__}"
    FUNCTIONS[name] = function

    @functools.wraps(function)
    def call(activation: Any, /, *args: Any, **options: Any) -> Any:
        if is_traced(activation, args, options):
            return capture(name, activation, args, options)
        return function(activation, *args, **options)

    return call  # type: ignore[return-value]
