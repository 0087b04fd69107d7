"""What NumPy's reductions mean inside a formula, and PyTorch's."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nonlin.graph.node import METHODS, NUMPY_FUNCTIONS, TORCH_FUNCTIONS, FormulaError, Node, check_axis, make, number
from nonlin.graph.ops import at_least, count, is_nan, length, row_max, row_min, row_sum, sqrt, where


def _or_nan(extreme: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: where(count(is_nan(x)) > 0, math.nan, extreme(x))


def _mean(x: Node) -> Node:
    return row_sum(x) / length()


def _variance(x: Node, correction: float = 0) -> Node:
    deviation = x - _mean(x)
    return row_sum(deviation * deviation) / at_least(length() - correction, 0)


_PLAIN = {"sum": row_sum, "mean": _mean, "amax": _or_nan(row_max), "amin": _or_nan(row_min)}
_SPREADS = {"var": _variance, "std": lambda x, correction: sqrt(_variance(x, correction))}


def along_row(name: str, reduce: Callable[[Node], Node], x: Any, axis: Any, keepdims: Any) -> Node:
    check_axis(name, axis)
    if not (x := number(x)).per_element:
        raise FormulaError(f"{name} is given one value for each row, so it would reduce another axis: do that outside")
    return reduce(x) if keepdims else make("dropped", reduce(x))


class _Extremes(NamedTuple):
    """What torch.max gives along an axis."""

    values: Node
    indices: None = None


def _enter(name: str, reduce: Callable[..., Node], *, pairwise: str = "") -> None:
    def as_numpy(a: Any, axis: Any = None, *, keepdims: Any = False, **options: Any) -> Node:
        extra = [options.pop("ddof", options.pop("correction", 0))] if name in _SPREADS else []
        if options:
            raise FormulaError(f"np.{name} takes no {next(iter(options))}= in a formula")
        return along_row(name, lambda x: reduce(x, *extra), a, axis, keepdims)

    def as_torch(input: Any, dim: Any = None, *rest: Any, **options: Any) -> Any:
        if pairwise and isinstance(dim, Node):
            return NUMPY_FUNCTIONS[pairwise](input, dim)
        options |= zip(["unbiased"] * (name in _SPREADS) + ["keepdims"], rest, strict=False)
        if name in _SPREADS:
            options.setdefault("correction", int(options.pop("unbiased", True)))
        keepdims = options.pop("keepdim", options.pop("keepdims", False))
        result = as_numpy(input, options.pop("axis", dim), keepdims=keepdims, **options)
        return _Extremes(result) if pairwise else result

    def as_method(x: Node, *args: Any, **options: Any) -> Any:
        if args[1:] or {"dim", "keepdim", "unbiased"} & set(options) or any(isinstance(arg, Node) for arg in args):
            return as_torch(x, *args, **options)
        if name in _SPREADS and not options:
            raise FormulaError(f"NumPy and PyTorch disagree on .{name}(-1): write axis=-1 for NumPy's, or dim=-1")
        return as_numpy(x, *args, **options)

    NUMPY_FUNCTIONS[name], TORCH_FUNCTIONS[name], METHODS[name] = as_numpy, as_torch, as_method


def _expand_dims(a: Any, axis: Any = None, *, dim: Any = None) -> Node:
    check_axis("adding an axis", axis if dim is None else dim)
    return make("restored", number(a))


for _name, _reduce in (_PLAIN | _SPREADS).items():
    _enter(_name, _reduce)
_enter("max", _PLAIN["amax"], pairwise="maximum")
_enter("min", _PLAIN["amin"], pairwise="minimum")
NUMPY_FUNCTIONS["expand_dims"] = TORCH_FUNCTIONS["unsqueeze"] = _expand_dims
