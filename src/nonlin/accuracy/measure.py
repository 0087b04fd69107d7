"""Find the worst error among an activation's results on given inputs."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nonlin.accuracy.bounds import FORMATS, USER_ULP, allowed_input_error, allowed_ulps, error_in_ulps
from nonlin.api.base import Activation
from nonlin.frontends import evaluate
from nonlin.frontends.numpy.operands import NDArray
from nonlin.graph.node import placeholder
from nonlin.graph.program import Program


class Worst(NamedTuple):
    """The result that comes closest to its error bound, or goes furthest past it.

    `ulps` is its error and `bound` is the limit, both in ULP. The error leaves out what the bound forgives for a
    rounded input and for underflow. `at` holds the inputs, `got` the result, and `want` the true value.
    """

    ulps: float
    bound: float
    at: tuple[float, ...]
    got: float
    want: float

    @property
    def passes(self) -> bool:
        """Whether the error is within the bound."""
        return self.ulps <= self.bound


@cache
def _comparison(dtype: str) -> Program:
    inputs = [placeholder(name) for name in ("got", "want", "slack")]
    return Program("error", inputs, [error_in_ulps(FORMATS[dtype], *inputs)])


def _as_float64(x: Any) -> NDArray:
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(np.float64)


def _widened(x: Any) -> NDArray:
    """Convert an input to float64, unless it holds labels or a mask."""
    array = np.asarray(x)
    return array if array.dtype.kind in "biu" else _as_float64(array)


def errors(got: Any, want: Any, dtype: Any, *, slack: Any = 0.0) -> NDArray:
    """Return how far each value of `got` is from `want`, in ULP of `dtype`, less the absolute error `slack`."""
    operands = [_as_float64(x) for x in (got, want, slack)]
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    return np.asarray(evaluate(_comparison(name), operands)[0])


def _worst(ulps: NDArray, bound: Any, inputs: list[NDArray], got: NDArray, want: NDArray) -> Worst:
    index = np.unravel_index(np.argmax(ulps / bound), ulps.shape)

    def at_worst(values: Any) -> float:
        return float(np.broadcast_to(values, ulps.shape)[index])

    return Worst(at_worst(ulps), at_worst(bound), tuple(map(at_worst, inputs)), at_worst(got), at_worst(want))


def _in_float64(activation: Activation, inputs: list[NDArray]) -> Callable[[int], NDArray]:
    request, operands = activation.resolve(inputs, {})
    return lambda order: evaluate(request.program.derivative(order) if order else request.program, operands)[0]


def _require_one_float_result(activation: Activation) -> None:
    returns = activation.definition.program.returns
    if returns.is_tuple or returns.integer:
        raise TypeError(f"{activation.__name__} gives a tuple or an index: measure a formula of one float result")


def measure(
    activation: Activation,
    *inputs: NDArray,
    order: int = 0,
    got: Any = None,
    exact: Callable[[int], NDArray] | None = None,
) -> Worst:
    """Return the worst error of an elementwise or gated activation, or of its derivative of that `order`.

    The dtype of `inputs` selects the bound. `got` defaults to our own results. `exact(k)` gives the true k-th
    derivative by the first input, and defaults to our float64 kernels, which says nothing about float64 itself. Give
    parameters through `bind`.
    """
    _require_one_float_result(activation)
    if got is None:
        got = activation.derivative(*inputs, order=order) if order else activation(*inputs)
    format, wide, definition = FORMATS[inputs[0].dtype.name], list(map(_widened, inputs)), activation.definition
    exact = exact or _in_float64(activation, wide)
    want, slack = exact(order), np.zeros(())
    with np.errstate(all="ignore"):
        if input_error := allowed_input_error(definition, activation.bound, format, order):
            slack = input_error * wide[0] * exact(order + 1)
    ulps = errors(got, want, inputs[0].dtype, slack=slack)
    return _worst(ulps, allowed_ulps(definition, format, order), wide, _as_float64(got), want)


def measure_rows(activation: Activation, x: NDArray, *others: NDArray, got: Any = None, want: Any = None) -> Worst:
    """Return the worst error of a function over the last axis of `x`. Your own formula gets the elementwise bound.

    `others` are any further inputs. `got` defaults to our own results, and `want` to our float64 kernels. A masked
    entry is −inf in `x`.
    """
    _require_one_float_result(activation)
    got = activation(x, *others) if got is None else got
    format, wide = FORMATS[x.dtype.name], _as_float64(x)
    want = _as_float64(activation(wide, *map(_widened, others)) if want is None else want)
    definition = activation.definition
    shaped = want.reshape(*wide.shape[:-1], -1)  # with the row's axis, even if it has been reduced
    with np.errstate(all="ignore"):
        ulps: Any = USER_ULP
        slack: Any = 0
        if bound := definition.bound:
            values = ({**definition.defaults, **activation.bound}[name] for name in bound.parameters)
            ulps, slack = bound.allowance(wide, shaped, *values)
        if np.shape(ulps)[-1:] > shaped.shape[-1:]:  # a bound for each entry, of which a label picks one
            ulps = np.take_along_axis(ulps, others[0][..., None], -1)
        # In half types, what is allowed in float32 and one rounding. An error that must be zero counts in whole ULPs.
        ulps = 1 if format.is_half else np.maximum(ulps, 2.0**-20)
        slack = slack * min(format.epsilon, 2.0**-23)
    got = _as_float64(got).reshape(shaped.shape)
    at = wide if shaped.shape == wide.shape else wide.max(-1, keepdims=True)  # a row is reported by its largest entry
    return _worst(errors(got, shaped, x.dtype, slack=slack), ulps, [at], got, shaped)
