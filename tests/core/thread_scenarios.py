"""Seeded random calls at many thread counts, on a checked build. Run it as `thread_scenarios.py LIBRARY SEED COUNT...`.

It needs a process of its own: workers never end, and the checked build must come before the first compile.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import checked_build
import numpy as np
import psutil
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import nonlin as nl


def _deep(x, weight, tanh=np.tanh):
    for _ in range(30):  # its gradient is cut into pieces, which pass their values through scratch memory
        x = tanh(x) * weight + x / 2
    return x


class Function(NamedTuple):
    """An activation of x and of one broadcast argument, whose gradient is therefore a sum."""

    activation: nl.Activation
    argument: str
    reference: Callable  # in PyTorch

    def options(self, other, axis):
        return {self.argument: other} | ({"axis": axis} if isinstance(self.activation, nl.RowActivation) else {})


GEGLU = Function(nl.geglu, "up", lambda x, up, axis: F.gelu(x) * up)
DEEP = Function(nl.activation(lambda x, w: _deep(x, w)), "w", lambda x, w, axis: _deep(x, w, torch.tanh))
SOFTMAX = Function(nl.softmax, "bias", lambda x, bias, axis: (x + bias).softmax(axis))
RMS_NORM = Function(nl.rms_norm, "weight", lambda x, w, axis: x * (x.square().mean(axis, True) + 1e-6).rsqrt() * w)
# A function, the ranges of the rows and of the columns, the axis, and what the broadcast argument varies over. Between
# them the cases have rows along, grouped, across and in segments; and sums down columns, along rows and over all.
CASES = [
    (GEGLU, (4, 12), (900, 1100), -1, "scalar"),
    (GEGLU, (200, 500), (300, 900), -1, "column"),
    (DEEP, (20, 60), (100, 300), -1, "row"),
    (SOFTMAX, (100, 300), (300, 2000), -1, "column"),
    (SOFTMAX, (1, 2), (530_000, 600_000), -1, "column"),
    (RMS_NORM, (500, 2000), (20, 200), -1, "column"),
    (RMS_NORM, (20, 200), (500, 2000), -2, "row"),
]


def on_numpy(f, x, other, dy, axis):
    options, wrt = f.options(other, axis), (f.activation.inputs[0], f.argument)
    return f.activation(x, **options), *f.activation.vjp(dy, x, wrt=wrt, **options)


def by_autograd(function, x, other, dy):
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, other)]
    y = function(*leaves)
    return [result.numpy() for result in (y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(dy)))]


def on_torch(f, x, other, dy, axis):
    return by_autograd(lambda x, other: f.activation(x, **f.options(other, axis)), x, other, dy)


def on_jax(f, x, other, dy, axis):
    import jax

    def both(x, other, dy):
        y, pullback = jax.vjp(lambda x, other: f.activation(x, **f.options(other, axis)), x, other)
        return y, *pullback(dy)

    return list(map(np.asarray, jax.jit(both)(x, other, dy)))


def check_case(run, set_threads, counts, random, case):
    f, rows, columns, axis, extent = case
    shape = random.integers(*rows), random.integers(*columns)
    x, dy = random.normal(size=(2, *shape)).astype(np.float32)
    other_shape = {"scalar": (1,), "column": shape[1:], "row": (shape[0], 1)}[extent]
    other = random.uniform(0.2, 0.45, other_shape).astype(np.float32)
    torch.set_num_threads(1)
    wanted = by_autograd(partial(f.reference, axis=axis), x.astype(float), other.astype(float), dy.astype(float))
    first = None
    for index, count in enumerate(counts):
        set_threads(count)
        # A plan is cached by shape, so one more axis has the tiles cut afresh for this count.
        new_axes = (None,) * (index % 6)
        for _ in range(1 if run is on_jax else 2):  # the second call takes the fast path
            results = run(f, x[new_axes], other, dy[new_axes], axis)
            first = first or results
            assert [y.tobytes() for y in results] == [y.tobytes() for y in first], (case[1:], shape, count)
    for got, want in zip(first, wanted, strict=True):
        assert_allclose(got, want, rtol=1e-4, atol=1e-5 * abs(want).max())


def check_sizes(convert, set_threads, counts, random):
    """Jobs with work for one thread, for two, for three and so on, so that most teams are larger than their job."""
    x = random.normal(size=300_000).astype(np.float32)
    want = nl.gelu(x)
    assert_allclose(want, F.gelu(torch.tensor(x, dtype=torch.float64)), rtol=1e-5)
    for count in counts:
        set_threads(count)
        for size in np.geomspace(2000, len(x), 20, dtype=int):
            assert np.asarray(nl.gelu(convert(x[:size]))).tobytes() == want[:size].tobytes(), (size, count)


def main(library, seed, *counts):
    checked_build.install()
    random, counts = np.random.default_rng(int(seed)), list(map(int, counts))
    run = {"numpy": on_numpy, "torch": on_torch, "jax": on_jax}[library]
    set_threads = torch.set_num_threads if library == "torch" else nl.set_num_threads
    if library != "jax":
        check_sizes(torch.from_numpy if library == "torch" else np.asarray, set_threads, counts, random)
    thread_counts = []

    def count_and_set_threads(count):
        """OpenMP ends its spare threads when a smaller team runs, so count them before each change."""
        thread_counts.append(psutil.Process().num_threads())
        set_threads(count)

    for case in CASES:
        if library == "jax" and case[0] is DEEP:  # XLA compiles such a formula itself
            continue
        check_case(run, count_and_set_threads, random.permutation(counts).tolist(), random, case)
    assert max(*thread_counts, psutil.Process().num_threads()) >= max(counts), thread_counts
    assert checked_build.allocations.value > len(CASES) * sum(counts)  # so the calls were shared, and checked


if __name__ == "__main__":
    main(*sys.argv[1:])
