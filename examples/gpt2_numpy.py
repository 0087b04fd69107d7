"""Generate text with DistilGPT-2 in NumPy, once with nonlin's functions and once with plain NumPy formulas.

Needs the `gpt2` extra. The first run downloads about 350 MB from the Hugging Face hub.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import nonlin as nl
from nonlin.bench import textbook

MODEL = "distilbert/distilgpt2"
SHORT_PROMPT = "The simplest way to make a neural network faster is"
STORY = (
    "On day {} of the voyage the keeper climbed the tower, wiped the salt from the glass, and wrote down the wind. "
    "A ship passed in the evening, and nobody aboard looked up. "
)


@dataclass
class Activations:
    """All of GPT-2 that is not a matrix product or a sum, with a clock."""

    gelu: Callable
    softmax: Callable
    layer_norm: Callable
    truncated_softmax: Callable
    seconds: float = 0

    def timed(self, function: Callable, *args: object, **options: object) -> np.ndarray:
        start = time.perf_counter()
        result = function(*args, **options)
        self.seconds += time.perf_counter() - start
        return result


def plain_softmax(x: np.ndarray, *, scale: float, where: np.ndarray | None) -> np.ndarray:
    return textbook.softmax(x * scale if where is None else np.where(where, x * scale, -np.inf))


def plain_layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, *, eps: float) -> np.ndarray:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps) * weight + bias


def plain_truncated_softmax(x: np.ndarray, *, top_k: int, top_p: float, scale: float) -> np.ndarray:
    best = np.sort(np.partition(x, -top_k)[-top_k:])[::-1]
    shares = textbook.softmax(best * scale)
    return plain_softmax(x, scale=scale, where=x >= best[shares.cumsum() - shares < top_p][-1])


CONTENDERS = {
    "nonlin": (nl.gelu_tanh, nl.softmax, nl.layer_norm, nl.truncated_softmax),
    "NumPy": (textbook.gelu_tanh, plain_softmax, plain_layer_norm, plain_truncated_softmax),
}


class GPT2:
    def __init__(self) -> None:
        self.config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
        self.weights = {name.removeprefix("transformer."): array for name, array in stored.items()}

    def linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, x: np.ndarray, name: str, use: Activations) -> np.ndarray:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return use.timed(use.layer_norm, x, weight, bias, eps=self.config["layer_norm_epsilon"])

    def logits(self, tokens: list[int], past: int, cache: np.ndarray, use: Activations) -> np.ndarray:
        """`cache` holds keys and values, and is filled up to position `past`."""
        count, heads, end = len(tokens), self.config["n_head"], past + len(tokens)
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][past:end]
        visible = np.tri(count, end, past, dtype=bool) if count > 1 else None
        for layer, (keys, values) in enumerate(cache):
            projected = self.linear(self.norm(x, f"h.{layer}.ln_1", use), f"h.{layer}.attn.c_attn")
            query, keys[:, past:end], values[:, past:end] = projected.reshape(count, 3, heads, -1).transpose(1, 2, 0, 3)
            scores = query @ keys[:, :end].transpose(0, 2, 1)
            attention = use.timed(use.softmax, scores, scale=query.shape[-1] ** -0.5, where=visible)
            mixed = (attention @ values[:, :end]).transpose(1, 0, 2).reshape(count, -1)
            x = x + self.linear(mixed, f"h.{layer}.attn.c_proj")
            hidden = self.linear(self.norm(x, f"h.{layer}.ln_2", use), f"h.{layer}.mlp.c_fc")
            x = x + self.linear(use.timed(use.gelu, hidden), f"h.{layer}.mlp.c_proj")
        return self.weights["wte.weight"] @ self.norm(x[-1], "ln_f", use)

    def generate(
        self,
        prompt: list[int],
        count: int,
        use: Activations,
        *,
        top_k: int = 1,
        top_p: float = 1,
        temperature: float = 1,
        seed: int = 0,
    ) -> list[int]:
        """With `top_k=1` the decoding is greedy."""
        heads, length = self.config["n_head"], len(prompt) + count
        if not prompt or length > self.config["n_positions"]:
            raise SystemExit(f"the prompt needs at least 1 token, and the text at most {self.config['n_positions']}")
        cache = np.empty((self.config["n_layer"], 2, heads, length, self.config["n_embd"] // heads), np.float32)
        random, tokens, past = np.random.default_rng(seed), list(prompt), 0
        while len(tokens) < length:
            logits, past = self.logits(tokens[past:], past, cache, use), len(tokens)
            chances = use.timed(use.truncated_softmax, logits, top_k=top_k, top_p=top_p, scale=1 / temperature)
            tokens.append(int(random.choice(len(chances), p=chances)))
        return tokens[len(prompt) :]

    def prompts(self, short: str = SHORT_PROMPT) -> list[list[int]]:
        long = "".join(STORY.format(day) for day in range(1, 40))
        return [self.tokenizer.encode(short).ids, self.tokenizer.encode(long).ids[:1000]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default=SHORT_PROMPT)
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--top-k", type=int, default=50, help="1 gives greedy decoding")
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--seed", type=int, default=0)
    options, model = parser.parse_args(), GPT2()
    sampling = {name: getattr(options, name) for name in ("top_k", "top_p", "temperature", "seed")}
    for prompt in model.prompts(options.prompt):
        texts, runs = {}, {name: [] for name in CONTENDERS}
        for _ in range(options.rounds + 1):  # the first round warms up
            for name, functions in CONTENDERS.items():
                use, start = Activations(*functions), time.perf_counter()
                texts[name] = model.generate(prompt, options.tokens, use, **sampling)
                total = time.perf_counter() - start
                runs[name].append((use.seconds, total - use.seconds, total))
        print(f"\n{len(prompt)} tokens: ...{model.tokenizer.decode(prompt[-12:])!r}")
        print(f"continues: {model.tokenizer.decode(texts['nonlin'])!r}")
        print(f"the same tokens with plain NumPy: {texts['nonlin'] == texts['NumPy']}")
        for name, times in runs.items():
            own, rest, total = (1e3 * statistics.median(column) for column in zip(*times[1:], strict=True))
            print(f"{name:>7}: these functions {own:7.1f} ms, the rest {rest:7.1f} ms, total {total:7.1f} ms")


if __name__ == "__main__":
    main()
