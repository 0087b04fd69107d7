"""`check`: the measured error of an activation, against its own float64 kernels."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, pairwise, product
from typing import Any

import numpy as np

from nonlin.accuracy import Worst, measure, measure_rows, samples, sweep
from nonlin.accuracy.inputs import numpy_dtype
from nonlin.accuracy.sweep import SWEEP_INPUTS
from nonlin.api.base import Activation
from nonlin.cli.lookup import label
from nonlin.cli.output import console, print_table, progress_bar
from nonlin.frontends.numpy.operands import NDArray

_QUANTITIES = ("value", "derivative")
_SAMPLES, _SAMPLES_IN_A_RANGE = 1_000_000, 500
_ONE_DIGIT, _ALL_DIGITS = 10, 1e7  # ULP
_ZOOM = 16
_ROWS = list(product((2, 7, 100, 4096, 70_000), (0.1, 3, 30)))  # lengths and spreads


def _share(worst: Worst) -> float:
    return worst.ulps / worst.bound


def _measure(f: Activation, x: NDArray, order: int, others: Sequence[float] = ()) -> Worst:
    """`x` is the first input. Unless they are given, any others are drawn from N(0, 2²)."""
    shape = (len(f.inputs) - 1, len(x))
    rest = (
        np.broadcast_to(np.reshape(others, (-1, 1)), shape) if others else np.random.default_rng(0).normal(0, 2, shape)
    )
    if order and f.definition.ulp is None:  # where a formula is NaN, its derivative means nothing
        with np.errstate(invalid="ignore"):
            x = np.where(np.isnan(f(x.astype(float))), np.array(np.nan, x.dtype), x)
    return measure(f, x, *rest.astype(x.dtype), order=order)


def _rows(f: Activation, dtype: str, advance: Callable[[float], None]) -> Iterator[Worst]:
    if len(f.inputs) > 1:
        raise ValueError(f"along an axis, only a function of one input can be checked, which {f.__name__} is not")
    random = np.random.default_rng(0)
    for length, spread in _ROWS:
        yield measure_rows(f, random.normal(0, spread, (200_000 // length, length)).astype(numpy_dtype(dtype)))
        advance(1 / len(_ROWS))


def _closer(f: Activation, worst: Worst, order: int, low: float, high: float) -> Worst:
    """Errors grow towards a place where terms cancel, so this narrows the search around the worst input so far."""
    reach = high - low
    while 1 < worst.ulps < _ALL_DIGITS and reach > _SAMPLES_IN_A_RANGE * np.spacing(np.float32(abs(low + high) / 4)):
        (centre, *others), reach = worst.at, reach / _ZOOM
        x = np.linspace(max(centre - reach / 2, low), min(centre + reach / 2, high), _SAMPLES_IN_A_RANGE)
        worst = max(worst, _measure(f, x.astype(np.float32), order, others), key=_share)
    return worst


def _ranges(
    f: Activation, order: int, known: Sequence[Worst], advance: Callable[[float], None]
) -> Iterator[tuple[float, float, Worst]]:
    """The worst error between each pair of neighbouring powers of two, from the most negative float32 upwards."""
    powers = [0, *(2.0**exponent for exponent in range(-126, 128)), float(np.finfo(np.float32).max)]
    edges = [*(-power for power in powers[:0:-1]), *powers]
    random = np.random.default_rng(0)
    for low, high in pairwise(edges):
        sampled = _measure(f, random.uniform(low, high, _SAMPLES_IN_A_RANGE).astype(np.float32), order)
        worst = max([sampled, *(entry for entry in known if low <= entry.at[0] <= high)], key=_share)
        yield low, high, _closer(f, worst, order, low, high)
        advance(1 / (len(edges) - 1))


def _losses(ranges: Iterable[tuple[float, float, Worst]], quantity: str) -> Iterator[dict[str, Any]]:
    """Runs of neighbouring ranges that lose a decimal digit or more."""
    for is_lossy, group in groupby(ranges, key=lambda entry: entry[2].ulps >= _ONE_DIGIT):
        if is_lossy:
            lows, highs, worsts = zip(*group, strict=True)
            worst = max(worsts, key=_share)
            digits = int(math.log10(min(worst.ulps, _ALL_DIGITS)))
            yield {"quantity": quantity, "from": lows[0], "to": highs[-1], "digits_lost": digits, **worst._asdict()}


def check(f: Activation, dtype: str, *, exhaustive: bool) -> dict[str, Any]:
    spans_rows, is_own = f.definition.program.spans_rows, f.definition.ulp is None
    is_unary = len(f.inputs) == 1 and not spans_rows
    if exhaustive and not is_unary:
        raise ValueError(f"--exhaustive needs an elementwise function of one input, which {f.__name__} is not")
    results: list[dict[str, Any]] = []
    losses: list[dict[str, Any]] = []
    with progress_bar() as bar:
        for order, quantity in enumerate(_QUANTITIES if is_unary else _QUANTITIES[:1]):
            task = bar.add_task(quantity, total=1)

            def advance(share: float, task: Any = task) -> None:
                bar.advance(task, share)

            if spans_rows:
                found = list(_rows(f, dtype, advance))
            elif dtype != "float32":
                found = [_measure(f, samples(dtype), order)]
            else:
                found = [_measure(f, samples(dtype, _SAMPLES), order)]
                if exhaustive:
                    found.append(sweep(f, order, progress=lambda count: advance(count / SWEEP_INPUTS)))
                ranges = list(_ranges(f, order, found, (lambda _: None) if exhaustive else advance))
                losses += _losses(ranges, quantity) if is_own else []
                found = [*(worst for _, _, worst in ranges), *found]
            worst = max(found, key=_share)
            verdict = {"bound": None, "passes": None} if is_own else {"passes": worst.passes}
            results.append({"quantity": quantity, **worst._asdict(), **verdict})
    is_complete = is_unary and (exhaustive or dtype != "float32")
    return {"name": label(f), "dtype": dtype, "exhaustive": is_complete, "results": results, "losses": losses}


def _evidence(entry: dict[str, Any]) -> list[str]:
    return [", ".join(f"{x:.9g}" for x in entry["at"]), f"{entry['got']:.9g}", f"{entry['want']:.9g}"]


def print_report(report: dict[str, Any]) -> None:
    inputs = "every input" if report["exhaustive"] else "sampled inputs"
    console().print(f"{report['name']} in {report['dtype']}, on {inputs}, against float64", style="bold")
    rows = []
    for entry in report["results"]:
        bound = "none" if entry["bound"] is None else f"{entry['bound']:.3g}: {'holds' if entry['passes'] else 'FAILS'}"
        rows.append([entry["quantity"], f"{entry['ulps']:.3g}", bound, *_evidence(entry)])
    print_table(("", "worst ULP", "bound", "at", "got", "float64"), rows)
    if report["losses"]:
        console().print("Where float32 loses digits", style="bold")
        rows = [
            [entry["quantity"], f"{entry['from']:.4g} to {entry['to']:.4g}", entry["digits_lost"], *_evidence(entry)]
            for entry in report["losses"]
        ]
        print_table(("", "inputs", "digits lost, of 7", "worst at", "got", "float64"), rows)
    elif report["results"][0]["bound"] is None and report["dtype"] == "float32":
        console().print("No sampled range of inputs loses a digit.")
