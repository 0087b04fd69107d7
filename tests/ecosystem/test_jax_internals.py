"""When an assumption about JAX or XLA fails, calls are slower but still right."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.interpreters.xla
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import nonlin as nl
from nonlin.frontends.jax import custom_call, internals

X = np.random.default_rng(0).normal(size=(5, 40)).astype(np.float32)
HEADER = internals._read_header()


@pytest.fixture
def probe_again(monkeypatch):
    """Makes a probe run anew until the test ends. The real ones keep their results, since XLA keeps our handler."""

    def probe_again(module, name):
        monkeypatch.setattr(module, name, internals.probe(getattr(module, name).__wrapped__.__wrapped__))

    jax.clear_caches()
    yield probe_again
    jax.clear_caches()


def calls_our_kernel():
    step = jax.jit(jax.value_and_grad(lambda x: nl.logsumexp(x).sum()))
    assert_allclose(step(X)[1], scipy.special.softmax(X, -1), rtol=1e-5)
    return "custom_call @nonlin" in step.lower(X).as_text()


def test_every_probe_passes_on_this_release():
    assert internals.ffi_layout_is_known() and internals.eager_evaluator()
    assert calls_our_kernel()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1"),
        ("XLA_FFI_Args args;", "int64_t added;\nXLA_FFI_Args args;"),
        ("void** args;", "void** args;\nint64_t added;"),
        ("struct XLA_FFI_Buffer {", "struct XLA_FFI_Tensor {"),
    ],
)
def test_a_changed_struct_leads_to_plain_operations(old, new, probe_again, monkeypatch):
    assert old in HEADER
    monkeypatch.setattr(internals, "_read_header", lambda: HEADER.replace(old, new))
    probe_again(internals, "ffi_layout_is_known")
    probe_again(custom_call, "lowering_rule")
    assert not calls_our_kernel()


def test_a_refused_handler_leads_to_plain_operations(probe_again, monkeypatch):
    monkeypatch.delattr(jax.ffi, "register_ffi_target")
    probe_again(custom_call, "lowering_rule")
    assert not calls_our_kernel()


def test_an_unknown_lowering_context_leads_to_plain_operations(probe_again, monkeypatch):
    is_local = internals.lowers_for_one_local_device
    monkeypatch.setattr(internals, "lowers_for_one_local_device", lambda _: is_local(SimpleNamespace()))
    assert not calls_our_kernel()


def test_eager_calls_without_apply_primitive(probe_again, monkeypatch):
    monkeypatch.delattr(jax.interpreters.xla, "apply_primitive")
    probe_again(internals, "eager_evaluator")
    assert internals.eager_evaluator() is None
    with jax.disable_jit():
        assert_allclose(nl.softmax(jnp.asarray(X)), scipy.special.softmax(X, -1), rtol=1e-5)
        assert jax.grad(nl.sigmoid)(0.0) == 0.25
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        nl.softmax(X * np.nan, bias=jnp.zeros(()))


def run_python(script, **variables):
    return subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True)


def test_results_keep_their_bits_without_the_fast_path():
    script = """
import jax, numpy as np, nonlin as nl
x = np.linspace(-9, 9, 999, dtype="float32")
assert np.array_equal(jax.jit(nl.softmax)(x), nl.softmax(x))
"""
    result = run_python(script, NONLIN_FAST_PATH="0")
    assert result.returncode == 0, result.stderr


def test_an_old_release_is_refused_but_numpy_arrays_still_work():
    script = """
import jax, nonlin as nl
jax.__version__, jax.__version_info__ = "0.6.2", (0, 6, 2)
print(nl.relu([1.0]))
nl.relu(jax.numpy.ones(1))
"""
    result = run_python(script)
    assert result.stdout == "[1.]\n"
    assert "ImportError: nonlin needs JAX 0.7 or later, but this is 0.6.2" in result.stderr
