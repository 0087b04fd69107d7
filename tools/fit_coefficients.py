"""Fit every polynomial that the primitives use, and write coefficients.py and tables.py beside them.

Each fit minimises the largest weighted error by the Remez exchange. Coefficients are rounded to the working type one
at a time, lowest first, and the higher ones absorb each rounding by least squares.
"""

import itertools
import struct
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp

mp.mp.prec = 200
OUTPUT = Path(__file__).parents[1] / "src/nonlin/primitives/coefficients.py"
GRID_POINTS = 600
DOUBLE_ENTRIES = 16  # that two registers hold
Curve = Callable[[mp.mpf], mp.mpf]

# For each precision: c and the centre of t in the normal tail, and the largest |x| that it must serve.
NORMAL_TAIL = {"half": (2.5, 0.5, 14.6), "single": (3.0, 0.5, 14.6), "double": (5.5, 0.5, 38.7)}

# For each precision that has tables: the terms in each of their intervals, and the largest |x| that they serve.
TABLES = {"half": (4, 5.875), "single": (7, 7.0)}
INTERVALS = 31  # a table has one more entry, for all that lies beyond them
BEYOND_HEADROOM = 31  # the bits by which that entry is scaled down, so that its power of two is never subnormal
ROUNDED_PEAK = struct.unpack("f", struct.pack("f", mp.npdf(0)))[0]  # φ(0), as that entry holds it
BEND = 5  # the intervals are of equal width in a·(a + BEND), since the density falls ever faster


@dataclass
class Fit:
    """P(x) ≈ target(x) on [low, high]. `weight` turns an error in P into a relative error in the result."""

    target: Curve
    weight: Curve
    low: float
    high: float
    terms: int


def remez(grid: list[mp.mpf], values: list[mp.mpf], weights: list[mp.mpf], terms: int) -> list[mp.mpf]:
    """Minimax coefficients on a grid, for positive weights."""
    chosen = [round((len(grid) - 1) * (index + 0.5) / (terms + 1)) for index in range(terms + 1)]
    for _ in range(20):
        rows = [[grid[i] ** k for k in range(terms)] + [(-1) ** row / weights[i]] for row, i in enumerate(chosen)]
        *coefficients, _level = mp.lu_solve(mp.matrix(rows), mp.matrix([values[i] for i in chosen]))
        errors = [(mp.polyval(coefficients[::-1], x) - y) * w for x, y, w in zip(grid, values, weights, strict=True)]
        peaks = alternating_peaks(errors, terms + 1)
        if peaks == chosen or len(peaks) <= terms:
            break
        chosen = peaks
    return coefficients


def alternating_peaks(errors: list[mp.mpf], count: int) -> list[int]:
    peaks = [0]
    for index, error in enumerate(errors):
        if (error > 0) != (errors[peaks[-1]] > 0):
            peaks.append(index)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = index
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def solve(fit: Fit, precision: str, points: int = GRID_POINTS) -> tuple[list[float], float]:
    """The rounded coefficients, and their largest weighted error."""
    middle, radius = (mp.mpf(fit.high) + fit.low) / 2, (mp.mpf(fit.high) - fit.low) / 2
    grid = [middle - radius * mp.cospi((index + mp.mpf(0.5)) / points) for index in range(points)]
    values, weights = [fit.target(x) for x in grid], [abs(fit.weight(x)) for x in grid]
    coefficients = remez(grid, values, weights, fit.terms)
    moments = [sum(w * w * x**k for x, w in zip(grid, weights, strict=True)) for k in range(2 * fit.terms)]
    for power in range(fit.terms):
        exact = coefficients[power]
        coefficients[power] = float(exact) if precision == "double" else struct.unpack("f", struct.pack("f", exact))[0]
        if higher := range(power + 1, fit.terms):
            gram = mp.matrix([[moments[i + j] for j in higher] for i in higher])
            for i, share in zip(higher, mp.lu_solve(gram, [moments[power + i] for i in higher]), strict=True):
                coefficients[i] += share * (exact - coefficients[power])
    errors = [(mp.polyval(coefficients[::-1], x) - y) * w for x, y, w in zip(grid, values, weights, strict=True)]
    return coefficients, float(max(map(abs, errors)))


def odd_series(function: Curve, high: float, terms: int, slope: int = 1) -> Fit:
    """function(x) = slope·x + x³·P(x²) on [0, high]."""
    return Fit(
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - slope) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        0,
        high**2,
        terms,
    )


def normal_tail(precision: str, terms: int, stretch: float = 1) -> Fit:
    shift, centre, reach = NORMAL_TAIL[precision]
    reach *= stretch

    def ratio(centred: mp.mpf) -> mp.mpf:
        a = shift * (centred + centre) / (1 - centre - centred)
        return mp.ncdf(-a) * mp.exp(a * a / 2) * (a + shift)

    return Fit(ratio, lambda u: 1 / ratio(u), -centre, reach / (reach + shift) - centre, terms)


def lower_tail(a: mp.mpf) -> mp.mpf:
    return mp.ncdf(-a)


def gate_slope(a: mp.mpf) -> mp.mpf:
    """The slope of x·Φ(x) at −a."""
    return mp.ncdf(-a) - a * mp.npdf(a)


def table(function: Curve, size: Curve, precision: str) -> list[str]:
    """A polynomial in a − anchor for each interval, with errors relative to `size`.

    An anchor is the end of its interval where the function is smallest, so the terms do not cancel. The last polynomial
    is the density's, φ(0)·exp(−r/2), for a reduced r.
    """
    terms, reach = TABLES[precision]
    step = reach * (reach + BEND) / (INTERVALS - 0.51)
    ends = [0] + [(mp.sqrt(BEND**2 + 4 * step * (index + 0.5)) - BEND) / 2 for index in range(INTERVALS)]
    columns, worst = [], 0.0
    for low, high in itertools.pairwise(ends):
        anchor = round(high * 256) / 256 if low else 0.0
        fit = Fit(
            lambda d, anchor=anchor: function(anchor + d),
            lambda d, anchor=anchor: 1 / size(anchor + d),
            low * 0.9999 - anchor,
            high * 1.0001 - anchor,
            terms,
        )
        coefficients, error = solve(fit, precision, 12 * terms)
        columns.append([anchor, *coefficients])
        worst = max(worst, error)
    peak = mp.ldexp(ROUNDED_PEAK, -BEYOND_HEADROOM)
    density = Fit(lambda r: peak * mp.exp(-r / 2), lambda r: mp.exp(r / 2) / peak, -0.6935, 0.6935, terms)
    coefficients, error = solve(density, precision, 12 * terms)
    columns.append([0, *coefficients])
    worst = max(worst, error)
    return table_lines(precision, columns, worst)


def table_lines(precision: str, columns: list[list[float]], error: float) -> list[str]:
    spelled = repr if precision == "double" else "{:.9g}".format
    rows = (textwrap.wrap(", ".join(map(spelled, row)), 104) for row in zip(*columns, strict=True))
    return [
        f'        "{precision}": (  # relative error {error:.1e}',
        *("            (" + "\n             ".join(row) + ")," for row in rows),
        "        ),",
    ]


def normal_tail_table(terms: int = 9) -> list[str]:
    """The normal tail's P in float64, as a polynomial in t − j/16 for each j. It has no row of anchors."""
    whole, centre, columns, worst = normal_tail("double", terms), NORMAL_TAIL["double"][1], [], 0.0
    half_width = 0.5001 / DOUBLE_ENTRIES
    for anchor in (index / DOUBLE_ENTRIES - centre for index in range(DOUBLE_ENTRIES)):
        piece = Fit(
            lambda d, anchor=anchor: whole.target(anchor + d),
            lambda d, anchor=anchor: whole.weight(anchor + d),
            max(-half_width, whole.low - anchor),
            half_width,
            terms,
        )
        coefficients, error = solve(piece, "double", 12 * terms)
        columns.append(coefficients)
        worst = max(worst, error)
    return table_lines("double", columns, worst)


def powers_table() -> list[str]:
    """2^(j/16) in float64, and the share of each that rounding has lost."""
    powers = [mp.power(2, mp.mpf(index) / DOUBLE_ENTRIES) for index in range(DOUBLE_ENTRIES)]
    columns = [[float(power), float(power / float(power) - 1)] for power in powers]
    errors = [abs(high * (1 + mp.mpf(low)) / power - 1) for (high, low), power in zip(columns, powers, strict=True)]
    return table_lines("double", columns, float(max(errors)))


def tables_source() -> str:
    curves = {
        "lower_tail": (lower_tail, lower_tail),
        "gate_slope": (gate_slope, lambda a: abs(gate_slope(a)) + abs(a * (2 - a * a)) * mp.npdf(a) / (1 + a * a)),
    }
    forms = ", ".join(f'"{precision}": {reach}' for precision, (_, reach) in TABLES.items())
    lines = [
        '"""Written by tools/fit_coefficients.py. Each table has a row for each term, after any row of anchors."""\n',
        f"BEND = {BEND}",
        f"BEYOND_HEADROOM = {BEYOND_HEADROOM}",
        f"REACH = {{{forms}}}\n",
        "# fmt: off",
        "TABLES: dict[str, dict[str, tuple[tuple[float, ...], ...]]] = {",
    ]
    for name, curve in curves.items():
        lines += [f'    "{name}": {{', *(line for precision in TABLES for line in table(*curve, precision)), "    },"]
    lines += [
        '    "normal_tail": {',
        *normal_tail_table(),
        "    },",
        '    "powers_of_two": {',
        *powers_table(),
        "    },",
    ]
    return "\n".join([*lines, "}\n"])


def beyond_table(precision: str, terms: int) -> dict[str, Fit]:
    """With z = 1/a², a·Φ(−a) = φ(a)·(1 + P(z)). The gate's slope is −a times that, with another P."""

    def correction(curve: Curve) -> Fit:
        span = NORMAL_TAIL[precision][2] ** -2, TABLES[precision][1] ** -2
        return Fit(lambda z: curve(1 / mp.sqrt(z)) * mp.exp(0.5 / z) / ROUNDED_PEAK - 1, lambda z: 1, *span, terms)

    return {
        "gate_beyond": correction(lambda a: a * lower_tail(a)),
        "gate_slope_beyond": correction(lambda a: -gate_slope(a) / a),
    }


def fits(precision: str) -> dict[str, Fit]:
    def terms(half: int, single: int, double: int) -> int:
        return {"half": half, "single": single, "double": double}[precision]

    def deficit_denominator(z: mp.mpf) -> mp.mpf:
        return z * mp.sqrt(z) / (mp.sqrt(z) - mp.tanh(mp.sqrt(z)))

    def erf_ratio(z: mp.mpf) -> mp.mpf:
        return mp.erf(mp.sqrt(z)) / mp.sqrt(z)

    reduced = 0.3467  # ln 2 / 2, and a margin for the rounding of n
    step = reduced / DOUBLE_ENTRIES
    fine_exp = Fit(lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r), -step, step, 6)
    return {
        "exp": Fit(lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r), -reduced, reduced, terms(4, 6, 11)),
        "summed_exp": Fit(lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r), -reduced, reduced, terms(4, 5, 11)),
        "expm1": Fit(
            lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r), -reduced, reduced, terms(3, 5, 11)
        ),
        "coth": Fit(
            lambda z: (mp.sqrt(z) * mp.coth(mp.sqrt(z) / 2) - 2) / z,
            lambda z: z * mp.sqrt(z) / 2,
            0,
            reduced**2,
            terms(1, 2, 5),
        ),
        "log": odd_series(lambda s: 2 * mp.atanh(s), 1 / 3, terms(2, 4, 10), slope=2),
        "tanh_deficit": Fit(
            lambda z: (deficit_denominator(z) - 3) / z, lambda z: z / deficit_denominator(z), 0, 4, terms(3, 5, 11)
        ),
        "normal_tail": normal_tail(precision, terms(6, 11, 22)),
        "gate_tail": normal_tail(precision, terms(5, 9, 22)),
        "far_tail": normal_tail(precision, terms(6, 11, 23), stretch=1.8),
        "erf": Fit(lambda z: erf_ratio(z) - 1, lambda z: 1 / erf_ratio(z), 0, 1, terms(4, 7, 12)),
        "sin": odd_series(mp.sin, 1.6, terms(3, 4, 8)),
        "arctan": odd_series(mp.atan, 1, terms(5, 8, 20)),
        **(beyond_table(precision, terms(3, 5, 0)) if precision in TABLES else {"exp_between_powers": fine_exp}),
    }


def inverse_pi() -> str:
    """Enough digits to reduce the largest float64."""
    with mp.workprec(1400):
        return f"{int(mp.ldexp(1 / mp.pi, 1248)):x}"


def with_tail(value: mp.mpf) -> tuple[float, float]:
    return float(value), float(value - float(value))


def source() -> str:
    tables: dict[str, list[str]] = {}
    for precision in NORMAL_TAIL:
        for name, fit in fits(precision).items():
            coefficients, error = solve(fit, precision)
            lines = tables.setdefault(name, [])
            lines.append(f'        "{precision}": (  # relative error {error:.1e}')
            lines.extend(f"            {coefficient!r}," for coefficient in coefficients)
            lines.append("        ),")
    forms = ", ".join(f'"{precision}": {form[:2]}' for precision, form in NORMAL_TAIL.items())
    return "\n".join(
        [
            '"""Written by tools/fit_coefficients.py. Polynomials list their lowest term first."""\n',
            "# What float64 drops from ln 2.",
            f"LN2_TAIL = {float(mp.ln2 - float(mp.ln2))!r}\n",
            "# 2 / (3·ln 2) and log₂(3/4), each with what float64 drops from it.",
            f"LOG2_SERIES_FACTOR = {with_tail(2 / (3 * mp.ln2))!r}",
            f"LOG2_THREE_QUARTERS = {with_tail(mp.log(0.75, 2))!r}\n",
            "# 1/π in hexadecimal, after the point.",
            "INVERSE_PI = (",
            *(f'    "{digits}"' for digits in textwrap.wrap(inverse_pi(), 104)),
            ")\n",
            "# c, and the centre of t, in the normal tail.",
            f"NORMAL_TAIL_FORM = {{{forms}}}\n",
            "COEFFICIENTS: dict[str, dict[str, tuple[float, ...]]] = {",
            *(line for name, lines in tables.items() for line in (f'    "{name}": {{', *lines, "    },")),
            "}\n",
        ]
    )


if __name__ == "__main__":
    OUTPUT.write_text(source())
    OUTPUT.with_name("tables.py").write_text(tables_source())
