"""nonlin.webgpu.apply, through wgpu."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import random_rows
from export import cases, shaders
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import nonlin as nl
from nonlin.runtime import webgpu as runtime
from nonlin.webgpu import apply


def normal(*shape):
    return (np.random.default_rng(0).standard_normal(shape) * 3).astype(np.float32)


@pytest.mark.parametrize("name", cases.ELEMENTWISE)
def test_tails_hold(name):
    f, x = cases.ELEMENTWISE[name], shaders.inputs(30_000)
    for order in (0, 1):
        print(f"order {order}: {shaders.check(name, f, x, apply(f, x, order=order), order):.1f} ULP")


def test_shader_traps():
    assert apply("tanh", np.float32([44, 100])).tolist() == [1, 1]
    assert apply("gelu_tanh", np.float32([-13.24, 50])).tolist() == [0, 50]


@pytest.mark.parametrize("name", cases.GATED)
def test_gated_inputs_broadcast(name):
    gate, up = normal(7, 33), normal(33, 2)[:, 1]
    cases.assert_close(apply(name, gate, up), cases.GATED[name](gate.astype(float), up.astype(float)), 1e-4)


def test_own_formula():
    def call(name, x):
        return apply(cases.everything, x, order=int(name.endswith("derivative")))

    cases.check_own_formula(call, "float32")


def test_an_input_that_only_a_derivative_reads_is_not_bound():
    f = nl.activation(lambda x, like: nl.straight_through(x - x.max(-1, keepdims=True), like))
    assert apply(f, [1.0, 3.0], [5.0, 7.0]).tolist() == [-2, 0]


def test_several_results_and_labels():
    @nl.activation
    def scores(z, labels):
        return z - z.mean(-1, keepdims=True), np.take_along_axis(z, labels[..., None], -1), z.argmax(-1), 2 * z

    z, labels = normal(4, 300), np.array([0, 299, 7, 7])
    for got, want in zip(apply(scores, z, labels), scores(z, labels), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        cases.assert_close(got, want, 1e-5, 1e-6)


def test_whole_export_compiles():
    runtime._device().create_shader_module(code=nl.export(cases.ALL, "wgsl", shader=True))


@pytest.mark.parametrize("name", cases.ROWS)
def test_rows_of_any_length(name):
    for x in cases.rows_to_try("float32"):
        shaders.check_rows(name, apply(cases.ROWS[name], x), cases.ROWS[name](x.astype(float)))


@pytest.mark.slow
@settings(max_examples=40)
@given(st.sampled_from(list(cases.ON_LOGITS)), array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5), st.data())
def test_axes_masks_scales_and_biases(name, shape, data):
    axis = data.draw(
        st.none() | st.lists(st.sampled_from(range(len(shape))), unique=True).map(tuple) if shape else st.none()
    )
    x = normal(*shape) if shape else np.float32(2)
    options = {
        "axis": axis,
        "scale": 0.5,
        "bias": np.cos(np.ones(shape[-1:]).cumsum()).reshape(shape[-1:]),
        "where": x < 2,
    }
    if name == "logsumexp":
        options["keepdims"] = data.draw(st.booleans())
    x = np.where(options["where"], x, np.float32(np.nan))
    got, want = apply(cases.ROWS[name], x, **options), cases.ROWS[name](x.astype(float), **options)
    assert got.shape == np.shape(want)
    cases.assert_close(got, want, 1e-5, 1e-6)


@pytest.mark.slow
def test_forty_million_values():
    x = np.resize(normal(1009), 40_000_000)
    assert x.size > runtime.BINDING_ELEMENTS > runtime.WORKGROUPS_PER_DIMENSION * 64
    assert np.array_equal(apply("relu", x), np.maximum(x, 0))


def test_more_rows_than_workgroups():
    x = normal(70_001, 3)
    shaders.check_rows("softmax", apply("softmax", x), nl.softmax(x.astype(float)))


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.ON_LOGITS)
def test_rows_past_the_limits(name, monkeypatch):
    monkeypatch.setattr(runtime, "BINDING_ELEMENTS", 2048)
    monkeypatch.setattr(runtime, "LONGEST_ROW", 1024)
    for cols in (700, 4096, 5003):
        x, mask = normal(6, cols), normal(cols) < 2
        x[1], x[2, -1], x[3, :2], x[4, 0] = -np.inf, 40, np.inf, np.nan
        shaders.check_rows(name, apply(cases.ROWS[name], x, where=mask), cases.ROWS[name](x.astype(float), where=mask))


@pytest.mark.slow
@pytest.mark.parametrize("longest", [64, 1024])
def test_random_row_formulas_and_their_gradients(longest, monkeypatch):
    monkeypatch.setattr(runtime, "LONGEST_ROW", longest)
    x, weight = normal(3, 150) / 4, 1 + normal(150) / 40
    for f, _ in random_rows.draw(6, seed=0):
        backward = nl.activation(lambda x, weight: f.vjp(f(x, weight), x, weight))  # noqa: B023 (it is traced at once)
        for each in (f, backward):
            want = each(x.astype(float), weight.astype(float))
            cases.assert_close(apply(each, x, weight), want, 1e-4, 1e-4 * np.abs(want).max())


def test_a_row_too_long_to_search_is_refused():
    with pytest.raises(ValueError, match="rows of up to 262,144"):
        apply("sparsemax", np.zeros(262_145, np.float32))


def test_new_parameter_values_share_a_pipeline(monkeypatch):
    x = normal(100)
    apply(nl.leaky_relu, x, slope=0.1)
    monkeypatch.setattr(runtime, "WgslPrinter", None)
    np.testing.assert_array_equal(apply(nl.leaky_relu, x[:7], slope=2), np.where(x > 0, x, 2 * x)[:7])


def test_a_parameter_keeps_its_digits():
    x = np.float32([0.3, 0.3000001, -0.3])
    cases.assert_close(apply(nl.soft_shrink, x, lambd=0.3), nl.soft_shrink(x.astype(float), 0.3), 1e-4)


def test_dtypes_and_shapes():
    assert apply("gelu", np.float16([1])).dtype == np.float16
    assert apply("gelu", [1, 2]).dtype == apply("gelu", 1.0).dtype == np.float32
    assert apply("gelu", np.zeros((3, 0))).shape == (3, 0)
    x, slope = normal(4, 3).astype(">f4").T, np.arange(4)
    np.testing.assert_array_equal(apply(nl.prelu, x, slope), nl.prelu(x, slope))


def test_from_many_threads():
    x = normal(8, 1000)
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(lambda row: apply("mish", row), x)), apply("mish", x))


def test_bad_calls():
    with pytest.raises(TypeError, match="real numbers"):
        apply("gelu", np.array([1j]))
    with pytest.raises(ValueError, match="alpha != 0"):
        apply("celu", normal(3), alpha=0)
    with pytest.raises(TypeError, match="takes no order"):
        apply("softmax", normal(3), order=1)


@pytest.mark.linux
@pytest.mark.parametrize(
    ("setup", "advice"), [("pass", "mesa-vulkan-drivers"), ("sys.modules['wgpu'] = None", "pip install wgpu")]
)
def test_says_what_to_install(tmp_path, setup, advice):
    nowhere = str(tmp_path / "none.json")
    no_drivers = {**os.environ, "VK_ICD_FILENAMES": nowhere, "__EGL_VENDOR_LIBRARY_FILENAMES": nowhere}
    script = f"import sys, nonlin; {setup}; nonlin.webgpu.apply('relu', [1.0])"
    done = subprocess.run([sys.executable, "-c", script], env=no_drivers, capture_output=True, text=True)
    assert advice in done.stderr.splitlines()[-1]
