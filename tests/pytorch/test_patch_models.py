"""Transformers' models, patched, beside themselves unpatched."""

import copy

import peft
import pytest
import torch
import transformers
from tiny_models import (
    assert_alike,
    batch,
    kept_sizes,
    loss_and_gradients,
    our_nodes,
    small_chunks,  # noqa: F401
    tiny,
)

from nonlin.torch import patch

GATED = [
    *["cohere", "gemma", "gemma2", "gemma3_text", "glm4", "granite", "lfm2", "llama", "mistral", "modernbert"],
    *["olmo2", "phi3", "qwen2", "qwen3", "smollm3", "stablelm", "t5"],
]
EXPERTS = ["deepseek_v2", "deepseek_v3", "gpt_oss", "granitemoeshared", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"]
OTHERS = ["apertus", "bart", "bert", "bloom", "falcon", "gpt2", "gpt_neox", "gptj", "mamba", "nemotron", "opt", "phi"]


def modules_that_ran_on_nonlin(model, names):
    """Those whose call added a node of ours to the graph."""
    ran = set()

    def note(name, args, y):
        if our_nodes(y[0] if isinstance(y, tuple) else y) > our_nodes(args[0]):
            ran.add(name)

    parts = {n: part for n in names if n and (part := model.get_submodule(n)) is not model.get_output_embeddings()}
    hooks = [part.register_forward_hook(lambda _, *call, n=n: note(n, *call)) for n, part in parts.items()]
    output = model(**batch(model.device))
    for hook in hooks:
        hook.remove()
    is_loss_ours = output.logits is None or our_nodes(output.loss) > our_nodes(output.logits)
    return ran | (set(names) - set(parts) if is_loss_ours else set())


@pytest.mark.parametrize("family", GATED + EXPERTS + OTHERS)
def test_architectures_compute_the_same_and_the_report_is_true(family, device):
    model = tiny(family).to(device)
    want, before = loss_and_gradients(model), [set(vars(module)) for module in model.modules()]
    logits = model.eval()(**batch(device)).logits
    for options in ({}, {"recompute": True, "fuse_loss": True}):
        report = patch(model, **options)
        assert_alike([model.eval()(**batch(device)).logits], [logits])
        assert_alike(loss_and_gradients(model.train()), want)
        assert modules_that_ran_on_nonlin(model, report.replaced) == set(report.replaced)
        assert report.runs[""] == "cross_entropy"
        is_fused = "linear_cross_entropy" in report.runs.values()
        assert is_fused == (model(**batch(device)).logits is None) == bool(options)
        assert all(report.runs[n] == "rms_norm" for n, part in model.named_modules() if "RMS" in type(part).__name__)
        assert any(name.endswith("experts") for name in report.replaced) == (family in EXPERTS)
        assert family not in GATED or any(what.startswith("gated_") for what in report.runs.values())
        report.undo()
        assert [set(vars(module)) for module in model.modules()] == before


def test_the_report_says_what_it_left():
    assert patch(tiny("mamba")).skipped["backbone.layers.0.mixer.act"] == "MambaMixer never calls it"
    assert "takes labels" in patch(tiny("llama").model, fuse_loss=True).skipped["fuse_loss"]
    assert "GeLUFunction" in patch(tiny("bloom")).skipped["transformer.h.0.mlp.gelu_impl"]
    assert "eager" in patch(tiny("mixtral", experts_implementation="eager")).skipped["model.layers.0.mlp.experts"]


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_each_implementation_of_experts(family, implementation):
    model = tiny(family, experts_implementation=implementation)
    want, report = loss_and_gradients(model), patch(model, recompute=True)
    assert_alike(loss_and_gradients(model), want)
    assert modules_that_ran_on_nonlin(model, report.replaced) == set(report.replaced)


def with_lora(model, targets="all-linear"):
    torch.manual_seed(2)
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_dropout=0.1)
    )


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["llama", "phi3", "t5", "mixtral", "gpt_oss"])
def test_recompute_keeps_nothing_of_the_hidden_size(family, lora):
    model = with_lora(tiny(family), ["q_proj"] if family in EXPERTS else "all-linear") if lora else tiny(family)
    hidden_sizes = {tokens * width for tokens in (14, 28) for width in (40, 80)}
    counts = []
    for options in (None, {}, {"recompute": True}):
        options is None or patch(model, **options)
        counts.append(sum(size for size in kept_sizes(lambda: model(**batch())) if size in hidden_sizes))
    assert counts[0] > counts[1] > counts[2] == 0


@pytest.mark.parametrize("family", ["llama", "phi3", "t5"])
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_lora(family, patch_first, recompute):
    model = tiny(family)
    want = loss_and_gradients(with_lora(copy.deepcopy(model)))
    model = model if patch_first else with_lora(model)
    assert any(
        what.startswith("gated_") for what in patch(model, recompute=recompute, fuse_loss=recompute).runs.values()
    )
    assert_alike(loss_and_gradients(with_lora(model) if patch_first else model), want)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_lora_on_experts(family, recompute):
    """It parametrizes their weights for the length of each call, and so gives them a new class each time."""
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(tiny(family), config)
    want = loss_and_gradients(model)
    patch(model, recompute=recompute)
    assert_alike(loss_and_gradients(model), want)
    assert len({our_nodes(model(**batch()).loss) for _ in range(20)}) == 1
    assert (28 * 80 in kept_sizes(lambda: model(**batch()))) != recompute


@pytest.mark.parametrize("family", ["llama", "t5", "mixtral"])
def test_recompute_repeats_the_layer_as_it_was(family):
    """By the backward pass the model has its own weights back, and its dropout is off."""
    model, results = with_lora(tiny(family), ["q_proj"] if family in EXPERTS else "all-linear"), []
    others = {name: (0.5 * weight.detach()).requires_grad_() for name, weight in model.named_parameters()}
    for _ in range(2):
        torch.manual_seed(1)
        loss = torch.func.functional_call(model.train(), others, (), batch()).loss
        model.eval()
        results += [torch.autograd.grad(loss, [*others.values()], retain_graph=True) for _ in range(2)]
        patch(model, recompute=True)
    assert_alike(results[2], results[0])
    assert_alike(results[3], results[0])
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "t5", "mixtral"])
def test_gradient_checkpointing(family, reentrant):
    model = tiny(family)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    want = loss_and_gradients(model)
    for options in ({}, {"recompute": True, "fuse_loss": True}):
        patch(model, **options)
        assert_alike(loss_and_gradients(model), want)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "replaced"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", 93),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM", 60),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", 8),
    ],
)
def test_real_models(name, kind, replaced):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        "The quick brown fox jumps.", return_tensors="pt"
    ).input_ids
    want = loss_and_gradients(model, input_ids=tokens, labels=tokens)
    assert len(patch(model, fuse_loss=True).replaced) == replaced
    count = our_nodes(model(input_ids=tokens, labels=tokens).loss)
    model.train().eval()  # in which Transformers chooses the kernels of a pretrained model again
    assert our_nodes(model(input_ids=tokens, labels=tokens).loss) == count >= replaced - 1
    assert_alike(loss_and_gradients(model, input_ids=tokens, labels=tokens), want, 2e-4)
