import runpy
import subprocess
import sys
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).parents[2]


def test_gpt2_in_numpy_gives_the_tokens_of_transformers():
    example = runpy.run_path(str(ROOT / "examples/gpt2_numpy.py"))
    ours, theirs = example["GPT2"](), transformers.AutoModelForCausalLM.from_pretrained(example["MODEL"])
    prompts = ours.prompts()
    assert len(prompts[1]) == 1000
    for prompt in prompts:
        want = theirs.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0, len(prompt) :].tolist()
        assert ours.generate(prompt, 20, example["Activations"](*example["CONTENDERS"]["nonlin"])) == want
    sampled = [
        ours.generate(prompts[0], 20, example["Activations"](*functions), top_k=50, top_p=0.9, temperature=0.8)
        for functions in example["CONTENDERS"].values()
    ]
    assert sampled[0] == sampled[1] and len(set(sampled[0])) > 10


def test_the_digits_classifier_learns():
    _, accuracy = runpy.run_path(str(ROOT / "examples/digits_classifier.py"))["train"]()
    assert accuracy > 0.96


def test_the_demo_runs():
    output = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"], capture_output=True, text=True, check=True
    ).stdout
    assert "[0. 1. 0. 0.]" in output and "2.061e-09" in output and "log_softmax" in output
