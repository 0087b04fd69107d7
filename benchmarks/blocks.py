"""Ten blocks from real models under torch.compile, with nonlin's functions and with PyTorch's own.

python benchmarks/blocks.py [--device cuda] [--dtype bfloat16] [--blocks lstm_cell gated_layer]
python benchmarks/blocks.py --compile-time
"""

import argparse
import math
import time
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch._inductor.utils import fresh_cache

import nonlin as nl
from nonlin.bench.timing import geometric_mean, race
from nonlin.torch import patch

PYTORCH = SimpleNamespace(
    **{name: getattr(F, name) for name in ("gelu", "silu", "relu", "softplus", "softmax", "log_softmax")},
    sigmoid=torch.sigmoid,
    tanh=torch.tanh,
    cross_entropy=F.cross_entropy,
    swiglu=lambda gate, up: F.silu(gate) * up,
    softcap=lambda x, cap: cap * torch.tanh(x / cap),
    rms_norm=lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
)
BLOCKS = {}


def block(inputs):
    """`inputs(n)` gives shapes, or tensors that are not learned. The batch is n times that for a CPU."""
    return lambda function: BLOCKS.setdefault(function.__name__, (function, inputs))


@block(lambda n: [(1024 * n, 3072), (3072,), (1024 * n, 3072)])
def bias_gelu_residual(f, x, bias, residual):
    return f.gelu(x + bias) + residual


@block(lambda n: [(2 * n, 320, 64, 64), (320,), (320,)])
def group_norm_silu(f, x, weight, bias):
    return f.silu(F.group_norm(x, 32, weight, bias))


@block(lambda n: [(128 * n, 32000), torch.randint(32000, (128 * n, 1))])
def log_softmax_gather(f, logits, tokens):
    return f.log_softmax(logits.float(), dim=-1).gather(-1, tokens)


@block(lambda n: [(n, 12, 512, 512), torch.ones(512, 512, dtype=torch.bool).triu(1)])
def masked_softmax(f, scores, is_future):
    return f.softmax((scores * 0.125).masked_fill(is_future, -math.inf), dim=-1)


@block(lambda n: [(1024 * n, 256), (1024, 256), (1024, 256), (256, 1024)])
def gated_layer(f, x, w_gate, w_up, w_down):
    return F.linear(f.swiglu(F.linear(x, w_gate), F.linear(x, w_up)), w_down)


@block(lambda n: [(4 * n, 256, 56, 56), (256,), (256,), (4 * n, 256, 56, 56)])
def batch_norm_residual_relu(f, x, weight, bias, residual):
    return f.relu(F.batch_norm(x, None, None, weight, bias, training=True) + residual)


@block(lambda n: [(1024 * n, 2048), (1024 * n, 2048), (2048,)])
def residual_rms_norm(f, x, residual, weight):
    return f.rms_norm(stream := x + residual, weight), stream


@block(lambda n: [(128 * n, 32000), torch.randint(32000, (128 * n,))])
def soft_capped_loss(f, logits, labels):
    return f.cross_entropy(f.softcap(logits, 30.0).float(), labels)


@block(lambda n: [(512 * n, 4096), (512 * n, 1024)])
def lstm_cell(f, gates, cell):
    admit, forget, candidate, show = gates.chunk(4, -1)
    cell = f.sigmoid(forget) * cell + f.sigmoid(admit) * f.tanh(candidate)
    return f.sigmoid(show) * f.tanh(cell), cell


@block(lambda n: [(1024 * n, 1536), (1536,), (1024 * n, 1536), (1024 * n, 1536)])
def mamba_gates(f, step, bias, y, z):
    return f.softplus(step + bias), y * f.silu(z)


def inputs_of(name, device, dtype, *, backward):
    return [
        x.to(device) if torch.is_tensor(x) else torch.randn(x, device=device, dtype=dtype, requires_grad=backward)
        for x in BLOCKS[name][1](1 if device == "cpu" else 32)
    ]


def step(name, functions, inputs):
    """Compiles the block, and gives a call that runs it: with its backward pass, if the inputs need gradients."""
    compiled = partial(torch.compile(partial(BLOCKS[name][0], functions), fullgraph=True, dynamic=False), *inputs)
    if not (leaves := [x for x in inputs if x.requires_grad]):
        return compiled
    outputs = compiled()
    cotangents = [torch.randn_like(y) for y in (outputs if isinstance(outputs, tuple) else [outputs])]
    return lambda: torch.autograd.grad(compiled(), leaves, cotangents)


def finished(call, count=8):
    """On a GPU, some calls in a row and then the wait for them."""
    for _ in range(count):
        call()
    torch.cuda.synchronize()


def compile_time(device):
    """Of a training step of a two-layer Llama, from an empty cache. The first round also starts the compiler."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=4096,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    tokens = torch.randint(4096, (4, 128), device=device)
    for label, options in (
        ("warm-up", None),
        ("patched", {}),
        ("unpatched", None),
        ("fused loss", {"fuse_loss": True}),
    ):
        torch.compiler.reset()
        model = LlamaForCausalLM(config).to(device)
        if options is not None:
            patch(model, **options)
        with fresh_cache():
            start = time.perf_counter()
            torch.compile(model)(tokens, labels=tokens).loss.backward()
            print(f"{label:12}{time.perf_counter() - start:6.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--compile-time", action="store_true", help="time the compilation of a patched model")
    options = parser.parse_args()
    if options.compile_time:
        compile_time(options.device)
        return
    print(f"torch {torch.__version__}, {options.device}, {options.dtype}: PyTorch's time over ours, and ours in µs")
    print(f"{'':26}{'forward':>16}{'with backward':>16}")
    ratios = {False: [], True: []}
    for name in options.blocks:
        print(f"{name:26}", end="")
        for backward, scores in ratios.items():
            torch.compiler.reset()
            inputs = inputs_of(name, options.device, getattr(torch, options.dtype), backward=backward)
            calls = {"nonlin": step(name, nl, inputs), "torch": step(name, PYTORCH, inputs)}
            count = 1 if options.device == "cpu" else 8
            calls = {who: partial(finished, call, count) if count > 1 else call for who, call in calls.items()}
            times = race(calls, rounds=11, seconds=0.02)
            scores.append(times["torch"] / times["nonlin"])
            print(f"{scores[-1]:8.2f}{times['nonlin'] / count * 1e6:8.0f}", end="", flush=True)
        print()
    print(f"{'geometric mean':26}" + "".join(f"{geometric_mean(scores):8.2f}{'':8}" for scores in ratios.values()))


if __name__ == "__main__":
    main()
