"""Run by test_jax_transforms.py on four CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import nonlin as nl

set_mesh = jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh  # its name in JAX 0.7.0
x = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
beta = np.linspace(0.5, 2, 4, dtype=np.float32)[:, None]


def layer(x, beta):
    return (
        nl.log_softmax(nl.swish(x, beta), 0) + nl.truncated_softmax(x, 0, top_k=2) + nl.logsumexp(x, 0, keepdims=True)
    )


def model(x):
    return nl.cross_entropy(nl.sparsemax(nl.layer_norm(x, beta)) + nl.swiglu(x, x), np.arange(4))


def gradients(f):
    return jax.jit(jax.grad(lambda x, beta: (f(x, beta) ** 2).sum(), (0, 1)))


def check(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), got, want)


want, of_model = gradients(layer)(x, beta), jax.jit(jax.value_and_grad(model))(x)
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), axis_types=(kind, kind))
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows", "columns")))
    for f in (nl.gelu, nl.softmax):
        assert f(sharded).sharding.is_equivalent_to(sharded.sharding, 2)
        check(f(sharded), f(x))
    with set_mesh(mesh):
        check(gradients(layer)(sharded, beta), want)
        check(jax.jit(jax.value_and_grad(model))(sharded), of_model)
        check(nl.relu(jnp.where(sharded > 0, 1.0, -1.0)), x > 0)  # a weak type
        check(jax.vmap(jax.grad(lambda x: nl.logsumexp(x)))(sharded), nl.softmax(x))

columns, whole = PartitionSpec(None, "columns"), PartitionSpec()
mesh = jax.make_mesh((4,), ("columns",), axis_types=(AxisType.Auto,))
mapped = jax.shard_map(layer, mesh=mesh, in_specs=(columns, whole), out_specs=columns)
check(gradients(mapped)(x, beta), want)
check(gradients(mapped)(x, np.float32(1.5)), gradients(layer)(x, np.float32(1.5)))

# JAX 0.6 gave 0.145 here.
sigmoid = jax.shard_map(nl.sigmoid, mesh=mesh, in_specs=PartitionSpec("columns"), out_specs=PartitionSpec("columns"))
check(jax.grad(lambda x: (sigmoid(x) ** 2).sum())(jnp.full(4, -2.0)), np.full(4, 0.025031))
