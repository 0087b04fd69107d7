"""Fine-tune a language model for a few steps, as it is and with nonlin.torch.patch.

    python examples/finetune.py [--model NAME] [--steps 5] [--tokens 512]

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


class Run:
    def __init__(self, name, batch):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(batch.device).train()
        self.optimiser = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.batch, self.losses, self.seconds = batch, [], []

    def step(self):
        torch.manual_seed(len(self.losses))  # the same dropout in both runs
        start = time.perf_counter()
        loss = self.model(input_ids=self.batch, labels=self.batch, use_cache=False).loss
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)

    def peak_bytes(self):
        """Take one more step, and give the most that its tensors occupy, beyond weights and optimiser state."""
        with torch.profiler.profile(profile_memory=True) as profile:
            self.step()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.steps < 3 or options.tokens < 2:
        parser.error("it needs 2 tokens and 3 steps: one step warms up, and one measures memory")

    # The model learns this library's documentation.
    text = "\n\n".join(f"{name}: {inspect.getdoc(nl.get(name))}" for name in nl.names())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids
    batch = tokens[:, : options.tokens].to(options.device)

    runs = {label: Run(options.model, batch) for label in ("unpatched", "patched")}
    print(nonlin.torch.patch(runs["patched"].model))
    for _ in range(options.steps - 1):
        for run in runs.values():
            run.step()
    for label, run in runs.items():
        seconds, peak = statistics.median(run.seconds[1:]), run.peak_bytes()
        losses = " ".join(f"{loss:.4f}" for loss in run.losses)
        print(f"{label:9}  loss {losses}  step {seconds:.2f} s  peak memory of a step {peak / 2**20:,.0f} MiB")


if __name__ == "__main__":
    main()
