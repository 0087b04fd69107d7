import ml_dtypes
import numpy as np
import pytest
import scipy.special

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
