"""See what a model does between its last layer and its loss, by running its `forward` without the other layers."""

import copy
import inspect
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.torch.patching.logits import Logits, Source
from nonlin.torch.patching.terms import Refusal


class _Output(Tensor):
    """What a layer that is left out gives: hidden states, which also pass for a model's outputs."""

    def __getitem__(self, index: Any) -> Any:
        return self if index == 0 else super().__getitem__(index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self if name == "last_hidden_state" else None


class _Trial(Source):
    def compute(self, user: str) -> Tensor:
        raise Refusal(f"the model does something else with its logits: {user.strip('_')}")

    def plus(self, bias: Tensor) -> Source:
        return self

    def loss(self, rows: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
        self.is_scored = True
        return torch.zeros(())


class _Hollow:
    """Stands for a module. Its code runs only if it holds the last layer, or is handed the logits."""

    def __init__(self, module: nn.Module, head: nn.Module, source: _Trial) -> None:
        self._parts = module, head, source

    __class__ = property(lambda self: type(self._parts[0]))  # for super()

    def __getattr__(self, name: str) -> Any:
        module, *rest = self._parts
        value = getattr(module, name)
        if isinstance(value, nn.Module):
            return _Hollow(value, *rest)  # type: ignore[arg-type]
        if type(value) is MethodType and value.__self__ is module:
            return MethodType(value.__func__, self)
        return copy.copy(value) if type(value) in (list, dict, set) else value

    def __call__(self, *args: Any, **options: Any) -> Any:
        module, head, source = self._parts
        if module is head:
            return Logits(source)
        if head in module.modules() or any(isinstance(x, Logits) for x in (*args, *options.values())):
            return inspect.unwrap(type(module).forward)(self, *args, **options)
        return source.x.as_subclass(_Output)


def rehearse(model: nn.Module, head: nn.Linear) -> None:
    """Refuse a model whose logits serve anything but one cross-entropy, after scales and a soft cap."""
    with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad():
        source, tokens = _Trial(torch.zeros(1, 2, head.in_features), head.weight), torch.zeros(1, 2, dtype=torch.int64)
        arguments = list(inspect.signature(type(model).forward).parameters.values())[1:]
        needed = [
            argument.name
            for argument in arguments
            if argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD
        ]
        try:
            _Hollow(model, head, source)(**dict.fromkeys([arguments[0].name, *needed, "labels"], tokens))
        except Exception as error:
            if not source.is_scored:
                raise Refusal(f"the model's way to its loss could not be followed ({error!r})") from None
    if not source.is_scored:
        raise Refusal("the model's logits do not go to a cross-entropy")
