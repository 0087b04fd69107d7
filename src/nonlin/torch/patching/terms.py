"""The graph that a trace records, and how to run part of it on real tensors."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn


class Unsupported(BaseException):
    """The reason why some code is left as it is. It is no Exception, so that the traced code does not catch it."""


@dataclass(eq=False)
class Term:
    """A tensor in a trace, and the operation that made it.

    `op` is the name of one of PyTorch's operations, whose callable is `function`, or one of these:

    | op | the tensor is | `function` holds |
    |---|---|---|
    | input | the traced method's argument | |
    | attribute | a parameter or buffer | its path from the module |
    | call | the result of a child that is not inlined | the child's path |
    | half | half of its argument's last axis | "first", "last", "even" or "odd" |
    | nonlin | the result of one of our activations | the activation |
    """

    op: str
    dtype: torch.dtype
    args: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    function: Any = None

    def __post_init__(self) -> None:
        self.operands = [value for value in (*self.args, *self.options.values()) if isinstance(value, Term)]
        self.varies: bool = self.op in ("input", "call") or any(term.varies for term in self.operands)  # with the input


def walk(roots: Iterable[Term], within: Callable[[Term], bool] = lambda term: True) -> list[Term]:
    """List the roots and what they are made of, operands first. It skips the operands of terms not `within`."""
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
    """Compute a term on the module's real tensors, as the traced method did. Results are added to `known`."""
    if not isinstance(term, Term):
        return term
    if term.op == "attribute":
        return operator.attrgetter(term.function)(module)
    if term not in known:
        function = operator.attrgetter(term.function)(module) if term.op == "call" else term.function
        options = {name: evaluate(value, module, known) for name, value in term.options.items()}
        known[term] = function(*[evaluate(value, module, known) for value in term.args], **options)
    return known[term]
