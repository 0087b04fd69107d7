"""See what a model does between its last layer and its loss, by running its `forward` without the other layers."""

import copy
import inspect
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.torch.patching.deferred_logits import DeferredLogits, Origin
from nonlin.torch.patching.terms import Unsupported


class _SkippedOutput(Tensor):
    """What a skipped layer gives: hidden states, which also pass for a Transformers model's output object."""

    def __getitem__(self, index: Any) -> Any:
        return self if index == 0 else super().__getitem__(index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self if name == "last_hidden_state" else None


class _DryOrigin(Origin):
    def compute(self, user: str) -> Tensor:
        raise Unsupported(f"the model does something else with its logits: {user.strip('_')}")

    def plus(self, bias: Tensor) -> Origin:
        return self

    def loss(self, rows: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
        self.is_scored = True
        return torch.zeros(())


class _ModuleStub:
    """Stands for a module. Its code runs only if it holds the last layer, or is handed the logits."""

    def __init__(self, module: nn.Module, head: nn.Module, origin: _DryOrigin) -> None:
        self._stubbed, self._head, self._origin = module, head, origin

    __class__ = property(lambda self: type(self._stubbed))  # for super()

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._stubbed, name)
        if isinstance(value, nn.Module):
            return _ModuleStub(value, self._head, self._origin)
        if type(value) is MethodType and value.__self__ is self._stubbed:
            return MethodType(value.__func__, self)
        return copy.copy(value) if type(value) in (list, dict, set) else value

    def __call__(self, *args: Any, **options: Any) -> Any:
        module = self._stubbed
        if module is self._head:
            return DeferredLogits(self._origin)
        if self._head in module.modules() or any(isinstance(x, DeferredLogits) for x in (*args, *options.values())):
            return inspect.unwrap(type(module).forward)(self, *args, **options)
        return self._origin.x.as_subclass(_SkippedOutput)


def check_logits_reach_only_the_loss(model: nn.Module, head: nn.Linear) -> None:
    """Refuse a model whose logits serve anything but one cross-entropy, after scales and a soft cap."""
    with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad():
        origin = _DryOrigin(torch.zeros(1, 2, head.in_features), head.weight)
        tokens = torch.zeros(1, 2, dtype=torch.int64)
        arguments = list(inspect.signature(type(model).forward).parameters.values())[1:]
        required = [
            argument.name
            for argument in arguments
            if argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD
        ]
        try:
            _ModuleStub(model, head, origin)(**dict.fromkeys([arguments[0].name, *required, "labels"], tokens))
        except Exception as error:
            if not origin.is_scored:
                raise Unsupported(f"the model's way to its loss could not be followed ({error!r})") from None
    if not origin.is_scored:
        raise Unsupported("the model's logits do not go to a cross-entropy")
