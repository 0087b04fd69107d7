"""Where the GPU's approximate instructions are good enough: only for 16-bit results.

exp2 and the reciprocal are each within 2 ULP of float32, but flush subnormals, which bfloat16 shares with float32.
"""

import math
from typing import TypeAlias

from nonlin.graph.node import Node, walk

Range: TypeAlias = tuple[float, float]

# The primitives that are exp(rate·xᵖ), with their rate and power.
EXPONENTIALS = {"exp": (1.0, 1), "decay": (1.0, 1), "bounded_exp": (1.0, 1), "bell": (-0.5, 2)}

_ANY: Range = (-math.inf, math.inf)
_SAFE = 2.0**120  # short of the normal range by far more than any rounding, which the ranges ignore


def _product(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0.0 for x in a for y in b]
    return min(corners), max(corners)


def _sum(a: Range, b: Range) -> Range:
    """Unknown where the two may cancel, since their rounding errors could then be all that is left."""
    return (a[0] + b[0], a[1] + b[1]) if min(a[0], b[0]) >= 0 or max(a[1], b[1]) <= 0 else _ANY


def _range(node: Node, *args: Range) -> Range:
    match node.op:
        case "const" if math.isfinite(node.attr):
            return node.attr, node.attr
        case "neg":
            return -args[0][1], -args[0][0]
        case "abs":
            return 0.0, max(map(abs, args[0]))
        case "add":
            return _sum(*args)
        case "mul":
            return _product(*args)
        case "fma":
            return _sum(_product(*args[:2]), args[2])
        case "min" | "max" if node.args[1].op == "const" and args[1] != _ANY:
            pick = min if node.op == "min" else max
            return pick(args[0][0], args[1][0]), pick(args[0][1], args[1][1])
        case "call" if node.attr.name in EXPONENTIALS:
            rate, power = EXPONENTIALS[node.attr.name]
            exponent = _product((rate, rate), args[0] if power == 1 else (0.0, math.inf))[1]
            return 0.0, math.exp(exponent) if exponent < math.log(_SAFE) else math.inf
    return _ANY


class Ranges:
    """Interval arithmetic on a lowered graph. A value lies in its range unless it is NaN."""

    def __init__(self) -> None:
        self._known: dict[Node, Range] = {}

    def has_normal_reciprocal(self, root: Node) -> bool:
        known = self._known
        for node in walk([root], lambda node: () if node in known else node.args):
            if node not in known:
                low, high = _range(node, *(known[arg] for arg in node.args))
                # What has overflowed or underflowed in float32 stays so, whatever it is multiplied by.
                usable = all(not 0 < abs(end) < 1 / _SAFE for end in (low, high))
                widened = (low if low >= -_SAFE else -math.inf, high if high <= _SAFE else math.inf)
                known[node] = widened if usable else _ANY
        low, high = known[root]
        return 0 < low <= high < math.inf
