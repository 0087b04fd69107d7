"""What NumPy's and PyTorch's operations along the row mean inside a formula: reductions, norms and indexing."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

from nonlin.graph.guards import nan_unless
from nonlin.graph.node import (
    METHODS,
    NUMPY_FUNCTIONS,
    TORCH_FUNCTIONS,
    FormulaError,
    Node,
    check_axis,
    condition,
    is_truth,
    make,
    marked,
    number,
)
from nonlin.graph.ops import (
    at_least,
    count,
    in_row,
    integer,
    is_nan,
    length,
    pick,
    position,
    row_max,
    row_min,
    row_sum,
    sqrt,
    twin,
    where,
)
from nonlin.primitives.power import power

Reduce = Callable[[Node], Node]


def _along_row(name: str, reduce: Reduce, x: Any, axis: Any, keepdims: Any) -> Node:
    check_axis(name, axis)
    if not number(x).per_element:
        raise FormulaError(f"{name} is given one value for each row, so it would reduce another axis: do that outside")
    return reduce(x) if keepdims else marked("dropped", reduce(x))


def _mean(x: Node) -> Node:
    return row_sum(x) / length()


def _or_nan(extreme: Reduce) -> Reduce:
    """np.max or np.min. A NaN wins, and tied entries share the gradient."""

    def reduce(x: Node) -> Node:
        if is_truth(x):
            return extreme(x) > 0
        return where(count(is_nan(number(x))) > 0, math.nan, extreme(x))

    return reduce


def _first(test: Node) -> Node:
    """The first position at which the test holds, or infinity."""
    return row_min(where(test, position(), math.inf))


def _position_of(extreme: Reduce) -> Reduce:
    """np.argmax or np.argmin: the first NaN, or else the first extreme entry. An empty row gives −1."""

    def reduce(values: Node) -> Node:
        x = number(values)
        first_nan, first_extreme = _first(is_nan(x)), _first(x == extreme(x))
        return integer(where(first_nan < math.inf, first_nan, where(first_extreme < math.inf, first_extreme, -1)))

    return reduce


def _root(squares: Node) -> Node:
    """The square root, with PyTorch's slope of 0 where a norm or a standard deviation is 0."""
    return where(squares == 0, 0, sqrt(squares))


def _variance(values: Node, correction: Any) -> Node:
    deviation = number(values) - _mean(values)
    return row_sum(deviation * deviation) / at_least(length() - correction, 0)


def _standard_deviation(values: Node, correction: Any) -> Node:
    """What the rounded mean left in every deviation is taken out again, so that a constant row gives exactly 0."""
    deviation = number(values) - _mean(values)
    squares, residue = row_sum(deviation * deviation), row_sum(deviation)
    corrected = where(squares == math.inf, squares, at_least(squares - residue * (residue / length()), 0))
    return _root(twin(corrected, squares) / at_least(length() - correction, 0))


def _norm(name: str, values: Any, order: Any, axis: Any, keepdims: Any) -> Node:
    order = 2 if order is None or (isinstance(order, str) and order == "fro") else order
    if not isinstance(order, Real) or (-math.inf < float(order) < 0):
        raise FormulaError(f"in a formula, the order of {name} must be a constant that is not negative, or -inf")

    def reduce(x: Node) -> Node:
        match float(order):
            case 0:
                return count(x != 0)
            case 1:
                return row_sum(abs(x))
            case 2:
                return _root(row_sum(x * x))
            case math.inf:
                return _or_nan(row_max)(abs(x))
            case p if p < 0:
                return _or_nan(row_min)(abs(x))
        total = row_sum(where(x == 0, 0, power(abs(x), number(order))))
        return where(total == 0, 0, power(total, number(1 / float(order))))

    return _along_row(name, reduce, number(values), axis, keepdims)


def _gather(name: str, values: Any, indices: Any, axis: Any) -> Node:
    """One entry of each row. A position outside the row, a negative one too, gives NaN if no call could refuse it."""
    if is_truth(indices):
        raise FormulaError(f"{name} takes integers, not a condition: write np.where(condition, a, b)")

    def reduce(x: Node) -> Node:
        index = in_row(indices)
        return nan_unless(count(position() == index) > 0, pick(x, index), [x])

    picked = _along_row(name, reduce, number(values), axis, True)
    return condition(picked) if is_truth(values) else picked


def _register_reduction(name: str, reduce: Reduce) -> None:
    """Register a reduction that NumPy and PyTorch agree on."""

    def as_numpy(a: Any, axis: Any = None, *, keepdims: Any = False) -> Node:
        return _along_row(name, reduce, a, axis, keepdims)

    def as_torch(input: Any, dim: Any = None, keepdim: Any = False, *, axis: Any = None, keepdims: Any = False) -> Node:
        return _along_row(name, reduce, input, axis if dim is None else dim, keepdim or keepdims)

    NUMPY_FUNCTIONS[name], TORCH_FUNCTIONS[name] = as_numpy, as_torch


def _register_spread(name: str, spread: Callable[[Node, Any], Node]) -> None:
    """Register `var` or `std`. NumPy divides by n, and PyTorch by n − 1."""

    def as_numpy(a: Any, axis: Any = None, *, ddof: Any = 0, correction: Any = None, keepdims: Any = False) -> Node:
        return _along_row(name, lambda x: spread(x, ddof if correction is None else correction), a, axis, keepdims)

    def as_torch(input: Any, dim: Any = None, unbiased: Any = True, keepdim: Any = False, **options: Any) -> Node:
        options = {"axis": dim, "keepdims": keepdim, "ddof": int(unbiased), **options}
        return as_numpy(input, **options)

    def as_method(x: Node, *args: Any, **options: Any) -> Node:
        if args[1:] or not options.keys().isdisjoint(("dim", "keepdim", "unbiased")):
            return as_torch(x, *args, **options)
        if not options:
            raise FormulaError(f"NumPy and PyTorch disagree on .{name}(-1): write axis=-1 for NumPy's, or dim=-1")
        return as_numpy(x, *args, **options)

    NUMPY_FUNCTIONS[name], TORCH_FUNCTIONS[name], METHODS[name] = as_numpy, as_torch, as_method


class Extremes(NamedTuple):
    """What torch.max and torch.min give along an axis."""

    values: Node
    indices: Node


def _register_extreme(name: str, pairwise: str, extreme: Reduce) -> None:
    """Register `max` or `min`. PyTorch's gives a position too, and its whole gradient goes to that one entry."""
    reduce, find = _or_nan(extreme), _position_of(extreme)
    _register_reduction(f"a{name}", reduce)
    _register_reduction(f"arg{name}", find)
    _register_reduction(name, reduce)

    def at_first(x: Node) -> Node:
        return reduce(x) if is_truth(x) else twin(reduce(x), pick(x, number(find(x))))

    def as_torch(input: Any, dim: Any = None, keepdim: Any = False, *, axis: Any = None, keepdims: Any = False) -> Any:
        if isinstance(dim, Node):
            return NUMPY_FUNCTIONS[pairwise](input, dim)
        settings = axis if dim is None else dim, keepdim or keepdims
        return Extremes(_along_row(name, at_first, input, *settings), _along_row(name, find, input, *settings))

    def as_method(x: Node, *args: Any, **options: Any) -> Any:
        as_in_torch = as_torch(x, *args, **options)
        if isinstance(as_in_torch, Node) or args[1:] or not options.keys().isdisjoint(("dim", "keepdim")):
            return as_in_torch
        # Either library could be meant. It is NumPy's value, unless it is unpacked as PyTorch's pair.
        as_in_numpy = NUMPY_FUNCTIONS[name](x, *args, **options)
        return as_in_numpy if is_truth(x) else make("extreme", as_in_numpy, *as_in_torch)

    TORCH_FUNCTIONS[name], METHODS[name] = as_torch, as_method


def _changing_axis(name: str, mark: str) -> Callable[..., Node]:
    def change(a: Any, axis: Any = None, *, dim: Any = None) -> Node:
        check_axis(name, axis if dim is None else dim)
        return marked(mark, a)

    return change


_register_reduction("sum", row_sum)
_register_reduction("mean", _mean)
_register_reduction("any", lambda x: count(condition(x)) > 0)
_register_reduction("all", lambda x: count(~condition(x)) == 0)
_register_spread("var", _variance)
_register_spread("std", _standard_deviation)
_register_extreme("max", "maximum", row_max)
_register_extreme("min", "minimum", row_min)
NUMPY_FUNCTIONS.update(
    norm=lambda x, ord=None, axis=None, keepdims=False: _norm("norm", x, ord, axis, keepdims),
    vector_norm=lambda x, *, axis=None, keepdims=False, ord=2: _norm("vector_norm", x, ord, axis, keepdims),
    take_along_axis=lambda arr, indices, axis=-1: _gather("take_along_axis", arr, indices, axis),
    expand_dims=_changing_axis("expand_dims", "restored"),
    squeeze=_changing_axis("squeeze", "dropped"),
)
TORCH_FUNCTIONS.update(
    norm=lambda input, p=2, dim=None, keepdim=False: _norm("norm", input, p, dim, keepdim),
    linalg_norm=lambda input, ord=None, dim=None, keepdim=False: _norm("norm", input, ord, dim, keepdim),
    linalg_vector_norm=lambda x, ord=2, dim=None, keepdim=False: _norm("vector_norm", x, ord, dim, keepdim),
    gather=lambda input, dim, index: _gather("gather", input, index, dim),
    take_along_dim=lambda input, indices, dim=None: _gather("take_along_dim", input, indices, dim),
    unsqueeze=_changing_axis("unsqueeze", "restored"),
    squeeze=NUMPY_FUNCTIONS["squeeze"],
)
