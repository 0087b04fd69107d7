"""One way to call an activation: for its value, a derivative, a vjp or a jvp."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from nonlin.api.binding import Binding, Purpose
from nonlin.api.definition import Definition
from nonlin.frontends import frontend_for
from nonlin.frontends import numpy as numpy_frontend
from nonlin.frontends.base import SHORTCUTS
from nonlin.frontends.numpy.shortcuts import Shortcuts
from nonlin.runtime.call import Request

_BINDINGS_KEPT = 64


def _decline(args: Any, options: Any) -> None:
    """The quick route of a method that has learned none yet."""


class Method:
    def __init__(
        self, definition: Definition, bound: Mapping[str, Any], purpose: Purpose, *, is_single: bool = True
    ) -> None:
        self.definition, self.bound, self.purpose, self.is_single = definition, bound, purpose, is_single
        self._bound_values = tuple(bound.values())
        self._bindings: dict[tuple[Any, ...], Binding] = {}
        # For NumPy: `quick(args, options)` does all of a call like an earlier one in compiled code, or gives None.
        self._shortcuts = Shortcuts(self._bound_values, is_single=is_single)
        self.quick: Callable[[Any, Any], Any] = _decline
        # For a call with the inputs alone: their count, the request, and the other operands.
        self._plain: tuple[int, Any, tuple[Any, ...]] = (-1, None, ())

    def binding(self, args: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Binding, tuple[Any, ...]]:
        values = (*args, *options.values())
        form = (*options, *map(type, values))
        if (binding := self._bindings.get(form)) is None:
            if len(self._bindings) >= _BINDINGS_KEPT:
                self._bindings.clear()
            binding = self._bindings[form] = Binding(self.definition, self.bound, self.purpose, args, options)
        return binding, values + self._bound_values

    def call(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        count, request, others = self._plain
        is_plain = len(args) == count and not options
        if is_plain and (shortcut := SHORTCUTS.get(type(args[0]))) and (outputs := shortcut(request, args + others)):
            return outputs[0] if self.is_single else tuple(outputs)
        binding, values = self.binding(args, options)
        request, operands, out = binding.apply(values)
        if out is not None and not self.is_single:
            raise TypeError(f"out= holds one result, but this call of {self.definition.name} gives several")
        shortcut = None if is_plain else SHORTCUTS.get(type(operands[0]))
        if not (shortcut and (outputs := shortcut(request, operands, out))):
            frontend = frontend_for(operands if out is None or not hasattr(out, "mask") else [*operands, out])
            outputs = frontend.evaluate(request, operands, out)
            if frontend is numpy_frontend.FRONTEND:
                places = (*binding.operands, binding.out)
                with suppress(PermissionError):  # a process that may compile no more keeps what it has
                    self.quick = self._shortcuts.learn(args, options, places, request, operands) or self.quick
            elif not options:
                self._remember_if_plain(request, operands, len(args))
        return outputs[0] if self.is_single else tuple(outputs)

    def _remember_if_plain(self, request: Request, operands: list[Any], count: int) -> None:
        others = tuple(operands[count:])
        is_inputs_alone = count == self.purpose.seeds + request.program.roles.count("data")
        if is_inputs_alone and all(type(value) is float for value in others):
            self._plain = count, request, others
