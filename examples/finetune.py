"""Fine-tune a language model for a few steps, as it is and with nonlin.torch.patch.

    python examples/finetune.py [--model NAME] [--steps 5] [--tokens 512]

It needs torch and transformers. Each run has a process of its own, so that their peaks of memory can be compared.
"""

import argparse
import inspect
import multiprocessing
import resource
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nonlin as nl
import nonlin.torch


def peak_bytes(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def finetune(options, patched):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device).train()
    if patched:
        print(nonlin.torch.patch(model))

    # The model learns this library's documentation.
    text = "\n\n".join(f"{name}: {inspect.getdoc(nl.get(name))}" for name in nl.names())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids
    batch = tokens[:, : options.tokens].to(options.device)

    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    losses, seconds = [], []
    for _ in range(options.steps):
        start = time.perf_counter()
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    print(
        f"{'patched' if patched else 'unpatched':9}  loss {' '.join(f'{loss:.4f}' for loss in losses)}"
        f"  step {statistics.median(seconds[1:] or seconds):.2f} s"
        f"  peak memory {peak_bytes(options.device) / 2**20:,.0f} MiB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cpu", "cuda"))
    options = parser.parse_args()
    if min(options.steps, options.tokens - 1) < 1:
        parser.error("it needs at least one step and two tokens")
    for patched in (False, True):
        process = multiprocessing.get_context("spawn").Process(target=finetune, args=(options, patched))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)
