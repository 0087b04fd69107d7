"""nonlin on CPU tensors beside eager PyTorch, and the memory of a gated layer.

python benchmarks/tensors.py [matrix] [memory] [--functions gelu swiglu] [--dtypes bfloat16]
"""

import argparse
from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

import nonlin as nl
from nonlin.bench.compare import draw_shape
from nonlin.bench.timing import geometric_mean, race
from nonlin.torch import GatedMLP

SIZES = (300, 20_000, 200_000, 4_000_000)
DTYPES = ("float32", "float64", "bfloat16")
EAGER = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "softplus": F.softplus,
    "mish": F.mish,
    "elu": F.elu,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate) * up,
    "softmax": partial(torch.softmax, dim=-1),
    "log_softmax": partial(torch.log_softmax, dim=-1),
}


def both_ways(f, inputs, dy):
    return torch.autograd.grad(f(*inputs), inputs, dy)


def score(name, dtype, size, backward, random):
    ours, shape = nl.get(name), draw_shape(size, random)
    dy, *inputs = (2 * torch.randn(1 + len(ours.inputs), *shape)).to(getattr(torch, dtype))
    inputs = [x.clone().requires_grad_(backward) for x in inputs]
    contenders = {"nonlin": ours, "eager": EAGER[name]}
    calls = {
        who: partial(both_ways, f, inputs, dy) if backward else partial(f, *inputs) for who, f in contenders.items()
    }
    for _ in range(3):  # it learns a call that it has seen twice
        calls["nonlin"]()
    times = race(calls, rounds=3)
    return times["eager"] / times["nonlin"]


def matrix(names, dtypes):
    """The cases of matrix.py, on shapes drawn afresh."""
    print(f"Eager's time over ours on about {SIZES} values: forward, then with backward")
    random, columns, scores = np.random.default_rng(), list(product((False, True), SIZES)), {}
    for name, dtype in product(names, dtypes):
        row = {(name, dtype, *column): score(name, dtype, column[1], column[0], random) for column in columns}
        print(f"{name:12}{dtype:9}" + "".join(f"{each:7.2f}" for each in row.values()), flush=True)
        scores |= row
    by_column = [[each for case, each in scores.items() if case[2:] == column] for column in columns]
    for label, summary in {"geometric mean": geometric_mean, "lowest": min}.items():
        print(f"{label:21}" + "".join(f"{summary(each):7.2f}" for each in by_column))
    below = sum(each < 1 for each in scores.values())
    print(f"geometric mean of {len(scores)} cases: {geometric_mean(scores.values()):.2f}; {below} are below 1")


def memory(names, dtypes, tokens=2048, dim=576, hidden=1536):
    """Counts live allocations, so a tensor is seen however it is held."""
    print(f"Memory that a gated layer holds for its backward pass, in tensors of {tokens} x {hidden}")
    dtype = getattr(torch, dtypes[0])
    mlp, x = GatedMLP(dim, hidden, dtype=dtype), torch.randn(tokens, dim, dtype=dtype, requires_grad=True)
    recomputing = GatedMLP(dim, hidden, dtype=dtype, recompute=True)
    for label, call in {
        "eager": lambda: mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x)),
        "nl.swiglu between three Linear layers": lambda: mlp.down_proj(nl.swiglu(mlp.gate_proj(x), mlp.up_proj(x))),
        "GatedMLP": lambda: mlp(x),
        "GatedMLP with recompute": lambda: recomputing(x),
    }.items():
        with torch.profiler.profile(profile_memory=True) as profile:
            y = call()
        held = sum(event.self_cpu_memory_usage for event in profile.events()) - y.nbytes
        print(f"{label:38}{held / (tokens * hidden * y.itemsize):5.2f}")
        del y


if __name__ == "__main__":
    parts = {part.__name__: part for part in (matrix, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--functions", nargs="+", choices=EAGER, default=list(EAGER))
    parser.add_argument("--dtypes", nargs="+", choices=(*DTYPES, "float16"), default=DTYPES)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is named {unknown.pop()}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for part in arguments.parts or parts:
        parts[part](arguments.functions, arguments.dtypes)
