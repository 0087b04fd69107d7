"""Building blocks that give a value another gradient than its own. They work on arrays too."""

from nonlin.api.base import Activation
from nonlin.api.definition import Definition
from nonlin.catalogue.registry import PACKAGE
from nonlin.graph.node import Node
from nonlin.graph.ops import frozen, twin


def _stop_gradient(value: Node) -> Node:
    """Return `value` unchanged, and let no gradient pass through it."""
    return frozen(value)


def _straight_through(value: Node, like: Node) -> Node:
    """Return `value` unchanged, but send its gradient to `like`, as if `like` had been returned."""
    return twin(value, like)


stop_gradient = Activation(Definition.of(_stop_gradient, "stop_gradient", module=PACKAGE))
straight_through = Activation(Definition.of(_straight_through, "straight_through", module=PACKAGE))
