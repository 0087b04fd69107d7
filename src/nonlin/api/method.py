"""One way to call an activation: for its value, a derivative, a vjp or a jvp."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from nonlin.api.binding import Binding, Purpose
from nonlin.api.definition import Definition
from nonlin.cache import BoundedCache
from nonlin.frontends import frontend_for
from nonlin.frontends.base import Frontend
from nonlin.frontends.fast_path import FastPath, RecordedCall, Replay
from nonlin.probes import FAST_PATH_ENABLED
from nonlin.runtime.call import Request


class Method:
    """Takes the arguments of a call to a result: by a fast path if one knows the call, and else by the plain path."""

    def __init__(
        self, definition: Definition, bound: Mapping[str, Any], purpose: Purpose, *, is_single: bool = True
    ) -> None:
        self.definition, self.bound, self.purpose, self.is_single = definition, bound, purpose, is_single
        self._bound_values = tuple(bound.values())
        self._bindings: BoundedCache[tuple[Any, ...], Binding] = BoundedCache(64)
        self._fast_paths: dict[Frontend, FastPath | None] = {}
        self._replays: tuple[Replay, ...] = ()

    def call(self, args: tuple[Any, ...], options: dict[str, Any], otherwise: Callable[..., Any] | None = None) -> Any:
        """The result of a call. If no fast path takes it, it goes to `otherwise`, or else to `evaluate`."""
        for replay in self._replays:
            if (result := replay(args, options)) is not None:
                return result
        return (otherwise or self.evaluate)(args, options)

    def evaluate(self, args: tuple[Any, ...], options: dict[str, Any], called: Any = None) -> Any:
        """The plain path. `called` is the activation, if a fast path may take over its `__call__`."""
        binding, values = self.binding(args, options)
        request, operands, out = binding.apply(values)
        masked_outs = [] if out is None else [each for each in self._outs(request, out) if hasattr(each, "mask")]
        frontend = frontend_for([*operands, *masked_outs])
        outputs = frontend.evaluate(request, operands, out)
        if FAST_PATH_ENABLED and type(out) is not tuple:
            call = RecordedCall(args, options, values, request, operands, binding.operands, binding.out)
            with suppress(PermissionError):  # executable memory is denied, so skip the fast path
                self._record(frontend, call, called)
        return outputs[0] if self.is_single else tuple(outputs)

    def _outs(self, request: Request, out: Any) -> tuple[Any, ...]:
        """`out` as a tuple with an entry for each result."""
        count = len(request.by if request.mode == "vjp" else request.program.outputs)
        if self.is_single and type(out) is not tuple:
            return (out,)
        if type(out) is not tuple or len(out) != count:
            results = "one result" if count == 1 else f"{count} results"
            raise TypeError(
                f"this call of {self.definition.name} gives {results}, so out= takes a tuple with an array or None "
                "for each"
            )
        return out

    def binding(self, args: tuple[Any, ...], options: Mapping[str, Any]) -> tuple[Binding, tuple[Any, ...]]:
        """How the arguments match the formula's inputs, and all the values: positional, keyword and bound."""
        values = (*args, *options.values())
        key = (*options, *map(type, values))
        if (binding := self._bindings.get(key)) is None:
            binding = self._bindings.put(key, Binding(self.definition, self.bound, self.purpose, args, options))
        return binding, values + self._bound_values

    def _record(self, frontend: Frontend, call: RecordedCall, called: Any) -> None:
        if frontend not in self._fast_paths:
            self._fast_paths.setdefault(frontend, frontend.fast_path(self._bound_values, is_single=self.is_single))
        fast_path = self._fast_paths[frontend]
        if fast_path is None or not call.has_constant_settings():
            return
        fast_path.record(call)
        if fast_path.replay not in self._replays:
            self._replays = tuple([each.replay for each in list(self._fast_paths.values()) if each is not None])
        if called is not None:
            fast_path.install_fast_call(called)
