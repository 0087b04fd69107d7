"""xarray objects. Operands broadcast by the names of their dimensions, and may hold Dask or JAX arrays."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any

import xarray as xr

from nonlin.frontends.base import Array
from nonlin.frontends.labelled import LabelledFrontend, Labels
from nonlin.runtime.call import Request, Shape, row_axes


class _DimensionLabels(Labels):
    def __init__(self, primary: Array, others: Sequence[Array]) -> None:
        self.primary = primary
        # Indexes must be equal, as in xarray.apply_ufunc: an inner join would drop entries from a softmax unseen.
        arrays = xr.align(*map(xr.DataArray, (primary, *others)), join="exact", copy=False)
        sizes = {dim: size for x in arrays for dim, size in x.sizes.items()}
        self.dims, self.shape = tuple(sizes), tuple(sizes.values())
        self.coords: Any = arrays[0].coords
        for x in arrays[1:]:
            self.coords = self.coords.merge(x.coords).coords

    def unlabelled(self, x: Array) -> Array:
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
        # The primary operand's dimensions come first, and a number counts among those.
        numbered = row_axes(tuple(dim for dim in given if dim not in self.dims), self.primary.ndim)
        return row_axes((*numbered, *(self.dims.index(dim) for dim in given if dim in self.dims)), len(self.dims))

    def label_result(self, y: Array, reduced: tuple[int, ...] = (), keepdims: bool = False) -> Array:
        gone: set[Hashable] = {self.dims[axis] for axis in reduced}
        dims = [dim for dim in self.dims if keepdims or dim not in gone]
        variable = xr.Variable(dims, y, self.primary.attrs)
        if isinstance(self.primary, xr.Variable):
            return variable
        dropped = [name for name, coord in self.coords.items() if gone & set(coord.dims)]
        return xr.DataArray(variable, self.coords.to_dataset().drop_vars(dropped).coords, name=self.primary.name)

    def label_gradient(self, y: Array, x: Array) -> Array:
        whole = xr.DataArray(y, dims=self.dims).squeeze([dim for dim in self.dims if dim not in x.dims])
        return x.copy(deep=False, data=whole.transpose(*x.dims).data)

    def unlabelled_per_row(self, x: Array, name: str, axes: tuple[int, ...]) -> Array:
        x = x.squeeze([self.dims[axis] for axis in axes if self.dims[axis] in x.dims])
        if extra := [dim for dim in x.dims if dim not in self.dims]:
            raise ValueError(f"{name} has a dimension {extra[0]!r}, which the result has not")
        xr.align(xr.DataArray(x), self.coords.to_dataset(), join="exact", copy=False)
        return self.unlabelled(x)


def _by_variable(function: Callable[..., Sequence[Array]], operands: Sequence[Array]) -> list[dict[Any, Array]]:
    """Return each output of `function`, for each data variable of the datasets among the operands."""
    first, *others = [x for x in operands if isinstance(x, xr.Dataset)]
    if any(set(x.data_vars) != set(first.data_vars) for x in others) or not first.data_vars:
        raise ValueError("datasets must have the same data variables, and at least one")
    results = [function(*(x[name] if isinstance(x, xr.Dataset) else x for x in operands)) for name in first.data_vars]
    return [dict(zip(first.data_vars, outputs, strict=True)) for outputs in zip(*results, strict=True)]


def _like(dataset: xr.Dataset, variables: dict[Any, Array]) -> xr.Dataset:
    """Build a dataset of new variables, with the old attributes and those coordinates that belong to no variable."""
    used = {name for variable in dataset.data_vars.values() for name in variable.coords}
    return xr.Dataset(variables, dataset.drop_vars([*used, *dataset.data_vars]).coords, dataset.attrs)


class XarrayFrontend(LabelledFrontend):
    kinds = (xr.DataArray, xr.Variable, xr.Dataset)
    has_named_axes = True

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        if not (datasets := [x for x in values if isinstance(x, xr.Dataset)]):
            return super().evaluate(request, values, out)
        if out is not None:
            raise TypeError("out= takes one array, not a Dataset: use the result, or pass one variable")
        columns = _by_variable(lambda *arrays: self.evaluate(request, arrays), values)
        is_vjp = request.mode == "vjp"
        like = [values[request.seeds + index] for index in request.by] if is_vjp else [datasets[0]] * len(columns)
        # An operand that the variables share gets the sum of their gradients.
        return [
            _like(x, y) if isinstance(x, xr.Dataset) else reduce(operator.add, y.values())
            for x, y in zip(like, columns, strict=True)
        ]

    def labels(self, primary: Array, others: Sequence[Array]) -> Labels:
        return _DimensionLabels(primary, others)

    def is_shaped_like(self, x: Array, other: Array, shape_of: Callable[[Array], Shape]) -> bool:
        if not (isinstance(x, self.kinds) and isinstance(other, self.kinds)):
            return super().is_shaped_like(x, other, shape_of)
        if other.sizes and dict(x.sizes) != dict(other.sizes):  # which their shapes would not show
            raise ValueError(f"the operands must have the same dimensions, not {dict(x.sizes)} and {dict(other.sizes)}")
        return True

    def uniform_for_rows(self, logits: Array, axis: Any, parameters: Sequence[Array]) -> Array:
        if isinstance(logits, xr.Dataset):
            raise TypeError("nonlin draws no random numbers for a Dataset: pass uniform=, or one of its variables")
        return super().uniform_for_rows(logits, axis, parameters)

    def unwrap(self, x: Array) -> Array:
        if isinstance(x, xr.Dataset):
            raise TypeError("a Dataset has no last axis: pass one of its variables")
        return x.data

    def slice_last_axis(self, x: Array, part: slice) -> Array:
        return x[..., part]

    def check_dtypes(self, out: Array, y: Array) -> None:
        if out.dtype != y.dtype:
            raise TypeError(f"out has dtype {out.dtype}, but the result is {y.dtype}")

    def store(self, out: Array, y: Array) -> None:
        out[...] = y


FRONTEND = XarrayFrontend()
