"""A gated activation of two projections, for callers that need neither projection afterwards."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from nonlin.api.base import Activation


def gated_product(activation: Activation, x: Tensor, w_gate: Tensor, w_up: Tensor) -> Any:
    """activation(x @ w_gate.T, x @ w_up.T). Autocast has been applied already, and no gradient is recorded."""
    return activation(linear(x, w_gate), linear(x, w_up))
