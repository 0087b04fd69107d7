"""The overrides that send a loss through nl.cross_entropy: for a Transformers model, its last layer and its loss."""

import threading
import warnings
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn import functional

from nonlin.frontends.capture import run_while_capturing
from nonlin.frontends.pytorch.internals import children_of, is_in_function_forward
from nonlin.torch.checkpointing import same_in_both_passes
from nonlin.torch.logits import Logits
from nonlin.torch.overrides import Override, attach, detach, has_foreign_method, overrides_of
from nonlin.torch.patching.deferred_logits import DeferredLogits, HeadOutput
from nonlin.torch.state import has_hooks, is_compiled, is_eager, is_plain

LOSS_FUNCTION = "_loss_function"  # where Transformers keeps one that was set on a model
VOCABULARY_LOSSES = ("ForCausalLMLoss", "ForMaskedLMLoss")
# Deferred logits must notice when an autograd.Function takes them, or it would lose their gradient.
_CAN_DEFER = is_in_function_forward() is not None
_TOO_NEW = "this version of PyTorch lacks something that it needs"


class _Running(threading.local):
    """What this thread is running with labels."""

    def __init__(self) -> None:
        self.head: Any = None  # the model's last layer
        self.fused_by: ModelOverride | None = None  # the model's override, if that layer may skip its product


_RUNNING = _Running()


def is_cross_entropy_pytorchs() -> bool:
    """Liger-Kernel can put its own function in `torch.nn.functional`."""
    return functional.cross_entropy.__module__ == functional.__name__


def _deferred(logits: Any) -> Any:
    is_usual = (is_eager() or is_compiled()) and is_plain(logits) and logits.ndim and is_cross_entropy_pytorchs()
    return DeferredLogits(HeadOutput(logits)) if is_usual and _CAN_DEFER else logits


def default_loss_function(model: Any) -> Any:
    """Return the loss function that Transformers would choose for the model."""
    from transformers.loss.loss_utils import LOSS_MAPPING

    return LOSS_MAPPING.get(getattr(model, "loss_type", None), LOSS_MAPPING["ForCausalLM"])


def _default_loss(model: Any, /, *args: Any, **options: Any) -> Any:
    return default_loss_function(model)(*args, **options)


class LossFunctionOverride(Override):
    """Runs Transformers' own function, which shifts labels and counts items, on logits that it cannot copy."""

    def original(self, module: Any) -> Any:
        return _default_loss

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        if default_loss_function(module).__name__ in VOCABULARY_LOSSES:
            args = *map(_deferred, args[:1]), *args[1:]
            options = {name: _deferred(value) if name == "logits" else value for name, value in options.items()}
        return _default_loss(module, *args, **options)


class LossModuleOverride(Override):
    """Overrides the `forward` of torch.nn.CrossEntropyLoss."""

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        return self.run_original(module, *map(_deferred, args[:1]), *args[1:], **options)


class HeadOverride(Override):
    """Overrides the `forward` of a last layer. It gives deferred logits while its model runs with labels."""

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        if _RUNNING.head is not module:
            return self.run_original(module, *args, **options)
        if (model := _RUNNING.fused_by) is not None:
            if len(args) == 1 and is_plain(args[0]) and is_plain(module.weight):
                logits = Logits(args[0], module.weight, module.bias)
                return DeferredLogits(HeadOutput(logits, model.warn_of_other_use))
            model.warn("the last layer's weight or input is not a plain tensor")
        return _deferred(self.run_original(module, *args, **options))


def _resolved(output: Any) -> Any:
    """Replace the deferred logits in a model's output: by None if only the loss has needed them, else by a tensor."""
    if isinstance(output, DeferredLogits):
        head = output.output
        is_dropped = isinstance(head.logits, Logits) and head.reached_loss and not head.is_computed
        return None if is_dropped else output.computed("return")
    if isinstance(output, dict) and any(isinstance(value, DeferredLogits) for value in output.values()):
        return type(output)(**{key: _resolved(value) for key, value in output.items()})
    return type(output)(map(_resolved, output)) if type(output) in (tuple, list) else output


@run_while_capturing  # under torch.compile, a plain call of `warn` would break the graph
def _warn_of_full_logits(reason: str) -> bool:
    warnings.warn(f"fuse_loss=True saves nothing here, and the full logits are held: {reason}", stacklevel=2)
    return True


class ModelOverride(Override):
    """Overrides a model's `forward`, so that in a call with labels its last layer gives deferred logits.

    `path` leads to that layer, and `position` is that of the labels among the arguments. Without `fuse_loss`, only a
    model that calls PyTorch's loss itself needs this: `is_needed_unfused`.
    """

    fuse_loss = False
    _warned: tuple[str, ...] = ()

    def __init__(self, path: str, position: int, is_needed_unfused: bool) -> None:
        super().__init__("forward")
        self.path, self.position, self.is_needed_unfused = path.split("."), position, is_needed_unfused

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        labels = args[self.position] if len(args) > self.position else options.get("labels")
        is_fused, head = self.fuse_loss and module.training, None
        if labels is None:
            if is_fused and (is_eager() or is_compiled()):
                self.warn("the model is called without labels, as by Trainer's label smoothing or a loss of your own")
        elif (is_fused or self.is_needed_unfused) and is_eager():
            self.follow_head(module)
            usable = self._usable_head(module, is_fused=is_fused)
            head = same_in_both_passes(self, usable, None)
            if is_fused and usable is not None and head is None:
                self.warn(_TOO_NEW)
        elif is_fused and is_compiled():
            head = self._usable_head(module, is_fused=True)
        if head is None:
            return self.run_original(module, *args, **options)
        before = _RUNNING.head, _RUNNING.fused_by
        _RUNNING.head, _RUNNING.fused_by = head, self if is_fused else None
        try:
            return _resolved(self.run_original(module, *args, **options))
        finally:
            _RUNNING.head, _RUNNING.fused_by = before

    def warn(self, reason: str) -> None:
        """Say, once for each reason, that a training step holds the full logits."""
        if torch.is_grad_enabled() and reason not in self._warned:
            if not torch.compiler.is_compiling():  # which runs this only as it compiles, and would compile again
                self._warned += (reason,)
            _warn_of_full_logits(reason)

    def warn_of_other_use(self, operation: str) -> None:
        self.warn(f"the model does something else with its logits: {operation.strip('_')}")

    def follow_head(self, model: nn.Module) -> None:
        """Patch a last layer that has taken the place of the patched one."""
        head = self._modules_on_path(model)[-1]
        if type(head) is nn.Linear and "forward" not in vars(head):
            attach(head, override := HeadOverride("forward"))
            vars(self).setdefault("_later_heads", WeakKeyDictionary())[head] = override

    def release_later_heads(self) -> None:
        """Undo `follow_head`."""
        for head, override in list(vars(self).pop("_later_heads", {}).items()):
            detach(head, override)

    def _modules_on_path(self, model: nn.Module) -> list[Any]:
        """List the modules from a child of the model down to its last layer. The list ends early with None."""
        parts: list[Any] = [model]
        for name in self.path:
            if parts[-1] is not None:
                parts.append(children_of(parts[-1]).get(name))
        return parts[1:]

    def _usable_head(self, model: nn.Module, *, is_fused: bool) -> nn.Module | None:
        """Return the last layer, unless it is no longer ours, or other code could get to see its result."""
        parts = self._modules_on_path(model)
        head: nn.Module = parts[-1]
        if type(head) is not nn.Linear:
            obstacle = "the last layer is no longer a plain linear layer"
        elif any(map(has_hooks, parts)):
            obstacle = "the last layer has hooks, which need its logits"
        elif "forward" not in head.__dict__:
            obstacle = "the last layer was replaced: call patch again before compiling"
        elif has_foreign_method(head):
            obstacle = "the last layer's forward was replaced on the instance"
        elif has_foreign_method(model, LOSS_FUNCTION) or not is_cross_entropy_pytorchs():
            obstacle = "the model was given another loss function"
        elif not _CAN_DEFER:
            obstacle = _TOO_NEW
        else:
            return head
        if is_fused:
            self.warn(obstacle)
        return None


class NewHeadOverride(Override):
    """Overrides the method by which Transformers installs a last layer, as it does to resize the vocabulary.

    The model's next call would find that layer too, but not under torch.compile.
    """

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        result = self.run_original(module, *args, **options)
        if isinstance(model := overrides_of(module).get("forward"), ModelOverride):
            model.follow_head(module)
        return result
