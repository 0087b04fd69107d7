"""Parameters that the caller passes, summed gradients, packed forms and several results, in C, Zig and WGSL."""

import numpy as np
import pytest
import random_rows
from export import documented

import nonlin as nl

slow = pytest.mark.slow
SHAPES = [(3, 7), (1, 1), (5, 18), (2, 300)]


@nl.activation
def add_and_norm(x, residual, weight=1.0):
    total = x + residual
    return total, nl.rms_norm(total, weight), total.argmax(-1), (total * total).mean(-1)


@nl.activation
def pair(x, gain=2.0):
    return np.tanh(gain * x), x * x


# Each case has a function, and the span of each argument that it takes, in order.
CASES = {
    "norm": (nl.rms_norm, {"x": "element", "weight": "column", "eps": "scalar"}),
    "layer": (nl.layer_norm, {"x": "element", "weight": "row", "bias": "column", "eps": "row"}),
    "attend": (nl.softmax, {"x": "element", "scale": "scalar", "bias": "column", "where": "element"}),
    "cut": (nl.truncated_softmax, {"x": "element", "top_k": "row", "top_p": "scalar", "where": "column"}),
    "channels": (nl.prelu, {"x": "element", "slope": "column"}),
    "steep": (nl.swish, {"x": "element", "beta": "scalar"}),
    "outer": (nl.swiglu, {"gate": "row", "up": "column", "beta": "element"}),
    "own": (nl.activation(lambda x, w: nl.rms_norm(x, w)), {"x": "element", "w": "column"}),
    "block": (add_and_norm, {"x": "element", "residual": "element", "weight": "column"}),
    "pair": (pair, {"x": "element", "gain": "scalar"}),
    "loss": (nl.cross_entropy.bind(reduction="none"), {"logits": "element", "labels": "row", "weight": "column"}),
    "total": (
        nl.cross_entropy.bind(reduction="sum", softcap=3),
        {"logits": "element", "labels": "row", "ignore_index": "scalar", "label_smoothing": "scalar"},
    ),
    "soft": (nl.cross_entropy.bind(reduction="none"), {"logits": "element", "labels": "element"}),
    "binary": (
        nl.binary_cross_entropy.bind(reduction="sum"),
        {"logits": "element", "labels": "element", "pos_weight": "column"},
    ),
    "entropy": (nl.entropy, {"logits": "element", "scale": "row"}),
    "kl": (nl.kl_divergence, {"p_logits": "column", "q_logits": "element"}),
    "js": (nl.js_divergence, {"p_logits": "element", "q_logits": "element", "beta": "scalar"}),
    "draw": (
        nl.sample,
        {"logits": "element", "temperature": "scalar", "top_k": "row", "top_p": "scalar", "uniform": "row"},
    ),
}
QUICK = ("norm", "attend", "channels", "steep", "block", "loss", "draw")
FRACTIONS = ("eps", "top_p", "scale", "beta", "labels", "label_smoothing", "temperature", "uniform")
INTEGERS = ("top_k", "ignore_index")


def draw(name, span, shape, random):
    rows, cols = shape
    size = {"element": shape, "column": (cols,), "row": (rows, 1), "scalar": ()}[span]
    if name == "where":
        return random.random(size) < 0.8
    if name in INTEGERS:
        return random.integers(0, 6, size) if size else 0
    if (name, span) == ("labels", "row"):
        return random.integers(0, cols, rows)
    limits = (0.3, 0.9) if name in FRACTIONS else (-2, 2)
    size = (rows,) if name == "uniform" else size
    return np.float32(random.uniform(*limits, size)).astype(float)


def assert_close(got, want, what, tolerance=2e-5):
    for each, wanted in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, want)), strict=True):
        scale = max(np.abs(np.nan_to_num(wanted, posinf=0, neginf=0)).max(initial=0), 1)
        np.testing.assert_allclose(each, np.ravel(wanted), rtol=tolerance, atol=tolerance * scale, err_msg=what)


def check(call, name, shape, tolerance=2e-5):
    """Compare the value and each backward pass with the same calls on float64 arrays."""
    (f, spans), random = CASES[name], np.random.default_rng(0)
    values = {x: draw(x, span, shape, random) for x, span in spans.items()}
    want = f(**values)
    assert_close(call(name, *values.values(), shape=shape), want, name, tolerance)
    results = want if isinstance(want, tuple) else (want,)
    dy = [np.float32(random.uniform(-1, 1, y.shape)).astype(float) if y.dtype == float else None for y in results]
    inputs = [x for x in f.inputs if x != "labels"]
    for x in [x for x, value in values.items() if np.asarray(value).dtype == float and f is not nl.sample]:
        routine = f"{name}_vjp" if inputs == [x] else f"{name}_vjp_{x}"
        got = call(routine, *(each for each in dy if each is not None), *values.values(), shape=shape)
        assert_close(got, f.vjp(tuple(dy) if isinstance(want, tuple) else dy[0], **values, wrt=x), routine, tolerance)


def exported(runner, folder, names, **options):
    arguments = {f"{name}.{x}": span for name in names for x, span in CASES[name][1].items()}
    return runner(folder, {name: CASES[name][0] for name in names}, arguments=arguments, **options)


@pytest.mark.parametrize("names", [QUICK, pytest.param(sorted(CASES.keys() - QUICK), marks=slow)], ids=["some", "rest"])
@pytest.mark.parametrize("to", documented.RUNNERS)
def test_values_and_gradients(tmp_path, to, names):
    with exported(documented.RUNNERS[to], tmp_path, names) as call:
        for name in names:
            for shape in SHAPES:
                check(call, name, shape)


@slow
@pytest.mark.linux
@pytest.mark.parametrize(
    ("compiler", "dtype"),
    [
        ("clang -O0 -march=native", "float32"),
        ("gcc -O0 -march=native", "float64"),
        ("gcc -O0 -march=native -mno-avx512f", "float32"),
        ("clang -O0", "float64"),
        ("gcc -O0 -DNL_ONE_LANE", "float32"),
    ],
)
def test_each_width_of_vector_in_c(tmp_path, compiler, dtype):
    with exported(documented.in_c, tmp_path, CASES, compiler=compiler.split(), dtype=dtype) as call:
        for name in CASES:
            for cols in (*range(1, 18), 31, 33):
                check(call, name, (2, cols), 2e-5 if dtype == "float32" else 1e-12)


@slow
@pytest.mark.parametrize("to", documented.RUNNERS)
def test_random_formulas_with_any_span(tmp_path, to):
    random = np.random.default_rng(5)
    functions = {f"f{index}": f for index, (f, _) in enumerate(random_rows.draw(8, seed=12))}
    spans = {name: str(random.choice(["scalar", "column", "row", "element"])) for name in functions}
    arguments = {f"{name}.weight": span for name, span in spans.items()}
    with documented.RUNNERS[to](tmp_path, functions, arguments=arguments) as call:
        for name, f in functions.items():
            x, weight = draw("x", "element", (3, 21), random), 1 + draw("w", spans[name], (3, 21), random) / 16
            assert_close(call(name, x, weight, shape=x.shape), want := f(x, weight), name, 1e-4)
            dy = random.uniform(-1, 1, want.shape)
            gradients = f.vjp(dy, x, weight, wrt=("x", "weight"))
            for routine, gradient in zip((f"{name}_vjp", f"{name}_vjp_weight"), gradients, strict=True):
                assert_close(call(routine, dy, x, weight, shape=x.shape), gradient, routine, 1e-3)


def test_the_signature_in_the_manual():
    header = nl.export(["rms_norm"], "c", arguments={"eps": "scalar", "weight": "column"})
    assert (
        " * Lengths: x[rows*cols], weight[cols], eps[1], y[rows*cols].\n */\nNL_INLINE void "
        "nl_rms_norm(const float *x, const float *weight, float eps, float *y, size_t rows, size_t cols) {"
    ) in header
    assert "float nl_swish(float x, float beta)" in nl.export("swish", "c", arguments={"beta": "scalar"})


@pytest.mark.parametrize("to", documented.RUNNERS)
def test_packed_forms(tmp_path, to):
    f, random = nl.clamped_swiglu, np.random.default_rng(1)
    with documented.RUNNERS[to](tmp_path, {"unit": f.packed}, arguments={"offset": "scalar"}) as call:
        for layout in ("gate_first", "gate_last", "interleaved"):
            for rows, cols in SHAPES:
                x, dy = draw("x", "element", (rows, 2 * cols), random) * 4, draw("dy", "element", (rows, cols), random)
                name, options = f"unit_{layout}", {"layout": layout, "offset": 0.5}
                assert_close(call(name, x, 0.5, shape=(rows, cols)), f.packed(x, **options), name)
                gradient = call(f"{name}_vjp", dy, x, 0.5, shape=(rows, cols))
                assert_close(gradient, f.packed.vjp(dy, x, **options), name)
                by_offset = call(f"{name}_vjp_offset", dy, x, 0.5, shape=(rows, cols))
                slope = f.packed(x, layout=layout, offset=1.5) - f.packed(x, **options)
                assert_close(by_offset, (dy * slope).sum(), name)


@pytest.mark.parametrize("to", documented.RUNNERS)
def test_a_meaningless_value_gives_nan_in_its_own_row(tmp_path, to):
    x = np.tile([1.0, 5, 2, -1], (4, 1))
    functions, arguments = [nl.truncated_softmax, nl.celu], {"top_p": "row", "top_k": "scalar", "alpha": "scalar"}
    with documented.RUNNERS[to](tmp_path, functions, arguments=arguments, derivatives=False) as call:
        for off in (0, -1, 2**40):
            y = call("truncated_softmax", x, off, [1, 0, 1.5, 0.5], shape=(4, 4)).reshape(4, 4)
            assert_close(y[[0, 3]].ravel(), [nl.softmax(x[0]), [0, 1, 0, 0]], "rows that are in order")
            assert np.isnan(y[1:3]).all()
        assert np.isnan(call("celu", x, 0, shape=(4, 4))).all()


@pytest.mark.parametrize("to", ["c", "zig"])
def test_in_place_and_empty(tmp_path, to):
    random = np.random.default_rng(2)
    with exported(documented.RUNNERS[to], tmp_path, ("cut", "block")) as call:
        for name in ("cut", "block"):
            values = [draw(x, span, (3, 37), random) for x, span in CASES[name][1].items()]
            apart = call(name, *values, shape=(3, 37))
            for index in range(2 if name == "block" else 1):
                assert_close(call(name, *values, shape=(3, 37), in_place=index), apart, name, tolerance=0)
        cotangents, inputs = ([], [], []), ([], [], np.ones(5))
        assert call("block_vjp_weight", *cotangents, *inputs, shape=(0, 5)).tolist() == [0] * 5


@pytest.mark.parametrize("to", documented.RUNNERS)
def test_special_rows_of_the_losses_and_the_draw(tmp_path, to):
    functions = ["cross_entropy", "binary_cross_entropy", "sample"]
    with documented.RUNNERS[to](tmp_path, functions, arguments={"temperature": "row"}) as call:
        logits = np.array([[-np.inf, -np.inf], [0, 0], [20, 10], [0, 0], [0, 0]])
        labels = [-100, 0, 0, 2, -1 if to == "wgsl" else 2**32]
        losses = call("cross_entropy", logits, labels, shape=(5, 2))
        np.testing.assert_allclose(losses, [0, np.log(2), np.log1p(np.exp(-10)), np.nan, np.nan], rtol=1e-5)
        gradient = call("cross_entropy_vjp", np.ones(5), logits, labels, shape=(5, 2))
        assert gradient[:4].tolist() == [0, 0, -0.5, 0.5]
        binary = call("binary_cross_entropy", [30, -30], [1, 1], shape=(1, 2))
        np.testing.assert_allclose(binary, [np.exp(-30), 30], rtol=1e-5)

        ends = [-np.inf, 0, 1, 1, -np.inf]
        rows = [
            (ends, 1, 0, 1),
            (ends, 1, 1 - 2.0**-24, 3),
            (ends, 0, 0.99, 2),
            (ends, -1, 0.5, -1),
            (ends, 1, 1.5, -1),
            ([-np.inf] * 5, 1, 0.5, -1),
            ([0, np.nan, 0, 0, 0], 1, 0.5, -1),
        ]
        *inputs, want = zip(*rows, strict=True)
        assert call("sample", *inputs, shape=(len(rows), 5)).tolist() == list(want)
        places = np.array([0, 1, 4097, 25_000, 49_151])
        drawn = call("sample", np.zeros((5, 49_152)), np.ones(5), (places + 0.5) / 49_152, shape=(5, 49_152))
        assert drawn.tolist() == places.tolist()


def test_a_scalar_gradient_does_not_drift(tmp_path):
    x = np.full((300_000, 3), -0.1)
    arguments = {"slope": "scalar", "x": "element", "gain.x": "row"}
    with documented.in_c(tmp_path, {"all": nl.prelu, "gain": nl.prelu}, arguments=arguments) as call:
        want = np.float32(-0.1).astype(float) * x.size
        assert_close(call("all_vjp_slope", np.ones_like(x), x, 1, shape=x.shape), want, "one row", 3e-7)
        assert_close(call("gain_vjp_slope", np.ones_like(x), x[:, 0], 1, shape=x.shape), want, "many rows", 3e-7)


def test_a_short_input_repeats_in_wgsl(tmp_path):
    random = np.random.default_rng(3)
    x, w = draw("x", "element", (6, 70), random), draw("w", "element", (2, 70), random)
    with documented.in_wgsl(tmp_path, {"own": CASES["own"][0], "unit": nl.swiglu}) as call:
        for name, f in (("own", nl.rms_norm), ("unit", nl.swiglu)):
            for short in (w[:1], w, w[:1, :1]):
                got = call(name, x, short, shape=x.shape, may_repeat=True)
                assert_close(got, f(x, np.resize(short, x.shape)), name)


def test_workgroups_share_a_sum_in_wgsl(tmp_path):
    random = np.random.default_rng(4)
    dy, x, weight = (draw("x", span, (11, 300), random) for span in ("element", "element", "column"))
    with exported(documented.in_wgsl, tmp_path, ["norm"]) as call:
        for wrt in ("weight", "eps"):
            for parts in (4, 13):
                got = call(f"norm_vjp_{wrt}", dy, x, weight, 0.5, shape=x.shape, parts=parts).reshape(parts, -1)
                assert_close(got.sum(0), nl.rms_norm.vjp(dy, x, weight, eps=np.array(0.5), wrt=wrt), wrt)


@pytest.mark.parametrize("to", ["zig", "wgsl"])
def test_half_arrays_keep_parameters_and_sums_in_single(tmp_path, to):
    options = {"real": "f16"} if to == "zig" else {"dtype": "float16"}
    x, weight = np.full((2501, 3), 2.0**-14), np.array([1, 2, 3.0])
    with exported(documented.RUNNERS[to], tmp_path, ["norm"], **options) as call:
        assert_close(call("norm", x, weight, 1e-8, shape=x.shape), nl.rms_norm(x, weight, eps=1e-8), "value", 1e-3)
        parts = {"parts": 50} if to == "wgsl" else {}
        got = call("norm_vjp_weight", np.ones_like(x), x, weight, 0, shape=x.shape, **parts)
        assert_close(got.reshape(-1, 3).sum(0), np.full(3, 2501.0), "a sum that would stall at 2048")


@pytest.mark.parametrize(
    ("functions", "options", "message"),
    [
        ("rms_norm", {"arguments": {"wieght": "column"}}, "no input or parameter.*Did you mean 'weight'"),
        ("rms_norm", {"arguments": {"norm.weight": "column"}}, "Did you mean 'rms_norm.weight'"),
        ("rms_norm", {"arguments": {"axis": "scalar"}}, "those are x, weight, eps"),
        ("rms_norm", {"arguments": {"weight": "columns"}}, "Did you mean 'column'"),
        ("rms_norm", {"arguments": {"eps": "column"}}, "eps of rms_norm holds at most one value for each row"),
        ("softmax", {"arguments": {"x": "row"}}, "reduces x along a row that only other arguments span"),
        (nl.rms_norm.bind(weight=np.ones(3)), {}, 'arguments={"weight": "column"}'),
        (nl.cross_entropy.bind(reduction="mean"), {}, 'bind reduction="sum" or "none"'),
        ("sample", {"arguments": {"uniform": "element"}}, "at most one value for each row"),
        (
            nl.kl_divergence.bind(reduction="sum"),
            {"arguments": {"p_logits": "column", "q_logits": "column"}},
            "run over",
        ),
        ("gelu.packed", {}, "gelu is not a gated activation"),
        (nl.swiglu.packed, {"arguments": {"up": "column"}}, "gate and up from one array"),
        (
            "elu",
            {
                "arguments": {"alpha": "scalar"},
                "dtype": "int8",
                "quantization": nl.Quantization(input_scale=1, output_scale=1),
            },
            "takes no arguments",
        ),
    ],
)
def test_refusals(functions, options, message):
    with pytest.raises(ValueError, match=message):
        nl.export(functions, "c", **options)


def test_weights_given_in_place_of_a_span_are_refused():
    with pytest.raises(ValueError, match=r"gives weight as an array.*The caller passes the values.*'column'"):
        nl.export("rms_norm", "c", arguments={"weight": np.ones(8)})


def test_arguments_must_be_a_dict():
    with pytest.raises(TypeError, match="must be a dict"):
        nl.export("rms_norm", "c", arguments=["weight"])
