"""An operation in a formula means what it does in the library whose spelling it has, or is refused."""

import random
import re

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin import accuracy

ROW = {"axis": -1, "keepdims": True}
# Rows with ties, constant rows and zeros: libraries differ at those.
X = np.array([[0.3, -1.2, 2.0, 2.0, -1.2], [0.1] * 5, [0.0] * 5, [1.5, 0.0, -0.7, 0.2, 3.0]])


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-3),
        lambda x: (x.max(-1).values, x.min(dim=-1)[0], torch.max(x, -1).indices, x.amax(-1), x.argmin(dim=-1)),
        lambda x: (x.norm(dim=-1), x.norm(1, -1), torch.norm(x, 3, -1), torch.linalg.vector_norm(x, torch.inf, -1)),
        lambda x: F.normalize(x, dim=-1, eps=1e-3) + F.softmin(x, -1) + torch.logsumexp(x, -1, True),
        lambda x: F.rms_norm(x, x.shape[-1:]) * 1e-8 + F.layer_norm(x, (5,)) + F.rms_norm(x, [x.size(-1)], eps=0.1),
        lambda x: torch.add(x, x * x, alpha=2) + torch.rsub(x, 1) + torch.sub(1 - x, other=x) + F.threshold(x, 0.2, 3),
        lambda x: torch.xlogy(x, x * x + 2) + torch.hypot(x, x + 1) + torch.log10(x + 2) + torch.logit(x, 0.05),
        lambda x: torch.where(x > 0, input=torch.exp(input=x), other=torch.maximum(x, other=-2 * x)),
        lambda x: ((x > 0) * (x < 1)).to(x.dtype) * x + torch.isfinite(x) * x.sign() + (x > 1).any(-1, True),
    ],
)
def test_pytorch(formula):
    def as_tuple(x):
        return y if isinstance(y := formula(x), tuple) else (y,)

    f, x = nl.activation(as_tuple), torch.tensor(X, requires_grad=True)
    want = as_tuple(x)
    dy = [y.detach() * 0 + torch.arange(1.0, y.shape[-1] + 1) if y.requires_grad else None for y in want]
    for got, y in zip(f(X), want, strict=True):
        assert_allclose(got, y.detach(), rtol=1e-12, atol=1e-12, strict=False)
    (gradient,) = torch.autograd.grad(sum((y * each).sum() for y, each in zip(want, dy) if each is not None), x)  # noqa: B905
    assert_allclose(f.vjp([None if each is None else each.numpy() for each in dy], X), gradient, rtol=1e-9, atol=1e-9)


def test_the_standard_deviation_of_a_constant_row_is_zero_with_no_slope():
    f = nl.activation(lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6))
    assert_allclose(f.vjp(np.float32([1, 2, 4]), np.zeros(3, np.float32)), [-4e6 / 3, -1e6 / 3, 5e6 / 3], rtol=1e-6)
    std, x = nl.activation(lambda x: np.std(x, axis=-1)), np.linspace(-9, 9, 200, dtype="f")[:, None].repeat(77, 1)
    assert not std(x).any() and not std.vjp(1.0, x).any()
    assert_array_equal(std(np.float32([[3e30, 0], [np.nan, 1]])), [np.inf, np.nan])


SPECIAL = np.array([0, 1, -1, 1e-300, 0.3, -2.5, 1000, 1e300, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: (np.hypot(a, b), scipy.special.xlogy(a, b), np.log10(a * b)),
        lambda a, b: (scipy.special.expit(a + b), scipy.special.log_expit(a - b), scipy.special.entr(a * b)),
        lambda a, b: (np.isfinite(a + b), np.maximum(a > 0, b > 0), np.where(a > 0, b > 0, True) * (a < 1)),
        lambda a, b: (np.linalg.norm(np.arctan(a + b), axis=-1), np.linalg.norm(a - b, np.inf, -1), a**0 * b**0),
    ],
)
def test_numpy_and_scipy(formula):
    with np.errstate(all="ignore"):
        want = formula(SPECIAL[:, None], SPECIAL)
    for got, y in zip(nl.activation(formula)(SPECIAL[:, None], SPECIAL), want, strict=True):
        assert_allclose(got, y, rtol=1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_log10_is_whole_at_powers_of_ten(dtype):
    f, x = nl.activation(lambda x: np.log10(x)), accuracy.samples(dtype, 20_000)
    assert_array_equal(f(np.array([float(f"1e{n}") for n in range(-37, 39)], dtype)), range(-37, 39))
    with np.errstate(all="ignore"):
        assert accuracy.errors(f(x), np.log10(x.astype(np.longdouble)), dtype).max() <= 1


def test_pytorchs_sign_of_nan_is_not_numpys():
    assert_array_equal(nl.activation(lambda x: (torch.sign(x), np.sign(x)))(np.nan), [0, np.nan])


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        (lambda x: np.tanh(x) * ((x > 0) + (abs(x) > 1)), r"a \| b"),
        (lambda x: np.add(x > 0, True), "truth values"),
        (lambda x: (x > 0) * (x < 1) + (x > 2), "truth values"),
        (lambda x: np.maximum(x > 0, x < -1) - (x > 2), "truth values"),
        (lambda x: torch.where(x > 0, x > 1, x < -1).add(x > 2), "truth values"),
        (lambda x: (x > 0).max(-1)[..., None] + (x > 1), "truth values"),
        (lambda x: -(x > 0), "truth values"),
        (lambda x: ~(x + 1), "compare first"),
        (lambda x: (x > 0) & 2, "compare first"),
        (lambda x: torch.equal(x, x), "a == b"),
        (lambda x: x.equal(x), "a == b"),
        (lambda x: x.to(torch.float16), "dtype="),
        (lambda x: x.half(), "dtype="),
        (lambda x: F.softmax(x, -1, dtype=torch.float16), "dtype="),
        (lambda x: x if x.dtype == np.float32 else -x, "every dtype"),
        (lambda x: (x * 2).long(), "np.floor"),
        (lambda x: x.div(2, rounding_mode="floor"), "torch.floor"),
        (lambda x: np.exp(x, out=x), "exp takes no out="),
        (lambda x: np.sum(x, -1, where=x > 0), "sum takes no where=.*np.where"),
        (lambda x: F.relu(x, inplace=True), "in place"),
        (lambda x: x.mul_(2), "use the result of mul"),
        (lambda x: F.normalize(x), "write axis=-1"),
        (lambda x: np.linalg.norm(x), "write axis=-1"),
        (lambda x: F.layer_norm(x, (3, 4)), r"x.shape\[-1:\]"),
        (lambda x: x / x.max(**ROW).shape[-1], "shape of a reduction"),
        (lambda x: x[..., 0], "cannot slice"),
        (lambda x: x[..., 0][..., None], "cannot slice"),
        (lambda x: x.sum(-1) - x[..., 0], "cannot slice"),
        (lambda x: nl.entmax(x, alpha=1 + nl.sigmoid(x)), "one number for each row"),
        (lambda x: nl.softmax(x, bias=x > 0), "pass a mask as where"),
        (lambda x: np.take_along_axis(x, x.argmax(-1), -1), "keepdims=True"),
        (lambda x: np.tan(x), r"np.sin\(x\) / np.cos"),
        (lambda x: x.sigmod(), "nearest name that works is sigmoid"),
        (lambda x: scipy.special.softmax(x, axis=-1), r"scipy's softmax .* nl.softmax"),
        (lambda x: scipy.special.logsumexp(x, axis=-1), r"scipy's logsumexp .* nl.logsumexp"),
        (lambda x: scipy.stats.entropy(x, axis=-1), "calls a function of scipy|scipy's entropy"),
        (lambda x: jax.numpy.tanh(x), "jax's tanh .* the tanh of NumPy"),
        (lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min), "-np.inf"),
        (lambda x: x.sum(-1)[:, None], r"x\[..., None\]"),
        (lambda x: x.values, "only x.max"),
        (lambda x: torch.nn.Softmax(1)(x), "write axis=-1"),
        (lambda x: torch.topk(x, 2), "truncated_softmax"),
    ],
)
def test_refusals_name_the_nearest_thing_that_works(formula, advice):
    with pytest.raises(nl.FormulaError, match=advice) as caught:
        nl.activation(formula)
    assert len(str(caught.value)) < 260


def test_arguments_that_would_mean_something_else_are_refused():
    f = nl.activation(lambda x, mask: np.where(~mask, x, 0))
    assert f([1.0, 2.0], [True, False]).tolist() == [0, 2]
    with pytest.raises(TypeError, match="must be boolean"):
        f([1.0, 2.0], [1, 0])
    with pytest.raises(ValueError, match="rows of 4 entries, not 5"):
        nl.activation(lambda x: F.layer_norm(x, [4]))(X)
    with pytest.raises(ValueError, match="takes its length"):
        nl.activation(lambda x, a: x / x.shape[-1] * a)(np.ones((2, 1)), np.ones(3))
    for options in ({}, {"a": 2.0}):
        with pytest.raises(ValueError, match="takes its length"):
            nl.activation(lambda x, a=2.0: x / (a * x.max(**ROW)).shape[-1])(X, **options)
    with pytest.raises(ValueError, match="only one value for each row"):
        nl.activation(lambda x, e=0.1: nl.rms_norm(x, eps=e))(X, np.ones(5))
    assert nl.activation(lambda x, bias: x.sum(**ROW) * bias)(X, X > 0).shape == X.shape  # the name means nothing


@pytest.mark.parametrize("default", [0.0, 2.0])
def test_a_shape_never_depends_on_whether_a_parameter_is_passed(default):
    formulas = [
        lambda x, a=default: np.where(a > 1, x.max(**ROW), x),
        lambda x, a=default: np.where(a > 1, x.max(-1), 0),
        lambda x, a=default: np.where(a > 1, x.sum(**ROW), x**0),
        lambda x, a=default: np.where(default > 1, a, x) * x.sum(**ROW) ** 0,
        lambda x, a=default: a * x.sum(-1) ** 0,
        lambda x, b, a=default: np.where(a > 1, x.sum(**ROW), 1) * b[..., None] * x,
    ]
    for formula in formulas:
        f, args = nl.activation(formula), (X, X[:, 0])[: formula.__code__.co_argcount - 1]
        assert_allclose(f(*args), formula(*args), strict=True)
        assert_allclose(f(*args, default), formula(*args), strict=True)
        assert_allclose(f.vjp(f(*args), *args, wrt="x"), f.vjp(f(*args), *args, default, wrt="x"), strict=True)


def random_expression(choose, depth):
    """NumPy source in x, y and the parameter a. Many are meant to be refused."""
    if not depth:
        return choose(["x", "x", "y", "a"])
    template = choose(
        [
            *("({} + {})", "np.where(a > 1, {}, {})", "np.maximum({}, {})", "({}) ** 0", "({} / ({}).shape[-1])"),
            *("np.ones_like({})", "({})[..., None]", "({})[..., 0]", "nl.softmax({})", "np.argmax({}, axis=-1)"),
            *("np.sum({}, axis=-1)", "np.sum({}, axis=-1, keepdims=True)", "np.max({}, axis=-1, keepdims=True)"),
        ]
    )
    return template.format(*(random_expression(choose, depth - 1) for _ in range(template.count("{}"))))


def test_random_formulas_give_what_numpy_gives_or_are_refused():
    choose, compared = random.Random(0).choice, 0
    for _ in range(200):
        body = f"{random_expression(choose, 2)} + 0 * {choose(['x', 'x.sum(axis=-1, keepdims=True)'])}"
        source, default = f"lambda x, y, a=default: {body}", np.float64(choose([0.5, 2]))
        formula = eval(source, {"np": np, "nl": nl, "default": default})
        # An argument that a formula does not use would still broadcast its result.
        y = choose([X + 1, X[:, :1], X[:, 0], X[0]]) if re.search(r"\by\b", body) else 0.0
        given = choose([(), (default,), (X[3],), (X[:, :1],)]) if re.search(r"\ba\b", body) else ()
        try:
            want, got = formula(X, y, *given), nl.activation(formula)(X, y, *given)
        except (TypeError, ValueError, IndexError):
            continue
        assert got.shape == want.shape, source
        assert_allclose(got, want, atol=1e-14, err_msg=source)
        compared += 1
    assert compared > 50


def test_a_stated_length_holds_inside_another_formula():
    norm = nl.activation(lambda x: F.layer_norm(x, (5,)))
    x = torch.linspace(-1, 2, 10).view(2, 5)
    for outer, want in [
        (nl.activation(lambda x: nl.relu(norm(2 * x))), F.layer_norm(2 * x, (5,)).relu()),
        (nl.activation(lambda x: norm.vjp(x * x, x)), norm.vjp(x * x, x)),
    ]:
        torch.testing.assert_close(outer(x), want)
        with pytest.raises(ValueError, match="rows of 5 entries, not 6"):
            outer(torch.ones(2, 6))
    with pytest.raises(nl.FormulaError, match="rows of 5 and of 6 entries"):
        nl.activation(lambda x: norm(x) + F.rms_norm(x, (6,)))


MASKED = nl.activation(lambda x, mask: nl.softmax(x, where=mask))


@pytest.mark.parametrize(
    "formula",
    [
        MASKED.__wrapped__,
        lambda x, mask: MASKED(x, mask),
        lambda x, mask: nl.softmax(x, where=mask * (x > -1)),
        lambda x, mask: nl.softmax(x, where=np.where(x > 1, x < 2, np.maximum(mask, mask * np.ones_like(x)))),
    ],
)
def test_an_additive_mask_is_not_taken_for_a_boolean_one(formula):
    f, x = nl.activation(formula), np.zeros(2)
    assert f(x, np.array([True, False])).tolist() == [1, 0]
    with pytest.raises(TypeError, match="uses mask as a mask"):
        f(x, np.array([0, -np.inf]))
