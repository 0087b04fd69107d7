"""Rows scaled to a mean square of 1. Each is first brought near 1 by a power of two, so no square leaves the range."""

from nonlin.graph.node import Node
from nonlin.graph.ops import at_least, clip, fma, frozen, kept, length, row_max, row_min, row_sum, sqrt, where
from nonlin.primitives.scaling import inverse_binade, summand_scale


def _unit(size: Node, eps: Node) -> Node:
    return frozen(kept(inverse_binade(at_least(size, sqrt(eps))))).named("unit")


def _normalised(scaled: Node, eps: Node) -> Node:
    squares = row_sum(scaled * scaled).named("squares")
    denominator = where(length() == 0, 1, fma(length(), eps, squares))  # an empty row must not make a gradient NaN
    return scaled * sqrt(at_least(length(), 1) / denominator).named("gain")


def over_root_mean_square(x: Node, eps: Node) -> Node:
    unit = _unit(row_max(abs(x)), eps)
    return _normalised(x * unit, eps * unit * unit)


def standardised(x: Node, eps: Node) -> Node:
    """The mean is found twice, since rounding it once may cost more than the whole spread. Halves never overflow."""
    low, high, scale = row_min(x), row_max(x), summand_scale()
    rough = frozen(kept(-0.5 * clip(row_sum(x * scale) / (length() * scale), low, high))).named("shift")
    unit = _unit(0.5 * high - 0.5 * low, eps)
    shifted = (fma(x, 0.5, rough) * unit).named("shifted")
    centred = (shifted - row_sum(shifted) / length()).named("centred")
    return _normalised(centred, 0.25 * (eps * unit * unit))
