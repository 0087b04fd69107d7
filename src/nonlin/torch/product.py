"""A gated activation of two projections, for callers that need neither projection afterwards."""

from typing import Any

from torch import Tensor

from nonlin.api.base import Activation
from nonlin.catalogue.gates import hidden_values


def gated_product(activation: Activation, x: Tensor, w_gate: Tensor, w_up: Tensor) -> Any:
    """activation(x @ w_gate.T, x @ w_up.T). Autocast has been applied already, and no gradient is recorded."""
    return hidden_values(activation, x, w_gate, w_up)
