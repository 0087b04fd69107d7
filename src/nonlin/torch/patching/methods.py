"""The stand-ins for activations, norms, gated layers and experts."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nonlin.torch.checkpointing import as_first_time, recomputed
from nonlin.torch.patching.plans import Plan
from nonlin.torch.patching.recognition import recognise
from nonlin.torch.patching.standins import StandIn, is_foreign
from nonlin.torch.patching.terms import Refusal
from nonlin.torch.patching.tracing import Trace
from nonlin.torch.state import autocast_dtype, has_hooks, is_eager, is_plain

_MOST_VARIANTS = 16  # beyond these, some attribute changes all the time, and each new value would compile a kernel
_HIGHEST_RANK = 8


class _Variant(NamedTuple):
    """The plan for a module, while the attributes that `read` gives have these values."""

    read: Callable[[nn.Module], tuple[Any, ...]]
    values: tuple[Any, ...]
    types: tuple[type, ...]
    inlined: Sequence[Callable[[nn.Module], nn.Module]]
    plan: Plan | None

    def fits(self, module: nn.Module) -> bool:
        try:
            values = self.read(module)
        except AttributeError:
            return False
        return tuple(map(type, values)) == self.types and values == self.values


class Recognised(StandIn):
    """Runs a plan where one is known to give what the method would, and otherwise the method.

    Compilers, tracers and transforms get the method: they fuse it themselves, and what they store needs no nonlin.
    """

    recompute = False

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        original = self.original(module)
        if not is_eager():
            if self.recompute:
                return recomputed(module, lambda: original(module, *args, **options))
            return original(module, *args, **options)
        if not args and tuple(options) == original.__code__.co_varnames[1:2]:
            args, options = tuple(options.values()), {}
        if len(args) == 1 and not options and is_plain(x := args[0]) and 0 < x.ndim <= _HIGHEST_RANK:
            plan = as_first_time(module, self._plan(module, x), None)
            if plan is not None:
                return plan(module, x)
        return original(module, *args, **options)

    def _plan(self, module: nn.Module, x: Tensor) -> Plan | None:
        key = x.dtype, x.is_cuda, x.ndim, autocast_dtype(x), torch.is_grad_enabled(), self.recompute
        variants = vars(self).setdefault("_variants", {}).setdefault(key, [])
        for variant in variants:
            if variant.fits(module):
                break
        else:
            if len(variants) >= _MOST_VARIANTS:
                return None
            variants.append(variant := self._trace(module, x))
        for find in variant.inlined:  # a plan does not call these children, so nothing may wait for that call
            if has_hooks(child := find(module)) or is_foreign(child):
                return None
        return variant.plan  # type: ignore[no-any-return]

    def _trace(self, module: nn.Module, x: Tensor) -> _Variant:
        trace = Trace(x.dtype, x.device, x.ndim)
        try:
            plan = recognise(trace, trace.run(module, self.name), self.original(module), recompute=self.recompute)
        except Refusal:
            plan = None
        plan = None if trace.uses_a_subclass() else plan
        values, inlined = tuple(trace.guards.values()), [operator.attrgetter(path) for path in trace.inlined]
        return _Variant(operator.attrgetter(*trace.guards), values, tuple(map(type, values)), inlined, plan)


class Recomputed(StandIn):
    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        return recomputed(module, self.original(module), module, *args, **options)
