"""Polars DataFrames and Arrow tables are matrices that keep their column names."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import scipy.special
from numpy.testing import assert_allclose

import nonlin as nl

pytestmark = pytest.mark.filterwarnings("error")
NAMES = ["cat", "dog", "eel", "fox"]
X, DY = np.random.default_rng(0).normal(size=(2, 3, 4))


@pytest.fixture(params=[pl.DataFrame, pa.table, pa.record_batch], ids=["polars", "table", "batch"])
def new(request):
    def new(columns, names=NAMES):
        return request.param(columns if isinstance(columns, dict) else dict(zip(names, columns.T, strict=True)))

    return new


def columns_of(table):
    return pl.DataFrame(table).to_dict(as_series=False)


def assert_table(got, want):
    assert type(got) is type(want)
    got, want = pl.DataFrame(got), pl.DataFrame(want)
    assert got.schema == want.schema
    assert_allclose(got.to_numpy(), want.to_numpy(), rtol=1e-6)


def test_results_keep_the_column_names(new):
    table = new(X)
    assert_table(nl.tanh(table), new(np.tanh(X)))
    assert_table(nl.tanh.derivative(table), new(1 - np.tanh(X) ** 2))
    assert_table(nl.reglu(X, table), new(np.maximum(X, 0) * X))
    assert_table(nl.softmax(table), new(scipy.special.softmax(X, 1)))
    assert_table(nl.softmax(table, 0), new(scipy.special.softmax(X, 0)))
    assert_table(nl.softmax.jvp(new(DY), table), new(nl.softmax.jvp(DY, X)))
    assert_table(nl.glu.packed(table, layout="gate_last"), new(nl.glu(X[:, 2:], X[:, :2]), NAMES[2:]))
    assert_table(nl.relu(new(X[:0])), new(X[:0]))


def test_reductions_and_their_gradients(new):
    table = new(X)
    for keepdims in (False, True):
        assert_table(nl.logsumexp(table, 0, keepdims=keepdims), new(scipy.special.logsumexp(X, 0, keepdims=True)))
        for axis in (0, 1):
            dy = nl.logsumexp(table, axis, keepdims=keepdims)
            want = scipy.special.logsumexp(X, axis, keepdims=True) * scipy.special.softmax(X, axis)
            assert_table(nl.logsumexp.vjp(dy, table, axis, keepdims=keepdims), new(want))
    assert_allclose(nl.logsumexp(table), scipy.special.logsumexp(X, 1))
    assert nl.logsumexp(table, None) == pytest.approx(scipy.special.logsumexp(X))
    assert nl.cross_entropy(table, [0, 3, 1]) == pytest.approx(nl.cross_entropy(X, [0, 3, 1]))
    assert_table(nl.cross_entropy.vjp(1.0, table, [0, 3, 1]), new(nl.cross_entropy.vjp(1.0, X, [0, 3, 1])))


def test_tables_pair_up_by_name_if_they_share_their_names(new):
    order = [1, 2, 3, 0]
    shuffled = new(DY[:, order], [NAMES[position] for position in order])
    assert_table(nl.reglu(new(X), shuffled), new(np.maximum(X, 0) * DY))
    assert_table(nl.reglu.vjp(1.0, new(X), shuffled)[1], new(np.maximum(X, 0)[:, order], list(columns_of(shuffled))))
    assert_table(nl.reglu(new(X), new(DY, list("abcd"))), new(np.maximum(X, 0) * DY))


def test_nulls_and_float_types_stay_with_their_columns(new):
    table = new({"a": np.float32([0, 0]), "b": [0, None], "c": [None, 0.0]})
    y = nl.softmax(table)
    assert columns_of(y) == {"a": [0.5, 0.5], "b": [0.5, None], "c": [None, 0.5]}
    assert pl.DataFrame(y).dtypes == [pl.Float32, pl.Float64, pl.Float64]
    assert pl.DataFrame(nl.relu(table, dtype="float32")).dtypes == [pl.Float32] * 3


def test_a_series_beside_a_frame_has_a_value_for_each_row():
    frame, slope = pl.DataFrame(X, NAMES), pl.Series("slope", [0.1, 0.2, 0.3])
    assert_table(nl.prelu(frame, slope), pl.DataFrame(np.where(X > 0, X, X * slope.to_numpy()[:, None]), NAMES))
    gradient = nl.prelu.vjp(1.0, frame, slope, wrt="slope")
    assert gradient.name == "slope"
    assert_allclose(gradient, np.minimum(X, 0).sum(1))
    assert nl.cross_entropy(frame, pl.Series([0, 3, 1])) == pytest.approx(nl.cross_entropy(X, [0, 3, 1]))
    with pytest.raises(TypeError, match="whole DataFrame"):
        nl.swiglu(frame, pl.col("cat"))


def test_bad_input(new):
    with pytest.raises(TypeError, match=r"real numbers.*holds [sS]tring"):
        nl.gelu(new({"a": [1.0], "b": ["text"]}))
    with pytest.raises(TypeError, match="immutable"):
        nl.gelu(new(X), out=new(X))
    with pytest.raises(ValueError, match="does not fit"):
        nl.swiglu(new(X), new(X[:2]))


def test_encoded_arrow_columns():
    column = pa.array([-1.0, None, 2.0])
    table = pa.table({"a": column.dictionary_encode(), "b": pc.run_end_encode(column), "c": pa.nulls(3)})
    assert nl.relu(table).to_pydict() == {"a": [0, None, 2], "b": [0, None, 2], "c": [None] * 3}
