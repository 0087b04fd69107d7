"""Gated units, from Dauphin et al. (2016) and Shazeer (2020), and the feed-forward layer that uses them."""

from typing import Any

from nonlin.api.base import Activation
from nonlin.api.definition import Definition
from nonlin.api.gated import GatedActivation
from nonlin.catalogue.rectifiers import relu
from nonlin.catalogue.registry import PACKAGE, built_in_gated, register
from nonlin.catalogue.saturating import sigmoid
from nonlin.catalogue.smooth import QUICK_GELU_BETA, gelu, gelu_tanh, quick_gelu, swish
from nonlin.catalogue.spellings import get
from nonlin.frontends import frontend_for
from nonlin.frontends.capture import is_capturing
from nonlin.frontends.wrappers import unwrap_variable
from nonlin.graph.full_range import gated_product
from nonlin.graph.node import Node, Operand, number
from nonlin.graph.ops import at_most, clip, leftover

glu = built_in_gated("glu", sigmoid, "Gated linear unit: sigmoid(gate) * up.")
reglu = built_in_gated("reglu", relu, "ReLU-gated unit: relu(gate) * up.")
swiglu = built_in_gated("swiglu", swish, "Swish-gated unit, as in Llama: swish(gate, beta) * up.")
geglu = built_in_gated("geglu", gelu, "GELU-gated unit: gelu(gate) * up.")
geglu_tanh = built_in_gated("geglu_tanh", gelu_tanh, "GEGLU as in Gemma and T5: gelu_tanh(gate) * up.")
quick_geglu = built_in_gated("quick_geglu", quick_gelu, "GEGLU on the sigmoid approximation: quick_gelu(gate) * up.")


def _clamped_swiglu(
    gate: Node, up: Node, limit: Operand = 7, beta: Operand = QUICK_GELU_BETA, offset: Operand = 1
) -> Node:
    """The gated unit of gpt-oss: swish(min(gate, limit), beta) * (clip(up, -limit, limit) + offset).

    The gradient passes at the limits themselves.
    """
    shifted = (clip(up, -limit, limit) + offset) + leftover(number(offset))
    return gated_product(number(swish(at_most(gate, limit), beta)), gate, shifted, may_overflow=False)


clamped_swiglu = register(
    GatedActivation(
        Definition.of(
            _clamped_swiglu,
            "clamped_swiglu",
            ulp=6,
            rounds_input="beta",
            requires=("limit >= 0",),
            unbounded=("limit",),
            module=PACKAGE,
            defer=True,
        )
    )
)


def hidden_values(activation: Activation, x: Any, w_gate: Any, w_up: Any) -> Any:
    """activation(x @ w_gate.T, x @ w_up.T). It is one kernel where one exists, if no gradient is recorded."""
    frontend = frontend_for((x, w_gate, w_up))
    fused = None if is_capturing() else frontend.gated_product(*activation.resolve((w_gate, w_up), {}), x)
    return activation(frontend.linear(x, w_gate), frontend.linear(x, w_up)) if fused is None else fused


def gated_mlp(x: Any, w_gate: Any, w_up: Any, w_down: Any, activation: Activation | str = swiglu) -> Any:
    """The feed-forward layer of a transformer: activation(x @ w_gate.T, x @ w_up.T) @ w_down.T.

    Weights are shaped (out, in), as checkpoints store them. The matrix products are the array library's own. On Hopper
    GPUs the first two join the activation in one kernel, unless a gradient is recorded.

    >>> import numpy as np, nonlin as nl
    >>> nl.gated_mlp(np.ones((5, 4)), np.ones((8, 4)), np.ones((8, 4)), np.ones((4, 8))).shape
    (5, 4)
    """
    activation = get(activation) if isinstance(activation, str) else activation
    if not isinstance(activation, Activation) or len(activation.inputs) != 2:
        raise TypeError(
            f"activation must take a gate and an up value, as nl.swiglu and nl.gated(f) do, not {activation!r}"
        )
    if activation.definition.program.returns.is_tuple:
        raise TypeError(f"activation must give one result, but {activation.__name__} gives a tuple")
    given = [unwrap_variable(array) for array in (x, w_gate, w_up, w_down)]
    frontend = frontend_for(given)
    x, w_gate, w_up, w_down = arrays = [frontend.as_array(array) for array in given]
    shapes = [tuple(array.shape) for array in arrays]
    is_matrix = len(shapes[1]) == len(shapes[3]) == 2 and shapes[1] == shapes[2]
    if not is_matrix or shapes[0][-1:] != shapes[1][1:] or shapes[3][1] != shapes[1][0]:
        raise ValueError(
            "gated_mlp needs x (..., in), w_gate and w_up (hidden, in) and w_down (out, hidden), "
            f"but their shapes are {', '.join(map(str, shapes))}"
        )
    return frontend.linear(hidden_values(activation, x, w_gate, w_up), w_down)
