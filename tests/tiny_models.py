"""Transformers' architectures with tiny random weights, and what a training step gives for them."""

import pytest
import torch
import transformers

from nonlin.torch.logits import array, autograd, chunks, frontend

VOCABULARY = 50
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}
_EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_LATENT = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "n_shared_experts": 1,
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_T5 = {"d_model": 16, "d_ff": 40, "d_kv": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
SPECIAL = {
    "bart": {"d_model": 16, "decoder_start_token_id": 0}
    | {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 40)]
    },
    "cohere": {"logit_scale": 0.4},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "falcon": {"head_dim": None},
    "gemma2": {"final_logit_softcapping": 2.0},
    "gpt_oss": {**_EXPERTS, "swiglu_limit": 1.0},
    "gptj": {"rotary_dim": 4},
    "granite": {"logits_scaling": 3.0},
    "granitemoeshared": {**_EXPERTS, "shared_intermediate_size": 40},
    "lfm2": {"block_auto_adjust_ff_dim": False},
    "mamba": {"intermediate_size": None},
    "mixtral": _EXPERTS,
    "olmoe": _EXPERTS,
    "opt": {"ffn_dim": 40, "word_embed_proj_dim": 16},
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 40},
    "qwen3_moe": _EXPERTS,
    "t5": {**_T5, "feed_forward_proj": "gated-gelu", "initializer_range": None, "head_dim": None},
}
_KINDS = {"bart": "Seq2SeqLM", "bert": "MaskedLM", "modernbert": "MaskedLM", "t5": "Seq2SeqLM"}


def set_chunking(monkeypatch, chunk_size, is_worth_chunking):
    for module in (chunks, autograd):
        monkeypatch.setattr(module, "chunk_size", chunk_size)
    for module in (array, frontend):
        monkeypatch.setattr(module, "is_worth_chunking", is_worth_chunking)


def use_chunks_of_four_tokens(monkeypatch):
    """Or the loss of a tiny model would take one plain call."""
    set_chunking(monkeypatch, lambda *_, **__: 4, lambda *_: True)


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_chunks_of_four_tokens(monkeypatch)
        yield


def tiny(family, **changes):
    settings = {key: value for key, value in (SMALL | SPECIAL.get(family, {}) | changes).items() if value is not None}
    kind = getattr(transformers, f"AutoModelFor{_KINDS.get(family, 'CausalLM')}")
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():  # weights of norms and biases start as constants, which would hide their mix-ups
        for vector in (weight for weight in model.parameters() if weight.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)
    return model.train()


def batch(device="cpu", shape=(2, 7)):
    tokens = torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(1)).to(device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 5 == 0, -100)}


def loss_and_gradients(model, autocast=False, **inputs):
    torch.manual_seed(1)
    model.zero_grad()
    device = next(model.parameters()).device
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        loss = model(**batch(device) | inputs).loss
    loss.backward()
    return loss.detach(), *[weight.grad for weight in model.parameters() if weight.grad is not None]


def assert_alike(got, want, tolerance=2e-5):
    """A gradient that is zero but for rounding is held to the size of the others."""
    floor = 0.01 * max(x.float().norm() for x in want)
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours - theirs).float().norm() <= tolerance * max(theirs.float().norm(), floor)


def kept_sizes(call):
    """The size of each distinct tensor that the call keeps for its backward pass."""
    kept = {}

    def note(x):
        kept[x.data_ptr()] = x
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        call()
    return [x.numel() for x in kept.values()]


def graph_of(y):
    seen, waiting = set(), [y.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen


def our_nodes(y):
    """How many nodes of the autograd graph are nonlin's."""
    return sum("nonlin" in node.name().lower() for node in graph_of(y))
