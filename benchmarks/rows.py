"""Functions along a row, on CPU tensors: sparse and truncated softmax, sampling, norms, losses and divergences.

A score is the time of the fastest peer over ours. Logits are peaked, N(0, 3²), or flat, N(0, 0.01²).
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import entmax
import torch
import torch.nn.functional as F
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import nonlin as nl
from nonlin.bench.timing import geometric_mean, race

SHAPES = (100_000, 10), (4000, 128), (32, 1000), (1000, 4096), (64, 50_257), (1, 262_144)
VOCABULARIES = (1, 50_257), (8, 128_256), (1, 262_144), (64, 32_000)
LOGITS = [(1, 32_000), (1, 262_144), (16, 151_936), (256, 32_000)]
MANY_LOGITS = (4096, 32_000)  # the eager divergences hold about 6 GiB here
DTYPES = torch.float32, torch.bfloat16
OWN_BASELINE = "truncated_softmax"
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


def truncation(work: str) -> Iterator[Case]:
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


def sampling(work: str) -> Iterator[Case]:
    """`truncated_softmax` is timed for comparison. It is no peer, since it draws nothing."""
    limits = {"top_k": 50, "top_p": 0.9} if work == "sample_top_k_top_p" else {}
    warpers = [TemperatureLogitsWarper(0.7), *([TopKLogitsWarper(50), TopPLogitsWarper(0.9)] if limits else [])]

    def multinomial(scores: torch.Tensor) -> torch.Tensor:
        scores = scores.float()  # as `generate` does
        for warper in warpers:
            scores = warper(None, scores)
        return torch.multinomial(scores.softmax(-1), 1)

    for dtype in DTYPES:
        for shape in LOGITS:
            x = (torch.randn(shape) * SPREADS["peaked"]).to(dtype)
            contenders = {
                "nonlin": partial(nl.sample, x, temperature=0.7, **limits),
                "warpers": partial(multinomial, x),
                OWN_BASELINE: partial(nl.truncated_softmax, x, scale=1 / 0.7, **limits),
            }
            yield f"{shape} {str(dtype)[6:]}", contenders


def eager_entropy(logits: torch.Tensor) -> torch.Tensor:
    log_p = logits.float().log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def eager_kl(teacher: torch.Tensor, student: torch.Tensor) -> torch.Tensor:
    log_p, log_q = teacher.float().log_softmax(-1), student.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def eager_js(teacher: torch.Tensor, student: torch.Tensor) -> torch.Tensor:
    log_p, log_q = teacher.float().log_softmax(-1), student.float().log_softmax(-1)
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return 0.5 * (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(-1)


def information(work: str) -> Iterator[Case]:
    """With the backward pass. The first row of a divergence is a teacher's, and needs no gradient."""
    ours, eager = {
        "entropy": (nl.entropy, eager_entropy),
        "kl_divergence": (nl.kl_divergence, eager_kl),
        "js_divergence": (nl.js_divergence, eager_js),
    }[work]
    for dtype in DTYPES:
        for shape in LOGITS:
            args = [(torch.randn(shape) * SPREADS["peaked"]).to(dtype) for _ in ours.inputs]
            yield f"{shape} {str(dtype)[6:]}", training_steps(ours, eager, args, [args[-1].requires_grad_()])


def training_steps(ours: Callable, eager: Callable, args: list, leaves: list) -> dict[str, Callable]:
    """With no leaves, a step is the forward pass alone."""
    dy = torch.randn_like(eager(*args))
    torch.compiler.reset()
    functions = {"nonlin": ours, "eager": eager, "compile": torch.compile(eager)}
    return {name: partial(step, f, args, leaves, dy) if leaves else partial(f, *args) for name, f in functions.items()}


def binary_loss(work: str) -> Iterator[Case]:
    def eager(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(logits.float(), labels)

    for dtype in DTYPES:
        for shape in ((64, 1), (256, 1000), (4096, 1000)):
            x, labels = torch.randn(shape, dtype=dtype, requires_grad=True), torch.rand(shape).round()
            yield f"{shape} {str(dtype)[6:]}", training_steps(nl.binary_cross_entropy, eager, [x, labels], [x])


def norm_or_loss(work: str) -> Iterator[Case]:
    ours, eager = {
        "rms_norm": (nl.rms_norm, lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6)),
        "layer_norm": (nl.layer_norm, lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias)),
        "cross_entropy": (nl.cross_entropy, lambda x, labels: F.cross_entropy(x.float(), labels)),
    }[work]
    parameters = {"rms_norm": 1, "layer_norm": 2, "cross_entropy": 0}[work]
    for dtype, backward, shape in product(DTYPES, (False, True), SHAPES):
        data = [torch.randn(each, dtype=dtype, requires_grad=backward) for each in [shape] + [shape[1:]] * parameters]
        args = data if parameters else [*data, torch.randint(shape[1], shape[:1])]
        label = f"{shape} {str(dtype)[6:]}{' +b' * backward}"
        yield label, training_steps(ours, eager, args, data if backward else [])


def step(f: Callable, args: list, leaves: list, dy: torch.Tensor) -> tuple:
    return torch.autograd.grad(f(*args), leaves, dy)


WORK = {
    **dict.fromkeys(("sparsemax", "entmax", "entmax_alpha"), sparse),
    **dict.fromkeys(("top_k_top_p", "top_p"), truncation),
    **dict.fromkeys(("rms_norm", "layer_norm", "cross_entropy"), norm_or_loss),
    **dict.fromkeys(("sample", "sample_top_k_top_p"), sampling),
    **dict.fromkeys(("entropy", "kl_divergence", "js_divergence"), information),
    "binary_cross_entropy": binary_loss,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)}; by default all")
    parser.add_argument("--large", action="store_true", help=f"add {MANY_LOGITS} to sampling and the divergences")
    arguments, scores = parser.parse_args(), defaultdict(list)
    if arguments.large:
        LOGITS.append(MANY_LOGITS)
    for work in arguments.work or WORK:
        for label, contenders in WORK[work](work):
            seconds = race(contenders, rounds=3)
            ours = seconds.pop("nonlin")
            scores[work].append(min(time for peer, time in seconds.items() if peer != OWN_BASELINE) / ours)
            peers = "  ".join(f"{peer} {time / ours:.2f}×" for peer, time in seconds.items())
            print(f"{work:22}{label:28}{ours * 1e6:9.1f} µs  {peers}", flush=True)
    for work, own in scores.items():
        print(f"{work}: geometric mean {geometric_mean(own):.1f}, from {min(own):.2f} to {max(own):.1f}")


if __name__ == "__main__":
    main()
