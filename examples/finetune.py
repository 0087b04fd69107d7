"""Fine-tune a language model for a few steps, as it is and with nonlin.torch.patch.

    python examples/finetune.py [--model NAME] [--device cuda] [--steps 5] [--tokens 512] [--recompute]

It needs torch and transformers. Two copies of the model take turns, so that a busy machine slows both alike.
"""

import argparse
import inspect
import itertools
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nonlin as nl
import nonlin.torch
from nonlin.bench.memory import peak_bytes


class Run:
    def __init__(self, name, batches):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(batches.device).train()
        self.optimiser = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.batches, self.losses, self.seconds = itertools.cycle(batches), [], []

    def step(self):
        torch.manual_seed(len(self.losses))  # the same dropout in both runs
        batch, start = next(self.batches), time.perf_counter()
        loss = self.model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--fuse-loss", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--recompute", action="store_true")
    options = parser.parse_args()
    if options.steps < 3 or options.tokens < 2:
        parser.error("it needs 2 tokens and 3 steps: one step warms up, and one measures memory")

    # The model learns this library's documentation.
    text = "\n\n".join(f"{name}: {inspect.getdoc(nl.get(name))}" for name in nl.names())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    length = min(options.tokens, len(tokens))
    batches = tokens.unfold(0, length, length)[:, None].to(options.device)

    plain, patched = Run(options.model, batches), Run(options.model, batches)
    print(nonlin.torch.patch(patched.model, fuse_loss=options.fuse_loss, recompute=options.recompute))
    for step in range(1, options.steps):
        plain.step()
        patched.step()
        print(f"step {step}: loss {plain.losses[-1]:.4f} unpatched, {patched.losses[-1]:.4f} patched", flush=True)
    for label, run in {"unpatched": plain, "patched": patched}.items():
        seconds, peak = statistics.median(run.seconds[1:]), peak_bytes(run.step)
        print(f"{label:9}  step {seconds:.2f} s  peak memory of a step {peak / 2**20:,.0f} MiB")
    gap = max(abs(ours - theirs) for ours, theirs in zip(patched.losses, plain.losses, strict=True))
    print(f"over {options.steps} steps the losses differ by at most {gap:.1e}")


if __name__ == "__main__":
    main()
