"""A row function in the branch that `where` does not take leaves every derivative alone."""

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin.graph import pullback
from nonlin.graph.node import substitute

ROW = {"axis": -1, "keepdims": True}
ROW_FUNCTIONS = {
    "softmax": nl.softmax,
    "log_softmax": nl.log_softmax,
    "logsumexp": lambda z: nl.logsumexp(z, keepdims=True),
    "sparsemax": nl.sparsemax,
    "entmax": nl.entmax,
    "truncated_softmax": lambda z: nl.truncated_softmax(z, top_k=2),
    "rms_norm": nl.rms_norm,
    "layer_norm": nl.layer_norm,
    "max": lambda z: z * z.max(**ROW),
    "std": lambda z: z / np.std(z, **ROW),
    "nested": lambda z: nl.softmax(nl.rms_norm(z) * nl.log_softmax(z).sum(**ROW)),
}


def unguarded_prelu(x, slope):
    """The selection inside `prelu`. Called as an activation, it would also make a NaN slope spoil the result."""
    program = nl.prelu.definition.program
    return substitute(program.outputs, dict(zip(program.inputs, (x, slope), strict=True)))[0]


# Ways to leave f(x / s) untaken in a row of zeros, and to take x² there.
SELECTIONS = {
    "by row": lambda x, s, y: np.where(s > 0, y, x * x),
    "by entry": lambda x, s, y: np.where(x > 0, y, x * x),
    "twice": lambda x, s, y: np.where(s > 0, y, 0) * np.cos(x) + np.where(x <= 0, x * x, y * y),
    "deep": lambda x, s, y: x * x + x * np.tanh(np.tanh(np.where(s > 0, y, 0)) + np.where(s > 1, y, 0)),
    "by a built-in": lambda x, s, y: unguarded_prelu(x * x + 1, y) * np.where(s > 0, y, 1),
}
X = np.array([[0.0, 0.0, 0.0], [0.5, 1.5, 0.25]])  # the second row takes the branch
DY = np.array([[1.0, 2.0, 4.0], [3.0, -1.0, 2.0]])


def guarded(function, selection):
    def formula(x):
        s = x.sum(**ROW)
        return SELECTIONS[selection](x, s, ROW_FUNCTIONS[function](x / s))

    return nl.activation(formula)


def check_first_order(f):
    gradient, step = f.vjp(DY, X), 1e-6 * np.eye(3)
    assert_array_equal(gradient[0], 0)
    assert_allclose(gradient[1], (f(X[1] + step) - f(X[1] - step)) @ DY[1] / 2e-6, rtol=1e-6, atol=1e-7)


def test_softmax_of_a_row_of_zeros():
    f = nl.activation(lambda x: np.where(x.sum(**ROW) > 0, nl.softmax(x / x.sum(**ROW)), 0))
    assert f.vjp(DY[0], X[0]).tolist() == f.jvp(DY[0], X[0]).tolist() == [0, 0, 0]


@pytest.mark.parametrize("function", ROW_FUNCTIONS)
def test_each_row_function(function):
    check_first_order(f := guarded(function, "by row"))
    assert_array_equal(f.jvp(DY, X)[0], 0)


@pytest.mark.parametrize("most_joints", [1, pullback._MOST_JOINTS])
@pytest.mark.parametrize("selection", SELECTIONS)
def test_each_selection(selection, most_joints, monkeypatch):
    monkeypatch.setattr(pullback, "_MOST_JOINTS", most_joints)
    check_first_order(guarded("softmax", selection))


@pytest.mark.parametrize(
    ("function", "selection"),
    [
        ("softmax", "by entry"),
        ("logsumexp", "twice"),
        *(pytest.param(name, "by row", marks=pytest.mark.slow) for name in ("log_softmax", "entmax", "layer_norm")),
    ],
)
def test_second_order_in_every_mode(function, selection):
    f, x, dy = guarded(function, selection), torch.tensor(X[0]), torch.tensor(DY[0])

    def reverse(x):
        return torch.func.vjp(f, x)[1](dy)[0]

    def forward(x):
        return torch.func.jvp(f, (x,), (dy,))[1]

    for inner in (reverse, forward):
        assert_array_equal(torch.func.vjp(inner, x)[1](torch.ones_like(x))[0], 2 * dy)
        assert_array_equal(torch.func.jvp(inner, (x,), (torch.ones_like(x),))[1], 2 * dy)


def test_jax():
    f, x = guarded("softmax", "by row"), jax.numpy.zeros(3)
    assert_array_equal(jax.grad(lambda x: f(x) @ DY[0])(x), 0)
    assert_array_equal(jax.hessian(lambda x: f(x) @ DY[0])(x), np.diag(2 * DY[0]))


def test_other_devices(by_operations):
    x = torch.zeros(3, requires_grad=True)
    assert torch.autograd.grad(guarded("softmax", "by entry")(x), x, torch.ones(3))[0].tolist() == [0, 0, 0]
