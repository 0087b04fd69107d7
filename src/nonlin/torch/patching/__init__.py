"""Speed up a model in place.

A patched module stays the same object, of the same class. It only gets a stand-in for one method (standins.py). That
traces the method (tracing.py), tells what it is (recognition.py), and runs a plan instead (plans.py).

A loss is not traced. The model's own code runs on logits that wait to see what is done with them (loss.py, logits.py).
"""

from collections.abc import Iterator

import torch
from torch import nn

from nonlin.torch.feedforward import GatedMLP
from nonlin.torch.patching import loss, survey
from nonlin.torch.patching.methods import Recognised, Recomputed
from nonlin.torch.patching.plans import Gate, Plan
from nonlin.torch.patching.recognition import recognise
from nonlin.torch.patching.report import Changes, PatchReport
from nonlin.torch.patching.standins import Guard, attach
from nonlin.torch.patching.terms import Refusal
from nonlin.torch.patching.tracing import Trace
from nonlin.torch.state import FLOATS

__all__ = ["PatchReport", "patch"]

_EXPERTS_GATE = "_apply_gate"  # Transformers' experts do their gating in this method
_RESETS = ("set_use_kernels", "reset_kernels")  # and these of its models give each layer its own forward back


def _recognise(module: nn.Module, name: str) -> tuple[Plan, list[str]] | None:
    """What this method is, and the children that are part of it. It raises the reason if that is worth reporting."""
    dtype = next((weight.dtype for weight in module.parameters() if weight.dtype in FLOATS), torch.float32)
    method, trace = getattr(type(module), name), Trace(dtype, torch.device("cpu"), 4)
    try:
        survey.check_is_free(module, name)
        if not survey.takes_one_tensor(method):
            raise Refusal(f"its {name} does not take just one tensor")
        result = trace.run(module, name)
    except Refusal:
        if survey.looks_like_ours(module):
            raise
    else:
        if plan := recognise(trace, result, method, recompute=False):
            return plan, trace.inlined
        if survey.looks_like_ours(module):
            raise Refusal("it is not an activation, an RMS norm or a gated layer that can be fused")
    if functions := survey.functions_called(module):
        raise Refusal(f"it calls {' and '.join(functions)} in the midst of other work")
    return None


class _Patcher:
    def __init__(self, *, fuse_loss: bool, recompute: bool) -> None:
        self.fuse_loss, self.recompute, self.changes = fuse_loss, recompute, Changes()
        self.absorbed: set[tuple[nn.Module, str]] = set()  # the children that a plan stands for, by parent and name

    def visit(self, module: nn.Module, path: str, above: tuple[nn.Module, ...]) -> Iterator[tuple[str, nn.Module]]:
        """Patch from the top down, and give each module that is still called, under each of its names."""
        yield path, module
        if isinstance(module, torch.jit.ScriptModule):
            self.changes.reasons[module] = "it is TorchScript"
            return
        for name in _RESETS:
            if hasattr(type(module), name) and name not in vars(module):
                self.changes.attach(module, Guard(name), None)
        if module not in self.changes.runs:
            try:
                self._patch(module, path.rpartition(".")[2], above)
            except Refusal as refusal:
                self.changes.reasons.setdefault(module, str(refusal))
        for name, child in module._modules.items():
            if child is not None and (module, name) not in self.absorbed and child not in above:
                yield from self.visit(child, f"{path}.{name}" if path else name, (*above, module))

    def _patch(self, module: nn.Module, attribute: str, above: tuple[nn.Module, ...]) -> None:
        if isinstance(module, GatedMLP) and self.recompute:
            self.changes.turn_on(module, module, "recompute", "recomputed")
        if loss.has_a_loss(module):
            loss.patch_loss(module, self.changes, fuse_loss=self.fuse_loss)
        elif type(module).forward is nn.CrossEntropyLoss.forward:
            survey.check_is_free(module, "forward")
            self.changes.attach(module, loss.LossModule("forward"), "cross_entropy")
        elif getattr(module, "has_gate", False) and hasattr(type(module), _EXPERTS_GATE):
            self._patch_experts(module)
        elif found := _recognise(module, "forward"):
            if above and survey.is_never_called(attribute, above):
                raise Refusal(f"{type(above[-1]).__name__} never calls it")
            self._take_over(module, "forward", *found)

    def _patch_experts(self, module: nn.Module) -> None:
        if found := _recognise(module, _EXPERTS_GATE):
            implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
            if implementation in ("eager", None) and _EXPERTS_GATE not in survey.names_in(type(module).forward):
                self.changes.reasons[module] = "eager experts gate inside their loop: choose grouped_mm"
            else:
                self._take_over(module, _EXPERTS_GATE, *found)
            if self.recompute:
                self.changes.attach(module, Recomputed("forward"), "recomputed")

    def _take_over(self, module: nn.Module, name: str, plan: Plan, inlined: list[str]) -> None:
        for parent, _, child in (path.rpartition(".") for path in inlined):
            self.absorbed.add((module.get_submodule(parent), child))
        stand_in = self.changes.attach(module, Recognised(name), str(plan))
        if self.recompute and isinstance(plan, Gate) and plan.projections:
            self.changes.turn_on(module, stand_in, "recompute", "recomputed")


def patch(model: nn.Module, *, fuse_loss: bool = False, recompute: bool = False) -> PatchReport:
    """Run a model's activations, gated layers, experts, RMS norms and loss on nonlin's kernels, in place.

    It changes only what it can show to be the same function. The report gives the reason for each module it skips.
    With `fuse_loss`, a Transformers model's last layer joins its loss, so a training call with labels gives no logits.
    With `recompute`, gated layers keep no tensor of the hidden size, and repeat two products in the backward pass.

    >>> import torch, nonlin.torch
    >>> nonlin.torch.patch(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())).replaced
    ['1']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not {type(model).__name__}")
    patcher = _Patcher(fuse_loss=fuse_loss, recompute=recompute)
    report = patcher.changes.report(list(patcher.visit(model, "", ())))
    if fuse_loss and not any(map(loss.has_a_loss, model.modules())):
        report.skipped["fuse_loss"] = "no model of Transformers here takes labels: call linear_cross_entropy instead"
    return report


def restore_module(original: type[nn.Module], family: str | None) -> nn.Module:
    """An empty patched module. The pickles of version 0.1 name this function."""
    return attach(object.__new__(original), Recognised("forward"))
