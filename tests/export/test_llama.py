"""A real model on the exports: the whole of a Llama in C, and one of its blocks in Zig and in WGSL."""

import math
import re
import runpy
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from export import documented
from export.tools import EXAMPLES, SANITIZERS, STRICT, ZIG, driver, run

import nonlin as nl
from nonlin.cli.app import app

HERE = Path(__file__).parent
PREPARE = runpy.run_path(str(EXAMPLES / "c" / "prepare.py"))
FUNCTIONS = ["rms_norm", "softmax", "swiglu"]
OPTIONS = {"arguments": {"weight": "column", "eps": "scalar", "scale": "scalar", "where": "element"}}
TOKENS = 11


def tiny_model(*, is_tied=False):
    """Its sizes are no multiples of a vector's, and its norms have weights."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 42, "intermediate_size": 75, "num_hidden_layers": 2, "vocab_size": 203, "head_dim": 10}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3, tie_word_embeddings=is_tied)
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
    return model


def smollm2():
    return transformers.LlamaForCausalLM.from_pretrained(PREPARE["MODEL"], dtype=torch.float32).requires_grad_(False)


def build_example(folder, *flags):
    """Make the header by the command that the example's own comment gives."""
    source = EXAMPLES / "c" / "llama.c"
    command = re.search(r"nonlin (export .*?)\n \* +cc ", source.read_text(), re.DOTALL)[1]
    words = [str(folder / word) if word.endswith(".h") else word for word in re.findall(r"[^\s\\*]+", command)]
    app(words, standalone_mode=False)
    run("gcc", "-std=c99", *flags, *STRICT, "-I.", source, "-o", "llama", cwd=folder)


def generate(folder, prompt, *options):
    """Return the new tokens and their text."""
    command, environment = ["./llama", "model.bin", *map(str, options)], {"ASAN_OPTIONS": "detect_leaks=0"}
    numbers = " ".join(map(str, prompt))
    done = subprocess.run(command, cwd=folder, input=numbers, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return list(map(int, done.stderr.split())), done.stdout.removesuffix("\n")


def greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


@pytest.mark.linux
def test_a_tiny_llama_in_c_gives_the_tokens_of_transformers(tmp_path):
    build_example(tmp_path, "-O0", *SANITIZERS)
    prompt = [5, 77, 130, 9, 202]
    for is_tied in (True, False):
        model = tiny_model(is_tied=is_tied)
        PREPARE["write_weights"](model, [b"<%d>" % token for token in range(203)], tmp_path / "model.bin", context=40)
        tokens, text = generate(tmp_path, prompt, 30)
        assert tokens == greedy(model, prompt, 30)
        assert text == "".join(f"<{token}>" for token in tokens if token != model.config.eos_token_id)
    assert len(set(tokens)) > 10

    drawn, _ = generate(tmp_path, prompt, 30, 0.8, 0.7, 3)
    assert drawn != tokens
    logits = model(torch.tensor([prompt + drawn])).logits[0, len(prompt) - 1 : -1]
    kept = transformers.TopPLogitsWarper(0.7)(None, logits / 0.8)
    assert kept[range(len(drawn)), drawn].isfinite().all()


@pytest.mark.slow
def test_smollm2_in_c_gives_the_tokens_of_transformers(tmp_path):
    build_example(tmp_path, "-O2")
    model, tokenizer = smollm2(), transformers.AutoTokenizer.from_pretrained(PREPARE["MODEL"])
    PREPARE["write_weights"](model, PREPARE["token_bytes"](tokenizer, model.config.vocab_size), tmp_path / "model.bin")
    for question in ("Why is the sky blue?", "Écris « bonjour » en japonais."):
        prompt = PREPARE["prompt_tokens"](tokenizer, question)
        tokens, text = generate(tmp_path, prompt, 40)
        assert tokens == greedy(model, prompt, 40)
        assert text == tokenizer.decode(tokens, skip_special_tokens=True)
    (tmp_path / "model.bin").unlink()


class Block(NamedTuple):
    sizes: dict
    x: np.ndarray
    angles: np.ndarray
    weights: list
    eps: float
    scale: float

    def in_numpy(self):
        norm, query, key, value, output, mlp_norm, gate, up, down = (w.astype(float) for w in self.weights)
        x, cos, sin = self.x.astype(float), np.cos(self.angles)[:, None], np.sin(self.angles)[:, None]

        def normed(x, weight):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.eps) * weight

        def heads(weight, *, turns=True):
            each = (normed(x, norm) @ weight.T).reshape(TOKENS, -1, self.sizes["head_size"])
            first, second = np.split(each, 2, -1)
            each = np.concatenate([first * cos - second * sin, first * sin + second * cos], -1) if turns else each
            return np.repeat(each, self.sizes["heads"] // each.shape[1], 1)

        scores = np.einsum("thd,shd->hts", heads(query), heads(key)) * self.scale
        weights = np.exp(scores - scores.max(-1, keepdims=True)) * np.tri(TOKENS)
        mixed = np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), heads(value, turns=False))
        x = x + mixed.reshape(TOKENS, -1) @ output.T
        gates = normed(x, mlp_norm) @ gate.T
        return x + (gates / (1 + np.exp(-gates)) * (normed(x, mlp_norm) @ up.T)) @ down.T

    def check(self, got):
        want = self.in_numpy()
        np.testing.assert_allclose(got.reshape(want.shape), want, rtol=1e-4, atol=1e-5 * np.abs(want).max())


@pytest.fixture(scope="module", params=[tiny_model, pytest.param(smollm2, marks=pytest.mark.slow)])
def block(request):
    """The model's first block, whose form in NumPy is first held to Transformers' own."""
    model = request.param()
    config, inner = model.config, model.model
    x, after = inner(torch.arange(50, 50 + TOKENS)[None], output_hidden_states=True).hidden_states[:2]
    sizes = {"tokens": TOKENS, "width": config.hidden_size, "hidden": config.intermediate_size}
    sizes |= {
        "heads": config.num_attention_heads,
        "key_heads": config.num_key_value_heads,
        "head_size": config.head_dim,
    }
    angles = np.arange(TOKENS, dtype=np.float32)[:, None] * inner.rotary_emb.inv_freq.numpy()
    weights = [inner.layers[0].get_submodule(name).weight.numpy() for name in PREPARE["LAYER"]]
    first = Block(sizes, x[0].numpy(), angles, weights, config.rms_norm_eps, config.head_dim**-0.5)
    first.check(after.numpy())
    return first


def test_a_block_in_zig(tmp_path, block):
    (tmp_path / "nl.zig").write_text(nl.export(FUNCTIONS, "zig", **OPTIONS))
    (tmp_path / "sizes.zig").write_text("".join(f"pub const {name} = {size};\n" for name, size in block.sizes.items()))
    shutil.copy(HERE / "block.zig", tmp_path)
    run(*ZIG, "build-obj", "-OReleaseSafe", "-fstrip", "-fPIC", "-fno-stack-check", "block.zig", cwd=tmp_path)
    with driver(tmp_path, ["block"], ["block.o", "-lm"]) as call:
        block.check(call("block", block.x, block.angles, *block.weights, np.float32([block.eps, block.scale])))


def test_a_block_in_wgsl(tmp_path, block):
    norm, query, key, value, output, mlp_norm, gate, up, down = block.weights
    sizes = "".join(f"const {name} = {size}u;\n" for name, size in block.sizes.items())
    module = documented.device().create_shader_module(code=sizes + (HERE / "block.wgsl").read_text())

    def step(entry_point, a, b, y):
        y = np.zeros(y, np.float32) if isinstance(y, int) else y
        return documented.dispatch(module, entry_point, [a, b, y], math.ceil(y.size / 64), [2])[0]

    def linear(x, weight):
        return step("linear", x, weight, TOKENS * len(weight))

    with documented.in_wgsl(tmp_path, FUNCTIONS, **OPTIONS) as call:
        x, rows = block.x, block.sizes["heads"] * TOKENS
        normed = call("rms_norm", x, norm, block.eps, shape=x.shape)
        q, k = (step("rotate", linear(normed, w), block.angles, TOKENS * len(w)) for w in (query, key))
        scores = step("scores", q, k, rows * TOKENS)
        # One causal mask repeats for every head.
        weights = call("softmax", scores, block.scale, np.tri(TOKENS), shape=(rows, TOKENS), may_repeat=True)
        x = step("linear", step("attend", weights, linear(normed, value), q.size), output, x)
        normed = call("rms_norm", x, mlp_norm, block.eps, shape=block.x.shape)
        hidden = call("swiglu", linear(normed, gate), linear(normed, up), shape=(TOKENS, len(gate)))
        block.check(step("linear", hidden, down, x))
