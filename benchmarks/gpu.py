"""Time the CUDA kernels beside a device-to-device copy, eager PyTorch, torch.compile and Liger-Kernel.

    pip install liger-kernel
    python benchmarks/gpu.py [--only TEXT]

`--smoke` runs every case once on small CPU tensors, without Liger-Kernel, and checks that the contenders agree. It
shows that this script works; it prints no figures.
"""

import argparse
import importlib.metadata
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F

import nonlin as nl
from nonlin.bench.timing import race

PEERS = ("eager", "compile", "liger")
ROUNDS, CALLS = 7, 20
HEAD_START = 40_000_000  # GPU cycles, in which the host queues all of a burst


@dataclass
class Case:
    name: str
    shape: tuple[int, ...]
    ours: Callable
    eager: Callable
    liger: str | None = None  # its name in liger_kernel.transformers.functional
    inputs: int = 1
    backward: bool = False
    masked: bool = False
    host: bool = False  # time the caller, not the device
    share_of_copy: float = 0  # the targets: a share of the copy's bandwidth, and a speed-up over each peer
    speedups: dict[str, float] = field(default_factory=dict)

    @property
    def passes(self) -> int:
        """Over memory, for a fused kernel. A backward pass reads dy and the inputs, and writes their gradients."""
        return self.inputs + 1 + (2 * self.inputs + 1 if self.backward else 0)


def cases() -> Iterator[Case]:
    big, level = (8192, 14336), dict.fromkeys(PEERS, 1.0)
    gelu_tanh, softmax = partial(F.gelu, approximate="tanh"), partial(torch.softmax, dim=-1)
    for ours, eager in ((nl.relu, F.relu), (nl.silu, F.silu), (nl.gelu, F.gelu), (nl.gelu_tanh, gelu_tanh)):
        yield Case(ours.__name__, big, ours, eager, share_of_copy=0.92, speedups=level)
    gated = (
        (nl.swiglu, lambda gate, up: F.silu(gate) * up, "liger_swiglu"),
        (nl.geglu, lambda gate, up: F.gelu(gate) * up, None),
        (nl.geglu_tanh, lambda gate, up: gelu_tanh(gate) * up, "liger_geglu"),
    )
    for entry in gated:
        name = entry[0].__name__
        yield Case(name, big, *entry, inputs=2, share_of_copy=0.92, speedups=level)
        yield Case(f"{name} and backward", big, *entry, inputs=2, backward=True, speedups={"eager": 1.7})
    softmaxes = nl.softmax, softmax, "liger_softmax"
    for length in (128, 1024, 4096, 16_384, 32_000):
        yield Case("softmax", (2**27 // length, length), *softmaxes, share_of_copy=0.9, speedups=level)
    for length in (50_257, 128_256, 262_144):
        yield Case("softmax, long rows", (2048, length), *softmaxes, speedups=level)
    for rows in (1, 8):
        yield Case("softmax, few rows", (rows, 128_256), *softmaxes, speedups={"eager": 2})
    yield Case(
        "softmax, scale and mask",
        (128, 1024, 1024),
        lambda x, keep: nl.softmax(x, scale=0.125, where=keep),
        lambda x, keep: softmax(torch.where(keep, x * 0.125, -torch.inf)),
        masked=True,
        speedups={"eager": 2},
    )
    yield Case("swiglu, host time", (1, 14336), *gated[0], inputs=2, host=True, speedups={"compile": 2, "liger": 2})


def contenders(case: Case, dtype: torch.dtype, *, smoke: bool) -> dict[str, Callable]:
    shape, device = ([min(size, 24) for size in case.shape], "cpu") if smoke else (case.shape, "cuda")
    inputs = [torch.randn(shape, dtype=dtype, device=device) for _ in range(case.inputs)]
    mask = [torch.ones(shape[-2:], dtype=torch.bool, device=device).tril()] if case.masked else []
    dy = torch.randn_like(inputs[0])
    torch.compiler.reset()
    compiled = torch.compile(case.eager, dynamic=False, backend="eager" if smoke else "inductor")
    functions = {"nonlin": case.ours, "eager": case.eager, "compile": compiled}
    if case.liger and not smoke:
        from liger_kernel.transformers import functional

        functions["liger"] = getattr(functional, case.liger)

    def call_of(function: Callable) -> Callable:
        if not case.backward:
            return partial(function, *inputs, *mask)
        own = [x.clone().requires_grad_() for x in inputs]  # Liger-Kernel's backward pass overwrites its inputs
        return lambda: torch.autograd.grad(function(*own), own, dy)

    calls = {name: call_of(function) for name, function in functions.items()}
    for name, call in calls.items():
        if name != "eager":
            tolerance = 0.05 if dtype == torch.bfloat16 else 1e-4  # eager rounds after every step
            torch.testing.assert_close(call(), calls["eager"](), rtol=tolerance, atol=tolerance)
    return calls | {"copy": partial(torch.empty_like(dy).copy_, dy)}


def device_seconds(calls: dict[str, Callable]) -> dict[str, float]:
    """The median over alternating rounds. The device is held back at first, so that it never waits for the host."""
    samples = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(HEAD_START)
            start.record()
            for _ in range(CALLS):
                call()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / 1000 / CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def report(case: Case, dtype: torch.dtype, seconds: dict[str, float]) -> str:
    ours = seconds["nonlin"]
    share = case.passes / 2 * seconds["copy"] / ours
    speedups = {peer: seconds[peer] / ours for peer in PEERS if peer in seconds}
    met = share >= case.share_of_copy and all(speedups[peer] >= case.speedups.get(peer, 0) for peer in speedups)
    terabytes = case.passes * torch.Size(case.shape).numel() * dtype.itemsize / ours / 1e12
    cells = [case.name, " × ".join(map(str, case.shape)), str(dtype).removeprefix("torch."), f"{ours * 1e6:.1f}"]
    cells += ["", ""] if case.host else [f"{terabytes:.2f}", f"{share:.0%}"]
    cells += [f"{speedups[peer]:.2f}×" if peer in speedups else "" for peer in PEERS]
    return f"| {' | '.join(cells)} | {'met' if met else 'missed'} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args()
    if not options.smoke:
        if not torch.cuda.is_available():
            parser.error("no CUDA GPU was found; --smoke checks the script without one")
        versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton", "liger-kernel")]
        print(f"{torch.cuda.get_device_name()}, {', '.join(versions)}\n")
        print(f"| work | shape | dtype | µs | TB/s | of copy | {' | '.join(PEERS)} | target |\n{'|---' * 10}|")
    for case in cases():
        for dtype in (torch.bfloat16, torch.float32) if options.only in case.name else ():
            calls = contenders(case, dtype, smoke=options.smoke)
            if options.smoke:
                print(f"{case.name}, {dtype}: the contenders agree")
            else:
                print(report(case, dtype, race(calls) if case.host else device_seconds(calls)), flush=True)


if __name__ == "__main__":
    main()
