"""Time contenders fairly on a noisy machine."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat


def _wait_until_idle() -> None:
    """Wait until the last contender's spinning threads have gone to sleep."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _time_calls(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in repeat(None, count):
        call()
    return (time.perf_counter() - start) / count


def race(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 5, seconds: float = 0.004
) -> dict[str, float]:
    """Return the seconds that one call of each contender takes: the median over alternating rounds.

    In each round a contender gets a pause, a warm-up burst, and then a timed burst of about `seconds`.
    """
    counts = {}
    for name, call in contenders.items():
        estimate = min(_time_calls(call, 1) for _ in range(3))  # the first two may compile
        if estimate < seconds / 10:
            estimate = _time_calls(call, 10)
        counts[name] = max(round(seconds / estimate), 1)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            _wait_until_idle()
            _time_calls(call, max(counts[name] // 2, 1))
            times[name].append(_time_calls(call, counts[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def geometric_mean(ratios: Iterable[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, ratios)))
