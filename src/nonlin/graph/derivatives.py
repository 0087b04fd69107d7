"""Symbolic differentiation, done before primitives are expanded into polynomials."""

import math
from collections.abc import Callable, Mapping, Sequence

from nonlin.graph.node import COMPARISONS, Node, Operand, const, make, number, walk
from nonlin.graph.ops import copysign, frozen, is_nan, row_sum, where
from nonlin.graph.passes import is_per_row, mixes_row

ZERO, ONE = const(0), const(1)
_SATURATING = ("call", "stated", "div")
_DEEPEST_SELECT = 4  # bounds the copies that `chain` makes


def sign(x: Node) -> Node:
    return where(x > 0, 1, where(x < 0, -1, x * 0))


# The slope of each operation by each of its arguments. Selections have no slopes: they select derivatives.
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
    "named": lambda y, a: (1,),
    "kept": lambda y, a: (1,),
    "twin": lambda y, value, model: (1,),
    "stated": lambda y, value, *pairs: pairs[1::2],
    "call": lambda y, *args: slopes if isinstance(slopes := y.attr.slope_rule(*args), tuple) else (slopes,),
}


def _followed(node: Node) -> Sequence[Node]:
    """The arguments through which a change reaches `node`."""
    match node.op:
        case "twin" | "where":
            return node.args[1:]
        case "stated":
            return node.args[1::2]
    return node.args if node.op in _SLOPES or node.op in ("min", "max", "row_sum") else ()


def _selects_zero(node: Node, depth: int) -> bool:
    if node.op == "where" and depth:
        return any(_selects_zero(branch, depth - 1) for branch in node.args[1:])
    return node.equals(0)


def chain(a: Node, b: Node, depth: int = _DEEPEST_SELECT) -> Node:
    """a·b, where a slope that is zero by construction stays zero beside an infinity or a NaN."""
    if a.equals(0) or b.equals(0):
        return ZERO
    for select, other in ((b, a), (a, b)):
        if _selects_zero(select, depth):
            test, then, otherwise = select.args
            return where(test, chain(other, then, depth - 1), chain(other, otherwise, depth - 1))
    return a * b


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
        case "row_sum":
            return row_sum(changes[0])
    if mixes_row(node):
        return node.attr.pushforward(node.args[0], changes[0])  # type: ignore[no-any-return]
    terms = []
    for slope, change in zip(map(number, _SLOPES[node.op](node, *node.args)), changes, strict=True):
        may_overflow = node.op in _SATURATING and change.args and slope.op != "const"
        terms.append(chain(slope, _absorbed(node, slope, change) if may_overflow else change))
    return total(terms)


def _absorbed(y: Node, slope: Node, change: Node) -> Node:
    """A function that has levelled off stays level when its argument overflows, as in tanh(exp(100))."""
    if change.op == "where" and all(branch.op == "const" for branch in change.args[1:]):
        return change
    return where((slope == 0) & (abs(change) == math.inf) & (abs(y) < math.inf), 0, change)


def pushforward(y: Node, tangents: Mapping[Node, Node], *, across_rows: bool = True) -> Node:
    """The change in `y` when each key of `tangents` changes by its value."""

    def followed(node: Node) -> Sequence[Node]:
        return () if node in tangents or (mixes_row(node) and not across_rows) else _followed(node)

    changes = dict(tangents)
    for node in walk([y], followed):
        if node not in changes:
            changes[node] = _change(node, [changes[arg] for arg in followed(node)])
    return changes[y]


def derivative(y: Node, x: Node) -> Node:
    """∂y/∂x element by element, holding the results of row operations fixed."""
    return pushforward(y, {x: ONE}, across_rows=False)


def slope(y: Node, x: Node) -> Node:
    """`derivative`, made NaN at a NaN `x` where comparisons would have hidden it."""
    result = derivative(y, x)
    is_linear = not result.equals(0) and x not in set(walk([result]))
    return keep_nan(result, x) if carries_nan(y, x) and not is_linear else result


def pullback(outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """The gradient by each input, before any sum over the axes along which the input is broadcast.

    Only row operations are visited in reverse. The elementwise stretches between them are differentiated forwards,
    because a zero cotangent sent into the untaken branch of a selection would meet that branch's NaN.
    """
    sources = list(zip(outputs, cotangents, strict=True))
    for node in reversed([node for node in walk(outputs, _followed) if mixes_row(node)]):
        terms = [(y, chain(cotangent, derivative(y, node))) for y, cotangent in sources]
        terms = [(y, term) for y, term in terms if not term.equals(0)]
        if terms:
            gathered = total([row_sum(term) if is_per_row(node) and not is_per_row(y) else term for y, term in terms])
            (argument,) = node.args
            sources.append((argument, gathered if node.op == "row_sum" else node.attr.pullback(argument, gathered)))
    return [total([chain(cotangent, slope(y, x)) for y, cotangent in sources]) for x in inputs]


def with_slopes(value: Node, slopes: Mapping[Node, Operand]) -> Node:
    """`value`, with stated derivatives by some of the formula's arguments. The others follow the chain rule."""
    arguments = [node for node in walk([value]) if node.op == "input"]
    pairs = [(x, number(slopes[x]) if x in slopes else derivative(value, x)) for x in arguments]
    return make("stated", value, *(node for pair in pairs for node in pair))


def carries_nan(y: Node, x: Node) -> bool:
    """Whether `y` is certainly NaN when `x` is."""
    nan, truth = {x}, dict[Node, bool]()
    for node in walk([y]):
        hit = [arg in nan for arg in node.args]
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
        elif node.op not in ("bits", "leftover", "row_max") and any(hit[:1] if node.op in _FIRST_ONLY else hit):
            nan.add(node)
    return y in nan


_FIRST_ONLY = ("min", "max", "copysign", "stated", "twin")


def keep_nan(y: Node, x: Node) -> Node:
    """`y`, but NaN wherever `x` is. It costs nothing if that is so already."""
    return y if carries_nan(y, x) else where(is_nan(x), frozen(x), y)
