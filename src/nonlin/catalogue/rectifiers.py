"""Piecewise polynomial activations. Slopes at kinks are PyTorch's.

A NaN fails every comparison, so most formulas put the branch that holds `x` last.
"""

from nonlin.catalogue.registry import built_in
from nonlin.frontends.hints import KEEPS_RESULT
from nonlin.graph.derivatives import keep_nan
from nonlin.graph.node import Node, Operand, number
from nonlin.graph.ops import minus, times, where


def _hard_clip(x: Node, low: Operand, high: Operand) -> Node:
    """A clip whose slope is zero at both kinks."""
    return where(x <= low, low, where(x >= high, high, x))


@built_in()
def identity(x: Node) -> Node:
    """The input itself: x."""
    return x


@built_in()
def step(x: Node) -> Node:
    """Binary step: 1 if x > 0, else 0.

    The slope is 0 everywhere.
    """
    return keep_nan(where(x > 0, 1, 0), x)


@built_in()
def relu(x: Node) -> Node:
    """Rectified linear unit: max(x, 0).

    The slope is 0 at 0.
    """
    return where(x <= 0, 0, x)


KEEPS_RESULT.add(relu.definition.program)


@built_in()
def relu6(x: Node) -> Node:
    """ReLU capped at six: clip(x, 0, 6).

    The slope is 0 at both kinks.
    """
    return _hard_clip(x, 0, 6)


@built_in()
def relu2(x: Node) -> Node:
    """Squared ReLU: max(x, 0)^2.

    From Primer (So et al., 2021).
    """
    return where(x <= 0, 0, x * x)


@built_in()
def leaky_relu(x: Node, slope: Operand = 0.01) -> Node:
    """Leaky ReLU: x if x > 0, else slope * x.

    At 0 the derivative is `slope`.
    """
    return where(x > 0, x, times(slope, x))


@built_in(parameters=("slope",))
def prelu(x: Node, slope: Node) -> Node:
    """Leaky ReLU with a learned slope: x if x > 0, else slope * x.

    From He et al. (2015). `slope` broadcasts from the last axis, as in NumPy. Use vjp(..., wrt="slope") to learn it.
    """
    return number(leaky_relu(x, slope))


@built_in(unbounded=("limit", "value"))
def threshold(x: Node, limit: Operand = 1, value: Operand = 0) -> Node:
    """Thresholded identity: x if x > limit, else value.

    The slope is 0 at the limit.
    """
    return where(x <= limit, value, x)


@built_in(rounds_input=True)
def hard_sigmoid(x: Node, slope: Operand = 1 / 6, offset: Operand = 0.5) -> Node:
    """Piecewise linear sigmoid: clip(slope * x + offset, 0, 1).

    The slope is 0 at both kinks.
    """
    rise = times(slope, x)  # compared before the offset is added, whose rounding would move a kink
    return where(rise <= -offset, 0, where(rise >= 1 - offset, 1, rise + offset))


@built_in(requires=("low <= high",), unbounded=("low", "high"))
def hard_tanh(x: Node, low: Operand = -1, high: Operand = 1) -> Node:
    """Piecewise linear tanh: clip(x, low, high).

    The slope is 0 at both kinks.
    """
    return _hard_clip(x, low, high)


@built_in()
def hard_swish(x: Node) -> Node:
    """Piecewise approximation of SiLU: x * clip(x + 3, 0, 6) / 6.

    From MobileNetV3 (Howard et al., 2019). The slope is 0 at -3 and 1 at 3.
    """
    return where(x <= -3, 0, where(x >= 3, x, x * (x + 3) * (1 / 6)))


@built_in(requires=("lambd >= 0",), unbounded=("lambd",))
def hard_shrink(x: Node, lambd: Operand = 0.5) -> Node:
    """Hard thresholding: 0 if |x| <= lambd, else x."""
    return where(abs(x) <= lambd, 0, x)


@built_in(requires=("lambd >= 0",))
def soft_shrink(x: Node, lambd: Operand = 0.5) -> Node:
    """Soft thresholding: 0 if |x| <= lambd, else x - lambd * sign(x)."""
    above, below = minus(x, number(lambd)), -minus(-x, number(lambd))
    return where(below < 0, below, where(above <= 0, 0, above))


@built_in()
def sparse_plus(x: Node) -> Node:
    """A softplus that is exactly zero on the left: 0 if x <= -1, x if x >= 1, else (x + 1)^2 / 4."""
    return where(x <= -1, 0, where(x >= 1, x, 0.25 * ((x + 1) * (x + 1))))


@built_in()
def sparse_sigmoid(x: Node) -> Node:
    """The derivative of sparse_plus: clip((x + 1) / 2, 0, 1).

    The slope is 0 at both kinks.
    """
    return where(x <= -1, 0, where(x >= 1, 1, 0.5 * (x + 1)))
