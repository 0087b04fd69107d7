"""The bounds of docs/accuracy.md. Everything in this folder also runs on each other instruction set."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import textbook

import nonlin as nl
from nonlin import accuracy
from nonlin.runtime.cpu.jit import instruction_set

CASES = [(name, {}) for name in textbook.FORMULAS if name != "prelu"] + textbook.OTHER_PARAMETERS
each_case = pytest.mark.parametrize(("name", "parameters"), CASES, ids=str)
GATED = ["glu", "reglu", "swiglu", "geglu", "geglu_tanh", "quick_geglu"]


def orders(name, x):
    """Each order, with the inputs where it is defined: not at the kink at zero, and identity's slope is never NaN."""
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
    smooth = (wide != 0) & ~(np.isnan(wide) & (name == "identity"))
    return [(0, np.full(x.shape, True)), (1, smooth), (2, smooth)]


def test_every_elementwise_function_has_a_reference():
    functions = [nl.get(name) for name in nl.names()]
    elementwise = {f.__name__ for f in functions if len(f.inputs) == 1 and not isinstance(f, nl.RowActivation)}
    assert elementwise <= set(textbook.FORMULAS)


@each_case
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_against_mpmath(name, parameters, dtype):
    x = accuracy.samples(dtype, 60, seed=1)
    exact = textbook.derivatives(name, x, **parameters)
    for order, some in orders(name, x):
        worst = accuracy.measure(
            getattr(nl, name).bind(**parameters), x[some], order=order, exact=exact[:, some].__getitem__
        )
        assert worst.passes, (order, worst)


@each_case
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_against_float64(name, parameters, dtype):
    """Every 16-bit input, and 300,000 of float32."""
    x = accuracy.samples(dtype, 300_000, seed=2)
    for order, some in orders(name, x):
        worst = accuracy.measure(getattr(nl, name).bind(**parameters), x[some], order=order)
        assert worst.passes, (order, worst)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("f", "zero"), [(nl.logit, 0.5), (nl.softplus_inverse, np.log(2)), (nl.logit, 1)], ids=str)
def test_inverses_near_their_zeros_and_poles(f, zero, dtype):
    steps = np.concatenate([[0], 3.0 ** np.arange(15), -(3.0 ** np.arange(15))])
    x = (zero + steps * np.finfo(dtype).epsneg).astype(dtype)
    exact = textbook.derivatives(f.__name__, x)
    assert all(accuracy.measure(f, x, order=order, exact=exact.__getitem__).passes for order in (0, 1))


def long_softplus(x):
    return np.logaddexp(x, np.longdouble(0))


IN_LONG_DOUBLE = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "exponential": np.exp,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "softplus": long_softplus,
    "sqrt_softplus": lambda x: np.sqrt(long_softplus(x)),
    "log1mexp": lambda x: np.where(x < 1, np.log(-np.expm1(-x)), np.log1p(-np.exp(-x))),
    "logit": lambda x: np.where(x < 0.25, np.log(x / (1 - x)), np.log1p((2 * x - 1) / (1 - x))),
    "mish": lambda x: x * np.tanh(long_softplus(x)),
    "squareplus": lambda x: np.where(x > 0, (x + np.hypot(x, 2)) / 2, 2 / (np.hypot(x, 2) + abs(x))),
}


@pytest.mark.parametrize("name", IN_LONG_DOUBLE)
def test_float64_on_many_inputs(name):
    """mpmath is too slow to find a rare rounding. The extra 11 bits of a long double are enough for that."""
    x = np.random.default_rng(3).normal(0, [[0.3], [3], [20]], (3, 100_000))
    with np.errstate(all="ignore"):
        exact = IN_LONG_DOUBLE[name](x.astype(np.longdouble))
    x, exact = x[~np.isnan(exact)], exact[~np.isnan(exact)]
    ulp = np.spacing(np.abs(exact).astype(np.float64))
    assert (np.abs(getattr(nl, name)(x) - exact) / ulp).max() <= 4


@pytest.mark.parametrize("name", GATED)
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_gated_values_and_gradients(name, dtype):
    function, random = nl.get(name), np.random.default_rng(4)
    gate = (random.normal(size=150) * np.repeat([0.5, 3, 15], 50)).astype(dtype)
    up = random.normal(0, 3, gate.shape).astype(dtype)
    inner = textbook.derivatives(function.definition.inner.name, gate)
    exact = inner * up.astype(np.float64)
    assert accuracy.measure(function, gate, up, exact=exact.__getitem__).passes
    dgate, dup = function.vjp(np.ones_like(gate), gate, up)
    assert accuracy.measure(function, gate, up, order=1, got=dgate, exact=exact.__getitem__).passes
    assert accuracy.measure(function, gate, np.ones_like(up), got=dup, exact=inner.__getitem__).passes


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_clamped_swiglu(dtype):
    gate, up = np.random.default_rng(5).normal(0, 5, (2, 200)).astype(dtype)
    inner = textbook.derivatives("swish", np.minimum(gate.astype(float), 7), beta=1.702)
    exact = inner * (np.clip(up.astype(float), -7, 7) + 1)
    assert accuracy.measure(nl.clamped_swiglu, gate, up, exact=exact.__getitem__).passes


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("length", "spread"), [(1, 1), (2, 20), (5, 1), (33, 8), (200, 40)])
def test_rows_against_mpmath(dtype, length, spread):
    x = np.random.default_rng(length).normal(7, spread, (3, length)).astype(dtype)
    wanted = zip(*map(textbook.softmax_and_log, x), strict=True)
    for function, want in zip((nl.softmax, nl.log_softmax, nl.logsumexp), wanted, strict=True):
        worst = accuracy.measure_rows(function, x, want=np.array(want))
        assert worst.passes, (function, worst)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("spread", [0, 0.01, 4])
def test_long_rows_lose_nothing_in_the_sum(dtype, spread):
    x = np.random.default_rng(6).normal(0, spread, (1, 1_000_003)).astype(dtype)
    below = x.astype(np.float64).astype(np.longdouble) - float(x.max())
    log = below - np.log(np.exp(below).sum())
    assert accuracy.measure_rows(nl.softmax, x, want=np.exp(log)).passes
    assert accuracy.measure_rows(nl.log_softmax, x, want=log).passes


WORST_INPUTS = json.loads(Path(__file__).with_name("worst_inputs.json").read_text())


@pytest.mark.parametrize("name", WORST_INPUTS)
def test_the_worst_inputs_of_the_sweep(name):
    for order, inputs in enumerate(zip(*WORST_INPUTS[name].values(), strict=True)):
        x = np.array([value for value in inputs if value or not order], np.float32)
        if x.size:
            exact = textbook.derivatives(name, x)
            worst = accuracy.measure(getattr(nl, name), x, order=order, exact=exact.__getitem__)
            assert worst.passes
            swept = instruction_set().name
            if not order and (swept == "avx512" or (swept == "avx2" and name not in ("gelu", "gelu_10"))):
                assert worst.ulps <= 3


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_round_once_to_even(dtype):
    x = accuracy.samples(dtype)
    for factor in (1.0, 1.5, 0.3, 2.0**-9, 300.0):
        with np.errstate(all="ignore"):
            want = (x.astype(np.float32) * np.float32(factor)).astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(SCALED(x, factor).astype(np.float32), want)


SCALED = nl.activation(lambda x, factor=1.0: x * factor)


def test_the_measure_itself_sees_errors():
    x = np.array([-6, 1], np.float32)
    assert accuracy.measure(nl.gelu, x, got=[0, 0.8413447]).at == (-6,)
    assert accuracy.measure(nl.relu, x, got=[0, 1 + 5 * 2.0**-23]).ulps == 5
    assert accuracy.measure(nl.relu, x, got=[np.nan, 1]).ulps == np.inf
    assert not accuracy.sweep(
        nl.sigmoid, implementation=lambda x: nl.sigmoid(nl.hard_tanh(x, -45, 45)), every=4099
    ).passes
    assert accuracy.sweep(nl.sigmoid, every=4099).passes
