"""Time the CUDA kernels beside a device-to-device copy, eager PyTorch, torch.compile and Liger-Kernel.

    pip install liger-kernel
    python benchmarks/gpu.py [--only TEXT] [--json FILE]

`--smoke` runs each kind of work once on small CPU tensors, without Liger-Kernel, and checks that the contenders agree.
It shows that this script works; it prints no figures.
"""

import argparse
import importlib.metadata
import itertools
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import nonlin as nl
from nonlin.catalogue.gates import hidden_values
from nonlin.torch import Logits, linear_cross_entropy

PEERS = ("eager", "compile", "liger", "apart")  # the last is cuBLAS, followed by our elementwise kernel
TIE = 0.98
ROUNDS, BURST = 3, 0.003  # seconds
CYCLES_A_CALL = 1_500_000  # for which the device is held back, while the host queues a burst
BF16, F32 = torch.bfloat16, torch.float32
FROZEN = "frozen_"  # before a kind of operand, it asks for no gradient
SPREADS = {"flat": 0.01, "peaked": 3}  # of some kinds of operand


@dataclass
class Case:
    group: str
    name: str
    shape: tuple[int, ...]
    ours: Callable
    eager: Callable
    liger: Callable | None = None  # takes liger_kernel.transformers.functional first
    operands: str = "x"  # keys of `operand`
    passes: int = 2  # over memory, for a fused kernel; 0 if memory is not the limit
    mode: str = "forward"  # or "with backward", "backward alone", "host time", "host time with backward"
    compiles: bool = True
    dtypes: tuple[torch.dtype, ...] = (BF16, F32)
    share_of_copy: tuple[float, float] = (0, 0)  # the targets: a share of the copy's speed in each dtype,
    speedups: dict[str, float] = field(default_factory=dict)  # and a speed-up over each peer, which is 1 by default
    share_of_memory: float = math.inf  # of torch.compile's peak
    floor: Callable | None = None  # what takes the copy's place, where memory is not the limit

    @property
    def title(self) -> str:
        return self.name if self.mode == "forward" else f"{self.name}, {self.mode}"


def operand(kind: str, shape: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    """A product's shape is its tokens, its width and its hidden size."""
    kind = kind.removeprefix(FROZEN)
    if kind == "uniform":
        return torch.rand(shape[:1], device=device)
    if kind == "labels":
        return torch.randint(shape[-1], shape[:1], device=device)
    if kind == "mask":
        return torch.ones(shape[-2:], dtype=torch.bool, device=device).tril()
    sizes = {"row": shape[-1:], "one": (1,), "tokens": shape[:2], "matrix": shape[:0:-1]}.get(kind, shape)
    spread = shape[1] ** -0.5 if kind == "matrix" else SPREADS.get(kind, 1)
    return torch.randn(sizes, dtype=dtype, device=device).mul_(spread)


def liger(name: str, *more: object, **options: object) -> Callable:
    return lambda functional, *args: getattr(functional, f"liger_{name}")(*args, *more, **options)


def sorted_sparsemax(x: torch.Tensor) -> torch.Tensor:
    sums = x.sort(-1, descending=True).values.cumsum(-1)
    return (x - ((sums - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)).amax(-1, True)).clamp(min=0)


def sorted_top_k_and_p(x: torch.Tensor) -> torch.Tensor:
    """As Transformers' warpers do it."""
    x = x.masked_fill(x < x.topk(min(50, x.shape[-1])).values[..., -1:], -torch.inf)
    ordered, places = x.sort()
    return x.masked_fill(
        x.new_empty(x.shape, dtype=torch.bool).scatter(-1, places, ordered.softmax(-1).cumsum(-1) <= 0.1), -torch.inf
    ).softmax(-1)


def three_products(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> None:
    """Those of the last layer and its backward pass, by 2,048 tokens."""
    for part in x.split(2048):
        logits = F.linear(part, weight)
        logits @ weight, logits.T @ part


def elementwise_cases() -> Iterator[Case]:
    case, big, gelu_tanh = partial(Case, "elementwise"), (8192, 14336), partial(F.gelu, approximate="tanh")
    for ours, eager in ((nl.relu, F.relu), (nl.silu, F.silu), (nl.gelu, F.gelu), (nl.gelu_tanh, gelu_tanh)):
        yield case(ours.__name__, big, ours, eager, share_of_copy=(0.92, 0.92))
    for entry in (
        (nl.swiglu, lambda gate, up: F.silu(gate) * up, liger("swiglu")),
        (nl.geglu, lambda gate, up: F.gelu(gate) * up, None),
        (nl.geglu_tanh, lambda gate, up: gelu_tanh(gate) * up, liger("geglu")),
    ):
        yield case(entry[0].__name__, big, *entry, "x x", 3, share_of_copy=(0.92, 0.92))
        yield case(entry[0].__name__, big, *entry, "x x", 8, "with backward", speedups={"eager": 1.7})
    for name, formula, eager, operands in (
        ("gelu(x + b)", lambda x, b: nl.gelu(x + b), lambda x, b: F.gelu(x + b), "x row"),
        ("DyT", lambda x, a, w: w * np.tanh(a * x), lambda x, a, w: w * torch.tanh(a * x), "x one row"),
    ):
        yield case(name, big, nl.activation(formula), eager, None, operands)
        yield case(name, big, nl.activation(formula), eager, None, operands, 5, "with backward")


def softmax_cases() -> Iterator[Case]:
    softmax, log_softmax = partial(torch.softmax, dim=-1), partial(torch.log_softmax, dim=-1)
    case, both = partial(Case, "softmax", "softmax"), (nl.softmax, softmax, liger("softmax"))
    for length in (128, 1024, 4096, 16_384, 32_000):
        yield case((2**27 // length, length), *both, share_of_copy=(0.9, 0.9))
    for length in (21, 577):
        yield case((2**26 // length, length), *both)
    for shape, axis in (((4096, 16_384), 0), ((16, 21, 512, 512), 1)):
        ours, eager = partial(nl.softmax, axis=axis), partial(torch.softmax, dim=axis)
        yield Case("softmax", f"softmax along axis {axis}", shape, ours, eager)
    for rows in (1, 8):
        yield case((rows, 128_256), *both, passes=0, speedups={"eager": 2})
    yield Case(
        "softmax",
        "softmax, scale and mask",
        (128, 1024, 1024),
        lambda x, keep: nl.softmax(x, scale=0.125, where=keep),
        lambda x, keep: softmax(torch.where(keep, x * 0.125, -torch.inf)),
        operands="x mask",
        speedups={"eager": 2},
    )
    long, ahead = partial(Case, "long rows"), dict.fromkeys(PEERS, 1.2)
    short, odd, wide, widest = (4096, 32_000), (2048, 50_257), (1024, 151_936), (512, 262_144)
    for shape in (odd, (2048, 128_256), wide, widest):
        yield long("softmax", shape, *both, share_of_copy=(0.8, 0.95))
    for shape in (odd, wide):
        yield long("log_softmax", shape, nl.log_softmax, log_softmax, share_of_copy=(0.8, 0.95))
        yield long("log_softmax", shape, nl.log_softmax, log_softmax, None, "x", 5, "with backward", speedups=ahead)
    for shape in (short, odd, wide):
        yield long("softmax", shape, *both, "x", 5, "with backward", speedups=ahead)
        yield long("softmax", shape, *both[:2], None, "x", 3, "backward alone", False, speedups={"eager": 1.8})
    yield long("logsumexp", odd, nl.logsumexp, partial(torch.logsumexp, dim=-1), passes=1)


def family_cases() -> Iterator[Case]:
    sparse = partial(Case, "thresholds", compiles=False, dtypes=(F32,), speedups={"liger": 10})
    for length, kind in ((128, "x"), (1024, "x"), (8192, "x"), (8192, "flat"), (32_000, "x")):
        name, share = f"sparsemax{', flat' * (kind == 'flat')}", (0, 0.8 * (length <= 8192))
        shape = (2**25 // length, length)
        yield sparse(name, shape, nl.sparsemax, sorted_sparsemax, liger("sparsemax"), kind, share_of_copy=share)
    yield sparse("entmax", (4096, 8192), nl.entmax, None, share_of_copy=(0, 0.8))
    for search in (nl.sparsemax, nl.entmax, nl.hardmax):
        yield sparse(search.__name__, (512, 50_257), search, None, dtypes=(BF16, F32))
    yield sparse("top-p", (512, 50_257), partial(nl.truncated_softmax, top_p=0.9), None, None, "peaked", dtypes=(BF16,))
    for rows, kind in ((1, "peaked"), (64, "peaked"), (64, "flat")):
        ours, goal = partial(nl.truncated_softmax, top_k=50, top_p=0.9), {"eager": 5 if rows > 1 else 1}
        yield sparse(
            f"top-k and top-p, {kind}", (rows, 128_256), ours, sorted_top_k_and_p, None, kind, 0, speedups=goal
        )
    for length in (768, 4096, 8192, 16_384):
        norm = partial(Case, "norms", shape=(2**26 // length, length), passes=5, mode="with backward")
        yield norm(
            "rms_norm",
            ours=nl.rms_norm,
            eager=lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
            liger=liger("rms_norm", 1e-6, in_place=False),
            operands="x row",
        )
        yield norm(
            "layer_norm",
            ours=nl.layer_norm,
            eager=lambda x, w, b: F.layer_norm(x, w.shape, w, b),
            liger=liger("layer_norm", 1e-5),
            operands="x row row",
        )
    long_rows = nl.layer_norm, lambda x: F.layer_norm(x, x.shape[-1:])
    yield Case("norms", "layer_norm", (2048, 50_304), *long_rows)
    for shape in ((4096, 128_256), (8192, 50_257)):
        losses = nl.cross_entropy, lambda x, labels: F.cross_entropy(x.float(), labels), liger("cross_entropy")
        goal = {"compile": 1.3, "liger": 1.3}
        yield Case("loss", "cross_entropy", shape, *losses, "x labels", 3, "with backward", speedups=goal)
    last_layer = partial(
        Case,
        "loss",
        "last layer and loss",
        ours=linear_cross_entropy,
        eager=lambda x, weight, labels: F.cross_entropy(F.linear(x, weight).float(), labels),
        liger=liger("fused_linear_cross_entropy"),
        operands="tokens matrix labels",
        mode="with backward",
        dtypes=(BF16,),
        floor=three_products,
    )
    yield last_layer((16_384, 2048, 128_256), share_of_copy=(1 / 1.15, 0), share_of_memory=0.4, speedups={"compile": 0})
    yield last_layer((8192, 768, 50_257))


def eager_entropy(x: torch.Tensor) -> torch.Tensor:
    log_p = x.float().log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def eager_kl(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    log_p, log_q = p.float().log_softmax(-1), q.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def eager_js(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    log_p, log_q = p.float().log_softmax(-1), q.float().log_softmax(-1)
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(-1) / 2


def first_above(p: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    return (p.cumsum(-1) <= uniform[:, None]).sum(-1)


@nl.activation
def token_scores(z, labels):
    return -nl.cross_entropy(z, labels, reduction="none"), nl.entropy(z), z.argmax(-1)


@nl.activation
def add_and_norm(x, residual, weight):
    total = x + residual
    return total, nl.rms_norm(total, weight)


def objective_cases() -> Iterator[Case]:
    case, vocabulary = partial(Case, "objectives", mode="with backward"), (1024, 128_256)
    for shape in ((4096, 32_000), vocabulary):
        yield case("entropy", shape, nl.entropy, eager_entropy, passes=3)
        yield case("kl_divergence", shape, nl.kl_divergence, eager_kl, operands="frozen_x x", passes=5)
        yield case("js_divergence", shape, nl.js_divergence, eager_js, operands="frozen_x x", passes=5)
    yield case(
        "token scores",
        vocabulary,
        token_scores,
        lambda z, labels: (-F.cross_entropy(z.float(), labels, reduction="none"), eager_entropy(z), z.argmax(-1)),
        operands="x labels",
        passes=3,
    )
    yield case(
        "binary_cross_entropy",
        (8192, 8192),
        nl.binary_cross_entropy,
        lambda x, labels: F.binary_cross_entropy_with_logits(x.float(), labels.float()),
        operands="x frozen_flat",
        passes=5,
    )
    yield case(
        "residual add and rms_norm",
        (16_384, 4096),
        add_and_norm,
        lambda x, residual, w: (total := x + residual, F.rms_norm(total, w.shape, w, 1e-6)),
        operands="x x row",
        passes=4,
        mode="forward",
    )
    for name, limits, eager in (
        ("sample", {}, partial(torch.softmax, dim=-1)),
        ("sample, top-k and top-p", {"top_k": 50, "top_p": 0.9}, sorted_top_k_and_p),
    ):
        yield Case(
            "objectives",
            name,
            (64, 128_256),
            lambda x, uniform, limits=limits: nl.sample(x, uniform=uniform, **limits),
            lambda x, uniform, eager=eager: first_above(eager(x.float()), uniform),
            operands="peaked uniform",
            passes=0,
            compiles=False,
        )
    yield case(
        "mean KL from two last layers",
        (8192, 2048, 128_256),
        lambda t, t_weight, x, weight: nl.kl_divergence(Logits(t, t_weight), Logits(x, weight), reduction="mean"),
        lambda t, t_weight, x, weight: eager_kl(F.linear(t, t_weight), F.linear(x, weight)).mean(),
        operands="frozen_tokens frozen_matrix tokens matrix",
        passes=0,
        dtypes=(BF16,),
    )


def other_cases() -> Iterator[Case]:
    for shape in ((8192, 4096, 14336), (16384, 2048, 8192), (16384, 1024, 3072), (32768, 576, 1536), (8, 2048, 8192)):
        yield Case(
            "gated product",
            "gated product",
            shape,
            partial(hidden_values, nl.swiglu),
            lambda x, w_gate, w_up: F.silu(F.linear(x, w_gate)) * F.linear(x, w_up),
            operands="tokens matrix matrix",
            passes=0,
            dtypes=(BF16,),
            speedups={"eager": 1.15},
        )
    for name, formula, operands, passes, mode, shape in (
        ("gelu(x + b) + r", lambda f, x, b, r: f.gelu(x + b) + r, "x row x", 3, "forward", (16_384, 4096)),
        ("silu(group_norm(x))", lambda f, x: f.silu(F.group_norm(x, 8)), "x", 2, "forward", (32, 256, 64, 64)),
        (
            "log_softmax(x).gather(i)",
            lambda f, x, labels: f.log_softmax(x.float(), dim=-1).gather(-1, labels[:, None]),
            "x labels",
            3,
            "with backward",
            (2048, 50_257),
        ),
    ):
        ours, eager = partial(formula, nl), partial(formula, F)
        yield Case("in torch.compile", name, shape, ours, eager, None, operands, passes, mode, dtypes=(BF16,))
    host = partial(Case, "host", passes=0, dtypes=(BF16,), speedups={"eager": 1 / 1.3})
    yield host("gelu", (4, 4096), nl.gelu, F.gelu, mode="host time")
    yield host("gelu", (4, 4096), nl.gelu, F.gelu, mode="host time with backward")
    yield host("gelu, new shapes", (4, 4096), nl.gelu, F.gelu, mode="host time", compiles=False)
    yield host(
        "rms_norm",
        (4, 4096),
        nl.rms_norm,
        lambda x, w: F.rms_norm(x, (x.shape[-1],), w, 1e-6),
        None,
        "x row",
        mode="host time",
    )


def cases() -> Iterator[tuple[Case, torch.dtype]]:
    for case in itertools.chain(elementwise_cases(), softmax_cases(), family_cases(), objective_cases(), other_cases()):
        yield from ((case, dtype) for dtype in case.dtypes)


def contenders(case: Case, *, smoke: bool) -> dict[str, Callable]:
    compile = partial(torch.compile, dynamic=False, backend="eager" if smoke else "inductor")
    functions = {"nonlin": compile(case.ours) if case.group == "in torch.compile" else case.ours}
    if case.eager:
        functions["eager"] = case.eager
    if case.compiles and not (smoke and case.group != "in torch.compile"):
        functions["compile"] = compile(case.eager)
    if case.group == "gated product":
        functions["apart"] = lambda x, *weights: nl.swiglu(*(F.linear(x, weight) for weight in weights))
    if case.liger and not smoke:
        functions["liger"] = partial(case.liger, importlib.import_module("liger_kernel.transformers.functional"))
    return functions


def require_gradients(case: Case, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the operands that the backward pass differentiates by."""
    kinds = zip(case.operands.split(), operands, strict=True)
    return [x.requires_grad_() for kind, x in kinds if x.is_floating_point() and not kind.startswith(FROZEN)]


def calls_of(case: Case, functions: dict[str, Callable], dtype: torch.dtype, *, smoke: bool) -> dict[str, Callable]:
    shape, device = (tuple(min(size, 24) for size in case.shape), "cpu") if smoke else (case.shape, "cuda")
    operands = [operand(kind, shape, dtype, device) for kind in case.operands.split()]

    def copies() -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Liger-Kernel overwrites some operands, and its loss does so in the forward pass."""
        own = [x.clone() for x in operands]
        return own, require_gradients(case, own)

    def call_of(function: Callable) -> Callable:
        if "new shapes" in case.name:  # more of them than any cache holds
            whole = operands[0].repeat(2 if smoke else 512, 1)[:, :64].contiguous()
            views = itertools.cycle([whole[:rows] for rows in range(2, len(whole))])
            return lambda: function(next(views))
        if "backward" not in case.mode:
            return partial(function, *operands)
        own, leaves = copies()
        y = differentiable(function(*own))
        dy = [operands[0].flip(0).to(each.dtype) if each.shape == shape else torch.ones_like(each) for each in y]
        if case.mode == "backward alone":
            return lambda: torch.autograd.grad(y, leaves, dy, retain_graph=True)
        own, leaves = copies()
        return lambda: torch.autograd.grad(differentiable(function(*own)), leaves, dy)

    calls = {name: call_of(function) for name, function in functions.items()}
    check_agreement(calls, dtype)
    if case.floor:
        calls["copy"] = partial(case.floor, *operands)
    elif case.passes:
        calls["copy"] = partial(torch.empty_like(operands[0]).copy_, operands[0])
    return calls


def as_tuple(y: torch.Tensor | tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return y if isinstance(y, tuple) else (y,)


def differentiable(y: torch.Tensor | tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    return [each for each in as_tuple(y) if each.requires_grad]


def check_agreement(calls: dict[str, Callable], dtype: torch.dtype) -> None:
    """By the norm of the difference, since eager PyTorch rounds after every step."""
    results = {name: as_tuple(call()) for name, call in calls.items()}
    for name, outputs in results.items():
        for got, want in zip(outputs, results["nonlin"], strict=True):
            if not want.is_floating_point():  # a draw may fall on the other side of a boundary
                assert (got == want).float().mean() >= 0.75, f"{name} picks other entries"
                continue
            error = (got - want).norm(dtype=F32) / want.norm(dtype=F32)
            assert error < (0.05 if dtype == BF16 else 0.005) or want.numel() == 1, f"{name} is off by {error}"


def host_seconds(call: Callable, count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def device_seconds(call: Callable, count: int) -> float:
    """The device is held back at first, so that it never waits for the host."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(CYCLES_A_CALL * count)
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / count


def peak_bytes(call: Callable) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def measure(case: Case, dtype: torch.dtype, functions: dict[str, Callable]) -> dict:
    """Each time is the median of alternating rounds."""
    calls = calls_of(case, functions, dtype, smoke=False)
    peaks = {name: peak_bytes(call) for name, call in calls.items()}
    if case.group == "host":
        clock, rounds, counts = host_seconds, 5 * ROUNDS, dict.fromkeys(calls, 200)
    else:
        clock, rounds = device_seconds, ROUNDS
        counts = {name: min(max(round(BURST / clock(call, 1)), 2), 8) for name, call in calls.items()}
    samples = [{name: clock(call, counts[name]) for name, call in calls.items()} for _ in range(rounds)]
    return record(case, dtype, {name: statistics.median(each[name] for each in samples) for name in calls}, peaks)


def record(case: Case, dtype: torch.dtype, seconds: dict[str, float], peaks: dict[str, int]) -> dict:
    ours = seconds["nonlin"]
    share = case.passes / 2 * seconds["copy"] / ours if case.passes else None
    speedups = {peer: seconds[peer] / ours for peer in PEERS if peer in seconds}
    is_met = (share or 0) >= case.share_of_copy[dtype == F32] and all(
        speedup >= case.speedups.get(peer, 1) * TIE for peer, speedup in speedups.items()
    )
    is_met &= peaks["nonlin"] <= case.share_of_memory * peaks.get("compile", math.inf)
    facts = {"group": case.group, "work": case.title, "shape": case.shape, "dtype": str(dtype).removeprefix("torch.")}
    return facts | {"seconds": seconds, "peak_bytes": peaks, "of_copy": share, "speedups": speedups, "met": is_met}


def table_row(found: dict) -> str:
    cells = [found["work"], " × ".join(map(str, found["shape"])), found["dtype"]]
    cells += [f"{found['seconds']['nonlin'] * 1e6:.1f}", f"{found['of_copy']:.0%}" if found["of_copy"] else ""]
    cells += [f"{found['speedups'][peer]:.2f}×" if peer in found["speedups"] else "" for peer in PEERS]
    cells.append(f"{found['peak_bytes']['nonlin'] / 2**20:.0f}")
    return f"| {' | '.join(cells)} | {'met' if found['met'] else 'missed'} |"


def machine() -> str:
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton", "liger-kernel")]
    return ", ".join([torch.cuda.get_device_name(), *versions])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="run the cases whose groups or names hold this text")
    parser.add_argument("--json", type=Path, help="save the figures")
    parser.add_argument("--smoke", action="store_true")
    options, records = parser.parse_args(), []
    if not options.smoke:
        if not torch.cuda.is_available():
            parser.error("no CUDA GPU was found; --smoke checks the script without one")
        heads = ["work", "shape", "dtype", "µs", "of copy", *PEERS, "peak MiB", "target"]
        print(f"{machine()}\n\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for case, dtype in {each[0].title: each for each in cases()}.values() if options.smoke else cases():
        if options.only not in f"{case.group}, {case.title}":
            continue
        torch.compiler.reset()
        functions = contenders(case, smoke=options.smoke)
        if options.smoke:
            for call in calls_of(case, functions, dtype, smoke=True).values():
                call()
            print(f"{case.title}, {dtype}: the contenders agree")
            continue
        records.append(measure(case, dtype, functions))
        print(table_row(records[-1]), flush=True)
        if options.json:
            options.json.write_text(json.dumps({"machine": machine(), "records": records}))


if __name__ == "__main__":
    main()
