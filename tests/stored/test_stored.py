"""What a release has stored must load in every later one. Add a folder for each new format, and change none.

`results.pt` holds an input, and the outputs and gradients that the release itself gave for it.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nonlin as nl
import nonlin.torch

VERSION_0_1 = Path(__file__).with_name("0.1")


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
        ("traced.pt", "rows", torch.jit.load),
    ],
)
def test_models_of_version_0_1(file, model, load):
    results = torch.load(VERSION_0_1 / "results.pt")
    x = results["x"].requires_grad_()
    y = load(VERSION_0_1 / file)(x)
    torch.testing.assert_close((y, *torch.autograd.grad(y.square().sum(), x)), results[model], rtol=1e-4, atol=1e-5)
