"""A meaningless parameter raises ValueError. Where the host cannot read it, the results that it feeds are NaN."""

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin.frontends.pytorch.frontend import TorchFrontend

X = np.float32([[1, 5, 2, -1], [0, -3, 2, 1]])
# An activation, a parameter, a good value and a meaningless one.
CASES = [
    (nl.truncated_softmax, "scale", 2, np.inf),
    (nl.truncated_softmax, "top_p", 0.9, 0),
    (nl.logsumexp, "scale", 2, np.inf),
    (nl.hardmax, "scale", 2, np.nan),
    (nl.rms_norm, "eps", 0.1, -1),
    (nl.celu, "alpha", 2, 0),
    (nl.hard_tanh, "low", -2, 3),
    (nl.soft_shrink, "lambd", 1, -1),
    (nl.activation(lambda x, a=0.0: np.where(x > a, x, 0)), "a", 1, np.nan),
]
each_case = pytest.mark.parametrize(
    ("f", "name", "good", "bad"), CASES, ids=[f"{f.__name__}-{n}" for f, n, *_ in CASES]
)


def assert_only_the_second_row_is_nan(f, name, good, y, gradient):
    want = f(X, **{name: good})
    assert_allclose(y[0], want[0], rtol=1e-5)
    assert_allclose(gradient[0], f.vjp(want, X, **{name: good})[0], rtol=1e-4, atol=1e-6)
    assert np.isnan(y[1]).all() and np.isnan(gradient[1]).all()


@each_case
def test_jax(f, name, good, bad):
    values = np.float32([[good], [bad]])
    with pytest.raises(ValueError, match=name):
        f(jnp.asarray(X), **{name: values})

    @jax.jit
    def run(x, values):
        y, pullback = jax.vjp(lambda x: f(x, **{name: values}), x)
        return y, pullback(jnp.nan_to_num(y))[0]

    assert_only_the_second_row_is_nan(f, name, good, *run(X, values))


@pytest.mark.parametrize(("f", "name", "good", "bad"), CASES[2::3])
def test_torch_compile_and_export(f, name, good, bad):
    class Model(torch.nn.Module):
        def forward(self, x, values):
            return f(x, **{name: values})

    x, values = torch.tensor(X, requires_grad=True), torch.tensor([[good], [bad]], dtype=torch.float32)
    exported = torch.export.export(Model(), (x, values)).module()
    torch.compiler.reset()
    for run in (torch.compile(Model(), fullgraph=True, backend="aot_eager"), exported):
        y = run(x, values)
        (gradient,) = torch.autograd.grad(y, x, y.detach().nan_to_num())
        assert_only_the_second_row_is_nan(f, name, good, y.detach().numpy(), gradient.numpy())


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize(("f", "name", "good", "bad"), CASES[2::3])
def test_a_parameter_on_a_gpu(f, name, good, bad, by_triton, monkeypatch):
    monkeypatch.setattr(TorchFrontend, "readable", lambda self, x: None)  # the emulator's tensors lie on the host
    x = torch.tensor(X, requires_grad=True)
    y = f(x, **{name: torch.tensor([[good], [bad]], dtype=torch.float32)})
    (gradient,) = torch.autograd.grad(y, x, y.detach().nan_to_num())
    monkeypatch.undo()
    assert_only_the_second_row_is_nan(f, name, good, y.detach().numpy(), gradient.numpy())


def test_one_bad_entry_spoils_only_what_it_feeds():
    lazy = da.from_array(np.float32([[1, 1, 1, 1], [1, np.inf, 1, 1]]), 2)
    assert np.isnan(nl.softmax(X, scale=lazy).compute(scheduler="sync")).sum(-1).tolist() == [0, 4]
    assert np.isnan(nl.prelu(X, lazy).compute(scheduler="sync")).sum(-1).tolist() == [0, 1]
    f = nl.activation(lambda x, a=0.0: (x * 2, np.where(x > a, x, 0).argmax(-1)))
    doubled, top = f(X, da.from_array(np.float32([[0], [np.nan]])))
    assert_array_equal(doubled.compute(scheduler="sync"), 2 * X)
    assert top.compute(scheduler="sync").tolist() == [1, -1]


def test_a_checked_parameter_gets_no_guard():
    def operations(alpha):
        return len(jax.jit(lambda x: nl.celu(x, alpha)).lower(X).as_text().splitlines())

    assert operations(np.float32([2])) < operations(jnp.float32([2]))


def test_a_parameter_that_a_formula_computes():
    f = nl.activation(lambda x, t=1.0: nl.softmax(x, scale=1 / t))
    y, gradient = f(X, np.float32([[2], [0]])), f.vjp(X, X, np.float32([[2], [0]]))
    assert_allclose((y[0], gradient[0]), (nl.softmax(X / 2)[0], nl.softmax.vjp(X, X, scale=0.5)[0]), rtol=1e-6)
    assert np.isnan(y[1]).all() and np.isnan(gradient[1]).all()
    either = nl.activation(lambda x, a=1.0: np.where(a != 0, nl.celu(x, a), nl.relu(x)))
    assert_array_equal((either(X, 0.0), either.derivative(X, 0.0)), (nl.relu(X), X > 0))
    with pytest.raises(ValueError, match="alpha != 0"):
        nl.activation(lambda x: nl.celu(x, 0))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_float64_takes_parameters_beyond_float32(convert):
    x = convert(np.array([-1e-60, -1e50]))
    for _ in range(4):  # a fast path takes the later ones
        assert_allclose(nl.softcap(x, 1e50), [-1e-60, -1e50 * np.tanh(1)], rtol=1e-14)
        assert_allclose(nl.celu.bind(alpha=1e-60)(x), [1e-60 * np.expm1(-1), -1e-60], rtol=1e-14)
        assert_allclose(nl.swiglu.packed(x, layout="gate_first", beta=1e60), [1e-10 / (1 + np.e)], rtol=1e-14)
    assert_allclose(nl.activation(lambda x: nl.softcap(x, 1e50))(x), nl.softcap(x, 1e50), rtol=1e-14)
    for f in (nl.softcap.bind(cap=1e50), nl.celu.bind(alpha=1e-60)):
        with pytest.raises(ValueError, match="in float32"):
            f(convert(X))
    with pytest.raises(ValueError, match="must be finite"):
        nl.softcap(x, np.inf)


def test_float64_in_jax():
    with jax.enable_x64():
        assert_allclose(nl.softcap(jnp.array([1e50]), 1e50), [1e50 * np.tanh(1)], rtol=1e-14)
        with pytest.raises(ValueError, match="in float32"):
            nl.softcap(jnp.asarray(X), 1e50)


def test_a_jacobian_checks_too():
    with pytest.raises(ValueError, match="eps >= 0"):
        nl.rms_norm.jacobian(X, eps=-1)


def test_none_and_shapes_as_pytorch_passes_them():
    tiny = X * 1e-4
    assert_allclose(nl.rms_norm(tiny, eps=None), torch.rms_norm(torch.tensor(tiny), (4,)), rtol=1e-6)
    assert_array_equal(nl.rms_norm.bind(eps=None)(tiny), nl.rms_norm(tiny, eps=None))
    assert_array_equal(nl.truncated_softmax(X, top_p=None, min_p=None), nl.truncated_softmax(X))
    for call in (lambda: nl.rms_norm(X, (4,)), lambda: nl.layer_norm(X, [4]), lambda: nl.rms_norm.bind(weight=(4,))):
        with pytest.raises(TypeError, match="normalized_shape"):
            call()
    assert_array_equal(nl.rms_norm(X, [4.0]), 4 * nl.rms_norm(X))
