"""Reverse-mode differentiation.

Only some nodes, the *joints*, receive a cotangent: the inputs, the row operations, and each per-row value that entries
use. The arithmetic between joints is differentiated forwards, so it keeps the rules of `graph.derivatives` for
infinities and NaN. A node that depends on too many joints becomes a joint itself, which keeps the gradient linear in
the size of the formula.

A zero cotangent that is sent into the untaken branch of a `where` would meet that branch's NaN. So each cotangent
travels with a condition that says where its value is taken, and every product is selected by that condition.
"""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from nonlin.graph.derivatives import (
    ONE,
    ZERO,
    NanFlow,
    absorbing_product,
    chain,
    chain_rule,
    followed,
    mixes_row,
    selector,
    slopes_of,
    total,
)
from nonlin.graph.node import Node, make, walk
from nonlin.graph.ops import count, row_sum, where

_MOST_JOINTS = 8  # that one node may depend on directly. No built-in's first derivative reaches it.
_DEEPEST_SELECT = 8  # bounds the search through nested selections
_ALWAYS, _NEVER = make("truth", attr=True), make("truth", attr=False)


class _Term(NamedTuple):
    """A derivative or a cotangent. It is zero unless `taken` holds, that is, unless some selection takes its path."""

    value: Node
    taken: Node


_ITSELF, _UNRELATED = _Term(ONE, _ALWAYS), _Term(ZERO, _NEVER)


def _any_of(tests: Sequence[Node]) -> Node:
    return reduce(operator.or_, dict.fromkeys(tests), _NEVER)


def _anywhere_in_row(test: Node) -> Node:
    return count(test) > 0 if test.per_element else test


def _select(test: Node, then: Node, otherwise: Node) -> Node:
    """`where` for conditions."""
    return then if then is otherwise else (test & then) | (~test & otherwise)


def _support(slope: Node, depth: int = _DEEPEST_SELECT) -> Node:
    """The condition under which a slope is not zero by construction."""
    if slope.op == "where" and depth:
        test, then, otherwise = slope.args
        return _select(test, _support(then, depth - 1), _support(otherwise, depth - 1))
    return _NEVER if slope.equals(0) else _ALWAYS


def _taken_through(node: Node, taken: Sequence[Node]) -> Node:
    """Where a joint reaches `node`, given where it reaches each argument that `node` follows."""
    if (selection := selector(node, taken)) is not None:
        return _select(*selection)
    if node.op == "stated":  # its selections show only in its slopes
        return _any_of([test & _support(slope) for test, slope in zip(taken, slopes_of(node), strict=True)])
    return _any_of(taken)


def _is_zero_unless(test: Node, value: Node, depth: int = _DEEPEST_SELECT) -> bool:
    """Whether the selections in `value` already make it zero wherever `test` fails."""
    if test is _ALWAYS or value.equals(0):
        return True
    if value.op != "where" or not depth:
        return False
    condition, then, otherwise = value.args
    if test.op == "and":
        return all(_is_zero_unless(part, value, depth - 1) for part in test.args)
    branches = [otherwise] if condition is test else [then] if ~condition is test else [then, otherwise]
    return all(_is_zero_unless(test, branch, depth - 1) for branch in branches)


class _Pullback:
    """The derivative of every node by the joints under it, and the cotangents that have reached each joint so far."""

    def __init__(self, outputs: Sequence[Node], inputs: Sequence[Node]) -> None:
        self.nodes = walk(outputs, followed)
        self.partials: dict[Node, dict[Node, _Term]] = {}  # only for nodes that the inputs move
        self.cuts: set[Node] = set()  # the nodes that became joints because they depend on too many
        self.received: dict[Node, list[_Term]] = {}
        self.nan_flows = {x: NanFlow(x, lambda node: mixes_row(node) or node in self.cuts) for x in inputs}
        for node in self.nodes:
            if node in self.nan_flows or (mixes_row(node) and any(map(self.partials.get, followed(node)))):
                self.partials[node] = {node: _ITSELF}
            elif not mixes_row(node):
                self._differentiate(node)

    def _seen_by_user(self, node: Node, *, user_is_per_element: bool) -> dict[Node, _Term]:
        """The derivatives of `node`, as one of its users needs them: a joint hides what lies under it."""
        if not (partials := self.partials.get(node)):
            return {}
        is_joint = node in self.cuts or (user_is_per_element and not node.per_element)
        return {node: _ITSELF} if is_joint else partials

    def _differentiate(self, node: Node) -> None:
        arguments = [self._seen_by_user(arg, user_is_per_element=node.per_element) for arg in followed(node)]
        partials = {}
        for joint in dict.fromkeys(joint for argument in arguments for joint in argument):
            terms = [argument.get(joint, _UNRELATED) for argument in arguments]
            if not (slope := chain_rule(node, [term.value for term in terms])).equals(0):
                partials[joint] = _Term(slope, _taken_through(node, [term.taken for term in terms]))
        self.partials[node] = partials
        if len(partials) > _MOST_JOINTS:
            self.cuts.add(node)

    def _times(self, source: Node, cotangent: _Term, slope: Node) -> Node:
        if source in self.cuts:  # a function above it may have levelled off while it overflows
            product = chain(cotangent.value, slope, partial(absorbing_product, ZERO))
        else:
            product = chain(cotangent.value, slope)
        return product if _is_zero_unless(cotangent.taken, product) else where(cotangent.taken, product, 0)

    def _send(self, source: Node, partials: dict[Node, _Term], cotangent: _Term, *, per_element: bool) -> None:
        """Pass the cotangent of `source` on to the joints under it. `per_element` says that each entry has one."""
        partials = dict(partials)
        for x, flow in self.nan_flows.items():
            if x.per_element or not per_element:
                slope, taken = partials.get(x, _UNRELATED)
                partials[x] = _Term(flow.mark_slope(source, slope), taken)
        for joint, (slope, taken) in partials.items():
            taken &= cotangent.taken
            if joint.per_element or not per_element:
                value = self._times(source, cotangent, slope)
            elif cotangent.value.per_element or cotangent.taken.per_element:
                value = row_sum(self._times(source, cotangent, slope))
            else:  # the sum need not wait for a cotangent that the whole row shares
                value = self._times(source, cotangent, row_sum(slope))
            if not value.equals(0):
                self.received.setdefault(joint, []).append(_Term(value, taken))

    def seed(self, node: Node, cotangent: _Term, *, per_element: bool) -> None:
        """Give a cotangent to an output, or to the argument of a row operation."""
        partials = self._seen_by_user(node, user_is_per_element=per_element)
        self._send(node, partials, cotangent, per_element=per_element)

    def gradient(self, joint: Node) -> Node:
        return total([term.value for term in self.received.get(joint, ())])

    def propagate(self, joint: Node) -> None:
        """Pass on all that a joint has received. Its users must have been propagated first."""
        taken = _any_of([term.taken for term in self.received[joint]])
        is_shared_by_row = mixes_row(joint) or not joint.per_element
        cotangent = _Term(self.gradient(joint), _anywhere_in_row(taken) if is_shared_by_row else taken)
        if not mixes_row(joint):
            self._send(joint, self.partials[joint], cotangent, per_element=joint.per_element)
        elif joint.per_element:
            (argument,) = joint.args
            value = joint.attr.pullback(argument, cotangent.value)
            self.seed(argument, _Term(value, cotangent.taken), per_element=True)
        else:
            for argument, slope in zip(joint.args, slopes_of(joint), strict=True):
                value = self._times(joint, cotangent, slope)
                self.seed(argument, _Term(value, cotangent.taken), per_element=True)


def pullback(
    outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node], per_row: Sequence[bool]
) -> list[Node]:
    """The gradient by each input. That of an input with one value for each row is summed along the row."""
    state = _Pullback(outputs, inputs)
    for y, dy, is_per_row in zip(outputs, cotangents, per_row, strict=True):
        state.seed(y, _Term(dy, _ALWAYS), per_element=not is_per_row)
    for node in reversed(state.nodes):
        if node in state.received and node.op != "input":
            state.propagate(node)
    return [state.gradient(x) for x in inputs]
