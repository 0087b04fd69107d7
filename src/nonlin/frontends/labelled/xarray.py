"""xarray objects. Operands broadcast by the names of their dimensions, and may hold Dask or JAX arrays."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any

import xarray as xr

from nonlin.frontends.base import Array, Rows
from nonlin.frontends.labelled import LabelledFrontend, Labels
from nonlin.graph.program import Program


class _Dimensions(Labels):
    def __init__(self, lead: Array, others: Sequence[Array]) -> None:
        self.lead = lead
        # Indexes must be equal, as in xarray.apply_ufunc: an inner join would drop entries from a softmax unseen.
        arrays = xr.align(*map(xr.DataArray, (lead, *others)), join="exact", copy=False)
        sizes = {dim: size for x in arrays for dim, size in x.sizes.items()}
        self.dims, self.shape = tuple(sizes), tuple(sizes.values())
        self.coords: Any = arrays[0].coords
        for x in arrays[1:]:
            self.coords = self.coords.merge(x.coords).coords

    def bare(self, x: Array) -> Array:
        data = x.transpose(*(dim for dim in self.dims if dim in x.dims)).data
        return (
            data if x.ndim == len(self.dims) else data[tuple(slice(None) if d in x.dims else None for d in self.dims)]
        )

    def axes(self, axis: Any) -> tuple[int, ...]:
        if axis is None:
            return tuple(range(len(self.dims)))
        given = list(axis) if isinstance(axis, tuple | list) else [axis]
        if unknown := [dim for dim in given if isinstance(dim, str) and dim not in self.dims]:
            raise ValueError(f"there is no dimension {unknown[0]!r}: the dimensions are {self.dims}")
        # The lead's dimensions come first, and a number counts among those.
        numbered = Rows([dim for dim in given if dim not in self.dims]).axes(self.lead.ndim)
        return Rows([*numbered, *(self.dims.index(dim) for dim in given if dim in self.dims)]).axes(len(self.dims))

    def result(self, y: Array, reduced: tuple[int, ...] = (), keepdims: bool = False) -> Array:
        gone: set[Hashable] = {self.dims[axis] for axis in reduced}
        dims = [dim for dim in self.dims if keepdims or dim not in gone]
        variable = xr.Variable(dims, y, self.lead.attrs)
        if isinstance(self.lead, xr.Variable):
            return variable
        dropped = [name for name, coord in self.coords.items() if gone & set(coord.dims)]
        return xr.DataArray(variable, self.coords.to_dataset().drop_vars(dropped).coords, name=self.lead.name)

    def gradient(self, y: Array, x: Array) -> Array:
        whole = xr.DataArray(y, dims=self.dims).squeeze([dim for dim in self.dims if dim not in x.dims])
        return x.copy(deep=False, data=whole.transpose(*x.dims).data)

    def reduced_cotangent(self, dy: Array, rows: Rows) -> Array:
        gone = [self.dims[axis] for axis in rows.axis]
        dy = dy.squeeze([dim for dim in gone if dim in dy.dims])
        if extra := [dim for dim in dy.dims if dim not in self.dims]:
            raise ValueError(f"dy has a dimension {extra[0]!r}, which the result has not")
        xr.align(xr.DataArray(dy), self.coords.to_dataset(), join="exact", copy=False)
        return self.bare(dy)


def _by_variable(function: Callable[..., tuple[Array, ...]], operands: Sequence[Array]) -> list[dict[Any, Array]]:
    """Each output of `function`, for each data variable of the datasets among the operands."""
    first, *others = [x for x in operands if isinstance(x, xr.Dataset)]
    if any(set(x.data_vars) != set(first.data_vars) for x in others) or not first.data_vars:
        raise ValueError("datasets must have the same data variables, and at least one")
    results = [function(*(x[name] if isinstance(x, xr.Dataset) else x for x in operands)) for name in first.data_vars]
    return [dict(zip(first.data_vars, outputs, strict=True)) for outputs in zip(*results, strict=True)]


def _like(dataset: xr.Dataset, variables: dict[Any, Array]) -> xr.Dataset:
    """New variables, with the dataset's attributes and with those coordinates that belong to no variable."""
    used = {name for variable in dataset.data_vars.values() for name in variable.coords}
    return xr.Dataset(variables, dataset.drop_vars([*used, *dataset.data_vars]).coords, dataset.attrs)


class XarrayFrontend(LabelledFrontend):
    kinds = (xr.DataArray, xr.Variable, xr.Dataset)

    def evaluate(
        self, program: Program, operands: Sequence[Array], rows: Rows | None = None, out: Array = None
    ) -> tuple[Array, ...]:
        if not any(isinstance(x, xr.Dataset) for x in operands):
            return super().evaluate(program, operands, rows, out)
        if out is not None:
            raise TypeError("out= takes one array, not a Dataset: use the result, or pass one variable")
        first = next(x for x in operands if isinstance(x, xr.Dataset))
        columns = _by_variable(lambda *arrays: self.evaluate(program, arrays, rows), operands)
        return tuple(_like(first, y) for y in columns)

    def gradients(
        self, program: Program, by: tuple[int, ...], dy: Array, operands: Sequence[Array], rows: Rows | None = None
    ) -> tuple[Array, ...]:
        if not any(isinstance(x, xr.Dataset) for x in (dy, *operands)):
            return super().gradients(program, by, dy, operands, rows)
        columns = _by_variable(lambda dy, *arrays: self.gradients(program, by, dy, arrays, rows), (dy, *operands))
        like = [operands[index] for index in by]  # an operand that the variables share gets the sum of their gradients
        return tuple(
            _like(x, y) if isinstance(x, xr.Dataset) else reduce(operator.add, y.values())
            for x, y in zip(like, columns, strict=True)
        )

    def labels(self, lead: Array, others: Sequence[Array]) -> Labels:
        return _Dimensions(lead, others)

    def unwrap(self, x: Array) -> Array:
        if isinstance(x, xr.Dataset):
            raise TypeError("a Dataset has no last axis: pass one of its variables")
        return x.data

    def last_axis(self, x: Array, part: slice) -> Array:
        return x[..., part]

    def store(self, out: Array, y: Array) -> None:
        if out.dtype != y.dtype:
            raise TypeError(f"out has dtype {out.dtype}, but the result is {y.dtype}")
        out[...] = y


FRONTEND = XarrayFrontend()
