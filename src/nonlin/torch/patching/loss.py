"""Send the loss of a Transformers model through nl.cross_entropy, or through linear_cross_entropy."""

import inspect
import threading
from typing import Any

from torch import nn
from torch.nn import functional

from nonlin.torch.checkpointing import as_first_time
from nonlin.torch.patching import survey
from nonlin.torch.patching.logits import Logits, Source
from nonlin.torch.patching.rehearsal import rehearse
from nonlin.torch.patching.report import Changes
from nonlin.torch.patching.standins import Method, StandIn, is_foreign
from nonlin.torch.patching.terms import Refusal
from nonlin.torch.state import has_hooks, is_compiled, is_eager, is_plain

_LOSS_FUNCTION = "_loss_function"  # where Transformers keeps one that was set on a model
_OVER_A_VOCABULARY = ("ForCausalLMLoss", "ForMaskedLMLoss")


class _Call(threading.local):
    """The last layer of the model that this thread is running with labels, and whether that may skip its product."""

    def __init__(self) -> None:
        self.head: Any = None
        self.is_fused = False


_CALL = _Call()


def _is_loss_pytorchs() -> bool:
    """Liger-Kernel can put its own there."""
    return functional.cross_entropy.__module__ == functional.__name__


def _deferred(logits: Any) -> Any:
    is_ours = (is_eager() or is_compiled()) and is_plain(logits) and logits.ndim and _is_loss_pytorchs()
    return Logits(Source(logits)) if is_ours else logits


class LossFunction(StandIn):
    """Runs Transformers' own function, which shifts labels and counts items, on logits that it cannot copy."""

    def original(self, module: Any) -> Any:
        return _transformers_loss

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        if _loss_function(module).__name__ in _OVER_A_VOCABULARY:
            args = *map(_deferred, args[:1]), *args[1:]
            options = {name: _deferred(value) if name == "logits" else value for name, value in options.items()}
        return _transformers_loss(module, *args, **options)


def _loss_function(model: Any) -> Any:
    from transformers.loss.loss_utils import LOSS_MAPPING

    return LOSS_MAPPING.get(getattr(model, "loss_type", None), LOSS_MAPPING["ForCausalLM"])


def _transformers_loss(model: Any, /, *args: Any, **options: Any) -> Any:
    return _loss_function(model)(*args, **options)


class LossModule(StandIn):
    """For torch.nn.CrossEntropyLoss."""

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        return self.run_original(module, *map(_deferred, args[:1]), *args[1:], **options)


class Head(StandIn):
    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        if _CALL.head is not module:
            return self.run_original(module, *args, **options)
        if _CALL.is_fused and len(args) == 1 and is_plain(args[0]) and is_plain(module.weight):
            return Logits(Source(args[0], module.weight, module.bias))
        return _deferred(self.run_original(module, *args, **options))


def _settled(output: Any) -> Any:
    """With tensors in the place of deferred logits, or None where only the loss has needed them."""
    if isinstance(output, Logits):
        source = output.source
        is_dropped = source.weight is not None and source.is_scored and not source.is_computed
        return None if is_dropped else output.value("return")
    if isinstance(output, dict) and any(isinstance(value, Logits) for value in output.values()):
        return type(output)(**{key: _settled(value) for key, value in output.items()})
    return type(output)(map(_settled, output)) if type(output) in (tuple, list) else output


class Model(StandIn):
    """In a call with labels, the last layer gives deferred logits."""

    fuse_loss = False

    def __init__(self, path: str, position: int, is_needed_unfused: bool) -> None:
        super().__init__("forward")
        self.path, self.position, self.is_needed_unfused = path.split("."), position, is_needed_unfused

    def _head(self, model: nn.Module) -> nn.Module | None:
        """Unless it was wrapped or exchanged since, or something else could get to see its result."""
        part: Any = model
        for name in self.path:
            part = part._modules.get(name)
            if part is None or has_hooks(part):
                return None
        is_ours = type(part) is nn.Linear and type(part.__dict__.get("forward")) is Method
        return part if is_ours and not is_foreign(model, _LOSS_FUNCTION) and _is_loss_pytorchs() else None

    def run(self, module: Any, /, *args: Any, **options: Any) -> Any:
        labels = args[self.position] if len(args) > self.position else options.get("labels")
        is_fused, head = self.fuse_loss and module.training, None
        if labels is not None and (is_fused or self.is_needed_unfused):
            if is_eager():
                head = as_first_time(module, self._head(module), None)
            elif is_fused and is_compiled():
                head = self._head(module)
        if head is None:
            return self.run_original(module, *args, **options)
        before = _CALL.head, _CALL.is_fused
        _CALL.head, _CALL.is_fused = head, is_fused
        try:
            return _settled(self.run_original(module, *args, **options))
        finally:
            _CALL.head, _CALL.is_fused = before


def has_a_loss(module: nn.Module) -> bool:
    """Whether this is a model of Transformers that takes labels."""
    kind = type(module)
    return hasattr(kind, "loss_function") and "labels" in inspect.signature(kind.forward).parameters


def _defer_logits(model: Any, head: nn.Module, changes: Changes, *, fuse_loss: bool, is_inline: bool) -> None:
    survey.check_is_free(model, "forward")
    if type(head) is not nn.Linear:
        raise Refusal(f"the last layer is a {type(head).__module__}.{type(head).__name__}, and no plain linear layer")
    survey.check_is_free(head, "forward")
    path = next(name for name, module in model.named_modules() if module is head)
    if fuse_loss and has_hooks(head):
        raise Refusal("the last layer has hooks, which need its logits")
    rehearse(model, head)
    position = list(inspect.signature(type(model).forward).parameters).index("labels") - 1
    stand_in = changes.attach(model, Model(path, position, is_inline), "cross_entropy")
    changes.attach(head, Head("forward"), None)
    if fuse_loss:
        changes.turn_on(head, stand_in, "fuse_loss", "linear_cross_entropy")


def _patch_loss(model: Any, head: nn.Module | None, changes: Changes, *, fuse_loss: bool) -> None:
    if head is None:
        raise Refusal("its loss is not over a vocabulary, so there is little to gain")
    if not _is_loss_pytorchs() or survey.is_ligers(model):
        raise Refusal("its loss runs on Liger-Kernel")
    if is_foreign(model, _LOSS_FUNCTION):
        raise Refusal("it was given a loss_function of its own")
    forwards = [vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind)]
    names = next(names for names in map(survey.names_in, forwards) if not {"super", "forward"} <= names)
    is_inline = "loss_function" not in names  # as in T5, whose forward calls PyTorch's loss itself
    if not is_inline:
        if _loss_function(model).__name__ not in _OVER_A_VOCABULARY:
            raise Refusal(f"its loss is {_loss_function(model).__name__}")
        changes.attach(model, LossFunction(_LOSS_FUNCTION), "cross_entropy")
    elif not fuse_loss and not forwards[0].__module__.startswith("transformers."):
        raise Refusal("it computes its loss in a forward of its own")
    if is_inline or fuse_loss:
        _defer_logits(model, head, changes, fuse_loss=fuse_loss, is_inline=is_inline)


def patch_loss(model: Any, changes: Changes, *, fuse_loss: bool) -> None:
    head = model.get_output_embeddings()
    if head is None and "loss" not in " ".join(survey.names_in(type(model).forward)).lower():
        return  # it only passes the labels on
    try:
        _patch_loss(model, head, changes, fuse_loss=fuse_loss)
    except Refusal as refusal:
        changes.reasons |= dict.fromkeys([model, head] if fuse_loss and head is not None else [model], str(refusal))
