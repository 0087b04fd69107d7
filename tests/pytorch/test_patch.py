import copy
import io

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from transformers import activations
from transformers.models.llama.modeling_llama import LlamaMLP

import nonlin.torch
from nonlin.torch import patch

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}
MLP = "model.layers.0.mlp"


def tiny(family):
    if family == "t5":
        sizes = {"vocab_size": 50, "d_model": 16, "d_ff": 40, "d_kv": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)
    config = transformers.AutoConfig.for_model(family, **SMALL, initializer_range=0.3)
    return transformers.AutoModelForCausalLM.from_config(config)


def logits_and_gradients(model, tokens=None):
    torch.manual_seed(1)
    tokens = torch.randint(1, 50, (2, 7)) if tokens is None else tokens
    tokens = tokens.to(next(model.parameters()).device)
    output = model(input_ids=tokens, labels=tokens)
    return output.logits, *torch.autograd.grad(output.loss, [p for p in model.parameters() if p.requires_grad])


def assert_alike(got, want, tolerance=1e-5):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "t5"]
)
def test_families_are_fused_and_compute_the_same(family, training, device):
    model = tiny(family).to(device).train(training)
    want, state = logits_and_gradients(model), model.state_dict(keep_vars=True)
    report = patch(model)
    assert ("encoder.block.0.layer.1.DenseReluDense" if family == "t5" else MLP) in report.replaced
    assert not report.skipped
    got = logits_and_gradients(model)
    assert_alike(got, want)
    assert [(name, id(x)) for name, x in model.state_dict(keep_vars=True).items()] == [
        (name, id(x)) for name, x in state.items()
    ]
    with torch.no_grad():
        assert_close(
            model(input_ids=(tokens := torch.ones(1, 1).long().to(device)), labels=tokens).logits.shape, (1, 1, 50)
        )
    report.undo()
    assert not any(type(module).__module__.startswith("nonlin") for module in model.modules())


@pytest.mark.parametrize(
    ("name", "kind", "replaced"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", 60),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM", 32),
        ("distilbert/distilgpt2", "AutoModelForCausalLM", 6),
    ],
)
def test_real_models(name, kind, replaced):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        "The quick brown fox jumps.", return_tensors="pt"
    ).input_ids
    want = logits_and_gradients(model, tokens)
    report = patch(model)
    assert (len(report.replaced), report.skipped) == (replaced, {})
    assert_alike(logits_and_gradients(model, tokens), want, 2e-4)


@pytest.mark.parametrize("name", sorted(set(activations.ACT2CLS) - {"linear"}))
def test_every_hugging_face_activation(name):
    model = nn.Sequential(activations.ACT2FN[name]).double()
    x = torch.linspace(-12, 12, 100, dtype=torch.float64, requires_grad=True)

    def results():
        return (y := model(x)), *torch.autograd.grad(y.sum(), (x, *model.parameters()))

    want = results()
    assert patch(model).replaced == ["0"]
    assert "Nonlin" in results()[0].grad_fn.name()
    assert_close(results(), want)


@pytest.mark.parametrize("family", ["llama", "phi3", "t5"])
def test_a_patched_model_is_copied_saved_and_compiled(family, tmp_path):
    model = tiny(family).eval()
    want, report = logits_and_gradients(model), patch(model)
    torch.save(model, file := io.BytesIO())
    model.save_pretrained(tmp_path)
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert list(map(type, twin.modules())) == list(map(type, model.modules()))
        assert_alike(logits_and_gradients(twin), want)
    assert_alike(logits_and_gradients(tiny(family).from_pretrained(tmp_path)), want)
    model.get_submodule(report.replaced[0]).compile(backend="aot_eager", fullgraph=True)
    assert_alike(logits_and_gradients(model), want)


def test_hooks_from_before_and_after_patching_run():
    model, seen = tiny("llama"), []
    mlp = model.get_submodule(MLP)
    mlp.register_forward_hook(lambda module, args, y: seen.append(y))
    patch(model)
    for part in (mlp.act_fn, mlp.gate_proj, mlp.up_proj, mlp.down_proj):
        with part.register_forward_hook(lambda module, args, y: y * 0):
            logits_and_gradients(model)
        assert not seen.pop().any()
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(module)):
        mlp(x=torch.ones(16))
    assert seen[:4] == [mlp.gate_proj, mlp.act_fn, mlp.up_proj, mlp.down_proj]


def test_an_activation_that_is_exchanged_later_is_used():
    mlp, x = tiny("llama").get_submodule(MLP), torch.randn(3, 16)
    patch(mlp)
    mlp.act_fn = nn.Identity()
    assert_close(mlp(x), mlp.down_proj(mlp.gate_proj(x) * mlp.up_proj(x)))


@pytest.mark.parametrize("family", ["llama", "phi3", "t5"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_lora(family, patch_first):
    def adapted(model):
        torch.manual_seed(2)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    model = tiny(family)
    want = logits_and_gradients(adapted(copy.deepcopy(model)))
    if patch_first:
        patch(model)
    model = adapted(model)
    assert len(patch(model).replaced) == (0 if patch_first else 4 if family == "t5" else 2)
    assert_alike(logits_and_gradients(model), want)


@pytest.mark.filterwarnings("ignore")
def test_quantised_projections():
    mlp, x = tiny("llama").get_submodule(MLP), torch.randn(3, 16)
    mlp = torch.ao.quantization.quantize_dynamic(mlp, {nn.Linear})
    want = mlp(x)
    assert patch(mlp).replaced == ["", "act_fn"]
    assert_alike([mlp(x)], [want], 2e-2)


def test_gradient_checkpointing():
    model = tiny("llama").train()
    want = logits_and_gradients(model)
    patch(model)
    model.gradient_checkpointing_enable()
    assert_alike(logits_and_gradients(model), want)


class Doubled(nn.GELU):
    def forward(self, x):
        return 2 * super().forward(x)


class Renamed(nn.GELU):
    pass


class ScaledMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) / 2


class SwappedMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


def test_what_may_be_another_function_is_skipped_with_the_reason():
    config = transformers.LlamaConfig(**SMALL)
    modules = {
        "own": Doubled(),
        "instance": nn.ReLU(),
        "clipped": activations.ClippedGELUActivation(-1, 1),
        "act": activations.GELUActivation(),
        "random": nn.RReLU(),
        "scaled": ScaledMLP(config),
        "swapped": SwappedMLP(config),
        "unfused": LlamaMLP(transformers.LlamaConfig(**SMALL, hidden_act="prelu")),
        "renamed": Renamed("tanh"),
    }
    modules["instance"].forward = modules["act"].act = torch.sin
    model, x = nn.ModuleDict(modules).eval(), torch.randn(3, 16)
    want, report = [module(x) for module in model.values()], patch(model)
    assert_close([module(x) for module in model.values()], want)
    assert report.replaced == ["scaled.act_fn", "swapped.act_fn", "unfused.act_fn", "renamed"]
    words = ["own forward", "instance", "clips", "`act`", "random", "own forward", "own forward", "PReLU"]
    for (name, reason), key, word in zip(report.skipped.items(), modules, words, strict=False):
        assert name == key and word in reason
    assert len(report.skipped) == len(words)


def test_shared_modules_stay_shared_and_undo_restores_them():
    shared = nn.PReLU()
    model = nn.Sequential(shared, nn.Linear(2, 2), shared)
    report = patch(model)
    assert report.replaced == ["0", "2"] and model[0] is model[2] is shared and type(shared) is nonlin.torch.PReLU
    again = patch(model)
    again.undo()
    assert not again.replaced and type(shared) is nonlin.torch.PReLU
    report.undo()
    assert type(shared) is nn.PReLU


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_left_alone():
    report = patch(torch.jit.trace(tiny("llama").get_submodule(MLP), torch.ones(16)))
    assert (report.replaced, report.skipped) == ([], {"": "it is TorchScript"})
