"""A function along an axis that draws at random. Its formula takes the random numbers as the argument `uniform`."""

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
        if named.get("uniform") is None and (args or "logits" in named):
            logits = unwrap_variable(args[0] if args else named["logits"])
            if isinstance(logits, Node):
                raise FormulaError(f"a formula has no generator: give {self.__name__} an argument of it as uniform=")
            axis = args[1] if len(args) > 1 else named.get("axis", named.get("dim", -1))
            others = [unwrap_variable(named.get(name)) for name in self.definition.program.names[1:]]
            arrays = [x for x in others if type(x) not in _NO_ARRAYS]
            options["uniform"] = frontend_for((logits,)).uniform_for_rows(logits, axis, arrays)
        return self._value.call(args, options)
