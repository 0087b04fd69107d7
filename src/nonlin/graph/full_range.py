"""Products that are right although a factor underflows or overflows, as in silu(−105)·1e30.

Such a product is computed again, rarely, with each value held as a mantissa and an exponent of its own. A primitive
takes part through `Primitive.unfolded`. A machine that cannot branch computes only this form.
"""

import math
from typing import NamedTuple

from nonlin.graph.derivatives import chain, derivative, with_slopes
from nonlin.graph.exponents import NO_EXPONENT, exponent, mantissa, scaled, small_power
from nonlin.graph.node import Node, Operand, const, make, number, rewrite
from nonlin.graph.ops import at_least, rarely, twin, where
from nonlin.graph.primitive import Machine, Primitive

_MOST_NODES = 200  # of a formula, from its result down; the rest is computed as usual
_DEEPEST_SELECT = 8  # of the nested selections in a slope whose branches are guarded one by one
_ALLOWED_ERROR = 4096  # the smallest subnormals by which a result may be off


class _Parts(NamedTuple):
    """The value a·b·2ⁿ. The factors of the last product stay apart until each has its half of the power."""

    a: Node
    b: Node
    n: Node

    @property
    def mantissa(self) -> Node:
        return self.a * self.b


class _Splitter:
    """Rewrites nodes as a mantissa and an exponent."""

    def __init__(self) -> None:
        self._known: dict[Node, _Parts | None] = {}

    def find(self, node: Node) -> _Parts | None:
        """The parts of a node, or None if a float holds it well enough."""
        if node not in self._known and len(self._known) < _MOST_NODES:
            self._known[node] = None  # which is what a primitive's own call means inside its unfolded form
            self._known[node] = self._split(node, *node.args) if node.args else None
        return self._known.get(node)

    def _parts(self, node: Node) -> _Parts:
        if node.op == "const" and (node.attr == 0 or 2**-10 <= abs(node.attr) <= 2**10):
            return _Parts(node, const(1), NO_EXPONENT)
        return self.find(node) or _Parts(mantissa(node), const(1), exponent(node))

    def _split(self, node: Node, first: Node, *rest: Node) -> _Parts | None:
        match node.op:
            case "named" | "kept" | "stated" | "twin" | "frozen":
                return self.find(first)
            case "where" if node.attr:
                return self.find(rest[1])
            case "where":
                return self._selection(first, *rest)
            case "min" | "max" if self.find(first):
                return self._selection(rest[0] < first if node.op == "min" else first < rest[0], rest[0], first)
            case "neg" | "abs" if found := self.find(first):
                return _Parts(make(node.op, found.mantissa), const(1), found.n)
            case "mul":
                a, b = self._parts(first), self._parts(rest[0])
                return _Parts(a.mantissa, b.mantissa, a.n + b.n)
            case "div":
                a, b = self._parts(first), self._parts(rest[0])
                return _Parts(a.mantissa / b.mantissa, const(1), a.n - b.n)
            case "add" if first is rest[0]:
                return self.find(2 * first)
            case "add" | "sub":
                return self._sum(first, rest[0] if node.op == "add" else -rest[0])
            case "fma":
                return self._sum(first * rest[0], rest[1])
            case "call" if node.attr is scaled:
                return _Parts(first, *rest)
            case "call" if node.attr.unfolded:
                return self.find(node.attr.unfolded(*node.args))
        return None

    def _selection(self, test: Node, *sides: Node) -> _Parts | None:
        if not any(map(self.find, sides)):
            return None
        a, b = map(self._parts, sides)
        return _Parts(where(test, a.mantissa, b.mantissa), const(1), where(test, a.n, b.n))

    def _sum(self, *terms: Node) -> _Parts | None:
        if not any(map(self.find, terms)):
            return None
        a, b = map(self._parts, terms)
        n = where(a.mantissa == 0, b.n, where(b.mantissa == 0, a.n, at_least(a.n, b.n)))
        return _Parts(a.mantissa * small_power(a.n - n) + b.mantissa * small_power(b.n - n), const(1), n)


def _unclamped(node: Node, args: list[Node]) -> Node | None:
    return node.attr.unclamped(*args) if node.op == "call" and node.attr.unclamped else None


def _guarded(value: Node, outer: Node, inner: Node) -> Node:
    """`value`, computed again from its parts where both tests hold."""
    parts = _Splitter().find(*rewrite([value], _unclamped))
    return value if parts is None else twin(rarely(outer, rarely(inner, scaled(*parts), value), value), value)


@Primitive
def faintest(machine: Machine) -> Node:
    """The size below which a value may have lost digits to underflow."""
    return const(2.0 ** (26 - machine.precision.exponent_bias))


@Primitive
def branching(machine: Machine) -> Node:
    """How many nested tests are worth a branch. By block, a second costs too many registers, or another pass."""
    return const(("never", "by block", "by vector").index(machine.branches))


@Primitive
def amplification(machine: Machine, gain: Node) -> Node:
    """|gain|, or the largest number on a machine that cannot branch on it."""
    if gain.op in ("mul", "div") and all(arg.op == "const" for arg in gain.args):  # too inexact to have been folded
        a, b = (arg.attr for arg in gain.args)
        gain = const(a * b if gain.op == "mul" else a / b if b else math.inf)
    return abs(gain) if machine.branches != "never" or gain.op == "const" else const(machine.precision.largest)


def amplified(value: Node, gain: Operand) -> Node:
    """`value`, in which a parameter multiplies something that may underflow by up to |gain|."""
    gain = number(gain)
    return _guarded(value, amplification(gain) > 32, (abs(value) < faintest() * abs(gain)) | (branching() == 0))


def _nonzero_branch(factor: Node) -> Node:
    """The factor, without the selections that make it zero by design."""
    while True:
        if factor.op in ("twin", "stated"):
            factor = factor.args[0]
        elif factor.op == "where" and factor.args[1].equals(0):
            factor = factor.args[2]
        elif factor.op == "where" and factor.args[2].equals(0):
            factor = factor.args[1]
        else:
            return factor


def gated_product(activated: Node, gate: Node, up: Node, *, may_overflow: bool = True) -> Node:
    """activated·up, whose slope by the input `gate` is as safe as its value."""

    def guarded(factor: Node, product: Node) -> Node:
        if not _Splitter().find(factor):
            return product
        size = abs(_nonzero_branch(factor))
        is_tiny = (size < faintest()) | (branching() < 2)
        # An activation multiplies an exponential that has underflowed, and so its error, by no more than about |gate|.
        matters = amplification(up * (abs(gate) + 16)) > _ALLOWED_ERROR
        if may_overflow:
            is_tiny, matters = is_tiny | (size == math.inf), matters | (size == math.inf)
        return _guarded(product, is_tiny, matters)

    def times_up(slope: Node, depth: int = _DEEPEST_SELECT) -> Node:
        if depth and slope.op == "where" and chain(slope, up).op == "where":  # a slope that is zero by design stays so
            return where(slope.args[0], *(times_up(branch, depth - 1) for branch in slope.args[1:]))
        return guarded(slope, chain(slope, up))

    return with_slopes(guarded(activated, activated * up), {gate: times_up(derivative(activated, gate))})
