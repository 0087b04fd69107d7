"""Speed up a model in place.

A patched module stays the same object, of the same class, and only has one method overridden (layer_overrides.py).
The override traces the method (tracing.py), tells what it is (recognition.py), and replaces it (replacements.py).

A loss is not traced. The model's own code runs on logits whose computation is deferred (model_loss.py).
"""

from collections.abc import Iterator

import torch
from torch import nn

from nonlin.frontends.pytorch.internals import children_of
from nonlin.frontends.pytorch.operands import FLOATS
from nonlin.torch.feedforward import GatedMLP
from nonlin.torch.overrides import ResetOverride
from nonlin.torch.patching import heuristics, model_loss
from nonlin.torch.patching.layer_overrides import RecomputeOverride, TracedOverride
from nonlin.torch.patching.loss_overrides import LossModuleOverride
from nonlin.torch.patching.recognition import recognise
from nonlin.torch.patching.replacements import FusedGatedLayer, Replacement
from nonlin.torch.patching.report import Changes, PatchReport
from nonlin.torch.patching.stored import restore_module
from nonlin.torch.patching.terms import Unsupported
from nonlin.torch.patching.tracing import Trace

__all__ = ["PatchReport", "patch", "restore_module"]

_EXPERTS_GATE = "_apply_gate"  # Transformers' experts do their gating in this method
_RESET_METHODS = ("set_use_kernels", "reset_kernels")  # and these give each layer of its models its own forward back


def _recognise(module: nn.Module, name: str) -> tuple[Replacement, list[str]] | None:
    """Return the method's replacement and the paths of the children that it inlines, or None.

    It raises `Unsupported` if a user would want to know why there is none.
    """
    dtype = next((weight.dtype for weight in module.parameters() if weight.dtype in FLOATS), torch.float32)
    method, trace = getattr(type(module), name), Trace(dtype, torch.device("cpu"), 4)
    try:
        heuristics.check_is_unpatched(module, name)
        if not heuristics.takes_one_tensor(method):
            raise Unsupported(f"its {name} does not take just one tensor")
        result = trace.run(module, name)
    except Unsupported:
        if heuristics.looks_patchable(module):
            raise
    else:
        if replacement := recognise(trace, result, method, recompute=False):
            return replacement, trace.inlined
        if heuristics.looks_patchable(module):
            raise Unsupported("it is not an activation, an RMS norm or a gated layer that can be fused")
    if functions := heuristics.functions_called(module):
        raise Unsupported(f"it calls {' and '.join(functions)} in the midst of other work")
    return None


class _Patcher:
    def __init__(self, *, fuse_loss: bool, recompute: bool) -> None:
        self.fuse_loss, self.recompute, self.changes = fuse_loss, recompute, Changes()
        self.inlined: set[tuple[nn.Module, str]] = set()  # the children that are no longer called, by parent and name

    def visit(self, module: nn.Module, path: str, above: tuple[nn.Module, ...]) -> Iterator[tuple[str, nn.Module]]:
        """Patch from the top down, and yield each module that is still called, under each of its names."""
        yield path, module
        if isinstance(module, getattr(torch.jit, "ScriptModule", ())):
            self.changes.reasons[module] = "it is TorchScript"
            return
        for name in _RESET_METHODS:
            if hasattr(type(module), name) and name not in vars(module):
                self.changes.attach(module, ResetOverride(name), None)
        if module not in self.changes.runs:
            try:
                self._patch(module, path.rpartition(".")[2], above)
            except Unsupported as reason:
                self.changes.reasons.setdefault(module, str(reason))
        for name, child in children_of(module).items():
            if child is not None and (module, name) not in self.inlined and child not in above:
                yield from self.visit(child, f"{path}.{name}" if path else name, (*above, module))

    def _patch(self, module: nn.Module, attribute: str, above: tuple[nn.Module, ...]) -> None:
        if isinstance(module, GatedMLP) and self.recompute:
            self.changes.turn_on(module, module, "recompute", "recomputed")
        if model_loss.has_a_loss(module):
            model_loss.patch_loss(module, self.changes, fuse_loss=self.fuse_loss)
        elif type(module).forward is nn.CrossEntropyLoss.forward:
            heuristics.check_is_unpatched(module, "forward")
            self.changes.attach(module, LossModuleOverride("forward"), "cross_entropy")
        elif getattr(module, "has_gate", False) and hasattr(type(module), _EXPERTS_GATE):
            self._patch_experts(module)
        elif found := _recognise(module, "forward"):
            if above and heuristics.is_never_called(attribute, above):
                raise Unsupported(f"{type(above[-1]).__name__} never calls it")
            self._override(module, "forward", *found)

    def _patch_experts(self, module: nn.Module) -> None:
        if found := _recognise(module, _EXPERTS_GATE):
            implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
            if implementation in ("eager", None) and _EXPERTS_GATE not in heuristics.names_in(type(module).forward):
                self.changes.reasons[module] = "eager experts gate inside their loop: choose grouped_mm"
            else:
                self._override(module, _EXPERTS_GATE, *found)
            if self.recompute:
                self.changes.attach(module, RecomputeOverride("forward"), "recomputed")

    def _override(self, module: nn.Module, name: str, replacement: Replacement, inlined: list[str]) -> None:
        for path in inlined:
            parent, _, child = path.rpartition(".")
            self.inlined.add((module.get_submodule(parent), child))
        override = self.changes.attach(module, TracedOverride(name), str(replacement))
        if self.recompute and isinstance(replacement, FusedGatedLayer) and replacement.projections:
            self.changes.turn_on(module, override, "recompute", "recomputed")


def patch(model: nn.Module, *, fuse_loss: bool = False, recompute: bool = False) -> PatchReport:
    """Run a model's activations, gated layers, experts, RMS norms and loss on nonlin's kernels, in place.

    It changes only what it can show to be the same function. The report gives the reason for each module it skips.
    With `fuse_loss`, a Transformers model's last layer joins its loss, so a training call with labels gives no logits.
    With `recompute`, gated layers keep no intermediate tensor, and repeat two products in the backward pass.

    >>> import torch, nonlin.torch
    >>> nonlin.torch.patch(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())).replaced
    ['1']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not {type(model).__name__}")
    patcher = _Patcher(fuse_loss=fuse_loss, recompute=recompute)
    report = patcher.changes.report(list(patcher.visit(model, "", ())))
    if fuse_loss and not any(map(model_loss.has_a_loss, model.modules())):
        report.skipped["fuse_loss"] = "no model of Transformers here takes labels: call linear_cross_entropy instead"
    return report
