"""The points of a curve, and the ranges that show it best."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from nonlin.api.base import Activation
from nonlin.cli.lookup import along_first_input
from nonlin.frontends.numpy.operands import NDArray

Interval: TypeAlias = tuple[float, float]

_POINTS = 1000
_HALF_WIDTHS = (4, 8, 12, 25, 50, 100)
_SHARE_NEAR_A_POLE = (0.07, 0.2, 0.35)  # for each order, the share of the points that may leave the picture there
_HIGHEST = 1e300  # Matplotlib's own arithmetic overflows beyond this


def _values(f: Activation, x: NDArray, order: int) -> NDArray:
    """Return the values or a derivative. A derivative is NaN wherever the function is."""
    return np.where(np.isnan(along_first_input(f, x)), np.nan, along_first_input(f, x, order))


def _curved_span(f: Activation) -> Interval:
    """Return the narrowest range that holds most of the change of slope, less any ends on which `f` is NaN."""
    x = np.linspace(-2 * _HALF_WIDTHS[-1], 2 * _HALF_WIDTHS[-1], 40_001)
    slopes = _values(f, x, 1)
    with np.errstate(all="ignore"):
        change = np.abs(np.diff(slopes, prepend=np.nan))
        change[np.isinf(change)] = 0
        fitting = [reach for reach in _HALF_WIDTHS if np.nansum(change[abs(x) > reach]) <= 0.15 * np.nansum(change)]
    reach = min(fitting or _HALF_WIDTHS)  # the narrowest of all if the slope never settles
    defined = x[(abs(x) <= reach) & ~np.isnan(along_first_input(f, x))]
    return (defined[0], defined[-1]) if len(defined) > 1 else (-reach, reach)


def common_span(functions: Iterable[Activation]) -> Interval:
    lows, highs = zip(*map(_curved_span, functions), strict=True)
    return min(lows), max(highs)


class Curve(NamedTuple):
    x: NDArray
    y: NDArray
    heights: tuple[float, ...]  # the lowest and highest to show, or none if no point is finite

    @classmethod
    def of(cls, f: Activation, span: Interval, order: int) -> "Curve":
        x = np.linspace(*span, _POINTS)
        y = _values(f, x, order)
        y[np.abs(y) > _HIGHEST] = np.nan
        if np.isnan(y).all():
            return cls(x, y, ())

        def extreme(sign: int) -> float:
            """Return the highest or lowest value to show. Zooming in tells a pole, which keeps rising, from a peak."""
            top, usual = np.nanmax(sign * y), np.nanquantile(sign * y, 1 - _SHARE_NEAR_A_POLE[order])
            near, seen = x, sign * y
            for _ in range(3):
                best = int(np.argmax(np.where(np.isnan(seen), -np.inf, seen)))
                near = np.linspace(near[max(best - 1, 0)], near[min(best + 1, len(near) - 1)], 100)
                seen = sign * _values(f, near, order)
            return float(sign * (usual if np.any(seen > top + 3 * (top - usual)) else top))

        return cls(x, y, (extreme(-1), extreme(1)))

    def with_gaps(self, low: float, high: float) -> tuple[NDArray, NDArray]:
        """Return the points, with NaN at each jump and each leap across the picture, so that no line is drawn there."""
        before = np.concatenate([self.y[:1], self.y[:-1]])
        steps = np.abs(self.y - before)
        is_jump = (steps > 20 * np.maximum(np.roll(steps, 1), np.roll(steps, -1))) & (steps > 1e-9)
        is_leap = (np.minimum(self.y, before) < low) & (np.maximum(self.y, before) > high)
        gaps = np.flatnonzero(is_jump | is_leap)
        return np.insert(self.x, gaps, self.x[gaps]), np.insert(self.y, gaps, np.nan)


def common_heights(curves: Iterable[Curve]) -> Interval:
    heights = [height for curve in curves for height in curve.heights] or [0]
    low, high = min(heights), max(heights)
    margin = 0.05 * (max(abs(low), 1) if math.isclose(low, high) else high - low)
    return low - margin, high + margin
