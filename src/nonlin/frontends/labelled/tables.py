"""The labels of a table with named columns and no index, such as a Polars DataFrame or an Arrow Table."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.frontends.base import Array
from nonlin.frontends.labelled import Labels
from nonlin.runtime.call import row_axes


def common_float(dtypes: Sequence[np.dtype[Any]]) -> np.dtype[Any]:
    """Return the dtype of a matrix that holds columns of these dtypes. In a mixture, integers count as float64."""
    distinct = set(dtypes)
    if len(distinct) == 1:
        return distinct.pop()
    floats = [dtype if dtype.kind == "f" else np.dtype(np.float64) for dtype in distinct]
    return np.result_type(*floats) if floats else np.dtype(np.float64)


def stack_columns(columns: Sequence[Array], length: int) -> Array:
    """Return the matrix of these columns, masked if any of them is. Each column stays contiguous."""
    matrix = np.empty((length, len(columns)), common_float([column.dtype for column in columns]), order="F")
    for position, column in enumerate(columns):
        matrix[:, position] = np.ma.getdata(column)
    if not any(map(np.ma.isMaskedArray, columns)):
        return matrix
    return np.ma.masked_array(matrix, np.stack([np.ma.getmaskarray(column) for column in columns]).T)


class TableLabels(Labels):
    """Column names. Tables with the same names pair up by name, and any others by position.

    A single column beside a table holds one value for each of the table's rows.
    """

    def __init__(self, primary: Array) -> None:
        self.primary, self.shape = primary, primary.shape

    @abstractmethod
    def column_names(self, x: Array) -> list[str] | None:
        """Return the names of a table's columns, or None if `x` is a single column."""

    @abstractmethod
    def values(self, x: Array) -> Array:
        """Return a table or a column as a NumPy array, masked where it holds nulls."""

    @abstractmethod
    def float_dtypes(self, table: Array) -> list[str | None]:
        """Return the name of each column's float type, or None for a column that holds no floats."""

    @abstractmethod
    def new_table(self, like: Array, columns: Sequence[Array]) -> Array:
        """Return a table with the column names of `like`."""

    @abstractmethod
    def new_column(self, y: Array, like: Array = None) -> Array:
        """Return a result with one value for each row. It takes the name of the column `like`, if there is one."""

    def _positions(self, x: Array, among: Array) -> list[int] | slice:
        """Return the index that puts the columns of the table `x` in the order of those of `among`."""
        own, wanted = self.column_names(x) or [], self.column_names(among) or []
        if own == wanted or sorted(own) != sorted(wanted) or len(set(own)) < len(own):
            return slice(None)
        position_of = {name: position for position, name in enumerate(own)}
        return [position_of[name] for name in wanted]

    def _table_like(self, x: Array, y: Array) -> Array:
        columns = list(np.asanyarray(y).T)
        if self.keeps_dtypes and y.dtype.kind == "f" and len(set(dtypes := self.float_dtypes(x))) > 1:
            with np.errstate(all="ignore"):
                columns = [each.astype(dtype or y.dtype) for each, dtype in zip(columns, dtypes, strict=True)]
        return self.new_table(x, columns)

    def unlabelled(self, x: Array) -> Array:
        values = self.values(x)
        if self.column_names(x) is not None:
            return values[:, self._positions(x, self.primary)]
        return values[:, None] if values.ndim == 1 else values

    def axes(self, axis: Any) -> tuple[int, ...]:
        return row_axes(axis, 2)

    def label_result(self, y: Array, reduced: tuple[int, ...] = (), keepdims: bool = False) -> Array:
        if not np.ndim(y):
            return None if y is np.ma.masked else y
        if 1 in reduced:
            return self.new_column(y)
        return self._table_like(self.primary, y.reshape(1, -1) if reduced else y)

    def label_gradient(self, y: Array, x: Array) -> Array:
        if self.column_names(x) is None:
            return self.new_column(y, like=x)
        return self._table_like(x, y[:, self._positions(self.primary, x)])

    def unlabelled_per_row(self, x: Array, name: str, axes: tuple[int, ...]) -> Array:
        values = self.unlabelled(x)
        is_column = self.column_names(x) is None
        if is_column and axes == (0,):  # it has a value for each of the table's columns
            values = values.T
        if any(values.shape[axis] != 1 for axis in axes):
            raise ValueError(f"{name} has shape {x.shape}, but may hold only one value along axes {axes}")
        return values
