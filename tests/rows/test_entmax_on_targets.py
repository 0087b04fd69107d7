"""entmax keeps its threshold in two floats, which a compiler that reorders must not merge."""

import jax
import numpy as np
import pytest
import torch
from routes import route_as_a_device

import nonlin as nl
import nonlin.webgpu
from nonlin import accuracy


def by_xla(f, x, monkeypatch):
    monkeypatch.setattr("nonlin.frontends.jax.primitive._gains_by_a_kernel", lambda call: False)
    return jax.jit(f)(x)


def by_aten(f, x, monkeypatch):
    route_as_a_device(monkeypatch, has_kernels=False)
    return f(torch.from_numpy(x))


def by_webgpu(f, x, monkeypatch):
    return nonlin.webgpu.apply(f, x)


@pytest.mark.parametrize("run", [by_xla, by_aten, by_webgpu])
@pytest.mark.parametrize("alpha", [1.0, 1.000001, 2.0])
def test_near_ties_and_near_softmax(run, alpha, monkeypatch):
    x = np.zeros((4, 5000), np.float32)
    x[:, 0] = 0.9, 0.999, 0.99999, 8
    f = nl.entmax.bind(alpha=alpha)
    got = np.asarray(run(f, x, monkeypatch))
    assert (worst := accuracy.measure_rows(f, x, got=got)).passes, worst
    np.testing.assert_allclose(got.sum(-1, dtype=float), 1, rtol=1e-5)
