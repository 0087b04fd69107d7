"""What Dynamo must be told of nonlin. This module is imported only when Dynamo first traces one of our calls."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from nonlin.frontends.pytorch import internals

F = TypeVar("F", bound=Callable[..., Any])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def run_now(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function for real while Dynamo traces. Its result is then a constant of the graph."""
    return function(*args)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Whether this trace is for torch.export. If Dynamo traced the call, torch 2.11 would always answer True."""
    return torch.compiler.is_exporting()


def allow_in_cached_graphs(function: F) -> F:
    """Make each call of a function one node, in a graph that PyTorch may cache on disk."""
    internals.mark_cacheable(function)
    return torch.compiler.allow_in_graph(function)  # type: ignore[no-any-return, no-untyped-call]
