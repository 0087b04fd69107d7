"""Rows scaled to a mean square of 1. Each is first brought near 1 by a power of two, so no square leaves the range.

That power needs a pass of its own to find the largest entry. A target that can skip passes sums the squares unscaled
instead, scales the sum, and takes the longer way only for a row whose sum has overflowed, underflowed or cancelled.
"""

from nonlin.graph.node import Node, const
from nonlin.graph.ops import (
    alternative,
    at_least,
    clip,
    fma,
    frozen,
    kept,
    length,
    rarely,
    row_max,
    row_min,
    row_sum,
    sqrt,
    twin,
    where,
)
from nonlin.graph.primitive import Machine, RowReduction
from nonlin.primitives.arithmetic import largest
from nonlin.primitives.scaling import inverse_binade, summand_scale

_LEAST_MEAN_SQUARE = 2.0**-100  # with eps. Beside it, what the squares lose to underflow is negligible.
_LARGEST_SHARE_OF_MEAN = 0.25  # of a sum of squares. Subtracting so much raises its relative error by a third.


def _unit(size: Node, eps: Node) -> Node:
    return inverse_binade(at_least(size, sqrt(eps)))


def _is_out_of_range(squares: Node, eps: Node) -> Node:
    """Whether a sum of squares has lost digits, or its reciprocal would."""
    total = fma(length(), eps, squares).named("total")
    return ~((total <= 0.25 * largest()) & (total > length() * _LEAST_MEAN_SQUARE))


def _unless(test: Node, general: Node, usual: Node) -> Node:
    """`general`. A target that can skip its passes takes `usual` wherever the test fails."""
    return alternative(general, rarely(test, general, usual))


def _normalised(scaled: Node, squares: Node, eps: Node) -> Node:
    # An empty row must not make a gradient NaN. Selecting on `squares` would cost the gradient a step for each entry.
    entries, eps = at_least(length(), 1), where(length() == 0, 1, eps)
    return scaled * sqrt(entries / fma(entries, eps, squares)).named("gain")


@RowReduction
def unit_to_save(machine: Machine, unit: Node) -> Node:
    """A scale that only derivatives need. It is 1 on a machine that saves nothing for them, which spares two steps."""
    return unit if machine.saves_values else const(1)


def over_root_mean_square(x: Node, eps: Node) -> Node:
    """x / sqrt(mean(x²) + eps)."""
    plain = row_sum(x * x).named("plain")
    is_hard = _is_out_of_range(plain, eps)

    def scaled_by(usual_unit: Node) -> Node:
        unit = frozen(kept(_unless(is_hard, _unit(row_max(abs(x)), eps), usual_unit))).named("unit")
        scaled = x * unit
        squares = _unless(is_hard, row_sum(scaled * scaled), plain * unit * unit).named("squares")
        return _normalised(scaled, squares, eps * unit * unit)

    return twin(scaled_by(unit_to_save(_unit(sqrt(plain), eps))), scaled_by(_unit(sqrt(plain), eps)))


def _cancels(total: Node, squares: Node) -> Node:
    """Whether the variance would lose digits if it were found from these sums."""
    return ~(total * (total / length()) <= squares * _LARGEST_SHARE_OF_MEAN)


def _unscaled_moments(x: Node) -> tuple[Node, Node, Node]:
    """A centre c, Σ(x − c) and Σ(x − c)². The centre is the mean, or 0 if that is small, which saves a pass."""
    total, squares = row_sum(x), row_sum(x * x)
    is_off_centre, mean = _cancels(total, squares), total / length()
    deviation = x - mean
    return (
        rarely(is_off_centre, mean, 0),
        rarely(is_off_centre, row_sum(deviation), total),
        rarely(is_off_centre, row_sum(deviation * deviation), squares),
    )


def standardised(x: Node, eps: Node) -> Node:
    """(x − mean(x)) / sqrt(var(x) + eps).

    The mean is found twice, since rounding it once may cost more than the whole spread. Halves never overflow.
    """
    centre, plain_total, plain_squares = _unscaled_moments(x)
    is_hard = _is_out_of_range(plain_squares, eps) | _cancels(plain_total, plain_squares)
    low, high, scale = row_min(x), row_max(x), summand_scale()
    rough_mean = clip(row_sum(x * scale) / (length() * scale), low, high)
    shift = frozen(kept(-0.5 * _unless(is_hard, rough_mean, centre))).named("shift")
    unit = _unless(is_hard, _unit(0.5 * high - 0.5 * low, eps), _unit(sqrt(plain_squares), eps))
    unit = frozen(kept(unit)).named("unit")
    halved, half_unit = fma(x, 0.5, shift).named("halved"), 0.5 * unit
    mean = (_unless(is_hard, row_sum(halved * unit), plain_total * half_unit) / length()).named("mean")
    centred = fma(halved, unit, -mean).named("centred")
    # The mean moves the squares only at second order. Holding it still spares the gradient a sum over the row.
    held, drift = fma(halved, unit, -frozen(mean)), mean - frozen(mean)
    spread = twin(row_sum(centred * centred), row_sum(held * held) - length() * drift * drift)
    plain_spread = fma(plain_total, -(plain_total / length()), plain_squares)
    squares = _unless(is_hard, spread, plain_spread * half_unit * half_unit).named("squares")
    return _normalised(centred, squares, 0.25 * (eps * unit * unit))
