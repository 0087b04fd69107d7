"""Cases outside the main matrix: layouts, row shapes, masks, `out=`, derivatives and Jacobians, in float32."""

import argparse
from collections.abc import Callable, Iterator

import jax
import numpy as np
import torch

import nonlin as nl
from nonlin.bench import textbook
from nonlin.bench.compare import OURS, compare
from nonlin.bench.peers import Case
from nonlin.bench.timing import geometric_mean, race

RANDOM = np.random.default_rng()
F = torch.nn.functional
Contenders = dict[str, Callable[[], object]]


def normal(*shape: int) -> np.ndarray:
    return 2 * RANDOM.standard_normal(shape, np.float32)


def jitted(function: Callable, *arrays: np.ndarray) -> Callable[[], object]:
    compiled, arguments = jax.jit(function), [jax.numpy.array(array) for array in arrays]
    return lambda: compiled(*arguments).block_until_ready()


def views(rows: int, columns: int) -> Iterator[tuple[str, Contenders]]:
    """JAX and ONNX Runtime have no views, so they sit most of these out."""
    x, other, wide, row = normal(rows, columns), normal(columns, rows), normal(rows, 2 * columns), normal(columns)
    t, t_other, t_wide, t_row = map(torch.from_numpy, (x, other, wide, row))
    out, t_out = np.empty_like(x), torch.empty_like(t)
    silu = textbook.FORWARD["silu"]
    yield "sigmoid, out=", {OURS: lambda: nl.sigmoid(x, out=out), "torch": lambda: torch.sigmoid(t, out=t_out)}
    for name, index in (
        ("transposed", None),
        ("sliced", np.s_[:, :columns]),
        ("every other", np.s_[:, ::2]),
        ("every third", np.s_[:, ::3]),
    ):
        view, tensor = (wide.T, t_wide.T) if index is None else (wide[index], t_wide[index])
        yield (
            f"silu, {name}",
            {OURS: lambda v=view: nl.silu(v), "torch": lambda v=tensor: F.silu(v), "numpy": lambda v=view: silu(v)},
        )
    yield "swiglu, up transposed", {OURS: lambda: nl.swiglu(x, other.T), "torch": lambda: F.silu(t) * t_other.T}
    broadcast = jitted(lambda a, b: jax.nn.silu(a) * b, x, row)
    yield (
        "swiglu, up broadcast",
        {OURS: lambda: nl.swiglu(x, row), "torch": lambda: F.silu(t) * t_row, "jax.jit": broadcast},
    )
    for layout, gate, up in (
        ("gate_first", np.s_[:, :columns], np.s_[:, columns:]),
        ("interleaved", np.s_[:, ::2], np.s_[:, 1::2]),
    ):
        yield (
            f"swiglu, {layout}",
            {
                OURS: lambda layout=layout: nl.swiglu.packed(wide, layout=layout),
                "torch": lambda gate=gate, up=up: F.silu(t_wide[gate]) * t_wide[up],
                "jax.jit": jitted(lambda w, gate=gate, up=up: jax.nn.silu(w[gate]) * w[up], wide),
            },
        )


def others(rows: int, columns: int) -> Iterator[tuple[str, Contenders]]:
    x, mask = normal(rows, columns), RANDOM.random((rows, columns)) < 0.5
    t, hidden, ones = torch.from_numpy(x), torch.from_numpy(~mask), torch.ones(rows, columns)
    yield (
        "softmax, scale and mask",
        {
            OURS: lambda: nl.softmax(x, scale=0.125, where=mask),
            "torch": lambda: (t * 0.125).masked_fill_(hidden, -torch.inf).softmax(-1),
            "jax.jit": jitted(lambda a, m: jax.nn.softmax(a * 0.125, where=m), x, mask),
        },
    )
    yield (
        "gelu, derivative",
        {
            OURS: lambda: nl.gelu.derivative(x),
            "torch": lambda: torch.ops.aten.gelu_backward(ones, t),
            "jax.jit": jitted(jax.grad(lambda a: jax.nn.gelu(a, approximate=False).sum()), x),
        },
    )
    z = normal(max(rows * columns // 100**2, 1), 100)

    def by_hand(p: np.ndarray) -> np.ndarray:
        return p[:, :, None] * (np.eye(100, dtype=p.dtype) - p[:, None, :])

    yield (
        "softmax, jacobian",
        {
            OURS: lambda: nl.softmax.jacobian(z),
            "numpy": lambda: by_hand(textbook.softmax(z)),
            "jax.jit": jitted(jax.vmap(jax.jacfwd(jax.nn.softmax)), z),
        },
    )
    weight = normal(columns, 256) / 16
    few = normal(rows, 256)
    yield (
        "gelu_tanh between matrix products",
        {
            OURS: lambda: nl.gelu_tanh(few @ weight.T) @ weight,
            "numpy": lambda: textbook.gelu_tanh(few @ weight.T) @ weight,
        },
    )


def row_cases(size: int) -> Iterator[tuple[str, Case]]:
    for length in (2, 10, 20, 64, 262_144):
        if length <= size:
            yield f"softmax, rows of {length:,}", Case(nl.softmax, [normal(size // length, length)])
    yield "softmax, one row", Case(nl.softmax, [normal(1, size)])
    for length in (10, 1000):
        yield f"softmax, axis 0 of {length:,}", Case(nl.softmax, [normal(length, size // length)], None, {"axis": 0})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--rounds", type=int, default=5)
    options, scores = parser.parse_args(), []
    torch.set_num_threads(nl.get_num_threads())

    def report(name: str, size: int, seconds: dict[str, float]) -> None:
        peer = min(set(seconds) - {OURS}, key=seconds.get)
        scores.append(seconds[peer] / seconds[OURS])
        print(f"{name:36}{size:10,}{scores[-1]:6.2f}x {peer:12} ours {seconds[OURS] * 1e6:.4g} µs", flush=True)

    for rows, columns in ((40, 500), (290, 700), (2100, 1900)):
        for cases in (views, others):
            for name, contenders in cases(rows, columns):
                if options.only in name:
                    report(name, rows * columns, race(contenders, rounds=options.rounds))
        for name, case in row_cases(rows * columns):
            if options.only in name:
                peers = ("numpy", "torch", "jax.jit", "onnxruntime")
                report(name, rows * columns, compare(case, peers, rounds=options.rounds).seconds)
    print(f"geometric mean of {len(scores)} cases: {geometric_mean(scores):.2f}")


if __name__ == "__main__":
    main()
