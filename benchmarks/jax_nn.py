"""nonlin beside jax.nn, both under `jax.jit` on JAX arrays: the ratio of times, and each one's worst error."""

import argparse
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import nonlin as nl
from nonlin import accuracy
from nonlin.bench.timing import geometric_mean, race

SAME_NAME = ("relu", "sigmoid", "tanh", "silu", "softplus", "mish", "elu")
PEERS = {
    **{name: getattr(jax.nn, name) for name in SAME_NAME},
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "logsumexp": partial(jax.nn.logsumexp, axis=-1),
}
SMALLEST = 1e-30  # XLA flushes subnormals, so smaller results are left out


def with_gradient(function: Callable) -> Callable:
    def both(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        y, pull = jax.vjp(function, x)
        return y, pull(dy)[0]

    return jax.jit(both)


def speedups(f: nl.Activation, peer: Callable, shape: tuple[int, int]) -> tuple[float, float]:
    """jax.nn's time over ours: forward, and forward with backward."""
    x = jax.numpy.asarray(np.random.default_rng(0).normal(0, 2, shape), np.float32)
    dy, calls = f(x), {}
    for who, function in {"ours": f, "theirs": peer}.items():
        calls[who] = lambda call=jax.jit(function): call(x).block_until_ready()  # noqa: B008
        calls[f"{who}, both"] = lambda call=with_gradient(function): call(x, dy)[1].block_until_ready()  # noqa: B008
    seconds = race(calls, rounds=11, seconds=0.01)
    return seconds["theirs"] / seconds["ours"], seconds["theirs, both"] / seconds["ours, both"]


def worst_errors(f: nl.Activation, function: Callable) -> list[float]:
    """In ULPs, against our float64 kernels: of the value, and of the gradient."""
    if f.definition.program.spans_rows:
        x = np.random.default_rng(0).normal(0, 8, (20_000, 10)).astype(np.float32)
        wide = x.astype(np.float64)
        dy = np.ones(len(x)) if f is nl.logsumexp else 1.0 * (x == x.max(-1, keepdims=True))  # the top class
        got, want = with_gradient(function)(x, dy.astype(np.float32)), (f(wide), f.vjp(dy, wide))
        return [accuracy.errors(a, b, "float32")[abs(b) > SMALLEST].max() for a, b in zip(got, want, strict=True)]
    x = accuracy.samples("float32", 1_000_000)
    x = x[(abs(x) > SMALLEST) & (abs(x) < 100)]
    wide, results = x.astype(np.float64), map(np.asarray, with_gradient(function)(x, np.ones_like(x)))
    keep = [abs(exact) > SMALLEST for exact in (f(wide), f.derivative(wide))]
    return [accuracy.measure(f, x[keep[k]], order=k, got=got[keep[k]]).ulps for k, got in enumerate(results)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(256, 1024))
    parser.add_argument("names", nargs="*", default=list(PEERS), metavar="NAME")
    options = parser.parse_args()
    shape = tuple(options.shape)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, float32, shape {shape}\n")
    print("| function | speed, forward | with backward | value, ULP | `jax.nn` | gradient, ULP | `jax.nn` |")
    print("|---|" + "--:|" * 6)
    ratios = []
    for name in options.names:
        f, peer = nl.get(name), PEERS[name]
        ratios.append(speedups(f, peer, shape))
        errors = [error for pair in zip(worst_errors(f, f), worst_errors(f, peer), strict=True) for error in pair]
        cells = [f"{ratio:.2f}" for ratio in ratios[-1]] + [f"{e:.1f}" if e < 100 else f"{e:,.0f}" for e in errors]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    means = " | ".join(f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print(f"| geometric mean | {means} | | | | |")


if __name__ == "__main__":
    main()
