"""pandas Series and DataFrames. Missing values of nullable columns stay missing, and a row leaves them out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nonlin.frontends.base import Array
from nonlin.frontends.labelled import LabelledFrontend, Labels
from nonlin.frontends.labelled.tables import common_float
from nonlin.frontends.numpy.operands import is_real, not_real
from nonlin.frontends.wrappers import type_name
from nonlin.runtime.call import row_axes

_AXIS_NAMES = {"index": 0, "rows": 0, "columns": 1}
_NULLABLE = {4: "Float32", 8: "Float64"}


def _dtypes(x: Array) -> list[Any]:
    return list(x.dtypes) if x.ndim == 2 else [x.dtype]


def _numpy_dtype(x: Array, dtype: Any) -> np.dtype[Any]:
    """Return the NumPy type of a column's values."""
    plain = getattr(dtype, "numpy_dtype", dtype)
    if not isinstance(plain, np.dtype) or not is_real(plain):
        raise not_real(f"{type_name(x)} that holds {dtype}")
    return plain


def _values(x: Array) -> Array:
    dtypes = set(_dtypes(x))
    common = common_float([_numpy_dtype(x, dtype) for dtype in dtypes])
    if all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return x.to_numpy(common)
    return np.ma.masked_array(x.to_numpy(common, na_value=common.type(0)), x.isna().to_numpy())


def _wrap(y: Array, axes: Sequence[Any], name: Any = None) -> Array:
    if not axes:
        return pd.NA if y is np.ma.masked else y
    data = np.ma.getdata(y)
    labelled = (
        pd.DataFrame(data, *axes, copy=False) if len(axes) == 2 else pd.Series(data, *axes, name=name, copy=False)
    )
    if not np.ma.isMaskedArray(y):
        return labelled
    nullable = "Int64" if y.dtype.kind == "i" else _NULLABLE[max(y.itemsize, 4)]
    return labelled.astype(nullable).mask(np.ma.getmaskarray(y))


def _reordered(x: Array, axes: Sequence[Any]) -> Array:
    """Put the labels of `x` in the order of `axes`. They must be the same labels: a gap would turn a row to NaN."""
    for position, (own, wanted) in enumerate(zip(x.axes, axes, strict=True)):
        if not own.equals(wanted):
            if len(own) != len(wanted) or not (own.is_unique and wanted.is_unique and own.isin(wanted).all()):
                raise ValueError(f"the operands have different labels, {own} and {wanted}: align them first")
            x = x.reindex(wanted, axis=position)
    return x


class _IndexLabels(Labels):
    """The indexes of pandas objects. Beside a DataFrame, a Series runs along the columns, as in pandas itself."""

    def __init__(self, primary: Array, others: Sequence[Array]) -> None:
        self.primary = max((primary, *others), key=lambda x: x.ndim)
        self.shape = self.primary.shape

    def unlabelled(self, x: Array) -> Array:
        return _values(_reordered(x, self.primary.axes[-x.ndim :]))

    def axes(self, axis: Any) -> tuple[int, ...]:
        if isinstance(axis, str) and axis not in _AXIS_NAMES:
            raise ValueError(f"axis must be 'index', 'columns', an int or None, not {axis!r}")
        return row_axes(_AXIS_NAMES[axis] if isinstance(axis, str) else axis, self.primary.ndim)

    def label_result(self, y: Array, reduced: tuple[int, ...] = (), keepdims: bool = False) -> Array:
        if reduced:
            axes = [None if axis in reduced else labels for axis, labels in enumerate(self.primary.axes)]
            kept = [labels for labels in axes if keepdims or labels is not None]
            return _wrap(y, kept, self.primary.name if self.primary.ndim == 1 else None)
        return self._like(self.primary, y, self.primary.axes)

    def label_gradient(self, y: Array, x: Array) -> Array:
        return self._like(x, y, self.primary.axes[-x.ndim :])

    def unlabelled_per_row(self, x: Array, name: str, axes: tuple[int, ...]) -> Array:
        kept = [labels for axis, labels in enumerate(self.primary.axes) if axis not in axes]
        if x.ndim == self.primary.ndim:  # from keepdims
            kept = [x.axes[axis] if axis in axes else labels for axis, labels in enumerate(self.primary.axes)]
        elif x.ndim != len(kept):
            raise ValueError(f"{name} has {x.ndim} axes, but the result has {len(kept)}")
        return _values(_reordered(x, kept)).reshape([1 if axis in axes else n for axis, n in enumerate(self.shape)])

    def _like(self, x: Array, y: Array, axes: Sequence[Any]) -> Array:
        labelled, dtypes = _reordered(_wrap(y, axes, x.name if x.ndim == 1 else None), x.axes), _dtypes(x)
        if len(set(dtypes)) > 1 and self.keeps_dtypes and y.dtype.kind != "i":
            with np.errstate(all="ignore"):
                for position, dtype in enumerate(dtypes):
                    column = labelled.iloc[:, position]
                    would_lose_nulls = np.ma.isMaskedArray(y) and isinstance(dtype, np.dtype) and column.hasnans
                    if dtype.kind == "f" and not would_lose_nulls:
                        labelled.isetitem(position, column.astype(dtype))
        labelled.attrs = x.attrs
        return labelled


class PandasFrontend(LabelledFrontend):
    kinds = (pd.Series, pd.DataFrame)

    def labels(self, primary: Array, others: Sequence[Array]) -> Labels:
        return _IndexLabels(primary, others)

    def unwrap(self, x: Array) -> Array:
        return _values(x)

    def slice_last_axis(self, x: Array, part: slice) -> Array:
        return x.iloc[:, part] if x.ndim == 2 else x.iloc[part]

    def check_dtypes(self, out: Array, y: Array) -> None:
        if _dtypes(out) != _dtypes(y):
            raise TypeError(f"out has dtypes {_dtypes(out)}, but the result has {_dtypes(y)}")

    def store(self, out: Array, y: Array) -> None:
        out.loc[:] = _reordered(y, out.axes)


FRONTEND = PandasFrontend()
