"""Time activations inside numba.njit beside the scalar formulas that one would write there.

Each figure is the formula's time over ours: in a loop over independent values; called on a whole array; and in a
recurrence, where each value waits for the last, so that nothing can vectorise.
"""

import math
from functools import partial

import numba
import numpy as np

import nonlin as nl
from nonlin.bench.timing import geometric_mean, race

SHAPE = (64, 1024)  # in the second-level cache


def by_hand(real: type) -> dict:
    """With constants of the data's type, since a plain one would widen float32."""
    zero, one, half, root, cubic, scale = map(real, (0, 1, 0.5, math.sqrt(0.5), 0.044715, math.sqrt(2 / math.pi)))
    return {
        "relu": lambda x: max(x, zero),
        "sigmoid": lambda x: one / (one + math.exp(-x)),
        "tanh": lambda x: math.tanh(x),
        "silu": lambda x: x / (one + math.exp(-x)),
        "elu": lambda x: x if x > zero else math.expm1(x),
        "softplus": lambda x: math.log1p(math.exp(x)),
        "gelu": lambda x: half * x * (one + math.erf(x * root)),
        "gelu_tanh": lambda x: half * x * (one + math.tanh(scale * (x + cubic * x * x * x))),
        "mish": lambda x: x * math.tanh(math.log1p(math.exp(x))),
        "swiglu": lambda gate, up: gate / (one + math.exp(-gate)) * up,
    }


def callers(f, on_arrays, is_gated: bool) -> list:
    of_one = numba.njit(lambda x: f(x, x), error_model="numpy", inline="always") if is_gated else f

    def loop(x, y):
        for i in range(x.size):
            y[i] = of_one(x[i])

    def recurrence(x, y):
        state = x[0]
        for i in range(x.size):
            y[i] = state = of_one(x[i] - min(state, x[0]))

    whole = (lambda x, _: on_arrays(x, x)) if is_gated else (lambda x, _: on_arrays(x))
    return [numba.njit(caller, error_model="numpy") for caller in (loop, whole, recurrence)]


def main() -> None:
    print("| function | dtype | loop | array | recurrence |\n|---|---|--:|--:|--:|")
    for real in (np.float32, np.float64):
        x = (np.random.default_rng(0).standard_normal(SHAPE) * 2).astype(real)
        flat, y, table = x.ravel(), np.empty(x.size, real), []
        for name, formula in by_hand(real).items():
            f = nl.get(name)
            theirs = callers(numba.njit(formula, error_model="numpy"), numba.vectorize(formula), len(f.inputs) > 1)
            ratios = []
            for hand, ours, data in zip(theirs, callers(f, f, len(f.inputs) > 1), (flat, x, flat), strict=True):
                calls = {"hand": partial(hand, data, y), "ours": partial(ours, data, y)}
                results = [y.copy() if (result := call()) is None else result for call in calls.values()]
                np.testing.assert_allclose(*results, rtol=1e-3, atol=1e-3)
                seconds = race(calls, rounds=11, seconds=0.0005)
                ratios.append(seconds["hand"] / seconds["ours"])
            table.append(ratios)
            print(f"| `{name}` | {x.dtype} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)
        means = [f"{geometric_mean(column):.2f}" for column in zip(*table, strict=True)]
        print(f"| geometric mean | {x.dtype} | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
