"""A function along an axis that draws at random. Its formula takes the random numbers as the argument `uniform`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from nonlin.api.dynamo import one_node
from nonlin.api.rows import RowActivation
from nonlin.frontends import frontend_for
from nonlin.frontends.wrappers import unwrap_variable
from nonlin.graph.node import FormulaError, Node
from nonlin.runtime.call import Shape, row_axes
from nonlin.runtime.layout import broadcast

_NO_ARRAYS = (float, int, bool, type(None))


class Sampler(RowActivation):
    """The class of `nl.sample`. If a call leaves `uniform` out, the array library's default generator supplies it."""

    @one_node
    def __call__(self, /, *args: Any, **options: Any) -> Any:
        named = self.bound | options
        if named.get("uniform") is None and (args or "logits" in named):
            logits = unwrap_variable(args[0] if args else named["logits"])
            if isinstance(logits, Node):
                raise FormulaError(f"a formula has no generator: give {self.__name__} an argument of it as uniform=")
            shape = self._shape_of_draws(logits, args, named)
            options["uniform"] = frontend_for((logits,)).random_uniform(shape, logits)
        return self._value.call(args, options)

    def _shape_of_draws(self, logits: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Shape:
        """One for each row of all the arguments together, since a parameter may have more rows than the logits."""
        frontend, axis = frontend_for((logits,)), args[1] if len(args) > 1 else named.get("axis", named.get("dim", -1))
        shape = frontend.describe(logits)[1]
        if axis is not None and not isinstance(axis, int | tuple | list):  # a name, or another library's integer
            axis = frontend.describe_rows(logits, axis)[2] - len(shape)
        for name in self.definition.program.names[1:]:
            if type(x := named.get(name)) not in _NO_ARRAYS:
                own_shape = frontend_for([x := unwrap_variable(x)]).describe(x)[1]
                with suppress(ValueError):  # the call itself names the arguments that do not broadcast
                    shape = broadcast([shape, own_shape])
        axes = row_axes(tuple(axis) if isinstance(axis, list) else axis, len(shape))
        return tuple([size for index, size in enumerate(shape) if index not in axes])
