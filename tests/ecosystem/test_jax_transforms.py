import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ecosystem.selection import quick_and_slow

import nonlin as nl

X = jnp.asarray(np.random.default_rng(0).normal(size=(3, 4)), jnp.float32)
MASK = np.array([True, True, False, True])
# Each of ours beside the same function in JAX's own operations, of an array and a parameter.
PAIRS = {
    "swish": (nl.swish, lambda x, beta: x * jax.nn.sigmoid(beta * x)),
    "softmax": (lambda x, b: nl.softmax(x, 0, scale=b), lambda x, b: jax.nn.softmax(b * x, 0)),
    "swiglu": (nl.swiglu, lambda gate, up: jax.nn.silu(gate) * up),
    "log_softmax": (lambda x, b: nl.log_softmax(x, bias=b), lambda x, b: jax.nn.log_softmax(x + b)),
    "logsumexp": (
        lambda x, b: nl.logsumexp(x, bias=b, where=MASK),
        lambda x, b: jax.nn.logsumexp(x + b, -1, where=MASK),
    ),
}


def loss(f):
    return lambda *args: jnp.sin(f(*args)).sum()


def scanned(f):
    return lambda x, b: jax.lax.scan(lambda total, x: (total + loss(jax.checkpoint(f))(x, b), None), 0.0, x[None])[0]


def transforms(f, x, b):
    both = (0, 1)
    return {
        "grad": jax.grad(loss(f), both)(x, b),
        "jacfwd": jax.jacfwd(f, both)(x, b),
        "forward over reverse": jax.hessian(loss(f), both)(x, b),
        "reverse over reverse": jax.jacrev(jax.grad(loss(f), 1))(x, b),
        "reverse over forward": jax.jacrev(jax.jacfwd(loss(f), 1))(x, b),
        "vmap": jax.vmap(jax.jacfwd(f), (None, 1))(x, x.T * b[:, None]),
        "scan and checkpoint": jax.grad(scanned(f), both)(x, b),
    }


def assert_trees_close(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5), got, want)


@pytest.mark.parametrize("name", quick_and_slow(["swish", "softmax", "logsumexp"], PAIRS))
def test_transformations_agree_with_jax(name):
    b = jnp.array([0.5, 0.0, 2.0, -1.0])  # the zero makes a slope vanish whose own derivative does not
    ours, theirs = (jax.jit(transforms, static_argnums=0)(f, X, b) for f in PAIRS[name])
    assert_trees_close(ours, theirs)


def test_second_derivatives_hold_their_tails():
    assert jax.grad(jax.grad(nl.sigmoid))(20.0) == pytest.approx(-2.0612e-9, rel=1e-4, abs=0)
    assert jax.jacfwd(jax.grad(nl.gelu))(-8.0) == pytest.approx(nl.gelu.derivative(-8.0, order=2), rel=1e-5, abs=0)


def test_work_lifted_out_of_a_loop_keeps_our_derivatives():
    def curvature(f):
        def looped(w):
            return jax.lax.scan(lambda c, _: (c + jnp.sin(f(wide * w) + c), None), wide, length=2)[0].sum()

        return jax.jit(jax.grad(jax.grad(looped)))(1.5)

    wide, rounded = jnp.tile(X, (2, 2)), nl.activation(lambda x: nl.straight_through(np.round(x), x))
    theirs = curvature(lambda x: jax.nn.softmax(x + jax.lax.stop_gradient(jnp.round(x) - x)))
    assert_trees_close(curvature(lambda x: nl.softmax(rounded(x))), theirs)


def test_linearize_and_transpose_without_jit():
    _, push = jax.linearize(nl.softmax, X)
    assert_trees_close(push(X), nl.softmax.jvp(np.asarray(X), np.asarray(X)))
    assert_trees_close(jax.linear_transpose(push, X)(X)[0], nl.softmax.vjp(np.asarray(X), np.asarray(X)))


def test_transposing_nested_forward_mode():
    def transposed(f):
        def curvature(tangent):
            return jax.jvp(lambda x: jax.jvp(f, (x,), (tangent,))[1], (X,), (X,))[1]

        return jax.jit(jax.linear_transpose(curvature, X))(X)

    assert_trees_close(transposed(nl.tanh), transposed(jnp.tanh))
    assert_trees_close(transposed(nl.softmax), transposed(jax.nn.softmax))


def test_methods_give_jax_arrays_with_numpys_values():
    def methods(x):
        return [
            nl.gelu.derivative(x, order=2),
            nl.logsumexp.vjp(x[:, 0], x),
            nl.logsumexp(x, keepdims=True),
            nl.prelu.vjp(x, x, x[0], wrt=("x", "slope")),
            nl.swiglu.jvp((x, x), x, x),
            nl.softmax.jacobian(x),
            nl.swiglu.packed(x, layout="gate_last"),
            nl.swiglu.packed.vjp(x[:, :2], x, layout="interleaved"),
            nl.swiglu.packed.jacobian(x, layout="gate_first"),
            nl.gated_mlp(x, x, x, x.T),
        ]

    assert_trees_close(jax.jit(methods)(X), methods(np.asarray(X)))


def test_a_new_parameter_value_does_not_recompile():
    compiles = []

    def listen(event, *_, **__):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for slope in (0.1, 0.2, 3):
            assert np.asarray(nl.leaky_relu(X, slope)).min() == pytest.approx(slope * np.asarray(X).min())
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(compiles) == 1


def test_strict_promotion_settings():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        gradient = jax.grad(lambda x, b: nl.softmax(x, bias=b)[0, 0], 1)(X.astype(jnp.bfloat16), X[0])
    assert gradient.shape == (4,)


def test_sharded_arrays():
    """In a process of its own, since the number of devices is fixed when JAX starts."""
    script = Path(__file__).with_name("jax_sharded.py")
    options = {"JAX_NUM_CPU_DEVICES": "4", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    subprocess.run([sys.executable, script], env=os.environ | options, check=True)
