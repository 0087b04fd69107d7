import numpy as np
import pandas as pd
import pytest
import scipy.special
from pandas.testing import assert_frame_equal, assert_series_equal

import nonlin as nl

pytestmark = pytest.mark.filterwarnings("error")
DATA = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def labelled(values):
    return pd.DataFrame(values, pd.Index([10, 20, 30], name="step"), list("abcd"))


@pytest.fixture
def frame():
    return labelled(DATA)


def test_labels_names_and_dtypes_are_kept(frame):
    frame.attrs["unit"] = "logit"
    assert_frame_equal(nl.gelu(frame), labelled(nl.gelu(DATA)), check_exact=True)
    assert_series_equal(nl.gelu.derivative(frame["b"]), labelled(nl.gelu.derivative(DATA))["b"], check_exact=True)
    assert nl.gelu(frame).attrs == {"unit": "logit"}
    mixed = frame.astype({"a": "float64", "b": "int64"})
    assert list(nl.gelu(mixed).dtypes) == ["float64", "float64", "float32", "float32"]
    assert nl.gelu(frame.iloc[:0]).shape == (0, 4)
    assert nl.gelu(frame[[]]).shape == (3, 0)


@pytest.mark.parametrize(("axis", "position"), [(-1, 1), (0, 0), ("index", 0), ("columns", 1), (None, None)])
def test_rows(frame, axis, position):
    assert_frame_equal(nl.softmax(frame, axis), labelled(scipy.special.softmax(DATA, position)))
    total, want = nl.logsumexp(frame, axis), np.log(np.exp(frame).sum(axis=position))
    assert total == pytest.approx(want) if axis is None else assert_series_equal(total, want) is None
    for keepdims in (False, True):
        dy = nl.logsumexp(frame, axis, keepdims=keepdims) * 0 + 1
        assert_frame_equal(nl.logsumexp.vjp(dy, frame, axis, keepdims=keepdims), nl.softmax(frame, axis))


def test_operands_pair_up_by_label(frame):
    shuffled, slope = frame.iloc[::-1, ::-1], pd.Series([4.0, 3, 2, 1], list("dcba"), name="slope")
    assert_frame_equal(nl.swiglu(frame, shuffled), labelled(nl.swiglu(DATA, DATA)))
    assert_frame_equal(nl.prelu(frame, slope), labelled(nl.prelu(DATA, [1, 2, 3, 4])))
    want = pd.Series(nl.prelu.vjp(DATA, DATA, np.arange(1.0, 5), wrt="slope")[::-1], slope.index, name="slope")
    assert_series_equal(nl.prelu.vjp(shuffled, frame, slope, wrt="slope"), want)
    assert_frame_equal(nl.gelu.jvp(shuffled, frame), labelled(nl.gelu.jvp(DATA, DATA)))
    assert_frame_equal(nl.softmax(frame, where=shuffled > 0), labelled(nl.softmax(DATA, where=DATA > 0)))


def test_missing_values_stay_missing_and_are_left_out():
    x = pd.Series([1, None, 1], dtype="Int64")
    assert_series_equal(nl.softmax(x), pd.Series([0.5, None, 0.5], dtype="Float64"))
    assert_frame_equal(nl.relu(x.to_frame().astype("Float32")), x.to_frame().astype("Float32"))
    assert nl.logsumexp(x[1:2]) is pd.NA


def test_the_loss_and_the_parameters_of_each_row_pair_up_by_label(frame):
    labels, weight = pd.Series([3, -100, 0], frame.index), pd.Series([1.0, 2, 3, 4], frame.columns)
    want = nl.cross_entropy(DATA, labels.to_numpy(), weight=weight.to_numpy())
    assert nl.cross_entropy(frame, labels.iloc[[1, 2, 0]], weight=weight[::-1]) == pytest.approx(want)
    assert nl.cross_entropy(frame.T, labels, "index", weight=weight[::-1]) == pytest.approx(want)
    assert nl.cross_entropy(frame, labels[::-1], reduction="none").index.equals(frame.index)
    scale = pd.Series([0.5, 1.0, 2.0], frame.index)
    assert_frame_equal(nl.rms_norm(frame, eps=scale[::-1]), labelled(nl.rms_norm(DATA, eps=[[0.5], [1], [2]])))
    want = nl.rms_norm.vjp(DATA, DATA, eps=[[0.5], [1], [2]], wrt="eps")
    assert_series_equal(nl.rms_norm.vjp(frame, frame, eps=scale, wrt="eps"), pd.Series(want[:, 0], frame.index))


def test_columns_of_several_dtypes(frame):
    assert set(nl.gelu(frame.astype({"a": "float64"}), dtype="float64").dtypes) == {np.dtype("float64")}
    mixed = pd.DataFrame({"a": [1.0, 2.0], "b": pd.array([1.0, None])})
    assert nl.reglu(mixed, pd.Series([None, 1.0], ["a", "b"], "Float64"))["a"].tolist() == [pd.NA] * 2


def test_packed(frame):
    want = nl.glu.packed(DATA, layout="gate_last")
    assert_frame_equal(y := nl.glu.packed(frame, layout="gate_last"), pd.DataFrame(want, frame.index, ["c", "d"]))
    gradient = nl.glu.packed.vjp(want, DATA, layout="gate_last")
    assert_frame_equal(nl.glu.packed.vjp(y, frame, layout="gate_last"), labelled(gradient))


def test_results_with_new_axes_are_bare(frame):
    np.testing.assert_array_equal(nl.softmax.jacobian(frame), nl.softmax.jacobian(DATA))
    np.testing.assert_array_equal(nl.gelu.jacobian(frame["a"]), nl.gelu.jacobian(DATA[:, 0]))
    np.testing.assert_allclose(nl.gated_mlp(frame, DATA, DATA, DATA.T), nl.gated_mlp(DATA, DATA, DATA, DATA.T), 1e-5)


def test_out(frame):
    assert nl.gelu(frame, out=frame) is frame
    assert_frame_equal(frame, labelled(nl.gelu(DATA)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nl.swiglu(x, x.iloc[1:]), ValueError, "different labels"),
        (lambda x: nl.swiglu(x, np.ones((2, 3, 4))), ValueError, "does not fit"),
        (lambda x: nl.gelu(x.assign(e="text")), TypeError, "real numbers"),
        (lambda x: nl.gelu(x["a"].astype("category")), TypeError, "real numbers"),
        (lambda x: nl.softmax(x, "step"), ValueError, "'index', 'columns'"),
        (lambda x: nl.gelu(x, out=DATA.copy()), TypeError, "must be a DataFrame"),
        (lambda x: nl.gelu(x, out=x.astype(float)), TypeError, "dtype"),
    ],
)
def test_bad_input(frame, call, error, message):
    with pytest.raises(error, match=message):
        call(frame)
