"""vjp, jvp and Jacobians, against PyTorch's autograd on its own formulas, and against differences."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nonlin as nl
from nonlin.api.reduction import Loss

RANDOM = np.random.default_rng(0)
WITH_PARAMETERS = [
    name
    for name in nl.names()
    if nl.get(name).definition.defaults and not isinstance(nl.get(name), nl.RowActivation | Loss)
] + ["logsumexp"]


def close(got, want):
    assert_allclose(got, want.detach().numpy(), rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("axis", [-1, 0, 1])
@pytest.mark.parametrize("spread", [0.3, 8])
def test_rows(name, axis, spread):
    x, dx = RANDOM.normal(0, spread, (2, 5, 37, 19))
    bias, dbias = RANDOM.normal(size=(2, 37, 19))
    mask, f = RANDOM.random(x.shape) < 0.8, nl.get(name)
    mask[0] = mask[:, 0] = mask[:, :, 0] = True

    def reference(x, scale, bias):
        y = getattr(torch, name)((scale * x + bias).masked_fill(~torch.tensor(mask), -torch.inf), axis)
        return y.masked_fill(~torch.tensor(mask), 0) if name == "log_softmax" else y

    primals, wrt = tuple(map(torch.tensor, (x, np.float64(0.7), bias))), ("x", "scale", "bias")
    options = {"scale": 0.7, "bias": bias, "where": mask}
    y, pullback = torch.func.vjp(reference, *primals)
    close(np.nan_to_num(f(x, axis, **options), neginf=0), y)
    dy = RANDOM.normal(size=y.shape)
    for got, want in zip(f.vjp(dy, x, axis, wrt=wrt, **options), pullback(torch.tensor(dy)), strict=True):
        close(got, want)
    tangents = (dx, np.float64(0.2), dbias)
    close(
        f.jvp(tangents, x, axis, wrt=wrt, **options),
        torch.func.jvp(reference, primals, tuple(map(torch.tensor, tangents)))[1],
    )


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_row_jacobians(name):
    x = RANDOM.normal(0, 2, (3, 11))
    want = torch.vmap(torch.func.jacrev(lambda x: getattr(torch, name)(1.5 * x, -1)))(torch.tensor(x))
    close(nl.get(name).jacobian(x, scale=1.5), want)


def test_elementwise_and_gated_jacobians():
    gate, up = RANDOM.normal(size=(2, 3, 7))
    tensors = torch.tensor(gate), torch.tensor(up)
    close(nl.gelu.jacobian(gate), torch.vmap(torch.func.jacrev(torch.nn.functional.gelu))(tensors[0]))
    wanted = torch.vmap(torch.func.jacrev(lambda a, b: torch.nn.functional.silu(a) * b, (0, 1)))(*tensors)
    for got, want in zip(nl.swiglu.jacobian(gate, up), wanted, strict=True):
        close(got, want)


def test_broadcast_inputs_get_summed_gradients():
    gate, up, dy = RANDOM.normal(size=(700, 1, 30)), RANDOM.normal(size=(11, 30)), RANDOM.normal(size=(700, 11, 30))
    _, pullback = torch.func.vjp(lambda a, b: torch.sigmoid(a) * b, torch.tensor(gate), torch.tensor(up))
    for got, want in zip(nl.glu.vjp(dy, gate, up), pullback(torch.tensor(dy)), strict=True):
        assert_allclose(got, want.numpy(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", sorted(set(WITH_PARAMETERS) - {"logsumexp"}))
def test_gradients_by_parameter(name):
    f = nl.get(name)
    inputs, dy = RANDOM.normal(0, 4, (len(f.inputs), 50, 3)), RANDOM.normal(size=(50, 3))
    for parameter, default in f.definition.defaults.items():
        value, step = np.full(3, default * 1.1 - 0.01), 1e-6
        change = (f(*inputs, **{parameter: value + step}) - f(*inputs, **{parameter: value - step})) / (2 * step)
        assert_allclose(
            f.vjp(dy, *inputs, wrt=parameter, **{parameter: value}), (dy * change).sum(0), rtol=1e-5, atol=1e-6
        )
        assert_allclose(f.jvp(1.0, *inputs, wrt=parameter, **{parameter: value}), change, rtol=1e-5, atol=1e-7)


def test_gated_mlp():
    x, w_gate, w_up, w_down = (RANDOM.normal(size=shape) for shape in ((2, 5, 8), (24, 8), (24, 8), (6, 24)))
    linear, t = torch.nn.functional.linear, torch.tensor
    want = linear(torch.nn.functional.gelu(linear(t(x), t(w_gate))) * linear(t(x), t(w_up)), t(w_down))
    assert_allclose(nl.gated_mlp(x, w_gate, w_up, w_down, nl.geglu), want.numpy(), rtol=1e-10)
