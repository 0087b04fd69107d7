"""sin, cos and arctan, within 4 ULP at any size.

sin(x) = ±sin(r) with r = x − n·π. An ordinary angle subtracts π in a few pieces (Cody and Waite). A huge one is
multiplied by just those digits of 1/π that matter at its size (Payne and Hanek).
"""

import math
from fractions import Fraction

from nonlin.graph.exponents import round_product
from nonlin.graph.node import Node, Operand, const
from nonlin.graph.ops import at_most, bits, clip, copysign, fma, rarely, where
from nonlin.graph.primitive import Machine, Primitive
from nonlin.primitives.arithmetic import fitted_coefficients, linear_near_zero, polynomial
from nonlin.primitives.coefficients import INVERSE_PI
from nonlin.primitives.rounding import rint

_INVERSE_PI = Fraction(int(INVERSE_PI, 16), 16 ** len(INVERSE_PI))
_PIECES = 4  # the digits that a significand may straddle


def _pi_pieces(machine: Machine) -> tuple[list[float], float]:
    """Return pieces of π whose products with n lose nothing, and the largest angle for which they are enough."""
    width = machine.precision.fraction_bits + 1
    if machine.fused:
        widths, reach = [width, width, width], 2.0**16
    else:  # n has up to 12 bits, and its product with a piece must be exact
        widths, reach = [width - 12, width - 12, width - 12, width], 2.0**12
    rest, pieces = 1 / _INVERSE_PI, []
    for kept in widths:
        unit = Fraction(2) ** (math.frexp(rest)[1] - kept)
        pieces.append(float(round(rest / unit) * unit))
        rest -= Fraction(pieces[-1])
    return pieces, reach


@Primitive
def far_angle(machine: Machine, x: Node, turns: Node) -> Node:
    """An angle up to pi/2 with the sine of x + turns * pi, for |x| >= 1 and turns of 0 or 1/2."""
    # Long multiplication in a base so small that every product and sum is an exact integer, in any order.
    size, columns = (11, 8) if machine.precision.width == 32 else (25, 7)
    base, moves = 2.0**size, (machine.precision.exponent_bias // size).bit_length()
    powers = range(1 - _PIECES, columns + 2**moves)
    digits = [const(math.floor(_INVERSE_PI * Fraction(base) ** power) % int(base)) for power in powers]
    # Move the point of x until it has one whole digit, and that of 1/π as far the other way.
    for step in (2**move for move in reversed(range(moves))):
        is_above = abs(x) >= base**step
        x = where(is_above, x * base**-step, x).named("moved")
        digits = [where(is_above, *pair).named("digit") for pair in zip(digits[step:], digits, strict=False)]
    pieces = []
    for _ in range(_PIECES):
        pieces.append(rint(x).named("piece"))
        x = ((x - pieces[-1]) * base).named("rest")
    # From the last column up, each is carried until it is within half the base, so nothing cancels in the sum.
    carry: Operand = 0
    fraction: Operand = 0
    for column in reversed(range(columns)):
        total = turns * base + carry if column == 1 else carry
        for place, piece in enumerate(pieces):
            total = fma(piece, digits[column - place + _PIECES - 1], total)
        if column:
            carry = rint(total * (1 / base)).named("carry")
            fraction = (fma(carry, -base, total) + fraction).named("fraction") * (1 / base)
    return fraction * where(rint(0.5 * total) == 0.5 * total, math.pi, -math.pi)


def _sine(machine: Machine, x: Node, turns: float) -> Node:
    """sin(x + turns·π)."""
    pieces, reach = _pi_pieces(machine)
    n, shifted = round_product(machine, x + turns * math.pi if turns else x, 1 / math.pi)

    def opaque(value: Node) -> Node:
        """Hide a value behind a bound, since a compiler that reorders would add the pieces of π up again."""
        return at_most(value, reach) if machine.reorders else value

    near, multiple = x, opaque(n - turns)
    for piece in pieces:
        near = opaque(fma(multiple, -piece, near))
    one = machine.precision.exponent_bias << machine.precision.fraction_bits
    sign = bits(shifted, ("<<", machine.precision.width - 1), ("|", one)).named("sign")
    r = rarely(abs(x) > reach, far_angle(x, turns), near * sign).named("r")
    square = (r * r).named("square")
    return clip(fma(r * square, polynomial(square, fitted_coefficients(machine, "sin")), r).named("sine"), -1, 1)


@Primitive
def sin(machine: Machine, x: Node) -> Node:
    """sin(x)."""
    return _sine(machine, x, 0)


@Primitive
def cos(machine: Machine, x: Node) -> Node:
    """cos(x), as a sine a quarter of a turn on."""
    return _sine(machine, x, 0.5)


@Primitive
def arctan(machine: Machine, x: Node) -> Node:
    """arctan(x): an odd polynomial up to 1, and pi/2 - arctan(1/x) beyond."""
    far = abs(x) > 1
    t = where(far, 1 / abs(x), abs(x)).named("t")
    square = (t * t).named("square")
    angle = fma(t * square, polynomial(square, fitted_coefficients(machine, "arctan")), t).named("angle")
    return copysign(where(far, math.pi / 2 - angle, angle), x)


sin.slopes(cos)
cos.slopes(lambda x: -sin(x))
arctan.slopes(lambda x: 1 / fma(x, x, 1))
linear_near_zero(sin)
linear_near_zero(arctan)
