"""What a release has stored must load in every later one. Add a folder for each new format, and change none.

`results.pt` holds an input, and the outputs and gradients that the release itself gave for it.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torchscript import needs_torchscript

import nonlin as nl
import nonlin.torch

VERSION_0_1, VERSION_0_2 = Path(__file__).with_name("0.1"), Path(__file__).with_name("0.2")


def test_pickles_of_version_0_1():
    gelu, elu, softmax, own, gated = pickle.loads((VERSION_0_1 / "activations.pickle").read_bytes())
    x = np.linspace(-3, 3, 8).reshape(2, 4)
    assert gelu is nl.gelu
    assert_allclose(elu(x), nl.elu(x, 2))
    assert_allclose(softmax(x), nl.softmax(x, 0))
    assert_allclose(own(x), np.where(x > 0, nl.gelu(2 * x), np.sin(x) + nl.silu(x)))
    assert_allclose(
        own.derivative(x), np.where(x > 0, 2 * nl.gelu.derivative(2 * x), np.cos(x) + nl.silu.derivative(x))
    )
    assert_allclose(gated(x, x), nl.mish(x) * x)


@pytest.mark.parametrize(
    ("file", "model", "load"),
    [
        ("patched.pt", "patched", lambda path: torch.load(path, weights_only=False)),
        ("exported.pt2", "rows", lambda path: torch.export.load(path).module()),
        pytest.param("traced.pt", "rows", lambda path: torch.jit.load(path), marks=needs_torchscript),
    ],
)
def test_models_of_version_0_1(file, model, load):
    results = torch.load(VERSION_0_1 / "results.pt")
    x = results["x"].requires_grad_()
    y = load(VERSION_0_1 / file)(x)
    torch.testing.assert_close((y, *torch.autograd.grad(y.square().sum(), x)), results[model], rtol=1e-4, atol=1e-5)


def check_against_0_2(name, function, *, takes_labels=False):
    results = torch.load(VERSION_0_2 / "results.pt")
    x = results["x"].requires_grad_()
    y = function(x, results["labels"]) if takes_labels else function(x)
    torch.testing.assert_close((y, *torch.autograd.grad(y.square().sum(), x)), results[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["row formula", "reduction", "entmax", "halved", "loss"])
def test_pickles_of_version_0_2(name):
    activations = pickle.loads((VERSION_0_2 / "activations.pickle").read_bytes())
    check_against_0_2(name, activations[name], takes_labels=name == "loss")


def test_saved_modules_of_version_0_2():
    modules = torch.load(VERSION_0_2 / "modules.pt", weights_only=False)
    assert modules[1].recompute
    check_against_0_2("modules", modules)


@needs_torchscript
def test_torchscript_of_version_0_2():
    check_against_0_2("traced", torch.jit.load(VERSION_0_2 / "traced.pt"))


def test_an_exported_loss_of_version_0_2():
    check_against_0_2("exported", torch.export.load(VERSION_0_2 / "loss.pt2").module(), takes_labels=True)


def test_a_patched_model_of_version_0_2_keeps_its_options():
    model, saved_widths = torch.load(VERSION_0_2 / "patched.pt", weights_only=False), []

    def loss(x, labels):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved_widths.append(t.shape[-2:]) or t, lambda t: t):
            output = model(inputs_embeds=x[None], labels=labels[None])
        assert output.logits is None  # fuse_loss
        return output.loss

    check_against_0_2("patched", loss, takes_labels=True)
    assert saved_widths
    assert (6, model.config.intermediate_size) not in saved_widths  # recompute


def test_a_keras_model_of_version_0_2():
    from nonlin.keras import keras

    model, x = keras.saving.load_model(VERSION_0_2 / "model.keras"), torch.load(VERSION_0_2 / "results.pt")["x"]
    assert_allclose(model.predict(x.numpy(), verbose=0), np.load(VERSION_0_2 / "predictions.npy"), rtol=1e-4, atol=1e-6)
