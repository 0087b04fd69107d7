"""Take one route in both passes of torch.utils.checkpoint.

Its second pass must save the tensors that its first did. A layer's route depends on hooks, which may come and go in
between, so the first pass writes its choices down and the second reads them back.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from weakref import ReferenceType, WeakKeyDictionary

import torch
from torch import nn
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.nn.utils import parametrize
from torch.utils import checkpoint

from nonlin.torch.state import has_hooks, is_compiled, is_eager

T = TypeVar("T")
_State = tuple[type, dict[str, Any]]
_CHOICES: WeakKeyDictionary[Any, dict[int, list[Any]]] = WeakKeyDictionary()  # for each region, by module
_REPLAYS: WeakKeyDictionary[Any, dict[int, Iterator[Any]]] = WeakKeyDictionary()  # for each second pass, by module


def _pack_hook() -> Any:
    """The function by which the innermost checkpoint takes saved tensors, or None. Each pass has its own."""
    hooks = _top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", None) == checkpoint.__name__ else None


def is_checkpointed() -> bool:
    return _pack_hook() is not None


def as_first_time(module: nn.Module, choice: T, otherwise: T) -> T:
    """`choice`, or in a second pass what the first chose. It is `otherwise` in both if they cannot be paired."""
    if (pack := _pack_hook()) is None:
        return choice
    # The first pass's hook holds the checkpoint's record of the region, and the second's a weak reference to it.
    for cell in inspect.unwrap(pack).__closure__ or ():
        held = cell.cell_contents
        if isinstance(held, checkpoint._CheckpointFrame):
            _CHOICES.setdefault(held, {}).setdefault(id(module), []).append(choice)
            return choice
        if isinstance(held, ReferenceType) and isinstance(region := held(), checkpoint._CheckpointFrame):
            choices = _CHOICES.get(region, {}).get(id(module), [])
            return next(_REPLAYS.setdefault(pack, {}).setdefault(id(module), iter(choices)), otherwise)
    return otherwise


def _snapshot(part: nn.Module) -> _State:
    """The class and attributes of a module that has no parametrizations, and computes what this one does just now."""
    tables = {name: vars(part)[name].copy() for name in ("_parameters", "_buffers", "_modules")}
    if parametrize.is_parametrized(part):
        tables["_parameters"] |= {name: getattr(part, name) for name in tables["_modules"].pop("parametrizations")}
    return parametrize.type_before_parametrizations(part), vars(part) | tables


def _exchange(states: dict[nn.Module, _State]) -> dict[nn.Module, _State]:
    before = {part: (type(part), vars(part)) for part in states}
    for part, (kind, attributes) in states.items():
        object.__setattr__(part, "__class__", kind)
        object.__setattr__(part, "__dict__", attributes)
    return before


def _as_it_is_now(module: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, for a first pass and for later ones.

    Before those, `functional_call` or a LoRA on experts takes its weights back, and `eval` may switch dropout off.
    """
    later = {part: _snapshot(part) for part in module.modules()}
    first = {part: state for part, state in later.items() if state[0] is not type(part)}
    passes = itertools.chain([first], itertools.repeat(later))

    def run(*args: Any, **options: Any) -> Any:
        before = _exchange(next(passes))
        try:
            return function(*args, **options)
        finally:
            _exchange(before)

    return run


def recomputed(module: nn.Module, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call a function of this module, and keep only the arguments for the backward pass.

    Hooks must not run twice, and inside a checkpoint nothing is kept anyway, so then it is a plain call.
    """
    if torch.is_grad_enabled():
        if is_compiled():
            return checkpoint.checkpoint(function, *args, use_reentrant=False, **options)
        if is_eager() and not is_checkpointed() and not any(map(has_hooks, list(module.modules())[1:])):
            return checkpoint.checkpoint(_as_it_is_now(module, function), *args, use_reentrant=False, **options)
    return function(*args, **options)
