"""nonlin on CPU tensors beside eager PyTorch and torch.compile, and the memory of a gated layer.

python benchmarks/tensors.py [calls] [memory] [speed] [--functions gelu swiglu] [--dtype bfloat16]
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F

import nonlin as nl
from nonlin.bench.timing import geometric_mean, race
from nonlin.torch import GatedMLP

SIZES = (1 << 14, 1 << 18, 1 << 22, 1 << 25)
ROW = 1024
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


def speed(names, dtype):
    print("Times as fast as the faster of eager and torch.compile, which is compiled for each size")
    labels = "".join(f"{size >> 20}M".rjust(7) if size >> 20 else f"{size >> 10}K".rjust(7) for size in SIZES)
    print(f"{'':12}{'forward':>28}   {'forward and backward':>28}\n{'':12}{labels}   {labels}")
    ratios = {"forward": [], "forward and backward": []}
    source = [torch.randn(SIZES[-1] // ROW, ROW, dtype=dtype) for _ in range(3)]
    for name in names:
        ours = nl.get(name)
        for size in SIZES:
            torch.compiler.reset()
            compiled = torch.compile(lambda *inputs, name=name: EAGER[name](*inputs), dynamic=False)
            contenders = {"nonlin": ours, "eager": EAGER[name], "compiled": compiled}
            dy, *inputs = (x[: size // ROW].detach() for x in source[: 1 + len(ours.inputs)])
            leaves = [x.detach().requires_grad_() for x in inputs]
            for kind, calls in {
                "forward": {who: partial(f, *inputs) for who, f in contenders.items()},
                "forward and backward": {who: partial(both_ways, f, leaves, dy) for who, f in contenders.items()},
            }.items():
                times = race(calls, rounds=3 if size == SIZES[-1] else 7)
                ratios[kind].append(min(times["eager"], times["compiled"]) / times["nonlin"])
        halves = ("".join(f"{ratio:7.2f}" for ratio in each[-len(SIZES) :]) for each in ratios.values())
        print(f"{name:12}" + "   ".join(halves), flush=True)
    for kind, each in ratios.items():
        by_size = ", ".join(f"{geometric_mean(each[index :: len(SIZES)]):.2f}" for index in range(len(SIZES)))
        print(f"geometric mean, {kind}: {geometric_mean(each):.2f} (by size: {by_size})")


def calls(names, dtype):
    print("One call on 256 values without gradients, in µs")
    for name in names:
        ours = nl.get(name)
        inputs = [torch.randn(256, dtype=dtype) for _ in ours.inputs]
        times = race({"nonlin": partial(ours, *inputs), "eager": partial(EAGER[name], *inputs)}, rounds=9)
        mine, theirs = times["nonlin"] * 1e6, times["eager"] * 1e6
        print(f"{name:12} nonlin {mine:5.2f}   eager {theirs:5.2f}   {mine / theirs:4.2f} times as long")


def memory(names, dtype, tokens=2048, dim=576, hidden=1536):
    """Counts live allocations, so a tensor is seen however it is held."""
    print(f"Memory that a gated layer holds for its backward pass, in tensors of {tokens} x {hidden}")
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
    parts = {part.__name__: part for part in (calls, memory, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--functions", nargs="+", choices=EAGER, default=list(EAGER))
    parser.add_argument("--dtype", choices=("float32", "float64", "bfloat16", "float16"), default="float32")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is named {unknown.pop()}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {arguments.dtype}")
    for part in arguments.parts or parts:
        parts[part](arguments.functions, getattr(torch, arguments.dtype))
