"""What an array's wrapper adds is kept, or the call raises and names the type."""

from collections import deque

import astropy.units as u
import dask.array as da
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import scipy.sparse
import torch
import xarray as xr
from astropy.nddata import NDDataArray, StdDevUncertainty
from astropy.table import Column, MaskedColumn
from astropy.utils.masked import Masked

import nonlin as nl
import nonlin.webgpu

UNITS = pint.UnitRegistry()
X, GAP = np.array([1.0, 2.0]), [1.0, None]
MASKED, EYE = np.ma.masked_array(X, [False, True]), np.eye(2)


class Stored:
    """As a variable in a netCDF file is: its mask shows only when it is read."""

    def __array__(self, dtype=None, copy=None):
        return MASKED


LOSSY = {
    "MaskedArray, in list.*mask": [MASKED, MASKED],
    "MaskedArray, in tuple.*mask": ([X, MASKED],),
    "MaskedArray, in collections.deque.*mask": deque([MASKED]),
    "MaskedConstant.*mask": [1.0, np.ma.masked],
    "Stored.*mask": Stored(),
    "dask.Array.*mask": [da.from_array(MASKED)],
    "astropy.MaskedNDArray.*mask": Masked(X, [False, True]),
    "astropy.NDDataArray.*mask": NDDataArray(X, mask=MASKED.mask),
    "astropy.NDDataArray.*uncertainty": NDDataArray(X, uncertainty=StdDevUncertainty(X)),
    "pint.Quantity.*mask": UNITS.Quantity(MASKED, ""),
    "astropy.Quantity.*unit": X * u.km / u.m,
    "astropy.Quantity, in list.*unit": [1 * u.percent, 2 * u.percent],
    "astropy.Column.*unit": Column(X, unit="m"),
    "astropy.MaskedColumn.*unit": MaskedColumn(X, unit="m"),
    "pint.Quantity.*unit": X * UNITS.km / UNITS.m,
    "pint.Quantity.* unit": xr.DataArray(X * UNITS.m, dims="dim_2"),
    "astropy.Quantity.* unit": da.from_array(X * u.m, asarray=False),
    "pyarrow.DoubleArray.*missing": pa.array(GAP),
    "pyarrow.ChunkedArray.*missing": pa.chunked_array([GAP]),
    "pyarrow.DictionaryArray.*missing": pa.array(GAP).dictionary_encode("encode"),
    "pyarrow.RunEndEncodedArray.*missing": pc.run_end_encode(pa.array(GAP)),
    "pyarrow.ChunkedArray, in list.*missing": [pa.table({"a": X, "b": GAP})],
    "polars.Series, in tuple.*missing": (pl.DataFrame({"a": X, "b": GAP}),),
    "polars.Series, in list.*missing": [pl.Series([GAP], dtype=pl.Array(pl.Float64, 2))],
    "pandas.FloatingArray.*missing": pd.array(GAP),
    "pandas.ArrowExtensionArray.*missing": pd.array(GAP, "float64[pyarrow]"),
    "pandas.Index.*missing": pd.Index(pd.array([1, None])),
    "pandas.Series, in list.*missing": [pd.DataFrame({"a": pd.array(GAP)})],
    "torch.Parameter, in list.*gradient": [torch.nn.Parameter(torch.ones(2))],
}
CALLS = [
    nl.exponential,
    nl.softmax,
    nl.gelu.derivative,
    nl.gelu.jacobian,
    nl.softmax.jacobian,
    lambda x: nl.prelu(X, x),
    lambda x: nl.prelu(torch.ones(2), x),
    lambda x: nl.prelu(jnp.ones(2), x),
    lambda x: nl.prelu(da.ones(2), x),
    lambda x: nl.prelu(xr.DataArray(EYE[None]), x),
    lambda x: nl.prelu(MASKED, x),
    lambda x: nl.prelu.bind(slope=x)(X),
    lambda x: nl.gelu.vjp(x, X),
    lambda x: nl.gelu.jvp(x, X),
    lambda x: nl.glu.packed(x, layout="gate_last"),
    lambda x: nl.glu.packed.vjp(1.0, x, layout="gate_last"),
    lambda x: nl.glu.packed.jvp(x, X, layout="gate_last"),
    lambda x: nl.glu.packed.jacobian(x, layout="gate_last"),
    lambda x: nl.gated_mlp(x, EYE, EYE, EYE),
    lambda x: nl.cross_entropy(x, 0),
    lambda x: nl.cross_entropy(X, x),
    lambda x: nl.cross_entropy(X, 0, weight=x),
    lambda x: nonlin.webgpu.apply(nl.gelu, x),
]


@pytest.mark.parametrize("message", LOSSY)
def test_what_would_be_dropped_is_refused_in_every_method(message):
    for call in CALLS:
        with pytest.raises(TypeError, match=message):
            call(LOSSY[message])


@pytest.mark.parametrize("x", [MASKED, pl.Series(GAP), pd.Series(pd.array(GAP))], ids=type)
def test_a_mask_is_refused_where_the_result_cannot_have_one(x):
    for call in (lambda: nl.swiglu(torch.ones(2), x), lambda: nonlin.webgpu.apply(nl.gelu, x)):
        with pytest.raises(TypeError, match=type(x).__name__):
            call()
    with pytest.raises(TypeError, match="mask"):
        nl.cross_entropy(X, 0, weight=x)


@pytest.mark.filterwarnings("ignore::pint.UnitStrippedWarning")
@pytest.mark.parametrize(
    "x",
    [
        [np.ma.masked_array(X)],
        X * u.one,
        X * UNITS.dimensionless,
        Masked(X),
        Column(X),
        NDDataArray(X),
        pa.array(X),
        pa.array([True, False]),
        [pa.table({"a": X})],
        [pl.DataFrame({"unit": X, "mask": X})],
        pd.array([1, 2]),
        pd.Index([1, np.nan]),
        pd.arrays.SparseArray([1, np.nan]),
        [pd.DataFrame({"unit": X, "device": [1, np.nan]})],
        [xr.DataArray(X, attrs={"units": "nat"})],
        [torch.ones(2)],
        range(2),
    ],
    ids=type,
)
def test_what_loses_nothing_is_read(x):
    np.testing.assert_array_equal(nl.relu(x), np.asarray(x, float))


@pytest.mark.parametrize(
    ("x", "name"),
    [
        ("1", "str"),
        ([1, None], "list that holds NoneType"),
        ({1: 2}, "dict"),
        (pd.NA, "pandas.NAType"),
        (pa.array(["a"]), "pyarrow.StringArray"),
        (pl.LazyFrame({"a": X}), "polars.LazyFrame"),
        (pl.Series(["a"]), "polars.Series that holds String"),
        (pd.Series(["a"]), "pandas.Series that holds str"),
        (scipy.sparse.csr_array(EYE), "scipy.csr_array"),
    ],
)
def test_what_holds_no_numbers_is_named(x, name):
    with pytest.raises(TypeError, match=f"real numbers.*{name}"):
        nl.gelu(x)


@pytest.mark.parametrize("out", [X * u.m, Masked(X.copy(), [False, True]), MaskedColumn(X, unit="m")], ids=type)
def test_an_out_that_would_keep_a_wrong_unit_or_mask_is_left_alone(out):
    with pytest.raises(TypeError, match=type(out).__name__):
        nl.relu(-X, out=out)
    np.testing.assert_array_equal(np.asarray(out), X)


@pytest.mark.parametrize("held", [2 * u.m, 2 * UNITS.m, np.ma.masked, jnp.float32(2)], ids=type)
def test_a_formula_cannot_capture_more_than_a_number(held):
    with pytest.raises(nl.FormulaError, match="cannot hold"):
        nl.activation(lambda x: x * held)
