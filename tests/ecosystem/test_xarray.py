import dask.array as da
import numpy as np
import pytest
import xarray as xr
from xarray.testing import assert_allclose, assert_identical

import nonlin as nl

pytestmark = pytest.mark.filterwarnings("error")
DATA = np.random.default_rng(0).normal(size=(3, 4))


@pytest.fixture
def x():
    coords = {"time": [10, 20, 30], "token": list("abcd"), "rank": ("token", [4, 3, 2, 1]), "run": 7}
    return xr.DataArray(DATA.copy(), coords, ("time", "token"), "logits", {"unit": "nat"})


def test_coordinates_name_and_attributes_are_kept(x):
    assert_identical(nl.gelu(x), x.copy(data=nl.gelu(DATA)))
    assert_identical(nl.gelu.derivative(x.variable), x.copy(data=nl.gelu.derivative(DATA)).variable)
    assert_identical(nl.gelu(x[0, 0]), nl.gelu(x)[0, 0])


@pytest.mark.parametrize(
    ("axis", "dims"), [("time", "time"), (-1, "token"), (0, "time"), (("token", "time"), ...), (None, ...)]
)
def test_the_axis_may_be_a_name(x, axis, dims):
    total = np.exp(x).sum(dims)
    assert_allclose(nl.softmax(x, axis), np.exp(x) / total)
    assert_allclose(nl.logsumexp(x, axis), np.log(total))
    assert_allclose(kept := nl.logsumexp(x, axis, keepdims=True), np.log(np.exp(x).sum(dims, keepdims=True)))
    assert_allclose(nl.logsumexp.vjp(total, x, axis), np.exp(x))
    assert_allclose(nl.logsumexp.vjp(np.exp(kept), x, axis, keepdims=True), np.exp(x))


def test_operands_broadcast_by_name(x):
    slope, head = x["time"] / 100, xr.DataArray([1.0, 2.0], {"head": [0, 1]})
    assert_allclose(nl.prelu(x, slope), x.where(x > 0, x * slope))
    assert_allclose(nl.reglu(x, x.T), x.clip(0) * x)
    assert_allclose(nl.softmax(x, scale=head), np.exp(x * head) / np.exp(x * head).sum("token"))
    assert_allclose(nl.prelu.vjp(x.T, x, slope, wrt="slope"), (x * x.clip(max=0)).sum("token"))
    assert_identical(nl.softmax.jvp(x.T, x), x.copy(data=nl.softmax.jvp(DATA, DATA)))


def test_the_loss_pairs_its_operands_by_name(x):
    labels, weight = x["time"] // 10, x["rank"] / 2
    want = nl.cross_entropy(DATA, [1, 2, 3], weight=weight.data, reduction="none")
    assert_allclose(nl.cross_entropy(x.T, labels, "token", weight=weight, reduction="none"), labels.copy(data=want))
    assert nl.cross_entropy(x, nl.softmax(x).T, "token") == pytest.approx(nl.cross_entropy(DATA, nl.softmax(DATA)))
    with pytest.raises(ValueError, match="cannot align"):
        nl.cross_entropy(x, labels, weight=weight[::-1])


def test_a_dataset_goes_variable_by_variable(x):
    data = xr.Dataset({"a": x, "b": x.T * 2}, {"unused": [1, 2]}, attrs={"source": "test"})
    assert_identical(nl.softmax(data, "token"), data.assign(a=nl.softmax(x), b=nl.softmax(data["b"], 0)))
    assert_identical(nl.gelu.vjp(data, data), data.assign({k: nl.gelu.vjp(v, v) for k, v in data.items()}))


def test_a_parameter_that_variables_share_gets_the_sum_of_their_gradients(x):
    data = xr.Dataset({"a": x, "b": x})
    by_variable = nl.prelu.vjp(data, data, x["time"] / 100, wrt="slope")
    assert_allclose(by_variable, 2 * nl.prelu.vjp(x, x, x["time"] / 100, wrt="slope"))


def test_chunked_data_stays_lazy(x):
    y = nl.log_softmax(x.chunk(2), "token")
    assert isinstance(y.data, da.Array)
    assert_allclose(y.compute(), nl.log_softmax(x, "token"))


def test_packed_jacobian_and_out(x):
    y = nl.glu.packed(x, layout="interleaved")
    assert_identical(y, x[:, ::2].copy(data=nl.glu.packed(DATA, layout="interleaved")))
    gradient = nl.glu.packed.vjp(y.data, DATA, layout="interleaved")
    assert_identical(nl.glu.packed.vjp(y, x, layout="interleaved"), x.copy(data=gradient))
    np.testing.assert_array_equal(nl.softmax.jacobian(x), nl.softmax.jacobian(DATA))
    assert nl.gelu(x, out=x) is x
    np.testing.assert_array_equal(x, nl.gelu(DATA))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nl.softmax(x, "tokn"), "no dimension 'tokn'"),
        (lambda x: nl.softmax(x, bias=x[1:]), "cannot align"),
        (lambda x: nl.logsumexp.vjp(x[::-1, 0], x), "cannot align"),
        (lambda x: nl.swiglu(x, np.ones(3)), "does not fit"),
    ],
)
def test_bad_input(x, call, message):
    with pytest.raises(ValueError, match=message):
        call(x)
