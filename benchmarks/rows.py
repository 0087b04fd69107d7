"""The functions along a row that peers sort or copy for, on CPU tensors: sparse and truncated softmax, norms, the loss.

A score is the time of the fastest peer over ours. Logits are peaked, N(0, 3²), or flat, N(0, 0.01²).
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import entmax
import torch
import torch.nn.functional as F
from transformers import TopKLogitsWarper, TopPLogitsWarper

import nonlin as nl
from nonlin.bench.timing import geometric_mean, race

SHAPES = (100_000, 10), (4000, 128), (32, 1000), (1000, 4096), (64, 50_257), (1, 262_144)
VOCABULARIES = (1, 50_257), (8, 128_256), (1, 262_144), (64, 32_000)
SPREADS = {"peaked": 3, "flat": 0.01}
Case = tuple[str, dict[str, Callable]]


def sparse(work: str) -> Iterator[Case]:
    ours, theirs = {
        "sparsemax": (nl.sparsemax, entmax.sparsemax),
        "entmax": (nl.entmax, entmax.entmax15),
        "entmax_alpha": (partial(nl.entmax, alpha=1.3), partial(entmax.entmax_bisect, alpha=1.3)),
    }[work]
    for shape in SHAPES:
        for kind, spread in SPREADS.items():
            x = torch.randn(shape) * spread
            yield f"{shape} {kind}", {"nonlin": partial(ours, x), "entmax": partial(theirs, x)}


def sampling(work: str) -> Iterator[Case]:
    limits = {"top_k": 50, "top_p": 0.9} if work == "top_k_top_p" else {"top_p": 0.9}
    warpers = [TopKLogitsWarper(50)] * ("top_k" in limits) + [TopPLogitsWarper(0.9)]

    def warped(scores: torch.Tensor) -> torch.Tensor:
        for warper in warpers:
            scores = warper(None, scores)
        return scores.softmax(-1)

    for shape in VOCABULARIES:
        for kind, spread in SPREADS.items():
            x = torch.randn(shape) * spread
            yield (
                f"{shape} {kind}",
                {"nonlin": partial(nl.truncated_softmax, x, **limits), "warpers": partial(warped, x)},
            )


def with_backward(work: str) -> Iterator[Case]:
    ours, eager = {
        "rms_norm": (nl.rms_norm, lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6)),
        "layer_norm": (nl.layer_norm, lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias)),
        "cross_entropy": (nl.cross_entropy, lambda x, labels: F.cross_entropy(x.float(), labels)),
    }[work]
    for dtype in (torch.float32, torch.bfloat16):
        for shape in SHAPES:
            counts = {"rms_norm": 1, "layer_norm": 2, "cross_entropy": 0}
            leaves = [
                torch.randn(each, dtype=dtype, requires_grad=True) for each in [shape] + [shape[1:]] * counts[work]
            ]
            args = leaves if counts[work] else [*leaves, torch.randint(shape[1], shape[:1])]
            dy = torch.randn_like(eager(*args))
            torch.compiler.reset()
            functions = {"nonlin": ours, "eager": eager, "compile": torch.compile(eager)}
            steps = {name: partial(step, f, args, leaves, dy) for name, f in functions.items()}
            yield f"{shape} {str(dtype)[6:]}", steps


def step(f: Callable, args: list, leaves: list, dy: torch.Tensor) -> tuple:
    return torch.autograd.grad(f(*args), leaves, dy)


WORK = {
    **dict.fromkeys(("sparsemax", "entmax", "entmax_alpha"), sparse),
    **dict.fromkeys(("top_k_top_p", "top_p"), sampling),
    **dict.fromkeys(("rms_norm", "layer_norm", "cross_entropy"), with_backward),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)}; by default all")
    scores = defaultdict(list)
    for work in parser.parse_args().work or WORK:
        for label, contenders in WORK[work](work):
            seconds = race(contenders, rounds=3)
            ours = seconds.pop("nonlin")
            scores[work].append(min(seconds.values()) / ours)
            peers = "  ".join(f"{peer} {time / ours:.2f}×" for peer, time in seconds.items())
            print(f"{work:14}{label:26}{ours * 1e6:9.0f} µs  {peers}", flush=True)
    for work, own in scores.items():
        print(f"{work}: geometric mean {geometric_mean(own):.1f}, from {min(own):.2f} to {max(own):.1f}")


if __name__ == "__main__":
    main()
