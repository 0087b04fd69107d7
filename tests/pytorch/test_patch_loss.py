"""The loss of a patched Transformers model, by default and joined to the last layer."""

import copy
import io
import pickle
import sys
import warnings

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from tiny_models import (
    VOCABULARY,
    assert_alike,
    batch,
    loss_and_gradients,
    our_nodes,
    small_chunks,  # noqa: F401
    tiny,
)
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama

from nonlin.bench.memory import peak_bytes
from nonlin.torch import checkpointing, patch
from nonlin.torch.overrides import overrides_of
from nonlin.torch.patching import loss_overrides

pytestmark = pytest.mark.filterwarnings("ignore:fuse_loss")
both_ways = pytest.mark.parametrize("fuse_loss", [False, True])


def check(model, fuse_loss, *, is_fused=None, **inputs):
    want, report = loss_and_gradients(model, **inputs), patch(model, fuse_loss=fuse_loss)
    assert_alike(loss_and_gradients(model, **inputs), want)
    assert (model(**batch() | inputs).logits is None) == (fuse_loss if is_fused is None else is_fused)
    return report


@both_ways
@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": 31},
        {"num_items_in_batch": torch.tensor(31)},
        {"shift_labels": batch()["labels"].flip(1)},
        {"ignore_index": int(batch()["input_ids"][0, 3]), "labels": batch()["input_ids"]},
    ],
    ids=lambda inputs: next(iter(inputs)),
)
def test_options_of_the_loss(inputs, fuse_loss):
    check(tiny("gemma2"), fuse_loss, **inputs)


@both_ways
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_tied_and_frozen_heads(is_frozen, is_tied, fuse_loss):
    model = tiny("llama", tie_word_embeddings=is_tied)
    model.lm_head.requires_grad_(not is_frozen)
    check(model, fuse_loss)


@both_ways
@pytest.mark.parametrize("patch_first", [False, True])
def test_a_head_with_lora(patch_first, fuse_loss):
    def adapted(model):
        torch.manual_seed(2)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))

    want, model = loss_and_gradients(adapted(tiny("llama"))), tiny("llama")
    model = model if patch_first else adapted(model)
    report = patch(model, fuse_loss=fuse_loss)
    model = adapted(model) if patch_first else model
    assert_alike(loss_and_gradients(model), want)
    output = model(**batch())
    assert our_nodes(output.loss) > our_nodes(output.logits)
    assert patch_first or not fuse_loss or "lora" in report.skipped["base_model.model.lm_head"]


class Sizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for y in result if isinstance(result, list | tuple) else [result]:
            self.seen |= {(y.dtype, y.numel())} if isinstance(y, torch.Tensor) else set()
        return result


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_half_precision_logits_are_not_copied_and_stay_in_the_output(family):
    model = tiny(family).bfloat16().eval()
    want = model(**batch())
    patch(model)
    with Sizes() as sizes:
        (got := model(**batch())).loss.backward()
    assert (torch.float32, 14 * VOCABULARY) not in sizes.seen and (torch.bfloat16, 14 * VOCABULARY) in sizes.seen
    assert type(got) is type(want) and list(got) == list(want) and type(got.logits) is torch.Tensor
    assert_alike([got.loss, got.logits], [want.loss, want.logits], 5e-2)


@both_ways
@pytest.mark.parametrize("family", ["llama", "t5", "mixtral", "bart"])
def test_autocast(family, fuse_loss, device):
    model = tiny(family, initializer_range=0.1).to(device)
    want = loss_and_gradients(model, autocast=True)
    patch(model, fuse_loss=fuse_loss, recompute=fuse_loss)
    assert_alike(loss_and_gradients(model, autocast=True), want, 0.1)


def test_only_a_training_call_with_labels_goes_without_logits():
    model, (tokens, labels) = tiny("llama"), batch().values()
    want = model(tokens).logits
    patch(model, fuse_loss=True)
    assert "logits" not in model(tokens, labels=labels)
    assert model(tokens, labels=labels, return_dict=False)[1] is None
    assert_close(model(tokens).logits, want)
    with model.lm_head.register_forward_hook(lambda module, args, y: 2 * y):
        assert_close(model(tokens, labels=labels).logits, 2 * want)
    with pytest.raises(ValueError, match="labels"):
        model(tokens, labels=labels + 500)
    assert_close(model.lm_head(torch.zeros(16)), torch.zeros(VOCABULARY))
    assert_close(model.eval()(tokens, labels=labels).logits, want)


class Edited(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.edit(self.lm_head(self.model(input_ids).last_hidden_state), input_ids)
        loss = self.loss_function(logits, labels, self.vocab_size)
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


def masked(logits, tokens):
    logits[..., 0] = -1e9
    return logits


@pytest.mark.parametrize(
    ("edit", "word"),
    [
        (masked, "setitem"),
        (lambda logits, _: logits.clamp(-1, 1), "clamp"),
        (lambda logits, _: torch.tanh(torch.tanh(logits)), "tanh"),
        (lambda logits, _: torch.sigmoid(logits) * 3, "sigmoid"),
        (lambda logits, tokens: masked(logits, tokens) * 2 if tokens.any() else logits, None),
    ],
)
def test_a_model_that_does_something_else_to_its_logits(edit, word):
    """The last does so only on real tokens, so that `patch` cannot know."""
    model = Edited(tiny("llama").config)
    model.edit = edit
    report = check(model, True, is_fused=False)
    assert word is None or report.skipped["lm_head"].endswith(f"something else with its logits: {word}")
    assert our_nodes(model(**batch()).loss) > our_nodes(model(**batch()).logits)


def test_a_loss_function_of_the_users_stays():
    def own(logits, labels, **_):
        return logits.square().mean()

    before, after = tiny("llama"), tiny("llama")
    before.loss_function = own
    assert "its own" in check(before, True, is_fused=False).skipped[""]
    report = patch(after, fuse_loss=True)
    after.loss_function = own
    assert_alike(loss_and_gradients(after), loss_and_gradients(before))
    report.undo()
    assert after.loss_function is own


def test_the_auxiliary_loss_of_experts():
    check(tiny("mixtral", output_router_logits=True), True)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_copying_saving_and_generating(family, tmp_path):
    model, prompt = tiny(family), batch()["input_ids"]
    want, tokens = loss_and_gradients(model), model.eval().generate(prompt, max_new_tokens=5, min_new_tokens=5)
    patch(model, fuse_loss=True, recompute=True)
    assert model.generate(prompt, max_new_tokens=5, min_new_tokens=5).equal(tokens)
    torch.save(model, file := io.BytesIO())
    model.save_pretrained(tmp_path)
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_alike(loss_and_gradients(twin.train()), want)
        assert twin(**batch()).logits is None
    assert_alike(loss_and_gradients(type(model).from_pretrained(tmp_path).train()), want)


@both_ways
def test_the_whole_model_compiles_as_one_graph(fuse_loss):
    torch.compiler.reset()
    model = tiny("gemma2", use_cache=False)
    want = loss_and_gradients(model)
    patch(model, fuse_loss=fuse_loss, recompute=fuse_loss)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_alike(loss_and_gradients(compiled), want)
    assert (compiled(**batch()).logits is None) == fuse_loss


def test_a_compiled_loss_keeps_its_gain_in_memory():
    """Unpatched it holds the logits four times over. A compiled graph makes zeros for the gradient of each output."""
    model, inputs = tiny("llama", use_cache=False, num_hidden_layers=0, vocab_size=4000), batch(shape=(8, 32))
    logits = 8 * 32 * 4000 * 4
    for options, most in (({}, 3.5 * logits), ({"fuse_loss": True}, 0.5 * logits)):
        torch.compiler.reset()
        patch(model, **options)
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        compiled(**inputs).loss.backward()
        assert peak_bytes(lambda compiled=compiled: compiled(**inputs).loss.backward()) < most


@pytest.mark.parametrize("place", ["model.norm", "loss"])
def test_a_graph_break_before_or_after_the_last_layer(place):
    torch.compiler.reset()
    model = Edited(tiny("llama", use_cache=False, num_hidden_layers=0).config)
    model.edit = torch.compiler.disable(lambda logits, _: logits / 2) if place == "loss" else lambda logits, _: logits
    if place != "loss":
        model.get_submodule(place).register_forward_hook(torch.compiler.disable(lambda *_: None))
    want = loss_and_gradients(model)
    patch(model, fuse_loss=True)
    compiled = torch.compile(model, backend="aot_eager")
    assert_alike(loss_and_gradients(compiled), want)
    assert compiled(**batch()).logits is None and type(model.lm_head(torch.ones(16))) is torch.Tensor


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_with_gradient_accumulation(bf16, tmp_path):
    examples = [{key: x[index] for key, x in batch(shape=(12, 7)).items()} for index in range(12)]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3, "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": bf16, "learning_rate": 0.01, "optim": "sgd", "disable_tqdm": True}
    histories, calls = [], []
    for options in (None, {}, {"fuse_loss": True}):
        model = tiny("llama")
        options is None or patch(model, **options)
        model.register_forward_hook(lambda module, args, output: calls.append("logits" in output))
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        trainer.train()
        steps = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history[:3]]
        histories.append(torch.tensor([*steps, [trainer.evaluate(examples[:2])["eval_loss"], 0]]))
    assert_close(histories[1:], histories[:1] * 2, rtol=3e-2 if bf16 else 1e-4, atol=0)
    assert calls == [True] * 14 + [False] * 6 + [True]


@pytest.mark.skipif(sys.platform != "linux", reason="Liger-Kernel needs Triton")
def test_ligers_modules_are_left_alone(monkeypatch):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    others = dict.fromkeys(["fused_linear_cross_entropy", "rms_norm", "swiglu"], False)
    want = patch(tiny("llama"), fuse_loss=True).runs
    apply_liger_kernel_to_llama(model=(with_rope := tiny("llama")), **others)
    assert patch(with_rope, fuse_loss=True).runs == want
    apply_liger_kernel_to_llama(model=(changed := tiny("llama")))
    for model, replaced in ((changed, []), (tiny("llama"), ["", "lm_head"])):  # the second is built of Liger's classes
        report = patch(model, fuse_loss=True)
        assert report.replaced == replaced
        assert report.skipped["model.norm"] == report.skipped["model.layers.0.mlp"] == "it runs on Liger-Kernel"


def resize(model):
    torch.manual_seed(3)
    model.resize_token_embeddings(VOCABULARY + 6, mean_resizing=False)


def give_a_new_head(model):
    torch.manual_seed(3)
    model.lm_head = torch.nn.Linear(16, VOCABULARY)


def prepare_and_unwrap(model):
    AcceleratorState._reset_state(True)
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    assert accelerator.unwrap_model(accelerator.prepare(model), keep_fp32_wrapper=False) is model
    AcceleratorState._reset_state(True)


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("change", [resize, give_a_new_head, prepare_and_unwrap])
def test_the_fused_loss_follows_a_model_that_changes(change, family):
    theirs, ours = tiny(family), tiny(family)
    report = patch(ours, fuse_loss=True)
    change(theirs), change(ours)
    want = loss_and_gradients(theirs)
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_alike(loss_and_gradients(model), want)
        assert model(**batch()).logits is None
    report.undo()
    assert ours(**batch()).logits is not None and not any(map(overrides_of, ours.modules()))


def test_a_compiled_model_follows_a_resize_and_warns_of_an_assigned_head():
    model = tiny("llama", use_cache=False, num_hidden_layers=0)
    patch(model, fuse_loss=True)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    resize(model)
    assert compiled(**batch()).logits is None
    give_a_new_head(model)
    model.config.vocab_size = VOCABULARY
    with pytest.warns(UserWarning, match="call patch again"):
        assert compiled(**batch()).logits is not None
    patch(model, fuse_loss=True)
    assert compiled(**batch()).logits is None


def warnings_of_fuse_loss(call):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call()
    return [str(warning.message) for warning in caught if "fuse_loss" in str(warning.message)]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.lm_head.register_forward_hook(lambda *_: None), "has hooks"),
        (lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"])), "no longer a plain"),
        (lambda model: setattr(model, "loss_function", lambda logits, *_: logits.sum()), "another loss function"),
        (lambda model: setattr(model, "edit", lambda logits, _: logits.clamp(-1, 1)), "with its logits: clamp"),
    ],
)
def test_a_training_step_that_holds_the_logits_warns_once(change, reason):
    model = Edited(tiny("llama").config)
    model.edit = lambda logits, _: logits
    patch(model, fuse_loss=True)
    assert not warnings_of_fuse_loss(lambda: model(**batch()))
    change(model)
    assert not warnings_of_fuse_loss(torch.no_grad()(lambda: model(**batch())))
    assert not warnings_of_fuse_loss(lambda: model.eval()(**batch()))
    (message,) = warnings_of_fuse_loss(lambda: [model.train()(**batch()) for _ in range(3)])
    assert reason in message


def test_trainers_label_smoothing_warns_once(tmp_path):
    patch(model := tiny("llama"), fuse_loss=True)
    settings = {"max_steps": 2, "use_cpu": True, "disable_tqdm": True, "label_smoothing_factor": 0.1}
    examples = [{key: x[0] for key, x in batch().items()}]
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=examples)
    (message,) = warnings_of_fuse_loss(trainer.train)
    assert "label smoothing" in message


@pytest.mark.parametrize("lost", ["checkpointing", "_CAN_DEFER"])
def test_without_pytorchs_private_names_the_loss_is_right_and_warns(lost, monkeypatch):
    model, got = tiny("llama"), []
    want = loss_and_gradients(model)
    patch(model, fuse_loss=True)
    monkeypatch.setattr(
        *(checkpointing, lost, lambda: None) if lost == "checkpointing" else (loss_overrides, lost, False)
    )
    (message,) = warnings_of_fuse_loss(lambda: got.extend(loss_and_gradients(model)))
    assert "this version of PyTorch" in message
    assert_alike(got, want)
