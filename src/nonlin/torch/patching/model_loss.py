"""Decide how the loss of a Transformers model can be patched, and attach the overrides for that."""

import inspect
from typing import Any

from torch import nn

from nonlin.torch.overrides import has_foreign_method
from nonlin.torch.patching import heuristics
from nonlin.torch.patching.dry_run import check_logits_reach_only_the_loss
from nonlin.torch.patching.loss_overrides import (
    LOSS_FUNCTION,
    VOCABULARY_LOSSES,
    HeadOverride,
    LossFunctionOverride,
    ModelOverride,
    NewHeadOverride,
    default_loss_function,
    is_cross_entropy_pytorchs,
)
from nonlin.torch.patching.report import Changes
from nonlin.torch.patching.terms import Unsupported
from nonlin.torch.state import has_hooks


def has_a_loss(module: nn.Module) -> bool:
    """Whether this is a model of Transformers that takes labels."""
    kind = type(module)
    return hasattr(kind, "loss_function") and "labels" in inspect.signature(kind.forward).parameters


def _defer_logits(model: Any, head: nn.Module, changes: Changes, *, fuse_loss: bool, is_inline: bool) -> None:
    heuristics.check_is_unpatched(model, "forward")
    if type(head) is not nn.Linear:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise Unsupported(f"the last layer is a {kind}, and no plain linear layer")
    heuristics.check_is_unpatched(head, "forward")
    if fuse_loss and has_hooks(head):
        raise Unsupported("the last layer has hooks, which need its logits")
    check_logits_reach_only_the_loss(model, head)
    path = next(name for name, module in model.named_modules() if module is head)
    position = list(inspect.signature(type(model).forward).parameters).index("labels") - 1
    new = ModelOverride(path, position, is_inline)
    override = changes.attach(model, new, "cross_entropy")
    changes.undoings.append(new.release_later_heads)
    changes.attach(head, HeadOverride("forward"), None)
    if not has_foreign_method(model, "set_output_embeddings"):
        changes.attach(model, NewHeadOverride("set_output_embeddings"), None)
    if fuse_loss:
        changes.turn_on(head, override, "fuse_loss", "linear_cross_entropy")


def _patch_loss(model: Any, head: nn.Module | None, changes: Changes, *, fuse_loss: bool) -> None:
    if head is None:
        raise Unsupported("its loss is not over a vocabulary, so there is little to gain")
    if not is_cross_entropy_pytorchs() or heuristics.runs_on_liger(model):
        raise Unsupported("its loss runs on Liger-Kernel")
    if has_foreign_method(model, LOSS_FUNCTION):
        raise Unsupported("it was given a loss_function of its own")
    # The loss is in the first `forward` up the classes that does not call super().forward.
    forwards = [vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind)]
    names = next(names for names in map(heuristics.names_in, forwards) if not {"super", "forward"} <= names)
    is_inline = "loss_function" not in names  # as in T5, whose forward calls PyTorch's loss itself
    if not is_inline:
        if default_loss_function(model).__name__ not in VOCABULARY_LOSSES:
            raise Unsupported(f"its loss is {default_loss_function(model).__name__}")
        changes.attach(model, LossFunctionOverride(LOSS_FUNCTION), "cross_entropy")
    elif not fuse_loss and not forwards[0].__module__.startswith("transformers."):
        raise Unsupported("it computes its loss in a forward of its own")
    if is_inline or fuse_loss:
        _defer_logits(model, head, changes, fuse_loss=fuse_loss, is_inline=is_inline)


def patch_loss(model: Any, changes: Changes, *, fuse_loss: bool) -> None:
    head = model.get_output_embeddings()
    if head is None and "loss" not in " ".join(heuristics.names_in(type(model).forward)).lower():
        return  # it only passes the labels on
    try:
        _patch_loss(model, head, changes, fuse_loss=fuse_loss)
    except Unsupported as reason:
        changes.reasons[model] = str(reason)
        if fuse_loss and head is not None:
            changes.reasons[head] = str(reason)
