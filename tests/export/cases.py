"""What is exported, and the checks that every build of it must pass."""

import numpy as np
import textbook

import nonlin as nl
from nonlin import accuracy


@nl.activation
def everything(x, power=1.7):
    """Uses each function that a formula may, in terms that never cancel."""
    size = abs(x) + 0.5
    waves = 3 + np.sin(x) * np.cos(x) + np.arctan(x) + nl.erf(x) / 4
    logs = np.log(size + 1) + np.log1p(size) + np.logaddexp(x, 2) + np.sqrt(size) + np.expm1(size / 9)
    folded = np.exp(0 * power + np.float64(1)) + np.where((size > 1) & ~(np.tanh(x) > 0.9), 2, np.sign(x) + 1)
    return waves + logs + folded + size**power + np.maximum(x, -np.inf) ** 2 + nl.normal_cdf(np.clip(x, -1, 1))


_WITH_OWN_TESTS = ("cross_entropy", "binary_cross_entropy", "entropy", "kl_divergence", "js_divergence", "sample")
BUILT_INS = {name: nl.get(name) for name in nl.names() if name not in _WITH_OWN_TESTS} | {
    "prelu": nl.prelu.bind(slope=0.25)
}
ROWS = {name: f for name, f in BUILT_INS.items() if isinstance(f, nl.RowActivation)}
GATED = {name: f for name, f in BUILT_INS.items() if isinstance(f, nl.GatedActivation)}
ELEMENTWISE = {name: f for name, f in BUILT_INS.items() if name not in ROWS | GATED} | {
    f"{name}_other{index}": nl.get(name).bind(**values)
    for index, (name, values) in enumerate(textbook.OTHER_PARAMETERS)
}
ROWS |= {
    "top_five": nl.truncated_softmax.bind(top_k=5, top_p=0.9, min_p=0.01),
    "entmax_other": nl.entmax.bind(alpha=1.25),
}
ON_LOGITS = {name: f for name, f in ROWS.items() if "where" in f.definition.defaults}
ALL = {**ELEMENTWISE, **GATED, **ROWS, "everything": everything}
FEW = {name: ALL[name] for name in ("gelu", "silu", "tanh", "mish", "squareplus", "swiglu", "softmax", "logsumexp")}
FEW_AND_OWN = {**FEW, "everything": everything}

LOGARITHMS = ("softmax", "log_softmax", "logsumexp")
INF, NAN = np.inf, np.nan
HARD_ROWS = np.array([[0, -18, -INF], [-INF] * 3, [INF, 1, INF], [1, NAN, 2], [100, 1000, -500], [5, 5, 5]])


def signatures(functions):
    """The count of inputs of each exported array function, by its name in snake case."""
    found = {}
    for name, f in functions.items():
        if name in ROWS:
            found |= {name: 1, f"{name}_vjp": 2}
        else:
            slopes = ["_derivative_gate", "_derivative_up"] if name in GATED else ["_derivative"]
            found |= {name + suffix: len(f.inputs) for suffix in ("", *slopes)}
    return found


def check(call, functions, dtype):
    """Hold `call(name, *arrays)` to its bounds. float64 is compared with mpmath, the others with float64."""
    x = accuracy.samples(dtype, 24 if dtype == "float64" else 12_000)
    for name, f in functions.items():
        if name in ROWS:
            check_rows(call, name, dtype)
        elif name in GATED:
            check_gated(call, name, dtype)
        elif name == "everything":
            check_own_formula(call, dtype)
        else:
            exact = textbook.derivatives(f.__name__, x, **f.bound).__getitem__ if dtype == "float64" else None
            worst = accuracy.measure(f, x, got=call(name, x), exact=exact)
            assert worst.passes, (name, worst)
            assert bits(call(name, x, in_place=0)) == bits(call(name, x)), name
            smooth = x if exact is None else x[np.abs(x) > 0]  # differences mean nothing at a kink
            exact = exact and textbook.derivatives(f.__name__, smooth, **f.bound).__getitem__
            worst = accuracy.measure(f, smooth, order=1, got=call(f"{name}_derivative", smooth), exact=exact)
            assert worst.passes, (name, worst)


def bits(x):
    """A compiler chooses which operand's NaN comes through, so all count as one."""
    return np.where(np.isnan(x), np.nan, x).tobytes()


def assert_close(got, want, rtol, atol=0):
    np.testing.assert_allclose(got.astype(float), want, rtol=rtol, atol=atol)


def check_gated(call, name, dtype):
    f, info = GATED[name], np.finfo(dtype)
    gate, up = np.random.default_rng(1).uniform(-9, 9, (2, 1003)).astype(dtype)
    worst = accuracy.measure(f, gate, up, got=call(name, gate, up, in_place=1))
    assert worst.ulps <= worst.bound * (2 if dtype == "float64" else 1), (
        name,
        worst,
    )  # float64 has a float64 reference
    for by, want in zip(("gate", "up"), f.vjp(np.ones(1003), gate.astype(float), up.astype(float)), strict=True):
        assert_close(call(f"{name}_derivative_{by}", gate, up), want, 8 * info.eps, 40 * info.eps)


def check_own_formula(call, dtype):
    x, eps = np.random.default_rng(2).uniform(-6, 6, 1001).astype(dtype), np.finfo(dtype).eps
    assert_close(call("everything", x), everything(x.astype(float)), 8 * eps)
    assert_close(call("everything_derivative", x), everything.derivative(x.astype(float)), 8 * eps, 16 * eps)


def rows_to_try(dtype, lengths=(1, 2, 7, 31, 32, 33, 129, 4099, 70_007)):
    random = np.random.default_rng(3)
    yield HARD_ROWS.astype(dtype)
    yield np.zeros((1, 65_537), dtype)
    yield np.where(np.arange(262_144) == 5, 0, -0.1).astype(dtype)[None]  # equal terms make a plain sum drift
    for length in lengths:
        yield (random.standard_normal((3 if length < 5000 else 1, length)) * 4 + 20).astype(dtype)


def check_rows(call, name, dtype):
    f, eps = ROWS[name], np.finfo(dtype).eps
    for x in rows_to_try(dtype):
        out = np.zeros(len(x), dtype) if name == "logsumexp" else np.zeros_like(x)
        got, want = call(name, x, out=out), None
        if dtype == "float64" and x.size < 500 and np.isfinite(x).all() and name in LOGARITHMS:
            want = np.array([textbook.softmax_and_log(row)[LOGARITHMS.index(name)] for row in x])
        worst = accuracy.measure_rows(f, x, got=got, want=want)
        assert worst.passes, (name, x.shape, worst)
        assert bits(call(name, x, out=out, in_place=0)) == bits(got), name
        if x.size < 5000:
            dy = np.random.default_rng(4).uniform(-1, 1, out.shape).astype(dtype)
            gradient = call(f"{name}_vjp", dy, x, out=np.zeros_like(x), shape=x.shape, in_place=1)
            assert_close(gradient, f.vjp(dy.astype(float), x.astype(float)), 40 * eps, 16 * eps)
    empty = call(name, np.zeros((2, 0), dtype), out=np.zeros(2 if name == "logsumexp" else 0, dtype))
    assert empty.tolist() == ([-INF, -INF] if name == "logsumexp" else [])
