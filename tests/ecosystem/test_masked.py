import ml_dtypes
import numpy as np
import pytest
import scipy.special
from ecosystem.row_functions import ROW_FUNCTIONS

import nonlin as nl

pytestmark = pytest.mark.filterwarnings("error")
HIDDEN = np.array([[0, 1, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]], bool)
DATA = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


@pytest.fixture
def x():
    return np.ma.masked_array(np.where(HIDDEN, np.nan, DATA), HIDDEN, fill_value=-7, copy=True)


def assert_masked_like(got, want, hidden):
    np.testing.assert_array_equal(np.ma.getmaskarray(got), hidden)
    np.testing.assert_allclose(got.compressed(), want[~hidden], rtol=1e-6)


def test_the_mask_is_kept_and_not_shared(x):
    y = nl.gelu(x)
    assert_masked_like(y, nl.gelu(DATA), HIDDEN)
    assert (y.dtype, y.fill_value) == (np.float32, -7)
    y[2] = np.ma.masked
    np.testing.assert_array_equal(x.mask, HIDDEN)


def test_masks_of_all_operands_combine(x):
    slope = np.ma.masked_array([0.1, 0.2, 0.3, 0.4], [0, 0, 0, 1])
    assert_masked_like(nl.prelu(x, slope), nl.prelu(DATA, slope.data), HIDDEN | slope.mask)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("scale", [1, -2, 0])
def test_rows_leave_masked_entries_out(x, name, scale):
    y = nl.get(name)(x, scale=scale)
    for row in (0, 2):
        want = getattr(scipy.special, name)(scale * x[row].compressed())
        np.testing.assert_allclose(np.ma.compressed(y[row]), want, rtol=1e-6)
    np.testing.assert_array_equal(y.mask, HIDDEN.all(-1) if name == "logsumexp" else HIDDEN)


def test_derivatives_leave_masked_entries_out(x):
    assert_masked_like(nl.softmax.vjp(x, x), nl.softmax.vjp(DATA, DATA, where=~HIDDEN), HIDDEN)
    assert_masked_like(nl.log_softmax.jvp(x, x), nl.log_softmax.jvp(DATA, DATA, where=~HIDDEN), HIDDEN)
    assert_masked_like(nl.logsumexp.vjp(np.ones(3), x), nl.softmax(DATA, where=~HIDDEN), HIDDEN)
    assert_masked_like(
        nl.softmax.jacobian(x), nl.softmax.jacobian(DATA, where=~HIDDEN), HIDDEN[:, None] | HIDDEN[..., None]
    )
    slope = np.full(4, 0.1)
    want = nl.prelu.vjp(DATA * ~HIDDEN, DATA, slope, wrt="slope")
    np.testing.assert_allclose(nl.prelu.vjp(x, x, slope, wrt="slope"), want, rtol=1e-6)


def test_packed_and_matrix_products(x):
    hidden = HIDDEN[:, :2] | HIDDEN[:, 2:]
    assert_masked_like(nl.glu.packed(x, layout="gate_first"), nl.glu.packed(DATA, layout="gate_first"), hidden)
    gradients = [nl.glu.packed.vjp(DATA[:, :2], v, layout="gate_first") for v in (x, DATA)]
    assert_masked_like(*gradients, np.tile(hidden, 2))
    layers = [nl.gated_mlp(v, DATA, DATA, DATA.T) for v in (x, DATA)]
    assert_masked_like(*layers, np.tile(HIDDEN.any(-1, keepdims=True), 4))


def test_scalars_and_arrays_with_nothing_masked(x):
    assert nl.gelu(np.ma.masked) is np.ma.masked
    assert nl.logsumexp(x[1]) is np.ma.masked
    assert nl.logsumexp(x, None) == pytest.approx(scipy.special.logsumexp(x.compressed()))
    assert_masked_like(nl.softmax(np.ma.masked_array([1, 1])), np.array([0.5, 0.5]), np.zeros(2, bool))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types(dtype):
    y, data = nl.softmax(np.ma.masked_array(DATA.astype(dtype), HIDDEN)), DATA.astype(dtype)
    assert y.dtype == dtype
    assert y.data.tobytes() == nl.softmax(data, where=~HIDDEN).tobytes()


def test_out(x):
    with pytest.raises(TypeError, match="hold the mask"):
        nl.gelu(x, out=DATA.copy())
    assert nl.softmax(x, out=x) is x
    assert_masked_like(x, nl.softmax(DATA, where=~HIDDEN), HIDDEN)


@pytest.mark.parametrize("is_hard", [False, True])
def test_an_out_gets_the_mask_of_the_result(x, is_hard):
    def stale(columns=4):
        return np.ma.masked_array(np.zeros((3, columns), np.float32), ~HIDDEN[:, :columns], hard_mask=is_hard)

    for _ in range(4):  # a call that recurs takes another route
        assert_masked_like(nl.gelu(DATA, out=stale()), nl.gelu(DATA), np.zeros_like(HIDDEN))
    assert_masked_like(out := nl.gelu(x, out=stale()), nl.gelu(DATA), HIDDEN)
    assert out.hardmask == is_hard
    assert_masked_like(nl.gelu.vjp(DATA, x, out=stale()), nl.gelu.vjp(DATA, DATA), HIDDEN)
    want = nl.glu.packed(DATA, layout="gate_last")
    assert_masked_like(nl.glu.packed(DATA, layout="gate_last", out=stale(2)), want, np.zeros((3, 2), bool))
    out = nl.cross_entropy(x, [0, 0, 0], reduction="none", out=stale()[:, 0])
    assert out.mask.tolist() == [False, True, False]


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_any_row_function_acts_as_on_the_entries_that_are_left(x, name):
    f, left = ROW_FUNCTIONS[name], x[0].compressed()
    dy = DATA[0, 0] if name == "spread" else DATA[2]
    pairs = [
        (f(x), f(left)),
        (f.jvp(DATA, x), f.jvp(left, left)),
        (f.vjp(dy, x), f.vjp(dy[~HIDDEN[0]] if dy.ndim else dy, left)),
        (f.jacobian(x)[:, ~HIDDEN[0]], f.jacobian(left)),
    ]
    for got, want in pairs:
        np.testing.assert_allclose(np.ma.compressed(got[0]), np.ravel(want), rtol=1e-5, atol=1e-6)
        assert np.ma.getmaskarray(got[1]).all()


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "z_loss": 0.1}, {"reduction": "sum"}])
@pytest.mark.parametrize("has_classes", [True, False])
def test_the_loss_leaves_out_masked_classes_and_rows(x, options, has_classes):
    labels = np.array([3, 0, 1]) if has_classes else nl.softmax(DATA[::-1])
    rows = [(x[0].compressed(), 2 if has_classes else labels[0, ~HIDDEN[0]]), (DATA[2], labels[2])]
    share = 1 if "reduction" in options else 0.5
    want = share * sum(nl.cross_entropy(*row, **options) for row in rows)
    assert nl.cross_entropy(x, labels, **options) == pytest.approx(want, rel=1e-6)
    want = np.concatenate([nl.cross_entropy.vjp(share, *row, **options) for row in rows])
    np.testing.assert_allclose(nl.cross_entropy.vjp(1.0, x, labels, **options).compressed(), want, atol=1e-6)


@pytest.mark.parametrize("weight", [None, [1.0, 2.0, 3.0, 4.0]])
def test_a_masked_label_is_an_ignored_one(weight):
    labels = np.ma.masked_array([3, 99, 1], [False, True, False])
    want = nl.cross_entropy(DATA, labels.filled(-100), weight=weight)
    assert nl.cross_entropy(DATA, labels, weight=weight) == pytest.approx(want)
    want = nl.cross_entropy.vjp(1.0, DATA, labels.filled(-100), weight=weight)
    assert_masked_like(nl.cross_entropy.vjp(1.0, DATA, labels, weight=weight), want, np.tile(labels.mask, (4, 1)).T)
