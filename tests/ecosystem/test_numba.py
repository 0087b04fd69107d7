"""Activations inside numba.njit, which finds them through the entry point."""

import re
import subprocess
import sys

import numba
import numpy as np
import pytest
import textbook
from export import cases
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin import accuracy

X = np.random.default_rng(0).normal(0, 3, (5, 7))
X32 = X.astype(np.float32)


@nl.activation
def telu(x, beta=1.0, *, shift=0.0):
    return x * np.tanh(np.exp(beta * x)) + shift


def compiled_for_all(functions, expression, **options):
    """One jitted loop, which applies the expression to each function: Numba takes long over each compile."""
    lines = [f"        y[{k}, i] = {expression.replace('f', f'f{k}')}" for k in range(len(functions))]
    names = {f"f{k}": f for k, f in enumerate(functions)}
    exec("\n".join(["def loop(x, y):", "    for i in range(x.size):", *lines]), names)

    def run(x):
        numba.njit(names["loop"], **options)(x, y := np.empty((len(functions), x.size), x.dtype))
        return y

    return run


@pytest.mark.parametrize("order", [0, 1])
def test_every_built_in_holds_its_bound_even_under_fastmath(order):
    functions = [f for name, f in cases.BUILT_INS.items() if name in cases.ELEMENTWISE]
    x = accuracy.samples("float32", 30_000)
    results = compiled_for_all(functions, "f.derivative(x[i])" if order else "f(x[i])", fastmath=True)(x)
    for f, got in zip(functions, results, strict=True):
        assert accuracy.measure(f, x, order=order, got=got).passes, f


def test_float64_holds_its_bound():
    functions, x = [nl.gelu, nl.mish, nl.softplus.bind(beta=2.5), nl.tanh], accuracy.samples("float64", 60)
    for f, got in zip(functions, compiled_for_all(functions, "f(x[i])")(x), strict=True):
        exact = textbook.derivatives(f.__name__, x, **f.bound).__getitem__
        assert accuracy.measure(f, x, got=got, exact=exact).passes, f


def test_gated_and_own_formulas():
    functions, x = [*cases.GATED.values(), nl.gated(telu), nl.gated(cases.everything)], X32.ravel()
    for f, got in zip(functions, compiled_for_all(functions, "f(x[i], x[-1 - i])")(x), strict=True):
        assert_allclose(got, f(x.astype(float), x[::-1].astype(float)), rtol=2e-5, atol=1e-30)


def test_parameters_and_derivatives():
    steep, by_column = nl.swish.bind(beta=2), nl.prelu.bind(slope=np.arange(7.0))

    def calls(x, b):
        return (
            nl.swish(x, b),
            steep(x),
            steep(x, beta=b),
            by_column(x),
            telu(shift=b, x=x),
            nl.hard_tanh(x, high=2),
            steep.derivative(x),
            telu.derivative(x, b, order=2),
        )

    for got, want in zip(numba.njit(calls)(X, 0.7), calls(X, 0.7), strict=True):
        assert_allclose(got, want, rtol=1e-13, strict=True)


def test_a_parameter_keeps_its_digits():
    x = np.float32([0.3, 0.3000001, -0.3])
    got = numba.njit(lambda x, lambd: nl.soft_shrink(x, lambd))(x, 0.3)
    assert_allclose(got, nl.soft_shrink(x.astype(float), 0.3), rtol=1e-6)


def test_arrays_broadcast_and_keep_their_dtype():
    gate = numba.njit(lambda gate, up: nl.swiglu(gate, up))
    pairs = [(X32, 2.0), (X32.T, X32.T), (X32[::-1, ::2], X[:, :1]), (X32[:0], X32[0]), (np.arange(3), True)]
    for pair in pairs:
        assert_allclose(gate(*pair), nl.swiglu(*pair), rtol=1e-6, strict=True)
    with pytest.raises(ValueError, match="broadcast"):
        gate(X32[:, :3].copy(), X32[0])


def test_numbers_keep_their_type():
    def calls(single):
        return nl.elu(single, 0.1), nl.glu(single, 2), nl.glu(single, 2.0), nl.relu(3)

    jitted = numba.njit(calls)
    assert_allclose(jitted(np.float32(-1)), calls(-1.0), rtol=1e-6)
    assert list(map(str, jitted.nopython_signatures[0].return_type)) == ["float32", "float32", "float64", "float64"]


def test_an_activation_may_be_an_argument():
    apply = numba.njit(lambda f, x: f(x) + f.derivative(x))
    for slope in (0.25, 0.5, 0.25):
        assert apply(nl.leaky_relu.bind(slope=slope), -2.0) == -slope
    assert len(apply.signatures) == 2
    first, second = (nl.activation(formula, name="same") for formula in (lambda x: 2 * x, lambda x: 3 * x))
    assert (apply(first, 1.0), apply(second, 1.0)) == (4, 6)


def test_a_meaningless_parameter_raises():
    limited = numba.njit(lambda x, low: nl.hard_tanh(x, low))
    assert limited(-3.0, -2.0) == -2
    for x, low in ((0.0, 2.0), (X, 2.0), (0.0, np.nan)):
        with pytest.raises(ValueError, match="hard_tanh needs low <= high"):
            limited(x, low)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nl.softmax(x), "along an axis"),
        (lambda x: nl.swish(x, betta=2), "Did you mean 'beta'"),
        (lambda x: nl.gelu(x, out=x), "no parameter 'out'"),
        (lambda x: nl.gelu(x, 1), "too many"),
        (lambda x: nl.prelu(x), "missing slope"),
        (lambda x: nl.gelu(1j), "expected real numbers"),
        (lambda x: nl.gelu.derivative(x, order=x.size), "1 or 2"),
        (lambda x: nl.swiglu.derivative(x, x), "one input"),
    ],
)
def test_mistakes_get_a_message(call, message):
    with pytest.raises(numba.TypingError, match=message):
        numba.njit(call)(X)


def test_a_loop_vectorises_with_no_call_left_in_it():
    @numba.njit
    def loop(x, y, beta):
        for i in range(x.size):
            y[i] = nl.softplus(x[i], beta) + nl.geglu(x[i], y[i])

    loop(X32.ravel(), X32.ravel().copy(), 2.0)
    (code,) = loop.inspect_llvm().values()
    assert re.search(r"fdiv <\d+ x float>", code)
    assert "@nonlin_" not in code


SCRIPT = """
import sys
import nonlin as nl
assert "numba" not in sys.modules
import numba, numpy as np

@numba.njit(parallel=True, cache=True)
def loop(x):
    y = 2 * nl.sigmoid(x)
    for i in numba.prange(x.size):
        y[i] += nl.elu(x[i], alpha=2.0) + nl.tanh.derivative(x[i])
    return y

x = np.linspace(-9, 9, 1001)
np.testing.assert_allclose(loop(x), loop.py_func(x), atol=1e-14)
print(sum(loop.stats.cache_hits.values()))
"""


def test_parallel_loops_and_the_disk_cache(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-W", "error", "script.py"]
    assert [subprocess.check_output(command, cwd=tmp_path, text=True).strip() for _ in range(2)] == ["0", "1"]


def test_a_numba_ufunc_may_call_one():
    assert_array_equal(numba.vectorize(lambda x: nl.relu6(x) + 1)(X), np.clip(X, 0, 6) + 1)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (nl.activation(lambda x, y: (x + y, x * y)), "gives a tuple"),
        (nl.binary_cross_entropy, 'reduction="none"'),
        (nl.kl_divergence, "along an axis"),
    ],
)
def test_what_gives_no_single_float_is_refused(f, message):
    with pytest.raises(numba.TypingError, match=message):
        numba.njit(lambda x: f(x, x))(1.0)
    with pytest.raises(TypeError, match=message):
        nl.low_level_callable(f)


def test_a_formula_brings_the_binary_loss_into_compiled_code():
    loss = nl.activation(lambda x, label: nl.binary_cross_entropy(x, label, reduction="none"))
    assert numba.njit(lambda x: loss(x, 1.0))(30.0) == pytest.approx(9.357622968840175e-14, rel=1e-13, abs=0)
