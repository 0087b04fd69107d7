"""Tell whether a graph is being captured, by torch.compile, torch.export or torch.fx, without importing PyTorch."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def is_capturing() -> bool:
    """Whether Dynamo is tracing this code."""
    try:
        return "torch.compiler" in sys.modules and sys.modules["torch.compiler"].is_dynamo_compiling()
    except AttributeError:  # another thread is halfway through the import
        return False


def proxy_in(*groups: Iterable[Any]) -> Any:
    """The first of these values that stands for a tensor in torch.fx.symbolic_trace, or None."""
    if proxy_type := getattr(sys.modules.get("torch.fx"), "Proxy", None):
        for values in groups:
            for value in values:
                if isinstance(value, proxy_type):
                    return value
    return None


def run_while_capturing(function: F) -> F:
    """Decorate a function of constants, so that Dynamo runs it and takes its result for a constant."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if not is_capturing():
            return function(*args)
        from nonlin.frontends.pytorch.compile.dynamo import run_now

        return run_now(function, *args)

    return call  # type: ignore[return-value]


def graph_function(function: F) -> F:
    """Decorate a function that Dynamo puts in its graph as one node. This imports Dynamo."""
    from nonlin.frontends.pytorch.compile.dynamo import allow_in_cached_graphs

    return allow_in_cached_graphs(function)
