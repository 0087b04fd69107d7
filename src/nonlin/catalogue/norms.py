"""Normalisation along an axis."""

from typing import Any

from nonlin.api.definition import RowBound
from nonlin.catalogue.registry import built_in_row
from nonlin.graph.node import Input, Node, Operand, number
from nonlin.graph.ops import fma
from nonlin.primitives.arithmetic import epsilon
from nonlin.primitives.norms import over_root_mean_square, standardised

_INPUTS = [Input("weight", "parameter", accepts="no shape"), Input("eps", "parameter", "row")]


@built_in_row(
    RowBound("4 ULP", lambda x, y: (4, 0)),
    declared=_INPUTS,
    requires=("eps >= 0",),
    per_entry=("weight",),
    if_none={"eps": epsilon()},
)
def rms_norm(x: Node, weight: Operand = 1, *, axis: Any = -1, eps: Operand = 1e-6) -> Node:
    """Root-mean-square normalisation: x / sqrt(mean(x^2) + eps) * weight along an axis.

    From Zhang and Sennrich (2019). `weight` broadcasts from the last axis. An `eps` of None is the machine epsilon, as
    in PyTorch. No square overflows or underflows.
    """
    return over_root_mean_square(x, number(eps)) * weight


@built_in_row(
    RowBound("8ε·(1 + |y|), absolute, before weight and bias", lambda x, y: (0, 8 * (1 + abs(y)))),
    per_entry=("weight", "bias"),
    declared=[*_INPUTS, Input("bias", "parameter", accepts="no booleans")],
    requires=("eps >= 0",),
)
def layer_norm(x: Node, weight: Operand = 1, bias: Operand = 0, *, axis: Any = -1, eps: Operand = 1e-5) -> Node:
    """Layer normalisation: (x - mean(x)) / sqrt(var(x) + eps) * weight + bias along an axis.

    From Ba et al. (2016). `weight` and `bias` broadcast from the last axis. A large mean costs no digits.
    """
    return fma(standardised(x, number(eps)), weight, bias)
