"""The worst error of some results, on given inputs."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nonlin.accuracy.bounds import FORMATS, allowed_ulps, error_in_ulps, forgiven_nudge
from nonlin.api.base import Activation
from nonlin.frontends import frontend_for
from nonlin.frontends.numpy.operands import NDArray
from nonlin.graph.node import placeholder
from nonlin.graph.program import Program


class Worst(NamedTuple):
    """The result that comes closest to its bound, or goes furthest past it."""

    ulps: float  # after the allowances for a rounded input, and for underflow
    bound: float
    at: tuple[float, ...]  # the inputs
    got: float
    want: float

    @property
    def passes(self) -> bool:
        return self.ulps <= self.bound


@cache
def _comparison(dtype: str) -> Program:
    inputs = [placeholder(name) for name in ("got", "want", "slack", "gain")]
    return Program("error", inputs, [error_in_ulps(FORMATS[dtype], *inputs)])


def _wide(x: Any) -> NDArray:
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(np.float64)


def errors(got: Any, want: Any, dtype: Any, *, slack: Any = 0.0, gain: Any = 1.0) -> NDArray:
    """The error of each result in ULPs of `dtype`, beyond the absolute `slack`."""
    operands = [_wide(x) for x in (got, want, slack, gain)]
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    return np.asarray(frontend_for(operands).evaluate(_comparison(name), operands)[0])


def _worst(ulps: NDArray, bound: Any, inputs: list[NDArray], got: NDArray, want: NDArray) -> Worst:
    index = np.unravel_index(np.argmax(ulps / bound), ulps.shape)

    def there(values: Any) -> float:
        return float(np.broadcast_to(values, ulps.shape)[index])

    return Worst(there(ulps), there(bound), tuple(map(there, inputs)), there(got), there(want))


def _in_float64(activation: Activation, inputs: list[NDArray]) -> Callable[[int], NDArray]:
    program, operands, _ = activation.resolve(inputs, {})
    return lambda order: frontend_for(operands).evaluate(program.derivative(order) if order else program, operands)[0]


def measure(
    activation: Activation,
    *inputs: NDArray,
    order: int = 0,
    got: Any = None,
    exact: Callable[[int], NDArray] | None = None,
) -> Worst:
    """Hold an elementwise or gated activation, or its derivative of that `order`, to its bound.

    The dtype of `inputs` selects the bound. `got` defaults to our own results. `exact(k)` gives the true k-th
    derivative by the first input, and defaults to our float64 kernels, which says nothing about float64 itself. Give
    parameters through `bind`.
    """
    if got is None:
        got = activation.derivative(*inputs, order=order) if order else activation(*inputs)
    format, wide, definition = FORMATS[inputs[0].dtype.name], [_wide(x) for x in inputs], activation.definition
    exact = exact or _in_float64(activation, wide)
    want, slack = exact(order), np.zeros(())
    with np.errstate(all="ignore"):
        if nudge := forgiven_nudge(definition, activation.bound, format, order):
            slack = nudge * wide[0] * exact(order + 1)
        gain = np.fmax(np.abs(wide[1]), 1) if len(wide) == 2 else 1.0
    ulps = errors(got, want, inputs[0].dtype, slack=slack, gain=gain)
    return _worst(ulps, allowed_ulps(definition, format, order), wide, _wide(got), want)


def measure_rows(activation: Activation, x: NDArray, *, got: Any = None, want: Any = None) -> Worst:
    """Hold softmax, log_softmax or logsumexp over the last axis of `x` to its bound.

    `got` defaults to our own results, and `want` to our float64 kernels. A masked entry is −inf in `x`.
    """
    got, format, wide = activation(x) if got is None else got, FORMATS[x.dtype.name], _wide(x)
    want, slack = activation(wide) if want is None else _wide(want), np.zeros(())
    with np.errstate(all="ignore"):
        peak = wide.max(axis=-1, keepdims=True)
        distance = np.nan_to_num(peak - wide, posinf=0)
        lead = np.nan_to_num(peak - np.sort(wide, axis=-1)[..., -2:][..., :1], posinf=0)
        if activation.__name__ == "log_softmax":
            distance = np.where(wide == peak, lead, 0)
        elif activation.__name__ == "logsumexp":  # the peak and the logarithm may cancel
            wide, distance, slack = peak[..., 0], lead[..., 0], format.nudge * peak[..., 0]
        bound = 1 if format.is_half else 8 + 2 * distance
    return _worst(errors(got, want, x.dtype, slack=slack), bound, [wide], _wide(got), want)
