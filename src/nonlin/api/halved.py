"""A gated unit as PyTorch, JAX and Keras have it: a function of one array, whose second half is the gate."""

import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any

from nonlin.api.gated import GatedActivation
from nonlin.frontends import frontend_for
from nonlin.frontends.wrappers import unwrap_variable


def _has_one_array(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    return "up" not in options and len(args) in (1, 2) and all(isinstance(axis, Integral) for axis in args[1:])


def _along(method: Callable[..., Any], seeds: tuple[Any, ...], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    axis = operator.index(args[1] if args[1:] else options.pop("axis", options.pop("dim", -1)))
    if axis == -1:
        return method(*seeds, args[0], layout="gate_last", **options)

    def swapped(x: Any) -> Any:
        array = frontend_for([held := unwrap_variable(x)]).as_array(held)
        return array.swapaxes(axis, -1) if array.ndim else x

    if (out := options.get("out")) is not None:
        options["out"] = out.swapaxes(axis, -1)
    y = method(*map(swapped, (*seeds, args[0])), layout="gate_last", **options)
    return y.swapaxes(axis, -1) if out is None else out


class HalvedActivation(GatedActivation):
    """`f(x, axis=-1)` halves `x` along the axis. `f(gate, up)` is as it is for any gated activation."""

    def __repr__(self) -> str:
        return f"<activation {self.__name__}(x, axis=-1)>"

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if _has_one_array(args, options):
            return _along(self.packed, (), args, options)
        return super().__call__(*args, **options)

    def vjp(self, dy: Any, /, *args: Any, **options: Any) -> Any:
        if _has_one_array(args, options):
            return _along(self.packed.vjp, (dy,), args, options)
        return super().vjp(dy, *args, **options)

    def jvp(self, tangent: Any, /, *args: Any, **options: Any) -> Any:
        if _has_one_array(args, options):
            return _along(self.packed.jvp, (tangent,), args, options)
        return super().jvp(tangent, *args, **options)

    def jacobian(self, /, *args: Any, **options: Any) -> Any:
        if len(args) == 1 and "up" not in options:
            return self.packed.jacobian(*args, layout="gate_last", **options)
        return super().jacobian(*args, **options)
