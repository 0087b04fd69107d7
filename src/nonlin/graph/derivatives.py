"""Symbolic differentiation, done before primitives are expanded into polynomials."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from nonlin.graph.node import COMPARISONS, REDUCTIONS, Node, Operand, const, make, number, walk
from nonlin.graph.ops import copysign, count, frozen, is_nan, rarely, row_sum, where
from nonlin.graph.primitive import RowPrimitive
from nonlin.graph.rare import is_rare

ZERO, ONE = const(0), const(1)
_SATURATING = ("call", "stated", "div")
_DEEPEST_SELECT = 4  # bounds the copies that `chain` makes


def sign(x: Node) -> Node:
    return where(x > 0, 1, where(x < 0, -1, x * 0))


def mixes_row(node: Node) -> bool:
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
    "twin": lambda y, value, model: (1,),
    "stated": lambda y, value, *pairs: pairs[1::2],
    "call": lambda y, *args: slopes if isinstance(slopes := y.attr.slope_rule(*args), tuple) else (slopes,),
}


def slopes_of(node: Node) -> list[Node]:
    return [number(slope) for slope in _SLOPES[node.op](node, *node.args)]


def followed(node: Node) -> Sequence[Node]:
    """The arguments through which a change reaches `node`."""
    match node.op:
        case "twin" | "where":
            return node.args[1:]
        case "stated":
            return node.args[1::2]
    return node.args if node.op in _SLOPES or node.op in ("min", "max") else ()


def selects_zero(node: Node, depth: int = _DEEPEST_SELECT) -> bool:
    if node.op == "where" and depth and not is_rare(node):
        return any(selects_zero(branch, depth - 1) for branch in node.args[1:])
    return node.equals(0)


def chain(
    a: Node, b: Node, multiply: Callable[[Node, Node], Node] = operator.mul, depth: int = _DEEPEST_SELECT
) -> Node:
    """a·b, where a slope that is zero by construction stays zero beside an infinity or a NaN."""
    if a.equals(0) or b.equals(0):
        return ZERO
    if selects_zero(b, depth):
        return where(b.args[0], *(chain(a, branch, multiply, depth - 1) for branch in b.args[1:]))
    if selects_zero(a, depth):
        return where(a.args[0], *(chain(branch, b, multiply, depth - 1) for branch in a.args[1:]))
    return multiply(a, b)


def total(terms: Sequence[Node]) -> Node:
    present = [term for term in terms if not term.equals(0)]
    return sum(present[1:], present[0]) if present else ZERO


def _change(node: Node, changes: Sequence[Node]) -> Node:
    """The change in `node`, from those in the arguments that it follows."""
    if all(change.equals(0) for change in changes):
        return ZERO
    match node.op:
        case "where":
            return where(node.args[0], *changes)
        case "max":
            return where(node.args[0] < node.args[1], changes[1], changes[0])
        case "min":
            return where(node.args[0] > node.args[1], changes[1], changes[0])
    if mixes_row(node) and node.per_element:
        return node.attr.pushforward(node.args[0], changes[0])  # type: ignore[no-any-return]
    if mixes_row(node):
        return row_sum(total(list(map(chain, slopes_of(node), changes))))
    multiply = partial(_absorbing, node) if node.op in _SATURATING else operator.mul
    return total([chain(slope, change, multiply) for slope, change in zip(slopes_of(node), changes, strict=True)])


def _absorbing(y: Node, slope: Node, change: Node) -> Node:
    """slope·change. A function that has levelled off stays level when its argument overflows, as in tanh(exp(99))."""
    is_bounded = not change.args or (change.op == "where" and all(arg.op == "const" for arg in change.args[1:]))
    if is_bounded or slope.op == "const":
        return slope * change
    return slope * rarely(slope == 0, where((abs(change) == math.inf) & (abs(y) < math.inf), 0, change), change)


def pushforward(y: Node, tangents: Mapping[Node, Node], is_held: Callable[[Node], bool] = lambda node: False) -> Node:
    """The change in `y` when each key of `tangents` changes by its value."""

    def reached(node: Node) -> Sequence[Node]:
        return () if node in tangents or is_held(node) else followed(node)

    changes = dict(tangents)
    for node in walk([y], reached):
        if node not in changes:
            changes[node] = _change(node, [changes[arg] for arg in reached(node)])
    return changes[y]


def derivative(y: Node, x: Node) -> Node:
    """∂y/∂x element by element, holding the results of row operations fixed."""
    return pushforward(y, {x: ONE}, mixes_row)


def slope(y: Node, x: Node) -> Node:
    """`derivative`, made NaN at a NaN `x` where comparisons would have hidden it."""
    result = derivative(y, x)
    is_linear = not result.equals(0) and x not in set(walk([result]))
    return keep_nan(result, x) if carries_nan(y, x, mixes_row) and not is_linear else result


def with_slopes(value: Node, slopes: Mapping[Node, Operand]) -> Node:
    """`value`, with stated derivatives by some of the formula's arguments. The others follow the chain rule."""
    arguments = [node for node in walk([value]) if node.op == "input"]
    pairs = [(x, number(slopes[x]) if x in slopes else derivative(value, x)) for x in arguments]
    return make("stated", value, *(node for pair in pairs for node in pair))


def carries_nan(y: Node, x: Node, is_held: Callable[[Node], bool] = lambda node: False) -> bool:
    """Whether `y` is certainly NaN when `x` is."""
    nan, truth = {x}, dict[Node, bool]()
    for node in walk([y]):
        hit = [arg in nan and not is_held(node) for arg in node.args]
        if node.op in COMPARISONS:
            if any(hit):
                truth[node] = node.op == "ne"
        elif node.is_logical:
            known = [truth.get(arg) for arg in node.args]
            if node.op == "not" and known[0] is not None:
                truth[node] = not known[0]
            elif node.op in ("and", "or") and ((decisive := node.op == "or") in known or None not in known):
                truth[node] = decisive if decisive in known else not decisive
        elif node.op == "where":
            branch = truth.get(node.args[0])
            if all(hit[1:]) if branch is None else hit[1 if branch else 2]:
                nan.add(node)
        elif node.op not in _HIDING and any(hit[:1] if node.op in _FIRST_ONLY else hit):
            nan.add(node)
    return y in nan


_HIDING = ("bits", "leftover", "row_max", "iterate")
_FIRST_ONLY = ("min", "max", "copysign", "stated", "twin")


def keep_nan(y: Node, x: Node) -> Node:
    """`y`, but NaN wherever `x` is. It costs nothing if that is so already."""
    return y if carries_nan(y, x) else where(is_nan(x), frozen(x), y)
