"""What all activations do: the call, `vjp`, `jvp`, `jacobian` and `bind`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self, TypeAlias

from numpy import ndarray

from nonlin.api import keras_config
from nonlin.api.binding import Purpose, check_bound, check_names
from nonlin.api.definition import Definition, keyword
from nonlin.api.dynamo import capture, is_traced, one_node
from nonlin.api.graph_references import KINDS
from nonlin.api.jacobian import assemble, check_size
from nonlin.api.method import Method
from nonlin.frontends import frontend_for
from nonlin.frontends.capture import is_capturing, proxy_in
from nonlin.runtime.call import Mode, Request

Names: TypeAlias = str | Sequence[str] | None


class Activation:
    """A compiled function of arrays that broadcast together, with its derivatives.

    Calling it gives the same kind of array that it was given. Each built-in is one, and `nl.activation` makes one from
    your own formula.
    """

    kind: ClassVar[str] = "Activation"

    def __init_subclass__(cls) -> None:
        cls.kind = f"{cls.__module__}.{cls.__qualname__}"
        KINDS[cls.kind] = cls

    def __init__(self, definition: Definition, bound: Mapping[str, Any] | None = None) -> None:
        self.definition, self.bound = definition, dict(bound or {})
        self.__name__ = self.__qualname__ = definition.name
        self.__doc__, self.__module__ = definition.doc, definition.module
        general = definition.program
        self.inputs = tuple(name for name, role in zip(general.names, general.roles, strict=True) if role == "data")
        self._gives_tuple = general.returns.is_tuple
        self._methods: dict[tuple[Any, ...], Method] = {}

    @property
    def __signature__(self) -> inspect.Signature:
        arguments = [*self.definition.signature.parameters.values(), keyword("out", None), keyword("dtype", None)]
        return inspect.Signature(
            [entry.replace(default=self.bound.get(entry.name, entry.default)) for entry in arguments]
        )

    def __repr__(self) -> str:
        return f"<activation {self.__name__}{self.__signature__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_activation, (type(self), self.definition, self.bound)

    def get_config(self) -> dict[str, Any]:
        """Return the dictionary in which Keras saves this activation."""
        return keras_config.to_config(self.definition, self.bound)

    @classmethod
    def from_config(cls, saved: Mapping[str, Any]) -> Activation:
        """Rebuild an activation from the result of `get_config`. Keras calls this when it loads a model."""
        definition, bound = keras_config.from_config(saved)
        activation = restore_activation(cls, definition, {})
        return activation.bind(**bound) if bound else activation

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if is_capturing():
            return capture("__call__", self, args, options)
        return self._value.call(args, options, self._call_plainly)

    def _call_plainly(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if is_traced(self, args, options):  # looking for a tracer's proxies takes too long to precede the fast path
            return capture("__call__", self, args, options)
        has_own_call = type(self).__call__ is not _ORIGINAL_CALL  # a subclass's, or a wrapper: it must see every call
        return self._value.evaluate(args, options, None if has_own_call else self)

    def bind(self, **parameters: Any) -> Self:
        """Return the same activation with other defaults for its parameters. The two share their compiled code."""
        definition = self.definition
        parameters = {definition.own_name(name): value for name, value in parameters.items()}
        check_names(self.__name__, parameters, [x for x in definition.signature.parameters if x not in self.inputs])
        bound = {name: x for name, x in {**self.bound, **parameters}.items() if not definition.is_omitted(name, x)}
        if not is_capturing() and proxy_in(bound.values()) is None:  # the captured call checks them
            check_bound(definition, bound)
        return type(self)(definition, bound)

    def derivative(self, /, *args: Any, order: int = 1, **options: Any) -> Any:
        """Return the first derivative at each element, or with `order=2` the second.

        It takes the arguments of the forward call, `out` included, and is for elementwise functions of one input.
        """
        if args and type(args[0]) is not ndarray and is_traced(self, args, options):
            return capture("derivative", self, args, {"order": order, **options})
        if order not in (1, 2):
            raise ValueError(f"order must be 1 or 2, not {order!r}")
        return (self._slope if order == 1 else self._curvature).call(args, options)

    def vjp(self, dy: Any, /, *args: Any, wrt: Names = None, **options: Any) -> Any:
        """Run the backward pass, which is the vector-Jacobian product.

        `dy` is the gradient of the loss with respect to the result, and the arguments of the forward call follow it.
        This returns the gradient with respect to the input, or a tuple if there are several inputs. To get other
        gradients, give `wrt` the name of an argument, or a tuple of names.

        Each gradient has the shape of its argument: it is summed over the axes along which that was broadcast.
        For a formula with a tuple of results, `dy` is a tuple too, with None for a result that is not used.
        """
        if self._gives_tuple:
            return self._vjp_of_tuple(dy, args, wrt, options)
        if type(dy) is not ndarray and is_traced(self, (dy, *args), options):
            return capture("vjp", self, (dy, *args), {"wrt": wrt, **options})
        method = self._backward if wrt is None else self._method("vjp", wrt)
        return method.call((dy,) + args, options)  # noqa: RUF005 (quicker)

    def _vjp_of_tuple(self, dy: Any, args: tuple[Any, ...], wrt: Names, options: dict[str, Any]) -> Any:
        if not isinstance(dy, tuple | list):
            raise TypeError(f"{self.__name__}.vjp takes a tuple of cotangents first: an array or None for each result")
        if is_traced(self, (*dy, *args), options):
            return capture("vjp", self, (tuple(dy), *args), {"wrt": wrt, **options})
        if len(dy) != (count := len(self.definition.program.outputs)):
            raise TypeError(f"{self.__name__} has {count} results, but its vjp was given {len(dy)} cotangents")
        used = tuple([index for index, cotangent in enumerate(dy) if cotangent is not None])
        if not used:
            raise TypeError(f"{self.__name__}.vjp needs a cotangent for at least one result, but all are None")
        return self._method("vjp", wrt, used).call((*[dy[index] for index in used], *args), options)

    @one_node
    def jvp(self, tangent: Any, /, *args: Any, wrt: Names = None, **options: Any) -> Any:
        """Run forward-mode differentiation, which is the Jacobian-vector product.

        `tangent` is a direction in which the input moves, and the arguments of the forward call follow it. This returns
        the rate at which the result then moves.

        With several inputs, or several names in `wrt`, `tangent` is a tuple with one entry for each.
        """
        method = self._method("jvp", wrt)
        names, tangents = method.purpose.wrt, (tangent,) if self._is_single(wrt) else tangent
        if not isinstance(tangents, tuple | list) or len(tangents) != len(names):
            raise TypeError(f"{self.__name__}.jvp takes a tuple of tangents first, one for each of {', '.join(names)}")
        return method.call((*tangents, *args), options)

    @one_node
    def jacobian(self, /, *args: Any, **options: Any) -> Any:
        """Return the matrix of all first derivatives over the last axis.

        An input of shape (..., n) gives (..., n, n), whose entry [i, j] is the derivative of output i by input j.
        With several inputs it gives a tuple. For a tuple of results it gives a tuple of those, one for each result.
        More than 2³¹ entries are refused.
        """
        request, operands = self.resolve(args, options)
        if not self._gives_tuple:
            return self._jacobians(request, operands)
        results = range(len(request.program.outputs))
        return tuple(self._jacobians(request.on(request.program.select((index,))), operands) for index in results)

    def _jacobians(self, request: Request, operands: list[Any]) -> Any:
        """The Jacobian of one result by each input."""
        check_size(frontend_for(operands), request.program, operands)
        matrices = tuple(self._jacobian(request, operands, by) for by in range(len(self.inputs)))
        return matrices[0] if len(matrices) == 1 else matrices

    def _jacobian(self, request: Request, operands: list[Any], by: int) -> Any:
        frontend = frontend_for(operands)
        return assemble(frontend, *frontend.evaluate(request.on(request.program.derivative(1, by)), operands))

    def resolve(self, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Request, list[Any]]:
        """Check the arguments of a call, and return its description and operands without running it.

        This serves code that runs the call elsewhere, as `nonlin.webgpu.apply` does. Ordinary programs do not need it.
        """
        binding, values = self._value.binding(tuple(args), options)
        if binding.out is not None:
            raise TypeError(f"this call of {self.__name__} takes no out=: use the array that it returns")
        return binding.apply(values)[:2]

    @cached_property
    def _value(self) -> Method:
        return Method(self.definition, self.bound, Purpose(), is_single=not self._gives_tuple)

    @cached_property
    def _slope(self) -> Method:
        if len(self.inputs) > 1 or self.definition.program.spans_rows:
            raise TypeError(f"{self.__name__} is not an elementwise function of one input: use vjp, jvp or jacobian")
        return Method(self.definition, self.bound, Purpose(order=1), is_single=not self._gives_tuple)

    @cached_property
    def _curvature(self) -> Method:
        return Method(
            self.definition, self.bound, self._slope.purpose._replace(order=2), is_single=self._slope.is_single
        )

    @cached_property
    def _backward(self) -> Method:
        return self._method("vjp", None)

    def _method(self, mode: Mode, wrt: Names, outputs: tuple[int, ...] = (0,)) -> Method:
        key = mode, tuple(wrt) if isinstance(wrt, list) else wrt, outputs
        if (method := self._methods.get(key)) is None:
            purpose = Purpose(mode, wrt=self._differentiated(wrt), outputs=outputs)
            is_single = not self._gives_tuple if mode == "jvp" else self._is_single(wrt)
            method = self._methods[key] = Method(self.definition, self.bound, purpose, is_single=is_single)
        return method

    def _differentiated(self, wrt: Names) -> tuple[str, ...]:
        if wrt is None:
            return self.inputs
        names, general = tuple(wrt) if isinstance(wrt, tuple | list) else (wrt,), self.definition.program
        known = [name for name, role in zip(general.names, general.roles, strict=True) if role in ("data", "parameter")]
        if not names or len(set(names)) < len(names) or not set(names) <= set(known):
            raise ValueError(f"wrt must name arguments of {self.__name__} ({', '.join(known)}), once each, not {wrt!r}")
        return names

    def _is_single(self, wrt: Names) -> bool:
        return len(self.inputs) == 1 if wrt is None else isinstance(wrt, str)


KINDS[Activation.kind] = Activation
_ORIGINAL_CALL = Activation.__call__


def restore_activation(kind: type[Activation], definition: Definition, bound: dict[str, Any]) -> Activation:
    """A built-in comes back as the very same object."""
    published = getattr(sys.modules.get(definition.module), definition.name, None)
    if type(published) is kind and published.definition is definition and not bound and not published.bound:
        return published
    return kind(definition, bound)
