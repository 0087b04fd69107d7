"""What all activations do: the call, `vjp`, `jvp`, `jacobian` and `bind`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

from numpy import ndarray

from nonlin.api.binding import Binding, check_names
from nonlin.api.definition import Definition
from nonlin.api.dynamo import capture, is_capturing, one_node
from nonlin.api.jacobian import assemble, check_size
from nonlin.api.requirements import check_parameters
from nonlin.frontends import frontend_for
from nonlin.frontends.base import Array, Rows
from nonlin.frontends.shortcuts import SHORTCUTS
from nonlin.graph.program import Program

_OUT = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
_BINDINGS_KEPT = 64


class Activation:
    """An elementwise function of arrays that broadcast together, with its derivatives."""

    def __init__(self, definition: Definition, bound: Mapping[str, Any] | None = None) -> None:
        self.definition, self.bound = definition, dict(bound or {})
        self.__name__ = self.__qualname__ = definition.name
        self.__doc__, self.__module__ = definition.doc, definition.module
        general = definition.program
        self.inputs = tuple(name for name, role in zip(general.names, general.roles, strict=True) if role == "data")
        # The programs of a call with no options, whose shortcuts are tried before any argument is looked at.
        needs_checking = len({*self.inputs, *definition.defaults, *self.bound}) < len(general.names)
        self._forward = Program("", (), ()) if needs_checking or is_capturing() else definition.specialised(self.bound)
        self._backward = self._slope = Program("", (), ())
        self._bindings: dict[tuple[Any, ...], Binding] = {}
        values = [self.bound[name] for name in self._forward.names if name in self.bound]
        self._bound_operands = tuple([float(value) if type(value) is int else value for value in values])

    @property
    def __signature__(self) -> inspect.Signature:
        arguments = self.definition.signature.parameters.values()
        shown = [entry.replace(default=self.bound.get(entry.name, entry.default)) for entry in arguments]
        return inspect.Signature([*shown, _OUT])

    def __repr__(self) -> str:
        return f"<activation {self.__name__}{self.__signature__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_activation, (type(self), self.definition, self.bound)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if args and type(args[0]) is ndarray and not options:
            y = self._forward.shortcut(args + self._bound_operands)
            if y is not None:
                return y
        if is_capturing():
            return capture("__call__", self, args, options)
        out = options.pop("out", None) if options else None
        if type(out) is ndarray and not options and self._forward.shortcut(args + self._bound_operands, out) is out:
            return out
        is_plain = not options and len(args) == len(self.inputs)
        if is_plain and (shortcut := SHORTCUTS.get(type(args[0]))):
            outputs = shortcut(self._forward, args + self._bound_operands, None, out)
            if outputs is not None:
                return outputs[0]
        program, operands, rows = self.resolve(args, options)
        if not is_plain and not program.reduces and (shortcut := SHORTCUTS.get(type(operands[0]))):
            outputs = shortcut(program, operands, rows, out) if rows is None or type(rows.axis) is int else None
            if outputs is not None:
                return outputs[0]
        return frontend_for(operands).evaluate(program, operands, rows, out)[0]

    def bind(self, **parameters: Any) -> Self:
        """The same activation with other defaults. It shares its kernels with every other binding."""
        arguments = self.definition.signature.parameters
        check_names(self.__name__, parameters, [name for name in arguments if name not in self.inputs])
        bound = {**self.bound, **parameters}
        general = self.definition.program
        roles = dict(zip(general.names, general.roles, strict=True))
        omitted = {name for name, value in bound.items() if value is None and arguments[name].default is None}
        check_parameters(
            self.definition, {n: v for n, v in bound.items() if roles.get(n) == "parameter" and n not in omitted}
        )
        return type(self)(self.definition, bound)

    def derivative(self, /, *args: Any, order: int = 1, **options: Any) -> Any:
        """The first or second derivative at each element, for a function of one input. Takes `out` too."""
        if args and type(args[0]) is ndarray and not options and order == 1:
            y = self._slope.shortcut(args + self._bound_operands)
            if y is not None:
                return y
        if is_capturing():
            return capture("derivative", self, args, {"order": order, **options})
        if len(self.inputs) > 1 or self.definition.program.spans_rows:
            raise TypeError(f"{self.__name__} is not an elementwise function of one input: use vjp, jvp or jacobian")
        if order not in (1, 2):
            raise ValueError(f"order must be 1 or 2, not {order!r}")
        out = options.pop("out", None)
        program, operands, _ = self.resolve(args, options)
        if program is self._forward and order == 1:
            self._slope = program.derivative()
        return frontend_for(operands).evaluate(program.derivative(order), operands, None, out)[0]

    def vjp(self, dy: Any, /, *args: Any, wrt: str | Sequence[str] | None = None, **options: Any) -> Any:
        """The backward pass: `dy`, then the arguments of the forward call.

        Gives the gradient by the input, or a tuple if there are several. `wrt` names other arguments to differentiate
        by. Each gradient has the shape of its argument: it is summed over the axes along which that was broadcast.
        """
        if type(dy) is ndarray and not options and wrt is None:
            gradient = self._backward.shortcut((dy,) + args + self._bound_operands)  # noqa: RUF005 (unpacking is slower)
            if gradient is not None:
                return gradient
        if is_capturing():
            return capture("vjp", self, (dy, *args), {"wrt": wrt, **options})
        names = self._differentiated(wrt)
        program, operands, rows = self.resolve(args, options, names)
        by = tuple(map(program.names.index, names))
        if program is self._forward and wrt is None:
            self._backward = program.vjp(by)
        gradients = frontend_for((dy, *operands)).gradients(program, by, dy, operands, rows)
        return gradients[0] if self._is_single(wrt) else gradients

    @one_node
    def jvp(self, tangent: Any, /, *args: Any, wrt: str | Sequence[str] | None = None, **options: Any) -> Any:
        """Forward mode: the tangent of the input, then the arguments of the forward call.

        With several inputs, or several names in `wrt`, `tangent` is a tuple with one entry for each.
        """
        names = self._differentiated(wrt)
        tangents = (tangent,) if self._is_single(wrt) else tangent
        if not isinstance(tangents, tuple | list) or len(tangents) != len(names):
            raise TypeError(f"{self.__name__}.jvp takes a tuple of tangents first, one for each of {', '.join(names)}")
        program, operands, rows = self.resolve(args, options, names)
        operands = (*tangents, *operands)
        return frontend_for(operands).evaluate(program.jvp(tuple(map(program.names.index, names))), operands, rows)[0]

    @one_node
    def jacobian(self, /, *args: Any, **options: Any) -> Any:
        """The dense Jacobian over the last axis: (..., n) gives (..., n, n), with a row for each output.

        With several inputs it gives a tuple. More than 2³¹ entries are refused.
        """
        program, operands, _ = self.resolve(args, options)
        frontend = frontend_for(operands)
        check_size(frontend, program, operands)
        slopes = [frontend.evaluate(program.derivative(1, by), operands)[0] for by in range(len(self.inputs))]
        matrices = tuple(assemble(frontend, slope) for slope in slopes)
        return matrices[0] if len(matrices) == 1 else matrices

    def resolve(
        self, args: Sequence[Any], options: Mapping[str, Any], needed: tuple[str, ...] = ()
    ) -> tuple[Program, tuple[Array, ...], Rows | None]:
        """The program of a call, its operands, and its axis. Parameters in `needed` stay inputs even if not given."""
        values = (*args, *options.values())
        form = (needed, *options, *map(type, values))
        if (binding := self._bindings.get(form)) is None:
            if len(self._bindings) >= _BINDINGS_KEPT:
                self._bindings.clear()
            binding = self._bindings[form] = Binding(self.definition, self.bound, args, options, needed)
        return binding.apply(values)

    def _differentiated(self, wrt: str | Sequence[str] | None) -> tuple[str, ...]:
        if wrt is None:
            return self.inputs
        names, general = tuple(wrt) if isinstance(wrt, tuple | list) else (wrt,), self.definition.program
        known = [name for name, role in zip(general.names, general.roles, strict=True) if role != "mask"]
        if not names or len(set(names)) < len(names) or not set(names) <= set(known):
            raise ValueError(f"wrt must name arguments of {self.__name__} ({', '.join(known)}), once each, not {wrt!r}")
        return names

    def _is_single(self, wrt: str | Sequence[str] | None) -> bool:
        return len(self.inputs) == 1 if wrt is None else isinstance(wrt, str)


def restore_activation(kind: type[Activation], definition: Definition, bound: dict[str, Any]) -> Activation:
    """A built-in comes back as the very same object."""
    published = getattr(sys.modules.get(definition.module), definition.name, None)
    if isinstance(published, Activation) and published.definition is definition and not bound and not published.bound:
        return published
    return kind(definition, bound)
