"""Functions along an axis take two routes: our kernels on one CPU device, and XLA's own operations anywhere else."""

import os
import subprocess
import sys

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from ecosystem.row_functions import ROW_FUNCTIONS
from numpy.testing import assert_allclose

import nonlin as nl
from nonlin import accuracy

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.normal(0, 2, (2, 6, 9)).astype(np.float32), RANDOM.integers(0, 9, (2, 6))
EVERY = {name: getattr(nl, name) for name in ("softmax", "log_softmax", "logsumexp")} | ROW_FUNCTIONS


def by_operations(f, *args):
    exported = jax.export.export(jax.jit(f))(*args)
    assert "custom_call @nonlin" not in exported.mlir_module()
    return exported.call(*args)


def by_kernels(f, *args):
    lowered = jax.jit(f).lower(*args)
    assert "custom_call @nonlin" in lowered.as_text()
    return lowered.compile()(*args)


each_route = pytest.mark.parametrize("route", [by_operations, by_kernels])


@pytest.mark.parametrize(
    ("name", "route"), [*((name, by_operations) for name in EVERY), ("logsumexp", by_kernels), ("spread", by_kernels)]
)
def test_bounds_special_rows_and_gradients(name, route):
    f, x = EVERY[name], np.concatenate([RANDOM.normal(0, spread, (8, 300)) for spread in (0.01, 1, 8)]).astype("f4")
    x[0], x[1, :2], x[2, 0], x[3, ::2], x[4, 0], x[5] = -np.inf, np.inf, np.nan, -np.inf, 30, 1e6 + x[-1]
    dy = RANDOM.normal(size=f(x).shape).astype(np.float32)

    def both(x):
        y, pull = jax.vjp(f, x)
        return y, pull(dy)[0]

    y, dx = map(np.asarray, route(both, x))
    assert_allclose(y, f(x), rtol=1e-4, atol=2e-6)
    assert_allclose(dx, f.vjp(dy, x), rtol=1e-4, atol=1e-5)
    if f.definition.bound and not name.endswith("norm"):
        assert accuracy.measure_rows(f, x[3:], got=y[3:]).passes


@each_route
def test_the_norms_hold_their_bounds(route):
    x = np.concatenate([X[0], X[0] * 1e30, X[0] + 1e6])
    for f in (nl.rms_norm, nl.layer_norm):
        assert accuracy.measure_rows(f, x, got=np.asarray(route(f, x))).passes


@each_route
def test_tails(route):
    x = np.tile(np.float32([0, -18]), (20, 1))
    top, gradient = route(jax.vmap(jax.value_and_grad(lambda x: nl.cross_entropy(x, 0))), x)
    assert_allclose(top, 1.5230e-8, rtol=1e-4)
    assert_allclose(gradient, np.tile([-1.5230e-8, 1.5230e-8], (20, 1)), rtol=1e-4)
    assert_allclose(route(lambda x: nl.swiglu(x - 105, 1e30), x[:, 0]), -2.6318e-14, rtol=1e-4)


def test_transformations_of_a_model_agree_with_finite_differences():
    def loss(weight, x, labels):
        hidden = nl.rms_norm(nl.entmax(x, alpha=1.3) + nl.sparsemax(x * weight, 0), weight)
        return nl.cross_entropy(ROW_FUNCTIONS["softmax_with_sink"](hidden) + x, labels, label_smoothing=0.1)

    def scanned(weight):
        step = jax.checkpoint(lambda total, pair: (total + loss(weight, *pair), None))
        return jax.lax.scan(step, 0.0, (X, LABELS))[0]

    def exact(weight):
        return sum(loss(weight, x, labels) for x, labels in zip(X.astype(float), LABELS, strict=True))

    def slopes(f, at):
        return np.array([(f(at + step) - f(at - step)) / 2e-4 for step in 1e-4 * np.eye(len(at))])

    weight = np.linspace(0.5, 1.5, 9)
    assert_allclose(jax.jit(jax.grad(scanned))(weight), slopes(exact, weight), atol=1e-6)
    curvature = jax.jit(jax.vmap(jax.hessian(loss), (None, 0, 0)))(weight, X, LABELS).sum(0)
    assert_allclose(curvature, slopes(lambda at: slopes(exact, at), weight), atol=1e-5)


def test_kernels_read_any_dtype_and_share_large_calls(thread_count):
    x, where = RANDOM.normal(size=(300, 1000)).astype(jnp.bfloat16), RANDOM.random(1000) < 0.9
    want = nl.softmax(x, 0, scale=np.float32(0.5), where=where)
    for count in (1, 2):
        thread_count(count)
        got = by_kernels(lambda x, where: nl.softmax(x, 0, scale=0.5, where=where), x, where)
        np.testing.assert_array_equal(got, want, strict=True)
    assert by_kernels(nl.logsumexp, np.zeros((50, 0), np.int8)).tolist() == [-np.inf] * 50


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_no_kernel(platform):
    traced = jax.jit(jax.grad(lambda x: nl.softmax(x)[0, 0, 0])).trace(X)
    assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()


def test_another_process_runs_a_kernel_from_the_compilation_cache(tmp_path):
    script = """
import jax, numpy as np, nonlin as nl
jax.monitoring.register_event_listener(lambda event, **_: print(event))
x = np.arange(99, dtype="float32")
assert np.array_equal(jax.jit(nl.softmax)(x), nl.softmax(x))
"""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for is_cached in (False, True):
        events = subprocess.check_output([sys.executable, "-c", script], env=os.environ | cache, text=True)
        assert ("cache_hits" in events) == is_cached


def test_a_call_with_no_plan_in_this_process_raises():
    by_kernels(nl.softmax, X)
    with pytest.raises(Exception, match="lower it again"):
        jax.ffi.ffi_call("nonlin", jax.ShapeDtypeStruct((), "float32"))(X, plan=np.int64(1)).block_until_ready()
