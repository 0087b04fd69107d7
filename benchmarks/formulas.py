"""Formulas as users write them, on tensors, forward and backward: beside eager PyTorch and torch.compile.

Memory is the peak of the tensors that a step allocates, with our kernels' workspace, over its outputs and gradients.
"""

import argparse
from collections import defaultdict

import torch
import torch.nn.functional as F

import nonlin as nl
from nonlin.bench.memory import peak_bytes
from nonlin.bench.timing import geometric_mean, race
from nonlin.runtime.cpu import planner


def poly_norm(x, w1=1 / 3, w2=1 / 3, w3=1 / 3, bias=0.0):
    def norm(v):
        return v * torch.rsqrt(v.pow(2).mean(-1, keepdim=True) + 1e-6)

    return w1 * norm(x) + w2 * norm(x**2) + w3 * norm(x**3) + bias


def dyt(x, alpha=0.5, weight=1.0, bias=0.0):
    return torch.tanh(alpha * x) * weight + bias


def snake_beta(x, alpha=1.0, beta=1.0):
    return x + torch.sin(alpha * x) ** 2 / (beta + 1e-9)


def rational(x, a0=0.0, a1=0.0, a2=0.0, a3=0.0, a4=0.0, a5=0.0, b1=0.0, b2=0.0, b3=0.0, b4=0.0):
    above = a0 + x * (a1 + x * (a2 + x * (a3 + x * (a4 + x * a5))))
    return above / (1 + (x * (b1 + x * (b2 + x * (b3 + x * b4)))).abs())


def softmax_with_sink(x, sink=0.0):
    top = torch.maximum(x.amax(-1, keepdim=True), sink)
    e = torch.exp(x - top)
    return e / (e.sum(-1, keepdim=True) + torch.exp(sink - top))


def bias_gelu(x, bias):
    return F.gelu(x + bias)


def add_rms_norm(x, residual, weight):
    h = x + residual
    return h, F.rms_norm(h, h.shape[-1:], weight, 1e-6)


# The shape of each argument after the first: one number, one for each column, or the same as x.
FORMULAS = {
    poly_norm: "1111",
    dyt: "1nn",
    snake_beta: "nn",
    rational: "1" * 10,
    softmax_with_sink: "1",
    bias_gelu: "n",
    add_rms_norm: "xn",
}
SHAPES = (26, 768), (190, 1088), (1000, 4096)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def step_of(function, leaves, dy):
    """The forward pass, and the backward pass too unless `dy` is None."""

    def step():
        results = as_tuple(function(*leaves))
        return results if dy is None else (*results, *torch.autograd.grad(results, leaves, [dy] * len(results)))

    return step


def largest_workspace() -> list[int]:
    """It comes from malloc, unseen by the profiler. This records that of each plan from now on."""
    sizes, encoded = [0], planner.Planner.encoded
    planner.Planner.encoded = lambda self: sizes.append(self.size) or encoded(self)
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the formulas whose names hold this text")
    parser.add_argument("--forward", action="store_true", help="time the forward pass alone")
    options, scores, workspaces = parser.parse_args(), defaultdict(list), largest_workspace()
    print("| formula | dtype | shape | µs | eager | compile | memory | compile's |\n" + "|---" * 8 + "|")
    for formula, kinds in FORMULAS.items():
        for dtype, shape in ((d, s) for d in (torch.float32, torch.bfloat16) for s in SHAPES):
            if options.only not in formula.__name__:
                continue
            others = [torch.rand({"1": (), "n": shape[-1:], "x": shape}[kind]) + 0.5 for kind in kinds]
            leaves = [x.to(dtype).requires_grad_(not options.forward) for x in (torch.randn(shape), *others)]
            dy = None if options.forward else torch.randn(shape, dtype=dtype)
            torch.compiler.reset()
            functions = {"nonlin": nl.activation(formula), "eager": formula, "compile": torch.compile(formula)}
            steps = {name: step_of(function, leaves, dy) for name, function in functions.items()}
            del workspaces[1:]
            seconds, needed = race(steps), sum(y.nbytes for y in steps["nonlin"]())
            eager, compiled = (seconds[peer] / seconds["nonlin"] for peer in ("eager", "compile"))
            ours, theirs = peak_bytes(steps["nonlin"]) + max(workspaces), peak_bytes(steps["compile"])
            scores[formula.__name__].append(min(eager, compiled))
            cells = formula.__name__, str(dtype)[6:], shape, f"{seconds['nonlin'] * 1e6:.0f}"
            ratios = (f"{ratio:.2f}" for ratio in (eager, compiled, ours / needed, theirs / needed))
            print(f"| {' | '.join(map(str, (*cells, *ratios)))} |", flush=True)
    every = [score for own in scores.values() for score in own]
    print(", ".join(f"{name} {geometric_mean(own):.2f}" for name, own in scores.items()))
    print(f"geometric mean {geometric_mean(every):.2f}, lowest {min(every):.2f}")


if __name__ == "__main__":
    main()
