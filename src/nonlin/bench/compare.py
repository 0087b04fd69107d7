"""Time one case in every library, with each one's error beside its time."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from nonlin.accuracy import measure, measure_rows
from nonlin.accuracy.inputs import numpy_dtype
from nonlin.api.base import Activation
from nonlin.bench.arguments import normal, random_arguments
from nonlin.bench.peers import PEERS, Case, TimedCall, installed_peers, nonlin_call, to_numpy
from nonlin.bench.timing import race

OURS = "nonlin"
_CHECKED_VALUES = 50_000


class Comparison(NamedTuple):
    seconds: dict[str, float]
    ulps: dict[
        str, float
    ]  # the value's worst error; none for a tuple or an index, or in float64, which is the reference

    @property
    def fastest_peer(self) -> str | None:
        return min((name for name in self.seconds if name != OURS), key=self.seconds.__getitem__, default=None)

    @property
    def score(self) -> float:
        """The fastest peer's time over ours."""
        return math.nan if self.fastest_peer is None else self.seconds[self.fastest_peer] / self.seconds[OURS]


def draw_shape(size: int, random: np.random.Generator) -> tuple[int, int]:
    """Draw a shape of about `size` values, in rows of a length that real layers have."""
    longest = min(size / 3, 4000)
    length = round(math.exp(random.uniform(math.log(min(50, longest / 3)), math.log(longest))))
    return max(round(size * random.uniform(0.9, 1.1) / length), 1), length


def normal_case(
    activation: Activation,
    dtype: Any,
    shape: tuple[int, ...],
    *,
    backward: bool = False,
    spread: float = 2,
    seed: int = 0,
) -> Case:
    """Build a case whose inputs are drawn from N(0, spread²)."""
    random, dtype = np.random.default_rng(seed), numpy_dtype(dtype)
    x = normal(random, shape, dtype, spread)
    inputs = [x, *random_arguments(activation, x, random, spread)]
    if not backward:
        return Case(activation, inputs)
    returns, results = activation.definition.program.returns, activation(*inputs)
    cotangents = [
        None if index in returns.integer else normal(random, np.shape(y), y.dtype, spread)
        for index, y in enumerate(results if returns.is_tuple else [results])
    ]
    if all(dy is None for dy in cotangents):
        raise ValueError(f"{activation.__name__} gives an index, so it has no backward pass")
    return Case(activation, inputs, tuple(cotangents) if returns.is_tuple else cotangents[0])


def _error(case: Case, call: TimedCall) -> float:
    """Return the worst error of the value in the first few rows, in ULP."""
    f, x, result = case.activation, case.inputs[0], call()
    rows = slice(max(_CHECKED_VALUES * len(x) // x.size, 1))
    got = to_numpy((result if case.dy is None else result[0])[rows])
    inputs = [each[rows] if each.ndim else each for each in case.inputs]
    return (measure_rows if f.definition.program.spans_rows else measure)(f, *inputs, got=got).ulps


def compare(case: Case, peers: Iterable[str] | None = None, *, rounds: int = 5) -> Comparison:
    """Time nonlin against `peers`, by default all that are installed. Those that lack the function are left out."""
    calls = {OURS: nonlin_call(case)}
    for name in installed_peers() if peers is None else peers:
        if (call := PEERS[name].prepare(case)) is not None:
            calls[name] = call
    with np.errstate(all="ignore"):
        returns = case.activation.definition.program.returns
        gives_one_float = not (returns.is_tuple or returns.integer)
        is_checked = gives_one_float and case.inputs[0].dtype.itemsize < 8 and not case.options
        ulps = {name: _error(case, call) for name, call in calls.items() if is_checked}
        return Comparison(race(calls, rounds=rounds), ulps)
