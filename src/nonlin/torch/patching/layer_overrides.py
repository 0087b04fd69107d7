"""The overrides for activations, norms, gated layers and experts."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nonlin.torch.checkpointing import recomputed, same_in_both_passes
from nonlin.torch.overrides import Override, has_foreign_method
from nonlin.torch.patching.recognition import recognise
from nonlin.torch.patching.replacements import Replacement
from nonlin.torch.patching.terms import Unsupported
from nonlin.torch.patching.tracing import Trace
from nonlin.torch.state import autocast_dtype, has_hooks, is_eager, is_plain

_MAX_VARIANTS = 16  # beyond these, some value changes all the time, and each new one would compile a kernel
_MAX_RANK = 8


class _Variant(NamedTuple):
    """The outcome of one trace, which is valid while its guards hold."""

    guards_hold: Callable[[nn.Module], bool]
    inlined: Sequence[Callable[[nn.Module], nn.Module]]  # each gives a child that the replacement does not call
    replacement: Replacement | None


class TracedOverride(Override):
    """Runs a replacement where a trace shows that it gives what the method would, and otherwise the method.

    Compilers, tracers and transforms get the method: they fuse it themselves, and what they store needs no nonlin.
    """

    recompute = False

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        original = self.original(module)
        if not is_eager():
            if self.recompute:
                return recomputed(original, module, *args, **options)
            return original(module, *args, **options)
        if not args and tuple(options) == original.__code__.co_varnames[1:2]:  # the input was passed by name
            args, options = tuple(options.values()), {}
        if len(args) == 1 and not options and is_plain(x := args[0]) and 0 < x.ndim <= _MAX_RANK:
            replacement = same_in_both_passes(self, self._replacement(module, x), None)
            if replacement is not None:
                return replacement(module, x)
        return original(module, *args, **options)

    def _replacement(self, module: nn.Module, x: Tensor) -> Replacement | None:
        key = x.dtype, x.get_device(), x.ndim, autocast_dtype(x), torch.is_grad_enabled(), self.recompute
        variants = vars(self).setdefault("_variants", {}).setdefault(key, [])
        for variant in variants:
            if variant.guards_hold(module):
                break
        else:
            if len(variants) >= _MAX_VARIANTS:
                return None
            variants.append(variant := self._trace(module, x))
        for find in variant.inlined:  # a hook on such a child would never run
            if has_hooks(child := find(module)) or has_foreign_method(child):
                return None
        return variant.replacement  # type: ignore[no-any-return]

    def _trace(self, module: nn.Module, x: Tensor) -> _Variant:
        trace = Trace(x.dtype, x.device, x.ndim)
        try:
            result = trace.run(module, self.name)
            replacement = recognise(trace, result, self.original(module), recompute=self.recompute)
        except Unsupported:
            replacement = None
        inlined = [operator.attrgetter(path) for path in trace.inlined]
        return _Variant(trace.guards.checker(), inlined, None if trace.uses_a_tensor_subclass() else replacement)


class RecomputeOverride(Override):
    """Runs the method again in the backward pass, in place of keeping what it saved."""

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        return recomputed(self.original(module), module, *args, **options)
