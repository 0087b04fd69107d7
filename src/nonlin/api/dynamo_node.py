"""The function that stands for a call in Dynamo's graph. Only Dynamo imports this module."""

import operator
from typing import Any

import torch

import nonlin.frontends.pytorch  # noqa: F401 (the operator must not be defined in the middle of a fake call)
from nonlin.api.definition import BY_TOKEN
from nonlin.api.names import FUNCTIONS, KINDS


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def nonlin_call(
    name: str, kind: str, token: str, bound: dict[str, Any], args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    activation = KINDS[kind](BY_TOKEN[token], bound)
    if name in FUNCTIONS:
        return FUNCTIONS[name](activation, *args, **options)
    return operator.attrgetter(name)(activation)(*args, **options)
