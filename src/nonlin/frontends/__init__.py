"""Shapes, dtypes and autograd for each array library. No mathematics lives here."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.frontends import formula
from nonlin.frontends import numpy as numpy_frontend
from nonlin.frontends.base import Frontend
from nonlin.frontends.lazy import LazyArray
from nonlin.graph.node import Node
from nonlin.graph.program import Program
from nonlin.runtime.call import request_for
from nonlin.runtime.cpu.oversubscription import register_with_threadpoolctl

_PLAIN = (np.ndarray, float, int, bool)

register_with_threadpoolctl()


def evaluate(program: Program, operands: Sequence[Any], **settings: Any) -> Sequence[Any]:
    """The outputs of a program, on arrays of any library. The settings are those of a `Request`."""
    return frontend_for(operands).evaluate(request_for(program, **settings), operands)


def _holds(arrays: Sequence[Any], module: str, *classes: str) -> bool:
    """Whether any array is of one of these classes. It imports nothing: an array's own library is loaded already."""
    library = sys.modules.get(module)
    if library is not None:
        for name in classes:
            kind = getattr(library, name, ())  # another thread may be halfway through the import
            for array in arrays:
                if isinstance(array, kind):
                    return True
    return False


def frontend_for(operands: Sequence[Any]) -> Frontend:
    """The front end for a call, imported when its first array arrives. A wrapper comes before what it may wrap.

    torch.compile traces this function, so it keeps to plain imports and `isinstance`.
    """
    foreign = [operand for operand in operands if type(operand) not in _PLAIN]
    if not foreign:
        return numpy_frontend.FRONTEND
    if Node in [type(operand) for operand in foreign]:
        return formula.FRONTEND
    for operand in foreign:
        if isinstance(operand, LazyArray):
            return operand.frontend
    if _holds(foreign, "torch", "Tensor"):
        from nonlin.frontends.pytorch import FRONTEND as TORCH

        return TORCH
    if _holds(foreign, "xarray", "DataArray", "Dataset", "Variable"):
        from nonlin.frontends.labelled.xarray import FRONTEND as XARRAY

        return XARRAY
    if _holds(foreign, "pandas", "Series", "DataFrame"):
        from nonlin.frontends.labelled.pandas import FRONTEND as PANDAS

        return PANDAS
    if _holds(foreign, "polars", "Series", "DataFrame", "Expr"):
        from nonlin.frontends.labelled.polars import FRONTEND as POLARS

        return POLARS
    if _holds(foreign, "pyarrow", "Table", "RecordBatch"):
        from nonlin.frontends.labelled.arrow import FRONTEND as ARROW

        return ARROW
    if _holds(foreign, "dask.base", "DaskMethodsMixin"):
        from nonlin.frontends.dask import FRONTEND as DASK

        return DASK
    if _holds(foreign, "numpy.ma", "MaskedArray"):
        from nonlin.frontends.numpy.masked import FRONTEND as MASKED

        return MASKED
    if _holds(foreign, "jax", "Array"):
        from nonlin.frontends.jax import FRONTEND as JAX

        return JAX
    return numpy_frontend.FRONTEND
