import numpy as np
import polars as pl
import pytest
import scipy.special
from polars.testing import assert_frame_equal, assert_series_equal

import nonlin as nl

pytestmark = pytest.mark.filterwarnings("error")
FRAME = pl.DataFrame({"x": [1.0, None, -2.0, 0.5], "up": [2, 3, None, 4], "group": list("aabb")})
LOGITS = np.random.default_rng(0).normal(size=(4, 3))
X, UP = pl.col("x"), pl.col("up")


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32, pl.Int32])
@pytest.mark.parametrize("rows", [4, 1, 0])
def test_a_column_keeps_its_name_and_nulls_as_with_a_ufunc(dtype, rows):
    x = FRAME["x"].cast(dtype)[:rows]
    assert_series_equal(nl.tanh(x), np.tanh(x))


def test_other_dtypes():
    assert_series_equal(nl.relu(pl.Series([-1, None], dtype=pl.Float16)), pl.Series([0, None], dtype=pl.Float16))
    for dtype in (pl.Boolean, pl.Int128):
        assert nl.relu(pl.Series([1, None]).cast(dtype)).to_list() == [1, None]
    assert nl.relu(pl.Series([None])).to_list() == [None]
    assert np.isnan(nl.relu(pl.Series([np.nan]))[0])


def test_expressions_are_lazy_and_keep_nulls():
    ours = [nl.tanh(X), nl.reglu(UP, X), nl.celu(X, UP).alias("a"), nl.tanh.derivative(X).alias("b")]
    ours += [nl.reglu(X, FRAME["up"]).alias("c"), nl.prelu(X, pl.lit(0.5)).alias("d")]
    wanted = [X.tanh(), UP.clip(0) * X, (X + 0 * UP).alias("a"), (1 - X.tanh() ** 2).alias("b")]
    wanted += [(X.clip(0) * UP).alias("c"), pl.max_horizontal(X, X / 2).alias("d")]
    assert_frame_equal(FRAME.lazy().select(ours).collect(), FRAME.select(wanted))
    assert FRAME.lazy().select(nl.gelu(X.cast(pl.Float32))).collect_schema() == {"x": pl.Float32}


def test_an_expression_may_stand_for_several_columns():
    for several in (pl.col("x", "up"), pl.selectors.numeric()):
        assert_frame_equal(FRAME.select(nl.tanh(several)), FRAME.select(several.tanh()))
    assert_frame_equal(
        FRAME.select(nl.reglu(pl.col("x", "up"), UP)), FRAME.select(pl.col("x", "up").clip(0) * UP * 1.0)
    )


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
def test_a_row_is_a_whole_column_or_group(engine):
    frame = pl.concat([FRAME] * 300, rechunk=False).lazy()
    for query in (
        lambda softmax, total: frame.select(softmax),
        lambda softmax, total: frame.with_columns(total),
        lambda softmax, total: frame.with_columns(softmax.over("group"), total=total.over("group")),
        lambda softmax, total: frame.with_columns(softmax).filter(pl.col("group") == "a"),
        lambda softmax, total: frame.group_by("group").agg(total).sort("group"),
    ):
        ours, theirs = query(nl.softmax(X), nl.logsumexp(X)), query(X.exp() / X.exp().sum(), X.exp().sum().log())
        assert_frame_equal(ours.collect(engine=engine), theirs.collect())


def test_a_reduction_of_nothing_but_nulls_is_null():
    assert nl.logsumexp(FRAME["x"][1:2]) is None
    assert_frame_equal(FRAME[1].select(nl.logsumexp(X)), FRAME[1].select(X))


def test_gradients():
    gradients = FRAME.select(nl.reglu.vjp(1.0, X, UP))
    assert gradients.to_dict(as_series=False) == {"x": [2, None, None, 4], "up": [1, None, None, 0.5]}
    assert_frame_equal(pl.DataFrame(nl.reglu.vjp(1.0, FRAME["x"], FRAME["up"])), gradients)
    assert FRAME.select(nl.prelu.vjp(X, X, 0.1, wrt="slope")).item() == 4
    assert_frame_equal(FRAME.select(nl.tanh.jvp(UP, X)), FRAME.select((-(X.tanh() ** 2) + 1) * UP))


def test_a_column_of_arrays():
    frame = FRAME.with_columns(z=pl.when(X.is_not_null()).then(pl.Series(LOGITS)), label=pl.Series([0, 1, None, 2]))
    present, z = [0, 2, 3], pl.col("z")
    for y in (nl.softmax(frame["z"], scale=frame["x"]), frame.select(nl.softmax(z, scale=X))["z"]):
        assert y[1] is None
        want = scipy.special.softmax(LOGITS * FRAME["x"].to_numpy()[:, None], -1)
        np.testing.assert_allclose(y[present], want[present])
    totals = pl.Series("z", scipy.special.logsumexp(LOGITS, -1)).scatter(1, None)
    assert_series_equal(nl.logsumexp(frame["z"]), totals)
    assert_series_equal(frame.select(nl.logsumexp(z, 1))["z"], totals)
    with pytest.raises(ValueError, match="pass axis=1"):
        frame.select(nl.logsumexp(z))
    assert nl.cross_entropy(frame["z"], frame["label"]) == pytest.approx(nl.cross_entropy(LOGITS[[0, 3]], [0, 2]))
    gradient = nl.cross_entropy.vjp(1.0, frame["z"], frame["label"])
    np.testing.assert_allclose(gradient[[0, 3]], nl.cross_entropy.vjp(1.0, LOGITS[[0, 3]], [0, 2]))
    assert_series_equal(frame.select(nl.entmax(z, alpha=pl.lit(2.0)))["z"], nl.sparsemax(frame["z"]))
    pairs = pl.Series("z", LOGITS[:, :2])
    np.testing.assert_allclose(nl.glu.packed(pairs, layout="gate_first"), nl.glu(LOGITS[:, :1], LOGITS[:, 1:2]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nl.gelu(x, out=x), TypeError, "immutable"),
        (lambda x: nl.swiglu(x, x[1:]), ValueError, "do not broadcast"),
        (lambda x: nl.gelu(x.implode()), TypeError, "list.to_array"),
        (lambda x: nl.softmax.jacobian(X), TypeError, "polars.Expr"),
        (lambda x: nl.cross_entropy(X, UP), TypeError, "polars.Expr"),
        (lambda x: nl.glu.packed(X, layout="gate_last"), TypeError, "polars.Expr"),
        (lambda x: nl.celu(X, 0), ValueError, "alpha != 0"),
        (lambda x: FRAME.select(nl.celu(X, 0 * X)), ValueError, "alpha != 0"),
        (lambda x: FRAME.select(nl.gelu(pl.col("group"))), TypeError, "polars.Series that holds String"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(FRAME["x"])
