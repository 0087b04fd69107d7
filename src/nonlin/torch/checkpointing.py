"""Recompute a layer in the backward pass, and take the same route in both passes of torch.utils.checkpoint.

A checkpoint's second pass must save the same tensors as its first. A layer's route depends on hooks, which may come
and go in between, so the first pass records its choices and the second replays them.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from weakref import ReferenceType, WeakKeyDictionary

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from nonlin.frontends.pytorch.internals import Checkpointing, checkpointing
from nonlin.torch.overrides import bind, has_foreign_method, overrides_of
from nonlin.torch.state import has_hooks, is_compiled, is_eager

T = TypeVar("T")
_RECORDED: WeakKeyDictionary[Any, dict[int, list[Any]]] = WeakKeyDictionary()  # by checkpointed region, then chooser
_REPLAYS: WeakKeyDictionary[Any, dict[int, Iterator[Any]]] = WeakKeyDictionary()  # by second pass, then chooser


def _pack_hook(internals: Checkpointing) -> Any:
    """Return the function by which the innermost checkpoint takes saved tensors, or None. Each pass has its own."""
    hooks = internals.saved_tensors_hooks()
    return hooks[0] if hooks and getattr(hooks[0], "__module__", None) == checkpoint.__module__ else None


def is_checkpointed() -> bool:
    """Whether a checkpoint takes the tensors that are saved for the backward pass. If that cannot be known, True."""
    internals = checkpointing()
    return internals is None or _pack_hook(internals) is not None


def same_in_both_passes(chooser: object, choice: T, otherwise: T) -> T:
    """Return `choice`, or in a checkpoint's second pass what this chooser chose in the first.

    If the two passes cannot be paired, both get `otherwise`.
    """
    if (internals := checkpointing()) is None:
        return otherwise if torch.is_grad_enabled() else choice
    if (pack := _pack_hook(internals)) is None:
        return choice
    # The first pass's hook holds the checkpoint's record of the region, and the second's a weak reference to it.
    for cell in inspect.unwrap(pack).__closure__ or ():
        held = cell.cell_contents
        if isinstance(held, internals.frame_type):
            _RECORDED.setdefault(held, {}).setdefault(id(chooser), []).append(choice)
            return choice
        if isinstance(held, ReferenceType) and isinstance(region := held(), internals.frame_type):
            recorded = _RECORDED.get(region, {}).get(id(chooser), [])
            return next(_REPLAYS.setdefault(pack, {}).setdefault(id(chooser), iter(recorded)), otherwise)
    return otherwise


def _snapshot(module: nn.Module) -> nn.Module:
    """Copy a tree of modules as it is now. The copy shares the tensors, and holds parametrized ones as plain values."""
    copy: nn.Module = object.__new__(parametrize.type_before_parametrizations(module))
    for name, value in vars(module).items():
        if isinstance(value, dict):  # such as the tables of parameters, buffers, children and hooks
            value = value.copy()
            value.update({key: _snapshot(entry) for key, entry in value.items() if isinstance(entry, nn.Module)})
        vars(copy)[name] = value
    if parametrize.is_parametrized(module):
        vars(copy).update({name: getattr(module, name) for name in copy.get_submodule("parametrizations")})  # type: ignore[attr-defined]
        del copy.parametrizations
    return bind(copy, overrides_of(module).values())


def _on_a_snapshot(module: nn.Module, method: Callable[..., Any]) -> Callable[..., Any]:
    """Bind the method so that a checkpoint's later passes see the module as it is now.

    By then `functional_call` or a LoRA on experts may have taken its weights back, and `eval` may have turned dropout
    off. The first pass runs on the module itself, unless a parametrization would make it save other tensors.
    """
    snapshot = _snapshot(module)
    is_parametrized = any(map(parametrize.is_parametrized, module.modules()))
    modules = itertools.chain([snapshot if is_parametrized else module], itertools.repeat(snapshot))
    return lambda *args, **options: method(next(modules), *args, **options)


def _can_run_twice(module: nn.Module) -> bool:
    """Hooks must not run twice, and a `forward` that another library has set would run on the live module."""
    _, *descendants = module.modules()
    return not any(has_hooks(part) or has_foreign_method(part) for part in descendants)


def recomputed(method: Callable[..., Any], module: nn.Module, *args: Any, **options: Any) -> Any:
    """Call `method(module, ...)`, and keep only its arguments for the backward pass.

    Inside another checkpoint nothing is kept anyway, so there it is a plain call.
    """
    if torch.is_grad_enabled():
        if is_compiled():
            return checkpoint(lambda: method(module, *args, **options), use_reentrant=False)
        if is_eager() and not is_checkpointed() and _can_run_twice(module):
            return checkpoint(_on_a_snapshot(module, method), *args, use_reentrant=False, **options)
    return method(module, *args, **options)
