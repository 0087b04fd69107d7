"""The two parts of mish, from e = eˣ up to 1e10. With n = e·(e + 2), tanh(log(1 + e)) = n / (n + 2)."""

from nonlin.graph.node import Node
from nonlin.graph.ops import at_most, fma, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.arithmetic import avoid_subnormal, linear_near_zero, without_subnormals


def _fraction(e: Node) -> tuple[Node, Node, Node]:
    """Return n / (n + 2), e·(1 + e) and n + 2.

    The first is min(e, 1) less a small correction, so that only the correction suffers the division's rounding.
    """
    rise = fma(e, e, e).named("rise")
    denominator = ((rise + e) + 2).named("denominator")
    return fma(-at_most(e, 1), at_most(rise, 2) / denominator, at_most(e, 1)).named("factor"), rise, denominator


@Primitive
def mish_factor(machine: Machine, e: Node) -> Node:
    """tanh(log(1 + e))."""
    return without_subnormals(machine, lambda e: _fraction(e)[0], e)


@Primitive
def mish_slope(machine: Machine, x: Node, e: Node) -> Node:
    """The slope of mish: mish_factor(e) + 4 * x * e * (1 + e) / (n + 2)^2."""
    factor, rise, denominator = _fraction(avoid_subnormal(machine, e))
    slope = fma(4 * avoid_subnormal(machine, x) / (denominator * denominator), rise, factor)
    return where(e < 2.0**-28, fma(x, e, e), slope) if machine.stalls else slope


linear_near_zero(mish_factor)
mish_slope.unfolded = lambda x, e: where(e < 2.0**-60, (1 + x) * e, mish_slope(x, e))
