"""A function along an axis that draws at random. Its formula takes the random numbers as the argument `uniform`."""

from collections.abc import Mapping
from typing import Any

from nonlin.api.dynamo import one_node
from nonlin.api.rows import RowActivation
from nonlin.frontends import frontend_for
from nonlin.frontends.wrappers import unwrap_variable
from nonlin.graph.node import FormulaError, Node

_NO_ARRAYS = (float, int, bool, type(None))


class Sampler(RowActivation):
    """The class of `nl.sample`. If a call leaves `uniform` out, the array library's default generator supplies it."""

    @one_node
    def __call__(self, /, *args: Any, **options: Any) -> Any:
        named = self.bound | options
        if args or "logits" in named:
            logits = _with_shape(args[0] if args else named["logits"])
            axis = args[1] if len(args) > 1 else named.get("axis", named.get("dim", -1))
            if (uniform := _with_shape(named.get("uniform"))) is None:
                options["uniform"] = self._draw_uniform(logits, axis, named)
            elif getattr(uniform, "ndim", 0) == getattr(logits, "ndim", None):
                keepdims = named.get("keepdims", named.get("keepdim", False))
                options["uniform"] = _without_row_axes(uniform, logits, axis, keepdims=keepdims)
        return self._value.call(args, options)

    def _draw_uniform(self, logits: Any, axis: Any, named: Mapping[str, Any]) -> Any:
        if isinstance(logits, Node):
            raise FormulaError(f"a formula has no generator: give {self.__name__} an argument of it as uniform=")
        arrays = [
            unwrap_variable(x)
            for name, x in named.items()
            if type(x) not in _NO_ARRAYS and name in self.definition.defaults
        ]
        return frontend_for((logits,)).uniform_for_rows(logits, axis, arrays)


def _with_shape(x: Any) -> Any:
    """A list or a variable as an array, whose shape can be read. Anything else stays as it is."""
    return frontend_for((x,)).as_array(x) if isinstance(x, list | tuple) else unwrap_variable(x)


def _without_row_axes(uniform: Any, logits: Any, axis: Any, *, keepdims: bool) -> Any:
    """Drop the row's axes from a `uniform` that is shaped as with keepdims, lest each row meet every number.

    It has as many axes as the logits. Any other such shape asks for several draws from each row.
    """
    if not uniform.ndim or isinstance(axis, str):
        return uniform
    shape, axes = frontend_for((logits,)).shape_and_axes(logits, axis, [])
    as_with_keepdims = tuple([1 if index in axes else size for index, size in enumerate(shape)])
    is_one_for_each_row = tuple(uniform.shape) == as_with_keepdims and any(size != 1 for size in as_with_keepdims)
    if all(uniform.shape[index] == 1 for index in axes) and (keepdims or is_one_for_each_row):
        return uniform.squeeze(axes)
    return uniform
