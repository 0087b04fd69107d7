"""Speed up a model in place.

A patched module stays the same object, and only gets a subclass of its class with another `forward`. So its
parameters, buffers, hooks and every reference to it are untouched.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import nn
from torch.jit._script import ScriptModule

from nonlin.torch import huggingface, layers
from nonlin.torch.modules import COUNTERPARTS

_HELPERS = ("activation", "gated", "_is_exact")  # what a counterpart's `forward` uses, beside the module's own state


@dataclass
class PatchReport:
    """What `patch` did, by the names that `named_modules` gives."""

    replaced: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each
    _originals: list[tuple[nn.Module, type, type]] = field(default_factory=list, repr=False)

    def undo(self) -> None:
        """Give each module its class back. Weights stay as they are now."""
        for module, original, patched in self._originals:
            if type(module) is patched:
                module.__class__ = original
        self._originals.clear()

    def __str__(self) -> str:
        reasons = [f"  {name or '(the model)'}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join([f"{len(self.replaced)} modules replaced, {len(self.skipped)} skipped", *reasons])


def _known_base(kind: type) -> type | None:
    """The nearest ancestor that is an activation module of PyTorch or Transformers."""
    for base in kind.__mro__:
        if base in COUNTERPARTS or (base.__module__ == huggingface.MODULE and base.__name__ in huggingface.FUNCTIONS):
            return base
    return None


@cache
def patched_class(original: Any, family: str | None) -> type:
    """It keeps the name of the original, by which sharding and offloading policies find layers."""
    base = _known_base(original)
    attributes: dict[str, Any]
    if family is not None:
        attributes = {"forward": layers.fused_forward(layers.FAMILIES[family], original.forward)}
    elif original in COUNTERPARTS:
        return COUNTERPARTS[original]
    elif base in COUNTERPARTS:
        counterpart = COUNTERPARTS[base]
        attributes = {name: getattr(counterpart, name) for name in ("forward", *_HELPERS) if hasattr(counterpart, name)}
        attributes |= {} if hasattr(original, "inplace") else {"inplace": False}
    else:
        attributes = huggingface.attributes(base.__name__)  # type: ignore[union-attr]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return restore_module, (original, family), self.__getstate__()

    attributes = {**attributes, "__reduce_ex__": reduce, "__module__": __name__}
    kind: type = type(original)(original.__name__, (original,), attributes)
    return kind


def restore_module(original: type, family: str | None) -> Any:
    """An empty patched module, for pickle and deepcopy to fill."""
    return object.__new__(patched_class(original, family))


def _is_ours(module: nn.Module) -> bool:
    return getattr(type(module).forward, "__module__", "").startswith("nonlin.torch.")


def _objection_to_activation(module: nn.Module, base: Any) -> str | None:
    kind = type(module)
    if kind.forward is not base.forward or kind.__call__ is not base.__call__:
        return f"{kind.__name__} is a subclass of {base.__name__} with its own forward"
    if taken := [name for name in _HELPERS if hasattr(module, name)]:
        return f"it has an attribute `{taken[0]}` of its own"
    return huggingface.objection(module, base) if base.__module__ == huggingface.MODULE else None


def _objection_to_layer(module: nn.Module, family: layers.Family) -> str | None:
    if not layers.matches(type(module).forward, family):
        return f"{type(module).__name__} has its own forward, which is not known to be the plain gated layer"
    act = getattr(module, family.activation, None)
    if not isinstance(act, nn.Module) or not _is_ours(act) or not hasattr(type(act), "gated"):
        return f"its activation, {getattr(act, '__name__', type(act).__name__)}, has no fused form"
    return None


def _swap(module: nn.Module, report: PatchReport) -> str | bool:
    """True if it was patched, False if it is of no interest, or the reason for leaving it."""
    original: type = type(module)
    base, family = _known_base(original), layers.family_of(module)
    if isinstance(module, nn.RReLU):
        return "its slopes are random"
    if base is None and family is None:
        return False
    if isinstance(module, ScriptModule):
        return "it is TorchScript"
    if _is_ours(module):
        return "it runs on nonlin already"
    if "forward" in vars(module):
        return "its forward was replaced on the instance"
    if nn.utils.parametrize.is_parametrized(module):
        return "it is parametrized"
    if family is None:
        objection = _objection_to_activation(module, base)
    else:
        objection = _objection_to_layer(module, layers.FAMILIES[family])
    if objection is None:
        module.__class__ = patched_class(original, family)
        report._originals.append((module, original, type(module)))
    return objection or True


def patch(model: nn.Module) -> PatchReport:
    """Swap the activation modules of torch.nn and Transformers, and fuse gated feed-forward layers, in place.

    It changes only what it can show to be the same function. The report gives the reason for each module it skips.

    >>> import torch, nonlin.torch
    >>> nonlin.torch.patch(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())).replaced
    ['1']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not {type(model).__name__}")
    report, named = PatchReport(), list(model.named_modules(remove_duplicate=False))
    # Layers come last, since each is fused only if its activation has been swapped.
    modules = sorted(model.modules(), key=lambda module: layers.family_of(module) is not None)
    outcomes = {id(module): _swap(module, report) for module in modules}
    for name, module in named:
        if isinstance(outcome := outcomes[id(module)], str):
            report.skipped[name] = outcome
        elif outcome:
            report.replaced.append(name)
    return report
