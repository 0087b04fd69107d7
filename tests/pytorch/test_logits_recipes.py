"""The manual's recipes for `Logits`, and the example, do what the code that they replace does."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import (
    VOCABULARY,
    assert_alike,
    batch,
    small_chunks,  # noqa: F401
    tiny,
)

import nonlin as nl
from nonlin.torch import Logits

ROOT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def recipe(name):
    """The class of this name, from the page's own text."""
    page = (ROOT / "docs" / "logits.md").read_text(encoding="utf-8")
    (block,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if f"class {name}(" in code]
    names = {"torch": torch, "nl": nl, "Logits": Logits, "tokens": batch()["input_ids"]}
    exec(block, names)
    return names[name]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_distillation_trainer_takes_the_steps_of_trls(bf16, tmp_path):
    from datasets import Dataset
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    chats = [
        [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "one " * n}] for n in (1, 4, 2, 3)
    ]
    dataset, runs = Dataset.from_dict({"messages": chats}), []
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": bf16, "learning_rate": 0.1, "optim": "sgd", "disable_tqdm": True}
    for kind in (GKDTrainer, recipe("ChunkedGKDTrainer")):
        student, teacher = (tiny("llama", vocab_size=len(tokenizer), intermediate_size=size) for size in (8, 40))
        config = GKDConfig(tmp_path, **settings, lmbda=0, beta=0.3, save_strategy="no", report_to="none")
        trainer = kind(
            student, teacher, config, train_dataset=dataset, eval_dataset=dataset, processing_class=tokenizer
        )
        trainer.train()
        history = [entry[name] for entry in trainer.state.log_history[:2] for name in ("loss", "grad_norm")]
        runs.append([*torch.tensor([*history, trainer.evaluate()["eval_loss"]]), student.lm_head.weight])
    assert_alike(runs[1][:-1], runs[0][:-1], 5e-2 if bf16 else 1e-4)
    assert_alike(runs[1][-1:], runs[0][-1:], 1e-3 if bf16 else 1e-5)


def test_generate_draws_by_the_probabilities_of_transformers_own_sampler():
    model, prompts, settings = tiny("llama").eval(), torch.full((4000, 1), 7), {"temperature": 0.7, "top_p": 0.8}
    theirs = model.generate(
        prompts[:1],
        max_new_tokens=1,
        do_sample=True,
        top_k=0,
        **settings,
        output_scores=True,
        return_dict_in_generate=True,
    )
    want = theirs.scores[0][0].softmax(-1)
    drawn = model.generate(prompts, max_new_tokens=1, do_sample=False, logits_processor=[recipe("Sampler")(**settings)])
    frequencies = drawn[:, 1].bincount(minlength=VOCABULARY) / len(prompts)
    assert 2 < want.count_nonzero() < VOCABULARY
    assert ((frequencies - want).abs() <= 5 * (want * (1 - want) / len(prompts)).sqrt()).all()


@pytest.mark.slow
def test_the_example_of_post_training(tmp_path, monkeypatch, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    for part in (tokenizer, tiny("llama", vocab_size=len(tokenizer), num_hidden_layers=3)):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--model", str(tmp_path), "--tokens", "8", "--device", "cpu"])
    runpy.run_path(ROOT / "examples" / "post_training.py", run_name="__main__")
    printed = capsys.readouterr().out
    peaks = [int(peak) for peak in re.findall(r"peak (\d+) MiB", printed)]
    assert len(peaks) == 6 and all(ours < theirs / 4 for theirs, ours in zip(peaks[::2], peaks[1::2], strict=True))
    assert float(printed.split()[-1]) < 1e-4
