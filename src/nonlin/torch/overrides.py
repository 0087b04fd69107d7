"""Override a method on one module. The module's class, its state and every reference to it stay as they are."""

import inspect
import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache, wraps
from types import MethodType
from typing import Any

from torch import nn

from nonlin.frontends.pytorch.internals import REPLICATION_METHODS


class Override:
    """The code that runs in place of the method `name`.

    Saved models hold these objects, so their attributes are a stored format. Attributes that begin with an underscore
    are caches, and are not copied or saved.
    """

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


_signature_of = lru_cache(maxsize=256)(inspect.signature)


def _as_function(override: Override, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return the override as an unbound function, which other libraries wrap and bind again.

    It has no `__wrapped__`, because Accelerate takes its own wrappers off by following that chain to its end.
    """
    function = wraps(original)(lambda *args, **options: override(*args, **options))
    vars(function).update(__signature__=_signature_of(original), nonlin_override=override)
    del function.__wrapped__
    return function


class BoundOverride:
    """An override that is bound to its module. To tools that read signatures and source, it is the original method.

    It holds the module weakly, or a dropped model would keep its weights until the next garbage collection.
    """

    def __init__(self, override: Override, module: nn.Module) -> None:
        self.override, self.reference = override, weakref.ref(module)
        self.original = override.original(module)
        self.__func__ = _as_function(override, self.original)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if not hasattr(self, "override"):  # the Dynamo of torch 2.11 sees only the attributes of a method here
            return self.__func__(self.__self__, *args, **options)
        return self.override(self.module(), *args, **options)

    def module(self) -> nn.Module:
        module = self.reference()
        if module is None:
            raise ReferenceError(f"this {self.override.name} outlived its patched module: keep the module too")
        return module

    __class__ = property(lambda self: MethodType)
    __self__ = property(module)
    __wrapped__ = property(lambda self: MethodType(self.original, self.module()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return BoundOverride, (self.override, self.module())


def _override_in(value: Any) -> Any:
    """Return the override that an instance attribute runs directly, or None."""
    if type(value) is BoundOverride:
        return value.override
    if type(value) is MethodType and not hasattr(value, "__wrapped__"):  # a wrapper copies a function's attributes
        return getattr(value, "nonlin_override", None)
    return None


def overrides_of(module: nn.Module) -> dict[str, Any]:
    """Return the module's overrides, by the name of the method."""
    found = {name: _override_in(value) for name, value in vars(module).items()}
    return {name: override for name, override in found.items() if override is not None and override.name == name}


def has_foreign_method(module: nn.Module, name: str = "forward") -> bool:
    """Whether code other than ours has set this method on the instance."""
    return name in module.__dict__ and _override_in(module.__dict__[name]) is None


def bind(module: nn.Module, overrides: Iterable[Override]) -> nn.Module:
    vars(module).update({override.name: BoundOverride(override, module) for override in overrides})
    return module


def restore_patched(create: Callable[..., nn.Module], args: tuple[Any, ...], overrides: list[Override]) -> nn.Module:
    """Make an empty patched module, for pickle and copy to fill."""
    return bind(create(*args), overrides)


class CopyOverride(Override):
    """Overrides a method that copies a module, so that the copy's overrides are bound to the copy."""

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        result, overrides = self.run_original(module, *args, **options), overrides_of(module)
        if isinstance(result, nn.Module):
            return bind(result, overrides.values())
        create, arguments, *rest = result  # from __reduce_ex__, whose third entry is the state
        if rest and isinstance(rest[0], dict):
            rest[0] = {name: value for name, value in rest[0].items() if name not in overrides}
        return restore_patched, (create, arguments, list(overrides.values())), *rest


class ResetOverride(Override):
    """Overrides a method that deletes the instance methods of submodules, and puts ours back afterwards.

    Transformers has such a method, and calls it from `train` and `eval`.
    """

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        before = {part: overrides_of(part) for part in module.modules()}
        result = self.run_original(module, *args, **options)
        for part, overrides in before.items():
            bind(part, [override for name, override in overrides.items() if name not in vars(part)])
        return result


_COPY_METHODS = ("__reduce_ex__", *REPLICATION_METHODS)


def attach(module: nn.Module, override: Override) -> nn.Module:
    return bind(module, [override, *map(CopyOverride, _COPY_METHODS)])


def detach(module: nn.Module, override: Override) -> None:
    override.is_undone = True
    if overrides_of(module).get(override.name) is override:
        del vars(module)[override.name]
    remaining = overrides_of(module)
    if set(remaining) <= set(_COPY_METHODS):
        for name in remaining:
            del vars(module)[name]
