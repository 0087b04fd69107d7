"""A factor that underflows or overflows must not spoil a product that does not."""

import mpmath as mp
import numpy as np
import pytest
import textbook
from numpy.testing import assert_allclose

import nonlin as nl
from nonlin import accuracy
from nonlin.accuracy.bounds import FORMATS
from nonlin.graph.lowering import lower
from nonlin.graph.node import walk
from nonlin.graph.primitive import SINGLE, Machine

TELU = nl.activation(lambda x: x * np.tanh(np.exp(x)), name="telu")
BUILT_IN = [nl.glu, nl.reglu, nl.swiglu, nl.geglu, nl.geglu_tanh, nl.quick_geglu]
# Between them, these unfold every kind of operation and primitive that the catalogue holds.
OTHERS = [nl.gated(nl.get(name)) for name in ("exponential", "laplace", "mish", "relu2", "softplus", "tanh_shrink")]


def extremes(dtype, count):
    """Gates in the tails, near zero and of any size, each with an `up` that is huge, moderate or of any size."""
    random, format = np.random.default_rng(0), FORMATS[dtype]
    low, high = np.log(format.smallest), np.log(format.largest)

    def sizes(*span):
        return np.exp(random.uniform(*span, count)) * random.choice([-1, 1], count)

    tails = [random.uniform(0.8, 2.1, count) * edge for edge in (low, high)]
    bells = [-np.sqrt(random.uniform(0.8, 2.1, count) * -2 * low), -np.cbrt(random.uniform(0.7, 2, count) * -14 * low)]
    gates = [*tails, *bells, sizes(low, high), sizes(low, low + 20), sizes(low / 3, high / 3)]
    gate = np.tile(np.concatenate(gates), 3)
    up = np.concatenate([sizes(*span) for span in ((high - 30, high), (0, 12), (low, high)) for _ in gates])
    return gate.astype(dtype), up.astype(dtype)


def exactly(f, gate, up, **parameters):
    """f(gate)·up and its first derivatives."""
    return textbook.derivatives(f.definition.inner.name, gate, up, **parameters).__getitem__


def check(f, gate, up, exact=None):
    for order, got in enumerate((f(gate, up), f.vjp(np.ones_like(gate), gate, up, wrt="gate"))):
        worst = accuracy.measure(f, gate, up, order=order, got=got, exact=exact)
        assert worst.passes, (order, worst)


def test_known_values():
    gate, up = np.float32([-105, -120, 1e-45]), np.float32(1e30)
    assert_allclose(nl.swiglu(gate, up), [-2.6318959e-14, -9.2011778e-21, 7.0064923e-16], rtol=1e-6)
    assert_allclose(nl.clamped_swiglu(gate[0], up, limit=np.inf, beta=1), -2.6318959e-14, rtol=1e-6)
    assert_allclose(nl.gated(TELU)(gate[0], up), -2.6318959e-14, rtol=1e-6)
    assert_allclose(nl.gated(nl.exponential)(np.float32(100), np.float32([1e-30, 0])), [2.6881171e13, 0], rtol=1e-6)
    assert nl.swiglu(np.float32(-np.inf), np.float32(3e38)) == nl.geglu(-np.inf, 1e308) == 0


@pytest.mark.parametrize("f", [*BUILT_IN, *OTHERS, nl.gated(TELU)], ids=lambda f: f.__name__)
def test_float32_against_float64(f):
    """No product of float32 values leaves the range of a float64."""
    check(f, *extremes("float32", 3000))


@pytest.mark.parametrize("f", [nl.swiglu, nl.geglu, nl.geglu_tanh], ids=lambda f: f.__name__)
def test_bfloat16_and_float64(f):
    check(f, *extremes("bfloat16", 3000))
    gate, up = extremes("float64", 4)
    check(f, gate, up, exactly(f, gate, up))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "parameter", "power"),
    [("elu", "alpha", 0), ("selu", "alpha", 0), ("celu", "alpha", 0), ("swish", "beta", -1), ("softplus", "beta", -1)],
)
def test_huge_and_tiny_parameters(name, parameter, power, dtype):
    huge = 2.0**110
    with np.errstate(over="ignore"):
        x = (extremes(dtype, 2)[0][:14] * huge**-power).astype(dtype)
    x, parameters = x[np.isfinite(x)], {parameter: 1 / huge if power else huge}
    exact = textbook.derivatives(name, x, **parameters).__getitem__
    for order in (0, 1):
        worst = accuracy.measure(nl.get(name).bind(**parameters), x, order=order, exact=exact)
        assert worst.passes, (order, worst)


def test_a_narrow_laplace_and_a_steep_xielu():
    slope = nl.laplace.derivative(np.float32(16 * 2.0**-100), mu=0, sigma=2.0**-100)
    assert_allclose(slope, float(mp.npdf(16) * 2**100), rtol=1e-6)
    assert_allclose(nl.xielu(np.float32(-(2.0**-80)), alpha_n=2.0**121, beta=0, eps=0), 2.0**-40, rtol=1e-6)


@pytest.mark.parametrize("f", [nl.swiglu, nl.geglu], ids=str)
def test_a_rare_element_changes_no_neighbour(f):
    gate, up = np.random.default_rng(1).normal(0, 9, (2, 1000)).astype(np.float32)
    usual = f(gate, up)
    gate[::7], up[::7] = -105, 1e30
    assert np.delete(f(gate, up), np.s_[::7]).tobytes() == np.delete(usual, np.s_[::7]).tobytes()


@pytest.mark.parametrize("branches", ["never", "by block"])
@pytest.mark.parametrize("f", [nl.quick_gelu, nl.selu, nl.laplace, nl.softplus, nl.xielu], ids=lambda f: f.__name__)
def test_default_parameters_pay_for_no_guard(f, branches):
    program = f.definition.specialised(())
    machine = Machine(SINGLE, branches=branches, native=frozenset({"scaled"}))
    nodes = walk(lower([*program.outputs, *program.derivative().outputs], machine))
    assert not any(node.op == "call" for node in nodes)


def test_the_measure_sees_an_early_underflow():
    gate, up = np.float32([-105]), np.float32([1e30])
    assert not accuracy.measure(nl.swiglu, gate, up, got=nl.silu(gate) * up).passes
