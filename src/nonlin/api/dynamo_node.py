"""The function that stands for a call in a graph of Dynamo or torch.fx. Only those import this module."""

import hashlib
import operator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config

import nonlin.frontends.pytorch  # noqa: F401 (the operator must not be defined in the middle of a fake call)
from nonlin.api.names import FUNCTIONS, KINDS, definition_of


@lru_cache(maxsize=256)
def _activation(kind: str, text: str, *bound: Any) -> Any:
    return KINDS[kind](definition_of(text), {name: value for name, _, value in bound})


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def nonlin_call(
    name: str, kind: str, text: str, bound: dict[str, Any], args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    if all(type(value) in (int, float, str) and value for value in bound.values()):  # as a key, −0 is 0
        entries: list[Any] = [(key, type(value), value) for key, value in bound.items()]
        activation = _activation(kind, text, *entries)
    else:
        activation = KINDS[kind](_activation(kind, text).definition, bound)
    if name in FUNCTIONS:
        return FUNCTIONS[name](activation, *args, **options)
    return operator.attrgetter(name)(activation)(*args, **options)


# PyTorch caches a graph with a foreign function in it only if it is told what that function's code is.
_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
config.unsafe_marked_cacheable_functions = {
    **config.unsafe_marked_cacheable_functions,
    f"{__name__}.{nonlin_call.__name__}": hashlib.sha256(_SOURCE).hexdigest(),
}
del _SOURCE
