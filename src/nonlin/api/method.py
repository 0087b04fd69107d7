"""One way to call an activation: for its value, a derivative, a vjp or a jvp."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from nonlin.api.binding import Binding, Purpose
from nonlin.api.definition import Definition
from nonlin.frontends import frontend_for
from nonlin.frontends import numpy as numpy_frontend
from nonlin.frontends.base import decline
from nonlin.frontends.numpy.shortcuts import Shortcuts

_BINDINGS_KEPT = 64


class Method:
    def __init__(
        self, definition: Definition, bound: Mapping[str, Any], purpose: Purpose, *, is_single: bool = True
    ) -> None:
        self.definition, self.bound, self.purpose, self.is_single = definition, bound, purpose, is_single
        self._bound_values = tuple(bound.values())
        self._bindings: dict[tuple[Any, ...], Binding] = {}
        # Each of these takes (args, options), and does a call like an earlier one in compiled code, or gives None.
        self.quick: Callable[[Any, Any], Any] = decline  # for NumPy
        self.foreign: Callable[[Any, Any], Any] = decline  # for another library
        self._shortcuts = Shortcuts(self._bound_values, is_single=is_single)
        self._learner: Any = None

    def binding(self, args: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Binding, tuple[Any, ...]]:
        values = (*args, *options.values())
        form = (*options, *map(type, values))
        if (binding := self._bindings.get(form)) is None:
            if len(self._bindings) >= _BINDINGS_KEPT:
                self._bindings.clear()
            binding = self._bindings[form] = Binding(self.definition, self.bound, self.purpose, args, options)
        return binding, values + self._bound_values

    def call(self, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if (results := self.foreign(args, options)) is not None:
            return results
        binding, values = self.binding(args, options)
        request, operands, out = binding.apply(values)
        if out is not None and not self.is_single:
            raise TypeError(f"out= holds one result, but this call of {self.definition.name} gives several")
        frontend = frontend_for(operands if out is None or not hasattr(out, "mask") else [*operands, out])
        outputs = frontend.evaluate(request, operands, out)
        lesson = args, options, (*binding.operands, binding.out), request, operands
        if frontend is numpy_frontend.FRONTEND:
            with suppress(PermissionError):  # a process that may compile no more keeps what it has
                self.quick = self._shortcuts.learn(*lesson) or self.quick
        elif frontend.learner:
            self._learner = self._learner or frontend.learner(self._bound_values, is_single=self.is_single)
            self.foreign = self._learner.learn(*lesson)
        return outputs[0] if self.is_single else tuple(outputs)
