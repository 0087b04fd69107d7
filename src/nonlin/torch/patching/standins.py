"""Give one module another method, and leave its class, its state and every reference to it as they are."""

import weakref
from collections.abc import Callable, Iterable
from functools import wraps
from types import MethodType
from typing import Any

from torch import nn


class StandIn:
    """What takes a method's place. Attributes that begin with an underscore are caches, which copies do without."""

    def __init__(self, name: str) -> None:
        self.name, self.is_undone = name, False

    def original(self, module: Any) -> Any:
        return getattr(type(module), self.name)

    def run_original(self, module: Any, /, *args: Any, **options: Any) -> Any:
        return self.original(module)(module, *args, **options)

    def __call__(self, module: Any, /, *args: Any, **options: Any) -> Any:
        if self.is_undone:  # another library has wrapped it, so it could not be removed
            return self.run_original(module, *args, **options)
        return self.run(module, *args, **options)

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


class Method:
    """A stand-in, bound to its module. It passes for the original, whose signature and source tools then read.

    It holds the module weakly, or a dropped model would keep its weights until the next garbage collection.
    """

    def __init__(self, stand_in: StandIn, module: nn.Module) -> None:
        self.stand_in, self.reference = stand_in, weakref.ref(module)
        self.__func__ = wraps(stand_in.original(module))(lambda *args, **options: stand_in(*args, **options))

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self.stand_in(self.module(), *args, **options)

    def module(self) -> nn.Module:
        module = self.reference()
        if module is None:
            raise ReferenceError(f"this {self.stand_in.name} outlived its patched module: keep the module too")
        return module

    __class__ = property(lambda self: MethodType)
    __self__ = property(module)
    __wrapped__ = property(lambda self: MethodType(self.__func__.__wrapped__, self.module()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Method, (self.stand_in, self.module())


def stand_ins(module: nn.Module) -> dict[str, Any]:
    """By the name of the method."""
    methods = {name: value for name, value in vars(module).items() if type(value) is Method}
    return {name: method.stand_in for name, method in methods.items() if name == method.stand_in.name}


def is_foreign(module: nn.Module, name: str = "forward") -> bool:
    """Whether somebody else has set this method on the instance."""
    return name in module.__dict__ and type(module.__dict__[name]) is not Method


def _bound_to(module: nn.Module, each: Iterable[StandIn]) -> nn.Module:
    vars(module).update({stand_in.name: Method(stand_in, module) for stand_in in each})
    return module


def restore_patched(create: Callable[..., nn.Module], args: tuple[Any, ...], each: list[StandIn]) -> nn.Module:
    """An empty patched module, for pickle and copy to fill."""
    return _bound_to(create(*args), each)


class Copy(StandIn):
    """A copy of a module, however shallow, gets methods that are bound to itself."""

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        copy, ours = self.run_original(module, *args, **options), stand_ins(module)
        if isinstance(copy, nn.Module):
            return _bound_to(copy, ours.values())
        create, arguments, *rest = copy
        if rest and isinstance(rest[0], dict):
            rest[0] = {name: value for name, value in rest[0].items() if name not in ours}
        return restore_patched, (create, arguments, list(ours.values())), *rest


class Guard(StandIn):
    """For a method that clears the instances below it. Transformers has one, and calls it from `train` and `eval`."""

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        before = {part: stand_ins(part) for part in module.modules()}
        result = self.run_original(module, *args, **options)
        for part, ours in before.items():
            _bound_to(part, [stand_in for name, stand_in in ours.items() if name not in vars(part)])
        return result


_COPIERS = ("__reduce_ex__", "_replicate_for_data_parallel")


def attach(module: nn.Module, stand_in: StandIn) -> nn.Module:
    return _bound_to(module, [stand_in, *map(Copy, _COPIERS)])


def detach(module: nn.Module, stand_in: StandIn) -> None:
    stand_in.is_undone = True
    if stand_ins(module).get(stand_in.name) is stand_in:
        del vars(module)[stand_in.name]
    if set(left := stand_ins(module)) <= set(_COPIERS):
        for name in left:
            del vars(module)[name]
