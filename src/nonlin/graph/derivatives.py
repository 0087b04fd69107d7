"""Forward-mode symbolic differentiation, done before primitives are expanded into polynomials."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from nonlin.graph.node import COMPARISONS, REDUCTIONS, Node, Operand, const, make, number, walk
from nonlin.graph.ops import copysign, count, frozen, is_nan, rarely, row_sum, where
from nonlin.graph.primitive import RowPrimitive
from nonlin.graph.rare import is_rare

ZERO, ONE = const(0), const(1)
_SATURATING = ("call", "stated", "div")  # operations that may level off as their argument grows
_DEEPEST_SELECT = 4  # bounds the copies that `chain` makes
_HIDES_NAN = ("bits", "leftover", "row_max", "iterate")
_KEEPS_NAN_OF_FIRST = ("min", "max", "copysign", "stated", "twin", "alternative")


def sign(x: Node) -> Node:
    return where(x > 0, 1, where(x < 0, -1, x * 0))


def mixes_row(node: Node) -> bool:
    """Whether the node is a reduction or a row primitive, whose result depends on every entry of the row."""
    return node.op in REDUCTIONS or isinstance(node.attr, RowPrimitive)


# The slope of each operation by each of its arguments, and of a reduction by each entry. Selections have no slopes:
# they select derivatives.
_SLOPES: dict[str, Callable[..., tuple[Operand, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y / b),
    "fma": lambda y, a, b, c: (b, a, 1),
    "neg": lambda y, a: (-1,),
    "abs": lambda y, a: (sign(a),),
    "sqrt": lambda y, a: (0.5 / y,),
    "copysign": lambda y, a, b: (sign(a) * copysign(1, b), 0),
    "row_sum": lambda y, a: (1,),
    "row_max": lambda y, a: (where(a == y, 1 / count(a == y), 0),),
    "named": lambda y, a: (1,),
    "kept": lambda y, a: (1,),
    "alternative": lambda y, general, cheaper: (1,),
    "twin": lambda y, value, model: (1,),
    "stated": lambda y, value, *pairs: pairs[1::2],
    "call": lambda y, *args: slopes if isinstance(slopes := y.attr.slope_rule(*args), tuple) else (slopes,),
}


def slopes_of(node: Node) -> list[Node]:
    """The slope of `node` by each argument that it follows."""
    return [number(slope) for slope in _SLOPES[node.op](node, *node.args)]


def followed(node: Node) -> Sequence[Node]:
    """The arguments through which a change reaches `node`."""
    match node.op:
        case "twin" | "where":
            return node.args[1:]
        case "stated":
            return node.args[1::2]
        case "alternative":
            return node.args[:1]
    return node.args if node.op in _SLOPES or node.op in ("min", "max") else ()


def selector(node: Node, choices: Sequence[Node]) -> tuple[Node, Node, Node] | None:
    """For a `where`, `max` or `min`: its test, and which of `choices` it takes when that holds and when it fails.

    There is one choice for each argument that the node follows. Any other node gives None.
    """
    match node.op:
        case "where":
            return node.args[0], choices[0], choices[1]
        case "max":
            return node.args[0] < node.args[1], choices[1], choices[0]
        case "min":
            return node.args[0] > node.args[1], choices[1], choices[0]
    return None


def _selects_zero(node: Node, depth: int) -> bool:
    if node.op == "where" and depth and not is_rare(node):
        return any(_selects_zero(branch, depth - 1) for branch in node.args[1:])
    return node.equals(0)


def chain(
    a: Node, b: Node, multiply: Callable[[Node, Node], Node] = operator.mul, depth: int = _DEEPEST_SELECT
) -> Node:
    """The product a·b, in which a slope that is zero by construction stays zero beside an infinity or a NaN."""
    if a.equals(0) or b.equals(0):
        return ZERO
    if _selects_zero(b, depth):
        return where(b.args[0], *(chain(a, branch, multiply, depth - 1) for branch in b.args[1:]))
    if _selects_zero(a, depth):
        return where(a.args[0], *(chain(branch, b, multiply, depth - 1) for branch in a.args[1:]))
    return multiply(a, b)


def total(terms: Sequence[Node]) -> Node:
    """The sum of the terms that are not the constant zero."""
    present = [term for term in terms if not term.equals(0)]
    return sum(present[1:], present[0]) if present else ZERO


def chain_rule(node: Node, changes: Sequence[Node]) -> Node:
    """The change in `node`, from the changes in the arguments that it follows."""
    if all(change.equals(0) for change in changes):
        return ZERO
    if (selection := selector(node, changes)) is not None:
        return where(*selection)
    if mixes_row(node) and node.per_element:
        return node.attr.pushforward(node.args[0], changes[0])  # type: ignore[no-any-return]
    if mixes_row(node):
        return row_sum(total(list(map(chain, slopes_of(node), changes))))
    multiply = partial(absorbing_product, node) if node.op in _SATURATING else operator.mul
    return total([chain(slope, change, multiply) for slope, change in zip(slopes_of(node), changes, strict=True)])


def absorbing_product(y: Node, slope: Node, change: Node) -> Node:
    """slope·change. A function `y` that has levelled off stays level if its argument overflows, as in tanh(exp(99))."""
    is_bounded = not change.args or (change.op == "where" and all(arg.op == "const" for arg in change.args[1:]))
    if is_bounded or slope.op == "const":
        return slope * change
    return slope * rarely(slope == 0, where((abs(change) == math.inf) & (abs(y) < math.inf), 0, change), change)


def _nothing_held(node: Node) -> bool:
    return False


def pushforward(y: Node, tangents: Mapping[Node, Node], is_held: Callable[[Node], bool] = _nothing_held) -> Node:
    """The change in `y` when each key of `tangents` changes by its value. Held nodes count as constants."""

    def reached(node: Node) -> Sequence[Node]:
        return () if node in tangents or is_held(node) else followed(node)

    changes = dict(tangents)
    for node in walk([y], reached):
        if node not in changes:
            changes[node] = chain_rule(node, [changes[arg] for arg in reached(node)])
    return changes[y]


def derivative(y: Node, x: Node) -> Node:
    """∂y/∂x element by element, holding the results of row operations fixed."""
    return pushforward(y, {x: ONE}, mixes_row)


def slope(y: Node, x: Node) -> Node:
    """`derivative`, made NaN at a NaN `x` where comparisons would have hidden it."""
    return NanFlow(x, mixes_row).mark_slope(y, derivative(y, x))


def with_slopes(value: Node, slopes: Mapping[Node, Operand]) -> Node:
    """`value`, with stated derivatives by some of the formula's arguments. The others follow the chain rule."""
    arguments = [node for node in walk([value]) if node.op == "input"]
    pairs = [(x, number(slopes[x]) if x in slopes else derivative(value, x)) for x in arguments]
    return make("stated", value, *(node for pair in pairs for node in pair))


def keep_nan(y: Node, x: Node) -> Node:
    """`y`, but NaN wherever `x` is. It costs nothing if that is so already."""
    return NanFlow(x).keep_nan(y)


class NanFlow:
    """Finds the nodes that are certainly NaN when `x` is. It looks at each node once, and never under a held one."""

    def __init__(self, x: Node, is_held: Callable[[Node], bool] = _nothing_held) -> None:
        self._x, self._is_held = x, is_held
        self._seen = {x}
        self._dependent = {x}
        self._nan = {x}
        self._truth: dict[Node, bool] = {}  # the conditions whose value a NaN decides

    def reaches(self, y: Node) -> bool:
        """Whether `y` is certainly NaN when `x` is."""
        for node in walk([y], lambda node: () if node in self._seen or self._is_held(node) else node.args):
            if node not in self._seen and not self._is_held(node):
                self._visit(node)
            self._seen.add(node)
        return y in self._nan

    def keep_nan(self, y: Node) -> Node:
        return y if self.reaches(y) else where(is_nan(self._x), frozen(self._x), y)

    def mark_slope(self, y: Node, slope: Node) -> Node:
        """The slope of `y`, made NaN where a NaN `x` makes `y` NaN. A linear function keeps its slope."""
        if not self.reaches(y):
            return slope
        marked = self.keep_nan(slope)
        is_linear = not slope.equals(0) and slope not in self._dependent
        return slope if is_linear else marked

    def _visit(self, node: Node) -> None:
        if self._dependent.isdisjoint(node.args):
            return
        self._dependent.add(node)
        nan_args = [arg in self._nan for arg in node.args]
        if node.is_logical:
            if (truth := self._decided(node, any(nan_args))) is not None:
                self._truth[node] = truth
            return
        if node.op == "where":
            _, then, otherwise = nan_args
            is_nan_here = {True: then, False: otherwise, None: then and otherwise}[self._truth.get(node.args[0])]
        elif node.op in _KEEPS_NAN_OF_FIRST:
            is_nan_here = nan_args[0]
        else:
            is_nan_here = node.op not in _HIDES_NAN and any(nan_args)
        if is_nan_here:
            self._nan.add(node)

    def _decided(self, condition: Node, has_nan_argument: bool) -> bool | None:
        """The value of a condition when `x` is NaN, or None if that does not decide it."""
        if condition.op in COMPARISONS:
            return condition.op == "ne" if has_nan_argument else None
        known = [self._truth.get(arg) for arg in condition.args]
        if condition.op == "not":
            return None if known[0] is None else not known[0]
        decisive = condition.op == "or"  # one argument with this value decides the result
        if decisive in known:
            return decisive
        return None if None in known else not decisive
