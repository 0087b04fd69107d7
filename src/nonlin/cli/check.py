"""`check`: the measured error of an activation, against its own float64 kernels."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise, product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nonlin.accuracy import Worst, measure, measure_rows, samples, sweep
from nonlin.accuracy.bounds import FORMATS
from nonlin.accuracy.inputs import numpy_dtype
from nonlin.accuracy.sweep import SWEEP_INPUTS
from nonlin.api.base import Activation
from nonlin.bench.arguments import random_arguments, required_inputs
from nonlin.cli.lookup import float_results, label
from nonlin.cli.output import console, print_table, progress_bar
from nonlin.frontends.numpy.operands import NDArray

Advance: TypeAlias = Callable[[float], None]  # moves a progress bar by this share of its length

_QUANTITIES = ("value", "derivative")
_SAMPLES, _SAMPLES_IN_A_RANGE, _SAMPLES_IN_ROWS = 1_000_000, 500, 200_000
_ONE_DIGIT = 10  # ULP
_DIGITS = {"float32": 7, "float16": 3, "bfloat16": 2}
_ZOOM = 16
_ROW_LENGTHS = (2, 7, 100, 4096, 70_000)
_SPREADS = (0.1, 3, 30)  # standard deviations of a row
_EXTREME_SPREADS = (1e-25, 1e3, 1e25)  # at which the squares or the exponentials of a user's formula leave float32


class InputRange(NamedTuple):
    """The worst error that was found between two values of the first input."""

    low: float
    high: float
    worst: Worst


def _share_of_bound(worst: Worst) -> float:
    return worst.ulps / worst.bound


def _is_users(f: Activation) -> bool:
    """A user's formula has no bound to be held to."""
    return f.definition.ulp is None


def _other_inputs(f: Activation, x: NDArray) -> list[NDArray]:
    return random_arguments(f, x, np.random.default_rng(0))


def _worst(measure_with: Callable[..., Worst], f: Activation, *inputs: NDArray) -> Worst:
    """Measure the value. A built-in that returns float32 for half types is held to its bound in float32."""
    if _is_users(f) or not f.definition.program.returns.widened:
        return measure_with(f, *inputs)
    widened = [x if x.dtype.kind in "biu" else x.astype(np.float32) for x in inputs]
    return measure_with(f, *widened, got=f(*inputs))


def _measure(f: Activation, x: NDArray, order: int, others: Sequence[float] = ()) -> Worst:
    """`x` is the first input. Unless their values are given, any others are random."""
    rest = _other_inputs(f, x)
    if others:
        rest = [np.full_like(drawn, value) for drawn, value in zip(rest, others, strict=True)]
    if order and _is_users(f):  # where a formula is NaN, its derivative means nothing
        with np.errstate(invalid="ignore"):
            x = np.where(np.isnan(f(x.astype(float))), np.array(np.nan, x.dtype), x)
    return measure(f, x, *rest, order=order) if order else _worst(measure, f, x, *rest)


def _sample_rows(f: Activation, dtype: str) -> list[list[NDArray]]:
    """Return rows of each length, for each spread that the dtype can hold."""
    spreads, format = sorted([*_SPREADS, *_EXTREME_SPREADS] if _is_users(f) else _SPREADS), FORMATS[dtype]
    random, fixed_length = np.random.default_rng(1), required_inputs(f)[0].length
    shapes = [(max(_SAMPLES_IN_ROWS // n, 1), n) for n in ([fixed_length] if fixed_length else _ROW_LENGTHS)]
    return [
        [random.normal(0, spread, shape).astype(numpy_dtype(dtype)) for shape in shapes]
        for spread in spreads
        if format.smallest_normal < spread < format.largest / 10
    ]


def _row_ranges(f: Activation, rows: Sequence[Sequence[NDArray]], advance: Advance) -> Iterator[InputRange]:
    for arrays in rows:
        reach = max(float(np.abs(x).max()) for x in arrays)
        worsts = [_worst(measure_rows, f, x, *_other_inputs(f, x)) for x in arrays]
        yield InputRange(-reach, reach, max(worsts, key=_share_of_bound))
        advance(1 / len(rows))


def _zoom_in(f: Activation, found: InputRange, order: int) -> InputRange:
    """Narrow the search around the worst float32 input so far, since errors grow towards a place where terms cancel."""
    low, high, worst = found
    reach, finest = high - low, _SAMPLES_IN_A_RANGE * np.spacing(np.float32(abs(low + high) / 4))
    while 1 < worst.ulps < 10 ** _DIGITS["float32"] and reach > finest:
        centre, *others = worst.at
        reach /= _ZOOM
        x = np.linspace(max(centre - reach / 2, low), min(centre + reach / 2, high), _SAMPLES_IN_A_RANGE)
        worst = max(worst, _measure(f, x.astype(np.float32), order, others), key=_share_of_bound)
    return InputRange(low, high, worst)


def _binades(dtype: str) -> list[tuple[float, float]]:
    """Return the ranges between neighbouring powers of two, from the dtype's most negative number upwards."""
    format = FORMATS[dtype]
    exponents = range(round(math.log2(format.smallest_normal)), math.ceil(math.log2(format.largest)))
    positive = [*(2.0**exponent for exponent in exponents), format.largest]
    return list(pairwise([*(-edge for edge in reversed(positive)), 0, *positive]))


def _float32_ranges(f: Activation, order: int, known: Sequence[Worst], advance: Advance) -> Iterator[InputRange]:
    random, binades = np.random.default_rng(0), _binades("float32")
    for low, high in binades:
        sampled = _measure(f, random.uniform(low, high, _SAMPLES_IN_A_RANGE).astype(np.float32), order)
        worst = max([sampled, *(entry for entry in known if low <= entry.at[0] <= high)], key=_share_of_bound)
        yield _zoom_in(f, InputRange(low, high, worst), order)
        advance(1 / len(binades))


def _half_ranges(f: Activation, dtype: str, order: int) -> Iterator[InputRange]:
    x = samples(dtype)
    with np.errstate(invalid="ignore"):
        wide = x.astype(float)
    for low, high in _binades(dtype):
        yield InputRange(low, high, _measure(f, x[(low <= wide) & (wide <= high)], order))


def _elementwise_ranges(f: Activation, dtype: str, order: int, exhaustive: bool, advance: Advance) -> list[InputRange]:
    """Return a range for each binade, and last any worst input that is infinite, and so lies in none."""
    known = [_measure(f, samples(dtype, _SAMPLES), order)]
    if dtype != "float32":
        ranges = list(_half_ranges(f, dtype, order))
    elif exhaustive:
        known.append(sweep(f, order, progress=lambda count: advance(count / SWEEP_INPUTS)))
        ranges = list(_float32_ranges(f, order, known, lambda _: None))
    else:
        ranges = list(_float32_ranges(f, order, known, advance))
    largest_share = max(_share_of_bound(each.worst) for each in ranges)
    return ranges + [InputRange(x.at[0], x.at[0], x) for x in known if _share_of_bound(x) > largest_share]


def _loses_a_digit(found: InputRange) -> bool:
    return not found.worst.ulps < _ONE_DIGIT


def _lossy_runs(ranges: Iterable[InputRange]) -> Iterator[InputRange]:
    """Join neighbouring ranges that lose a decimal digit or more."""
    for is_lossy, group in groupby(ranges, key=_loses_a_digit):
        if is_lossy:
            lows, highs, worsts = zip(*group, strict=True)
            yield InputRange(min(lows), max(highs), max(worsts, key=_share_of_bound))


def _describe_loss(found: InputRange, quantity: str, dtype: str) -> dict[str, Any]:
    worst = found.worst
    overflows = not math.isfinite(worst.got) and abs(worst.want) <= FORMATS[dtype].largest
    digits = int(math.log10(worst.ulps)) if worst.ulps < 10 ** _DIGITS[dtype] and not overflows else _DIGITS[dtype]
    place = {"quantity": quantity, "from": found.low, "to": found.high}
    return {**place, "digits_lost": digits, "overflows": overflows, **worst._asdict()}


def _share_without_reference(f: Activation, inputs: Iterable[NDArray]) -> float:
    """Return the share of these inputs at which float64 is not finite either, so that no error can be measured."""
    shares = []
    for x in inputs:
        with np.errstate(invalid="ignore"):
            wide = x.astype(float)
        wide = wide if np.isfinite(wide).all() else wide[np.isfinite(wide)]
        shares.append(np.mean(~np.isfinite(f(wide, *_other_inputs(f, wide)))))
    return float(np.mean(shares))


def _check_quantity(
    f: Activation, quantity: str, ranges: Sequence[InputRange], dtype: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the report's entry for the worst error, and its entries for the ranges that lose digits."""
    worst = max((each.worst for each in ranges), key=_share_of_bound)
    result = {"quantity": quantity, **worst._asdict()}
    if not _is_users(f):
        return {**result, "passes": worst.passes}, []
    lossy = filter(_loses_a_digit, ranges) if f.definition.program.spans_rows else _lossy_runs(ranges)
    return {**result, "bound": None, "passes": None}, [_describe_loss(each, quantity, dtype) for each in lossy]


def check(f: Activation, dtype: str, *, exhaustive: bool) -> dict[str, Any]:
    """Measure the errors of each result that is a float, and return the report that `--json` prints."""
    functions = float_results(f, "rounding error to measure")
    spans_rows = f.definition.program.spans_rows
    is_unary = len(required_inputs(f)) == 1 and not spans_rows
    if exhaustive and not is_unary:
        raise ValueError(f"--exhaustive needs an elementwise function of one input, which {f.__name__} is not")
    rows = _sample_rows(f, dtype) if spans_rows else []
    results: list[dict[str, Any]] = []
    losses: list[dict[str, Any]] = []
    with progress_bar() as bar:
        for function, order in product(functions, (0, 1) if is_unary else (0,)):
            quantity = _QUANTITIES[order] + function.__name__.removeprefix(f.__name__)  # as in "value[1]"
            advance = partial(bar.advance, bar.add_task(quantity, total=1))
            if spans_rows:
                ranges = list(_row_ranges(function, rows, advance))
            else:
                ranges = _elementwise_ranges(function, dtype, order, exhaustive, advance)
            result, own_losses = _check_quantity(function, quantity, ranges, dtype)
            results.append(result)
            losses += own_losses
    inputs = [x for arrays in rows for x in arrays] or [samples(dtype)]
    return {
        "name": label(f),
        "dtype": dtype,
        "exhaustive": is_unary and (exhaustive or dtype != "float32"),
        "results": results,
        "losses": losses,
        "unmeasured": max(_share_without_reference(function, inputs) for function in functions),
    }


def _evidence(entry: dict[str, Any]) -> list[str]:
    return [", ".join(f"{x:.9g}" for x in entry["at"]), f"{entry['got']:.9g}", f"{entry['want']:.9g}"]


def _verdict(entry: dict[str, Any]) -> str:
    if entry["bound"] is None:
        return "none"
    bound = f"{entry['bound']:.3g}" if entry["bound"] >= 1 else "absolute"  # such a bound allows no ULP beyond it
    return f"{bound}: {'holds' if entry['passes'] else 'FAILS'}"


def _print_losses(losses: Sequence[dict[str, Any]], dtype: str) -> None:
    console().print(f"Where {dtype} loses digits", style="bold")
    rows = [
        [entry["quantity"], f"{entry['from']:.4g} to {entry['to']:.4g}", entry["digits_lost"], *_evidence(entry)]
        for entry in losses
    ]
    print_table(("", "inputs", f"digits lost, of {_DIGITS[dtype]}", "worst at", "got", "float64"), rows)
    if overflow := next((entry for entry in losses if entry["overflows"]), None):
        at, got, want = _evidence(overflow)
        console().print(
            f"Overflow: at {at} the {overflow['quantity']} is {got}, but should be {want}. "
            "A step of the formula overflows, or divides by a number that has underflowed or cancelled to zero.",
            style="red",
        )


def print_report(report: dict[str, Any]) -> None:
    inputs = "every input" if report["exhaustive"] else "sampled inputs"
    console().print(f"{report['name']} in {report['dtype']}, on {inputs}, against float64", style="bold")
    rows = []
    for entry in report["results"]:
        rows.append([entry["quantity"], f"{entry['ulps']:.3g}", _verdict(entry), *_evidence(entry)])
    print_table(("", "worst ULP", "bound", "at", "got", "float64"), rows)
    if report["results"][0]["bound"] is not None:
        return
    if report["losses"]:
        _print_losses(report["losses"], report["dtype"])
    if share := report["unmeasured"]:
        console().print(f"At {100 * share:.3g}% of the inputs float64 gives NaN or infinity, so no error is measured.")
        if share < 1 and not report["losses"]:
            console().print("The other inputs lose no digit.")
    elif not report["losses"]:
        console().print("No sampled range of inputs loses a digit.")
