"""Reverse mode.

Only the nodes that join a row to its entries are visited in reverse. The stretches between them are differentiated
forwards, because a zero cotangent sent into the untaken branch of a selection would meet that branch's NaN.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nonlin.graph.derivatives import (
    ONE,
    chain,
    derivative,
    followed,
    mixes_row,
    pushforward,
    selects_zero,
    slope,
    slopes_of,
    total,
)
from nonlin.graph.node import Node, walk
from nonlin.graph.ops import row_sum, twin, where


class _Source(NamedTuple):
    """A value whose cotangent is known."""

    value: Node
    cotangent: Node
    per_element: bool  # each entry of the row has this cotangent, even if the value is the same for all
    may_be_untaken: bool = False  # a cotangent of zero may mean that no selection took the value

    def times(self, factor: Node) -> Node:
        product = chain(self.cotangent, factor)
        if self.may_be_untaken and factor.op != "const" and not product.equals(0):
            return twin(where(self.cotangent == 0, 0, product), product)
        return product

    def summed(self, factor: Node) -> Node:
        """The sum of `times(factor)` along the row. It need not wait for a cotangent that the row shares."""
        return row_sum(self.times(factor)) if self.cotangent.per_element else self.times(row_sum(factor))


def _joints(outputs: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """What mixes a row, and each value of a row that its entries use, if an input moves it. Users come first."""
    nodes, moved = walk(outputs, followed), set(inputs)
    shared = set(outputs)
    for node in nodes:
        if not moved.isdisjoint(followed(node)):
            moved.add(node)
            shared.update(followed(node) if node.per_element or mixes_row(node) else ())
    joints = [node for node in nodes if mixes_row(node) or (node in shared and not node.per_element)]
    return [node for node in reversed(joints) if node in moved and node.op != "input"]


def _gathered(sources: Sequence[_Source], node: Node) -> _Source:
    """All that reaches `node` without passing another joint."""
    terms, may_be_untaken = [], False
    for source in sources:
        if source.per_element and not node.per_element:
            factor = pushforward(source.value, {node: ONE}, lambda other: mixes_row(other) or not other.per_element)
            term = source.summed(factor)
        elif mixes_row(node) or node.op == "input":
            term = source.times(factor := (slope if node.op == "input" else derivative)(source.value, node))
        else:
            continue  # one value of the row is differentiated through another
        if not term.equals(0):
            terms.append(term)
            may_be_untaken |= source.may_be_untaken or selects_zero(chain(source.cotangent, factor))
    return _Source(node, cotangent := total(terms), node.per_element, may_be_untaken and not selects_zero(cotangent))


def pullback(
    outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node], per_row: Sequence[bool]
) -> list[Node]:
    """The gradient by each input. That of an input with one value for each row is summed along the row."""
    sources = [_Source(y, dy, not flag) for y, dy, flag in zip(outputs, cotangents, per_row, strict=True)]
    for node in _joints(outputs, inputs):
        if (found := _gathered(sources, node)).cotangent.equals(0):
            continue
        if not mixes_row(node):
            sources.append(found)
        elif node.per_element:
            sources.append(_Source(node.args[0], node.attr.pullback(node.args[0], found.cotangent), True))
        else:
            for argument, factor in zip(node.args, slopes_of(node), strict=True):
                sources.append(_Source(argument, found.times(factor), True, found.may_be_untaken))
    return [_gathered(sources, x).cotangent for x in inputs]
