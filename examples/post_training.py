"""A few steps each of DPO, a GRPO-style update and distillation, with nonlin.torch.Logits and in plain PyTorch.

    python examples/post_training.py [--model NAME] [--device cuda] [--steps 3] [--sequences 8] [--tokens 64]

It needs torch and transformers. As with LoRA, only a small part of the model is trained: its last two layers.
"""

import argparse
import copy
import inspect
import time

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import nonlin as nl
from nonlin.bench.memory import peak_bytes
from nonlin.torch import Logits

PROMPT = "An activation function is"


def hidden_states(model, tokens, length):
    """Those from which the last `length` tokens are predicted."""
    return model.get_decoder()(tokens[:, :-1], use_cache=False).last_hidden_state[:, -length:]


@nl.activation
def log_probability_and_entropy(z, labels):
    return -nl.cross_entropy(z, labels, reduction="none"), nl.entropy(z)


class WithLogits:
    """What the objectives need of a last layer. `Logits` stands for its output, which is never held whole."""

    name = "Logits"

    def scores(self, hidden, weight, labels):
        return log_probability_and_entropy(Logits(hidden, weight), labels)

    def divergence(self, teacher_hidden, hidden, weight):
        return nl.kl_divergence(Logits(teacher_hidden, weight), Logits(hidden, weight), reduction="mean")


class InPlainPyTorch:
    name = "PyTorch"

    def scores(self, hidden, weight, labels):
        log_p = F.linear(hidden, weight).log_softmax(-1)
        return log_p.gather(-1, labels[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)

    def divergence(self, teacher_hidden, hidden, weight):
        log_p, log_q = (F.linear(x, weight).log_softmax(-1) for x in (teacher_hidden, hidden))
        return (log_p.exp() * (log_p - log_q)).sum(-1).mean()


class Objective:
    """A loss on one batch, whose last `length` tokens are scored. The reference model sees that batch once."""

    def __init__(self, reference, tokens, length):
        self.tokens, self.labels, self.length = tokens, tokens[:, -length:], length
        self.weight = reference.get_output_embeddings().weight  # which is frozen, and so the same in every copy
        self.reference_hidden = hidden_states(reference, tokens, length)
        self.reference_log_p, _ = InPlainPyTorch().scores(self.reference_hidden, self.weight, self.labels)

    def prepare(self, model):
        """Change a fresh copy of the reference model before it is trained."""

    def __call__(self, model, head):
        return self.loss(hidden_states(model, self.tokens, self.length), head)


class DPO(Objective):
    """The first half of the batch is preferred to the second."""

    def loss(self, hidden, head):
        log_p, _ = head.scores(hidden, self.weight, self.labels)
        chosen, rejected = (log_p - self.reference_log_p).sum(-1).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


class GRPO(Objective):
    """The batch is a group of completions that the reference drew. Those that repeat fewer tokens are rewarded."""

    def loss(self, hidden, head):
        rewards = hidden.new_tensor([len(row.unique()) for row in self.labels])
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
        log_p, entropy = head.scores(hidden, self.weight, self.labels)
        ratios = (log_p - self.reference_log_p).exp()
        gains = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        return -(gains + 0.01 * entropy).mean()


class Distillation(Objective):
    """The student lacks a layer of the teacher."""

    def prepare(self, model):
        del model.get_decoder().layers[-2]

    def loss(self, hidden, head):
        return head.divergence(self.reference_hidden, hidden, self.weight)


def train(reference, objective, head, steps):
    """Return the loss at each step, the seconds of the last step but one, and the peak memory of the last."""
    model = copy.deepcopy(reference)
    objective.prepare(model)
    optimiser = torch.optim.SGD(model.get_decoder().layers[-2:].requires_grad_().parameters(), lr=1e-3)
    losses = []

    def step():
        loss = objective(model, head)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())

    for _ in range(steps - 1):
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
    if model.device.type == "cpu":
        return losses, seconds, peak_bytes(step)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return losses, seconds, torch.cuda.max_memory_allocated() - before


def objectives(reference, tokenizer, sequences, length):
    # The model is to prefer this library's documentation to the same tokens in reverse.
    text = "\n\n".join(f"{name}: {inspect.getdoc(nl.get(name))}" for name in nl.names())
    prompt, manual = (tokenizer(x, return_tensors="pt").input_ids[0].to(reference.device) for x in (PROMPT, text))
    passages = manual.unfold(0, length + 1, length + 1)[: sequences // 2]
    yield DPO(reference, torch.cat([passages, passages.flip(1)]), length)
    prompts = prompt.expand(sequences, -1)
    settings = {"do_sample": True, "min_new_tokens": length, "max_new_tokens": length, "pad_token_id": 0}
    drawn = reference.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)
    yield GRPO(reference, drawn, length)
    yield Distillation(reference, drawn, length)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64, help="that are scored in each sequence")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.steps < 2 or options.sequences < 2 or options.tokens < 1:
        parser.error("it needs 2 steps, 2 sequences and 1 token")

    torch.manual_seed(0)
    reference = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    reference.to(options.device).requires_grad_(False)
    tokenizer, gaps = AutoTokenizer.from_pretrained(options.model), []
    for objective in objectives(reference, tokenizer, options.sequences, options.tokens):
        print(type(objective).__name__)
        histories = []
        for head in (InPlainPyTorch(), WithLogits()):
            losses, seconds, peak = train(reference, objective, head, options.steps)
            histories.append(losses)
            listed = " ".join(f"{loss:.5f}" for loss in losses)
            print(f"  {head.name:8} losses {listed}  step {seconds:.2f} s  peak {peak / 2**20:,.0f} MiB", flush=True)
        gaps += [abs(theirs - ours) for theirs, ours in zip(*histories, strict=True)]
    print(f"the losses differ by at most {max(gaps):.1e}")


if __name__ == "__main__":
    main()
