"""Building blocks that give a value another gradient than its own. They work on arrays too."""

from nonlin.api.base import Activation
from nonlin.api.definition import Definition
from nonlin.catalogue.registry import PACKAGE
from nonlin.graph.node import Node
from nonlin.graph.ops import frozen, twin


def _stop_gradient(value: Node) -> Node:
    """The value, with no gradient."""
    return frozen(value)


def _straight_through(value: Node, like: Node) -> Node:
    """The value, with the gradient of `like`."""
    return twin(value, like)


stop_gradient = Activation(Definition.of(_stop_gradient, "stop_gradient", module=PACKAGE))
straight_through = Activation(Definition.of(_straight_through, "straight_through", module=PACKAGE))
