"""Calls as single nodes in the graphs of torch.compile, torch.export and torch.fx.

Dynamo reads Python bytecode, and cannot follow code that builds and compiles graphs. So it is handed each call whole.
The next stage runs that call on fake tensors, and records the operators that the PyTorch front end emits.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from nonlin.api.graph_references import FUNCTIONS, text_of
from nonlin.frontends.capture import is_capturing, proxy_in, run_while_capturing
from nonlin.frontends.lazy import to_graph_argument

F = TypeVar("F", bound=Callable[..., Any])

_text_of = run_while_capturing(text_of)


def is_traced(activation: Any, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Whether a call is to become a node."""
    return is_capturing() or proxy_in(args, options.values(), activation.bound.values()) is not None


def capture(name: str, activation: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Call a method of the activation, or a function in FUNCTIONS, with arguments that a graph can hold."""
    from nonlin.api.dynamo_node import SOURCE_DIGEST, nonlin_call

    args = tuple([to_graph_argument(x) for x in args])
    options = {keyword: to_graph_argument(x) for keyword, x in options.items()}
    call = name, activation.kind, _text_of(activation.definition.token), dict(activation.bound), args, options
    if is_capturing():
        return nonlin_call(*call, SOURCE_DIGEST)
    tracer = proxy_in(args, options.values(), activation.bound.values()).tracer
    return tracer.create_proxy("call_function", nonlin_call, call, {}, activation.__name__)


def one_node(function: F) -> F:
    """Decorate a function whose first argument is an activation, so that a traced call of it is one node."""
    name = f"{function.__module__}.{function.__qualname__}"

    @functools.wraps(function)
    def call(activation: Any, /, *args: Any, **options: Any) -> Any:
        if is_traced(activation, args, options):
            return capture(name, activation, args, options)
        return function(activation, *args, **options)

    FUNCTIONS[name] = call  # unpickling a graph of torch.fx traces it again, so this must capture too
    return call  # type: ignore[return-value]
