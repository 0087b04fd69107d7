"""Polars Series, DataFrames and expressions.

Nulls stay null, and a row leaves them out. A column of arrays has their axes too.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nonlin.frontends.base import Array, is_number
from nonlin.frontends.labelled import LabelledFrontend, Labels
from nonlin.frontends.labelled.tables import TableLabels, stack_columns
from nonlin.frontends.numpy.operands import not_real
from nonlin.runtime.call import Request, Shape, row_axes
from nonlin.runtime.checks import fitted_checks, run_checks


def _shape(x: pl.Series) -> Shape:
    return (len(x), *getattr(x.dtype, "shape", ()))


def _frame_values(frame: pl.DataFrame) -> Array:
    for name, dtype in frame.schema.items():
        if not (dtype.is_float() or dtype.is_integer() or dtype in (pl.Boolean, pl.Null)):
            raise not_real(f"polars.DataFrame whose column {name!r} holds {dtype}")
    return stack_columns(list(map(_values, frame.iter_columns())), frame.height)


def _values(x: pl.Series | pl.DataFrame) -> Array:
    if isinstance(x, pl.DataFrame):
        return _frame_values(x)
    flat = x.reshape((-1,)) if isinstance(x.dtype, pl.Array) else x
    if flat.dtype in (pl.Null, pl.Int128):
        flat = flat.cast(pl.Float64)
    if not (flat.dtype.is_float() or flat.dtype.is_integer() or flat.dtype == pl.Boolean):
        advice = ": make its lists arrays, with .list.to_array(width)" if flat.dtype == pl.List else ""
        raise not_real(f"polars.Series that holds {x.dtype}{advice}")
    if not flat.has_nulls():
        return flat.to_numpy().reshape(_shape(x))
    return np.ma.masked_array(flat.fill_null(strategy="zero").to_numpy(), flat.is_null().to_numpy()).reshape(_shape(x))


def _column(y: Array, name: str) -> pl.Series:
    column = pl.Series(name, np.ravel(np.ma.getdata(y)))
    if np.ma.is_masked(y):
        column = column.set(pl.Series(np.ravel(y.mask)), None)
    return column.reshape(y.shape) if np.ndim(y) > 1 else column


def _like(x: pl.Series, y: Array) -> pl.Series:
    """Return `y` as a column like `x`. A null array stays null, and does not become an array of nulls."""
    column = _column(y, x.name)
    if y.ndim == 1 or not x.has_nulls() or not isinstance(x.dtype, pl.Array):
        return column
    return pl.select(pl.when(x.is_not_null()).then(column)).to_series()


class _SeriesLabels(Labels):
    """The name of a Series. Series pair up by position, and beside one of arrays a plain one has a value for each."""

    def __init__(self, primary: pl.Series, others: Sequence[pl.Series]) -> None:
        shapes = list(map(_shape, (primary, *others)))
        self.primary, self.rank = primary, max(map(len, shapes))
        try:
            self.shape = np.broadcast_shapes(*map(self._padded, shapes))
        except ValueError:
            raise ValueError(f"columns of shapes {', '.join(map(str, shapes))} do not broadcast") from None

    def _padded(self, shape: Shape) -> Shape:
        return (*shape, *[1] * (self.rank - len(shape)))

    def unlabelled(self, x: Array) -> Array:
        return _values(x).reshape(self._padded(_shape(x)))

    def axes(self, axis: Any) -> tuple[int, ...]:
        return row_axes(axis, self.rank)

    def label_result(self, y: Array, reduced: tuple[int, ...] = (), keepdims: bool = False) -> Array:
        if not np.ndim(y):
            return None if y is np.ma.masked else y
        return _column(y, self.primary.name) if 0 in reduced else _like(self.primary, y)

    def label_gradient(self, y: Array, x: Array) -> Array:
        return _like(x, y.reshape(_shape(x)))

    def unlabelled_per_row(self, x: Array, name: str, axes: tuple[int, ...]) -> Array:
        values = _values(x)
        if values.ndim not in (self.rank, self.rank - len(axes)):
            raise ValueError(f"{name} has {values.ndim} axes, but the result has {self.rank - len(axes)}")
        return values if values.ndim == self.rank else np.expand_dims(values, axes)


class _FrameLabels(TableLabels):
    def column_names(self, x: Array) -> list[str] | None:
        return x.columns if isinstance(x, pl.DataFrame) else None

    def values(self, x: Array) -> Array:
        return _values(x)

    def float_dtypes(self, table: Array) -> list[str | None]:
        return [str(dtype).lower() if dtype.is_float() else None for dtype in table.dtypes]

    def new_table(self, like: Array, columns: Sequence[Array]) -> Array:
        return pl.DataFrame([_column(y, name) for y, name in zip(columns, like.columns, strict=True)])

    def new_column(self, y: Array, like: Array = None) -> Array:
        return _column(y.reshape(-1), "") if like is None else _like(like, y.reshape(_shape(like)))


class _BatchFunction(NamedTuple):
    """The function for `map_batches`: one output of a call, from the columns that its expressions evaluate to."""

    request: Request
    given: dict[int, Any]  # the operands that are no columns, by position
    lazy: list[int]  # the position of each column
    output: int

    def __call__(self, columns: Sequence[pl.Series], return_dtype: Any = ...) -> pl.Series:
        if return_dtype is not None:
            return self._result(self.request, columns)
        # Polars is finding the dtype, on made-up rows. It would hide an error here, but shows one from the real rows.
        try:
            return self._result(self.request.changed(checks=()), columns)
        except (TypeError, ValueError):
            return columns[0].clear(len(columns[0]))

    def _result(self, request: Request, columns: Sequence[pl.Series]) -> pl.Series:
        if (
            _reduces_column(request, self.output)
            and request.axis == -1
            and any(isinstance(x.dtype, pl.Array) for x in columns)
        ):
            raise ValueError(f"Polars must be told that {request.program.name} reduces each array: pass axis=1")
        values = self.given | dict(zip(self.lazy, columns, strict=True))
        y = FRONTEND.evaluate(request, [values[index] for index in sorted(values)])[self.output]
        return y if isinstance(y, pl.Series) else _column(y, "")


def _reduces_column(request: Request, output: int) -> bool:
    """Whether the result is one value. An expression hides whether it holds arrays, so axis -1 counts as the column."""
    axes = request.axis if isinstance(request.axis, tuple) else (request.axis,)
    return request.mode != "vjp" and request.program.per_row[output] and not {0, -1, None}.isdisjoint(axes)


def _expression(request: Request, values: Sequence[Any], output: int) -> pl.Expr:
    is_vjp, is_scalar = request.mode == "vjp", _reduces_column(request, output)
    primary = request.seeds + (request.by[output] if is_vjp else 0)  # which gives the result its name
    lazy = sorted((i for i, x in enumerate(values) if isinstance(x, pl.Expr | pl.Series)), key=lambda i: i != primary)
    given = {index: x for index, x in enumerate(values) if index not in lazy}
    function: Any = _BatchFunction(request.changed(keepdims=True) if is_scalar else request, given, lazy, output)
    return pl.map_batches(
        [pl.lit(values[i]) if isinstance(values[i], pl.Series) else values[i] for i in lazy],
        function,
        # Polars cuts the columns of such a function as it likes, and hands any other a whole column or group.
        is_elementwise=not (is_vjp or request.program.spans_rows or any(map(np.ndim, given.values()))),
        returns_scalar=is_scalar or (is_vjp and primary in given and not np.ndim(given[primary])),
    )


class PolarsFrontend(LabelledFrontend):
    kinds = (pl.Series, pl.DataFrame)

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        if out is not None:
            raise TypeError(f"Polars columns are immutable, so {request.program.name} takes no out=: use its result")
        if not any(isinstance(x, pl.Expr) for x in values):
            return super().evaluate(request, values)
        if any(isinstance(x, pl.DataFrame) for x in values):
            raise TypeError("a polars.Expr cannot be paired with a whole DataFrame: select its columns with pl.col")
        checks = [
            check for check in request.checks if all(is_number(values[request.seeds + i]) for i in check.positions)
        ]
        run_checks(fitted_checks(checks, "float64"), values[request.seeds :], self.readable)
        count = len(request.by if request.mode == "vjp" else request.program.outputs)
        return [_expression(request, values, output) for output in range(count)]

    def labels(self, primary: Array, others: Sequence[Array]) -> Labels:
        frames = [x for x in (primary, *others) if isinstance(x, pl.DataFrame)]
        return _FrameLabels(frames[0]) if frames else _SeriesLabels(primary, others)

    def as_array(self, x: Array) -> Array:
        if isinstance(x, pl.Expr):
            raise TypeError("this needs whole arrays, not a polars.Expr: call it on Series, or inside map_batches")
        return super().as_array(x)

    def is_shaped_like(self, x: Array, other: Array, shape_of: Callable[[Array], Shape]) -> bool:
        """Polars itself requires the columns of two expressions to be equally long."""
        return isinstance(x, pl.Expr) or isinstance(other, pl.Expr) or super().is_shaped_like(x, other, shape_of)

    def uniform_for_rows(self, logits: Array, axis: Any, parameters: Sequence[Array]) -> Array:
        if isinstance(logits, pl.Expr):  # Polars may evaluate an expression twice, or share it between two uses
            raise TypeError("a polars.Expr has no generator: pass a column of random numbers as uniform=")
        return super().uniform_for_rows(logits, axis, parameters)

    def unwrap(self, x: Array) -> Array:
        return _values(x)

    def slice_last_axis(self, x: Array, part: slice) -> Array:
        return x[:, part] if isinstance(x, pl.DataFrame) else _like(x, _values(x)[..., part])


FRONTEND = PolarsFrontend()
