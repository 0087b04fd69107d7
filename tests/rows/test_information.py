"""entropy, kl_divergence and js_divergence, against mpmath and PyTorch."""

import pickle

import dask.array as da
import jax
import mpmath
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin import accuracy

INF, NAN = np.inf, np.nan
RANDOM = np.random.default_rng(0)
P, Q = RANDOM.normal(0, 3, (2, 6, 11))
MASK = RANDOM.uniform(size=(6, 11)) < 0.7
each_type = pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
each_function = pytest.mark.parametrize(
    "f", [nl.entropy, nl.kl_divergence, nl.js_divergence], ids=["entropy", "kl", "js"]
)


def exact_softmax(row):
    weights = [mpmath.exp(mpmath.mpf(x) - float(row.max())) for x in row.astype(float).tolist()]
    return np.array(weights) / mpmath.fsum(weights)


def exact_kl(p, q):
    return mpmath.fsum(a * mpmath.log(a / b) for a, b in zip(p, q, strict=True) if a)


def exact_entropy(p):
    return -exact_kl(p, np.ones(len(p)))


def hard_rows(length, dtype):
    """Flat, ordinary, confident, offset, tied and masked."""
    noise, first = np.random.default_rng(length).normal(size=(7, length)), np.arange(length) == 0
    rows = [noise[0] * 0.01, noise[1] * 3, noise[2] + 20 * first, noise[3] + 60 * first, noise[4] + 1e4]
    return np.array([*rows, np.round(noise[5]), np.where(np.arange(length) % 2, -INF, noise[6])]).astype(dtype)


@each_type
@pytest.mark.parametrize("length", [2, 7, 150])
def test_the_bound_of_entropy(length, dtype):
    x = hard_rows(length, dtype)
    with mpmath.workprec(200):
        want = np.array([float(exact_entropy(exact_softmax(row))) for row in x])
    got = nl.entropy(x)
    assert got.dtype == ("float64" if dtype == "float64" else "float32")
    assert (worst := accuracy.measure_rows(nl.entropy, x.astype(got.dtype), got=got, want=want)).passes, worst


@each_type
@pytest.mark.parametrize("length", [2, 7, 60])
def test_the_bounds_of_the_divergences(length, dtype):
    x = hard_rows(length, dtype)
    near = (x.astype(float) + 1e-3 * np.cos(np.arange(length))).astype(dtype)
    p_rows, q_rows = np.concatenate([x, x, x[:-1]]), np.concatenate([near, np.roll(x[:-1], 1, 0), x[:1], x[:-1, ::-1]])
    kl, epsilon = nl.kl_divergence(p_rows, q_rows), 2.0**-52 if dtype == "float64" else 2.0**-23
    js = {beta: nl.js_divergence(p_rows, q_rows, beta=beta) for beta in (0.5, 2.0**-12, 0.875)}
    with mpmath.workprec(200):
        for index, (p, q) in enumerate(zip(map(exact_softmax, p_rows), map(exact_softmax, q_rows), strict=True)):
            want = exact_kl(p, q)
            assert kl[index] >= 0 and abs(float(kl[index]) - want) <= 16 * epsilon * (1 + exact_entropy(p) + want)
            for beta, got in js.items():
                m = beta * p + (1 - beta) * q
                want = beta * exact_kl(p, m) + (1 - beta) * exact_kl(q, m)
                assert got[index] >= 0 and abs(float(got[index]) - want) <= 16 * epsilon * (1 + exact_entropy(m) + want)


@each_function
@pytest.mark.parametrize("spread", [0.01, 4])
def test_a_row_as_long_as_a_vocabulary(f, spread):
    rows = np.random.default_rng(1).normal(0, spread, (len(f.inputs), 2, 262_144)).astype(np.float32)
    want = reference(f, *torch.tensor(rows).double()).numpy()
    assert_allclose(f(*rows), want, rtol=2e-6, atol=0 if f is nl.entropy else 2e-6)


@each_type
@pytest.mark.parametrize("f", [nl.kl_divergence, nl.js_divergence, nl.js_divergence.bind(beta=0.1)])
def test_equal_rows_give_exactly_zero(f, dtype):
    x = np.concatenate([hard_rows(40, dtype), np.full((1, 40), -INF, dtype)])
    assert not f(x, x.copy()).any()
    assert not np.any(f.vjp(1.0, x, x.copy()))


def reference(f, *logits, scale=1, where=None, beta=0.5):
    """Masked entries get a very low finite logit, which keeps PyTorch's gradients finite."""
    lowest = [scale * x if where is None else (scale * x).masked_fill(~torch.as_tensor(where), -500) for x in logits]
    log_p, log_q = lowest[0].log_softmax(-1), lowest[-1].log_softmax(-1)
    if f is nl.entropy:
        return torch.distributions.Categorical(logits=log_p).entropy()

    def kl(log_p, log_q):
        return torch.nn.functional.kl_div(log_q, log_p, log_target=True, reduction="none").sum(-1)

    if f is nl.kl_divergence:
        return kl(log_p, log_q)
    beta = torch.as_tensor(beta, dtype=log_p.dtype)
    log_m = torch.logaddexp(log_p + beta.log(), log_q + (1 - beta).log())
    return beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)


@each_function
@pytest.mark.parametrize(("reduction", "where"), [("none", None), ("sum", MASK), ("mean", None)])
def test_against_pytorch(f, reduction, where):
    numbers = {"scale": 0.7, "beta": 0.3} if f is nl.js_divergence else {"scale": 0.7}
    arrays, names = (P, Q)[: len(f.inputs)], (*f.inputs, *numbers)
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (*arrays, *numbers.values())]
    inputs, learned = leaves[: len(arrays)], dict(zip(numbers, leaves[len(arrays) :], strict=True))
    want = reference(f, *inputs, where=where, **learned)
    want = want if reduction == "none" else getattr(want, reduction)()
    dy = torch.rand_like(want)
    gradients = torch.autograd.grad(want, leaves, dy)
    got = f(*inputs, where=where, reduction=reduction, **learned)
    torch.testing.assert_close((got, *torch.autograd.grad(got, leaves, dy)), (want, *gradients), rtol=1e-11, atol=1e-13)

    options = {"where": where, "reduction": reduction, **numbers}
    assert_allclose(f(*arrays, **options), want.detach(), rtol=1e-12)
    for ours, theirs in zip(f.vjp(dy.numpy(), *arrays, wrt=names, **options), gradients, strict=True):
        assert_allclose(ours, theirs, rtol=1e-11, atol=1e-13)
    change = f.jvp(Q, *arrays, wrt=f.inputs[0], **options)
    assert_allclose((change * dy.numpy()).sum(), (gradients[0].numpy() * Q).sum(), rtol=1e-11)


@each_function
@pytest.mark.parametrize("second", [Q, P], ids=["different", "equal"])
def test_second_derivatives(f, second):
    leaves = [torch.tensor(x[:2, :4], requires_grad=True) for x in (P, second)[: len(f.inputs)]]
    assert torch.autograd.gradgradcheck(f.bind(where=np.arange(4) != 1), leaves, fast_mode=True)


def test_a_confident_row_keeps_the_digits_of_its_entropy():
    x = np.float32([30, 0])
    assert_allclose(nl.entropy(x), 31 * np.exp(-30), rtol=1e-6)
    assert_allclose(nl.entropy.vjp(1.0, x), np.array([-30, 30]) * np.exp(-30), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_special_rows(dtype):
    p = np.array([[0, -INF, 0], [-INF] * 3, [INF, 1, INF], [1, NAN, 2], [0, 0, -1e3], [0, 0, -INF]], dtype)
    q = np.array([[0, 0, 0], [1, 2, 3], [0, 0, 0], [1, 2, 3], [0, 0, -INF], [5, 5, -INF]], dtype)
    assert_allclose(nl.entropy(p), np.log([2, 1, 2, NAN, 2, 2]), rtol=1e-6)
    assert_allclose(nl.kl_divergence(p, q), np.log([1.5, 1, 1.5, NAN, INF, 1]), rtol=1e-6)
    assert_allclose(nl.js_divergence(p, q)[[0, 2, 3, 4, 5]], [0.1323041, 0.1323041, NAN, 0, 0], rtol=2e-6)
    by_p = [nl.entropy.vjp(1.0, p), nl.kl_divergence.vjp(1.0, p, q)[0], nl.js_divergence.vjp(1.0, p, q)[0]]
    for gradient in by_p:
        assert not gradient[[0, 1, 5]][p[[0, 1, 5]] == -INF].any()
        assert np.isfinite(gradient[[0, 1, 2, 5]]).all() and np.isnan(gradient[3]).all()
    for f in (nl.kl_divergence, nl.js_divergence):
        assert np.isnan([f(q[3], p[3]), *np.ravel(f.vjp(1.0, q[3], p[3]))]).all()
        assert_allclose(f(np.array([0, NAN, 1], dtype), np.array([0, INF, 1], dtype), where=[True, False, True]), 0)
        assert_array_equal(f(p[:, :0], q[:, :0]), np.zeros(6))
        assert f(p[:0], q[:0], reduction="mean") == 0
    assert_allclose(nl.kl_divergence(np.zeros(4, dtype), np.array([0, -3e38, -3e38, -3e38], dtype)), 2.25e38, rtol=1e-6)
    assert_allclose(nl.entropy(np.array([1, -INF, 2], dtype), scale=0), np.log(2), rtol=1e-6)


@pytest.mark.slow
@each_function
def test_other_front_ends(f):
    arrays = (P, Q)[: len(f.inputs)]
    want, gradient = f(*arrays, where=MASK), f.vjp(1.0, *arrays, where=MASK, wrt=f.inputs[0], reduction="mean")
    mean = pickle.loads(pickle.dumps(f.bind(where=MASK, reduction="mean")))
    assert_allclose(f(*(x.T for x in arrays), 0, where=MASK.T, keepdims=True), want[None], rtol=1e-14)
    assert_allclose(mean(*(da.from_array(x, (4, 5)) for x in arrays)).compute(), want.mean())
    assert_allclose(f(*arrays[:-1], np.ma.array(arrays[-1], mask=~MASK)), want)
    assert_allclose(
        nl.activation(lambda p, q: 2 * f(*(p, q)[: len(arrays)], scale=0.5))(P, Q), 2 * f(*arrays, scale=0.5)
    )
    got = jax.jit(jax.value_and_grad(mean))(*map(jax.numpy.asarray, arrays))
    assert_allclose(got[0], want.mean(), rtol=1e-6)
    assert_allclose(got[1], gradient, atol=2e-7)
    leaves = [torch.tensor(x, dtype=torch.bfloat16, requires_grad=True) for x in arrays]
    loss = torch.compile(lambda *xs: f(*xs, reduction="sum"), fullgraph=True, backend="aot_eager")(*leaves)
    loss.backward()
    assert (loss.dtype, leaves[0].grad.dtype) == (torch.float32, torch.bfloat16)
    assert_allclose(loss.item(), f(*(x.detach().double() for x in leaves)).sum(), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: nl.js_divergence(P, Q, beta=0), ValueError, "beta > 0"),
        (lambda: nl.js_divergence(P, Q, beta=1), ValueError, "beta < 1"),
        (lambda: nl.kl_divergence(P, Q[:, 1:]), ValueError, r"q_logits \(6, 10\)"),
        (lambda: nl.kl_divergence(P, Q, reduction="batchmean"), ValueError, "reduction must be"),
        (lambda: nl.kl_divergence.bind(reduction=None), ValueError, "reduction"),
        (lambda: nl.kl_divergence.vjp(np.ones(6), P, Q, reduction="sum"), ValueError, "is one number"),
        (lambda: nl.activation(lambda z: nl.entropy(z, reduction="mean")), nl.FormulaError, 'reduction="none"'),
    ],
)
def test_bad_input_is_named(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


@pytest.mark.parametrize("f", [nl.entropy, nl.kl_divergence, nl.js_divergence, nl.logsumexp], ids=lambda f: f.__name__)
def test_saved_values_suit_a_backward_kernel_of_another_precision(f):
    """A 16-bit result has short polynomials, but its gradient has not. These rows are long enough to save values."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randn(16, 1024, generator=generator).bfloat16().requires_grad_() for _ in f.inputs]
    got = torch.autograd.grad(f(*rows, dtype=torch.bfloat16).sum(), rows)
    want = torch.autograd.grad(f(*[x.double() for x in rows]).sum(), rows)
    torch.testing.assert_close(got, want, rtol=0.02, atol=1e-4)
