import pickle

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import nonlin as nl

X = jnp.asarray(np.random.default_rng(0).normal(size=(4, 4)), jnp.float32)
LABELS = jnp.arange(4)
USES = [
    lambda w: nl.prelu(X, w),
    lambda w: nl.prelu.bind(slope=w)(X),
    lambda w: nl.tanh.vjp(w, w) + nl.tanh.jvp(w, w) + nl.tanh.jacobian(w),
    lambda w: nl.reglu.packed(w, layout="gate_last") + nl.reglu.packed.jvp(w, w, layout="gate_last"),
    lambda w: nl.reglu.packed.jacobian(w, layout="gate_last"),
    lambda w: nl.cross_entropy(X, LABELS, weight=w),
]


def test_a_param_has_the_gradient_of_its_array_in_every_method():
    def losses(w, matrix):
        return sum(jnp.sum(use(w) ** 2) for use in USES) + nl.gated_mlp(X, matrix, matrix, matrix, nl.reglu).sum()

    differentiate, arrays = jax.jit(jax.grad(losses, (0, 1))), (abs(X[0]), X)
    for got, want in zip(differentiate(*map(nnx.Param, arrays)), differentiate(*arrays), strict=True):
        np.testing.assert_array_equal(got[...], want)


@pytest.mark.parametrize("options", [{}, {"ref": True}])
def test_a_bound_param_is_read_at_each_call(options):
    f = nl.prelu.bind(slope=(slope := nnx.Param(jnp.array(1.0), **options)))
    slope[...] = 2.0
    assert f(-1.0) == -2
    with pytest.raises(TypeError, match=r"Param.*gradient"):
        nl.relu([slope])


def test_a_formula_cannot_capture_a_param():
    w = nnx.Param(jnp.array(0.5))
    for formula in (lambda x: w * x, lambda x: x * w[...], lambda x: nl.prelu(x, w), lambda x: x * nl.tanh(w)):
        with pytest.raises(nl.FormulaError, match="cannot hold"):
            nl.activation(formula)


def test_modules_hold_activations():
    own = nl.activation(lambda x, a=2.0: x + nl.tanh(a * x)).bind(a=3)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), own, nl.get("glu", source="jax"))
    copy = nnx.merge(*pickle.loads(pickle.dumps((nnx.graphdef(nnx.Sequential(own)), nnx.State({})))))
    np.testing.assert_array_equal(copy(X), own(X))
    gradient = nnx.jit(nnx.grad(lambda model: model(X).sum()))(model)
    assert all(np.all(leaf != 0) for leaf in jax.tree.leaves(gradient))
    layer = flax.linen.Sequential([flax.linen.Dense(4), own])
    assert layer.apply(layer.init(jax.random.key(0), X), X).shape == X.shape
