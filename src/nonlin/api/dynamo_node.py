"""The function that stands for a call in a captured graph. Pickled graphs of torch.fx name it and this module."""

import hashlib
import operator
from functools import lru_cache
from pathlib import Path
from typing import Any

from nonlin.api.graph_references import FUNCTIONS, KINDS, definition_of
from nonlin.frontends.capture import graph_function
from nonlin.frontends.lazy import from_graph_argument

_SOURCE_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCE_FILES)).hexdigest()[:16]


@lru_cache(maxsize=256)
def _activation(kind: str, text: str, *bound: Any) -> Any:
    """Each of `bound` is a name, a type and a value."""
    return KINDS[kind](definition_of(text), {name: value for name, _, value in bound})


@graph_function
def nonlin_call(
    name: str,
    kind: str,
    text: str,
    bound: dict[str, Any],
    args: tuple[Any, ...],
    options: dict[str, Any],
    source_digest: str = "",
) -> Any:
    """`source_digest` is there for PyTorch's caches on disk, which must not serve one version's graph to another."""
    # As a key, a value needs its type, and −0 would pass for 0.
    if all(type(value) in (int, float, str) and value for value in bound.values()):
        entries: list[Any] = [(key, type(value), value) for key, value in bound.items()]
        activation = _activation(kind, text, *entries)
    else:
        activation = KINDS[kind](_activation(kind, text).definition, bound)
    args = tuple(map(from_graph_argument, args))
    options = {keyword: from_graph_argument(x) for keyword, x in options.items()}
    if name in FUNCTIONS:
        return FUNCTIONS[name](activation, *args, **options)
    return operator.attrgetter(name)(activation)(*args, **options)
