"""What a trace is made of."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn


class Refusal(BaseException):
    """Why some code is left as it is. It is no Exception, so that the code on trial cannot catch it."""


@dataclass(eq=False)
class Term:
    """A tensor, and how it was made. Beside PyTorch's operations there are input, attribute, call, half and nonlin."""

    op: str
    dtype: torch.dtype
    args: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    function: Any = None  # for an attribute or a call its path, and for a half which one

    def __post_init__(self) -> None:
        self.operands = [value for value in (*self.args, *self.options.values()) if isinstance(value, Term)]
        self.varies: bool = self.op in ("input", "call") or any(term.varies for term in self.operands)


def walk(roots: Iterable[Term], within: Callable[[Term], bool] = lambda term: True) -> list[Term]:
    """The roots and what they are made of, operands first. It does not look into terms that are not `within`."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for operand in term.operands if within(term) else ():
                visit(operand)
            seen[term] = None

    for root in roots:
        visit(root)
    return list(seen)


def evaluate(term: Any, module: nn.Module, known: dict[Term, Any]) -> Any:
    """Do on real tensors what the method did."""
    if not isinstance(term, Term):
        return term
    if term.op == "attribute":
        return operator.attrgetter(term.function)(module)
    if term not in known:
        function = operator.attrgetter(term.function)(module) if term.op == "call" else term.function
        options = {name: evaluate(value, module, known) for name, value in term.options.items()}
        known[term] = function(*[evaluate(value, module, known) for value in term.args], **options)
    return known[term]
