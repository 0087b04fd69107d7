"""Arrow tables and record batches. A result keeps the column names, nulls stay null, and a row leaves them out."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nonlin.frontends.base import Array
from nonlin.frontends.labelled import LabelledFrontend, Labels
from nonlin.frontends.labelled.tables import TableLabels, stack_columns
from nonlin.frontends.numpy.operands import is_real, not_real
from nonlin.frontends.wrappers import type_name
from nonlin.runtime.call import Request


def _column_values(column: Array, table: Array) -> Array:
    if pa.types.is_null(column.type):
        column = column.cast(pa.float64())
    elif pa.types.is_run_end_encoded(column.type):  # which cannot be filtered
        column = pc.run_end_decode(column)
    missing = np.asarray(column.is_null())
    present = np.asarray(column.filter(~missing) if missing.any() else column)
    if not is_real(present.dtype):
        raise not_real(f"{type_name(table)} that holds {column.type}")
    if not missing.any():
        return present
    values = np.zeros(len(column), present.dtype)
    values[~missing] = present
    return np.ma.masked_array(values, missing)


def _table_values(table: Array) -> Array:
    return stack_columns([_column_values(column, table) for column in table.columns], table.num_rows)


class _ArrowLabels(TableLabels):
    def column_names(self, x: Array) -> list[str]:
        return list(x.column_names)

    def values(self, x: Array) -> Array:
        return _table_values(x)

    def float_dtypes(self, table: Array) -> list[str | None]:
        return [f"float{kind.bit_width}" if pa.types.is_floating(kind) else None for kind in table.schema.types]

    def new_table(self, like: Array, columns: Sequence[Array]) -> Array:
        return type(like).from_arrays(list(map(pa.array, columns)), names=like.column_names)

    def new_column(self, y: Array, like: Array = None) -> Array:
        return y  # an Arrow array has no name to keep


class ArrowFrontend(LabelledFrontend):
    kinds = (pa.Table, pa.RecordBatch)

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        if out is not None:
            raise TypeError(f"Arrow tables are immutable, so {request.program.name} takes no out=: use its result")
        return super().evaluate(request, values)

    def labels(self, primary: Array, others: Sequence[Array]) -> Labels:
        return _ArrowLabels(primary)

    def unwrap(self, x: Array) -> Array:
        return _table_values(x)

    def slice_last_axis(self, x: Array, part: slice) -> Array:
        return x.select(range(x.num_columns)[part])


FRONTEND = ArrowFrontend()
