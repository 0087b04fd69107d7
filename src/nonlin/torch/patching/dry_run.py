"""See what a model does between its last layer and its loss, by running its `forward` without the other layers."""

import copy
import inspect
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.torch.patching.deferred_logits import DeferredLogits, HeadOutput
from nonlin.torch.patching.terms import Unsupported


class _SkippedOutput(Tensor):
    """What a skipped layer gives: hidden states, which also pass for a Transformers model's output object."""

    def __getitem__(self, index: Any) -> Any:
        return self if index == 0 else super().__getitem__(index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self if name == "last_hidden_state" else None


class _DryOutput(HeadOutput):
    def compute(self, operation: str) -> Tensor:
        raise Unsupported(f"the model does something else with its logits: {operation.strip('_')}")

    def plus(self, bias: Tensor) -> HeadOutput:
        return self

    def loss(self, rows: Any, labels: Tensor, options: dict[str, Any]) -> Tensor:
        self.reached_loss = True
        return torch.zeros(())


class _ModuleStub:
    """Stands for a module. Its code runs only if it holds the last layer, or is handed the logits."""

    def __init__(self, module: nn.Module, head: nn.Linear, output: _DryOutput) -> None:
        self._stubbed, self._head, self._output = module, head, output

    __class__ = property(lambda self: type(self._stubbed))  # for super()

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._stubbed, name)
        if isinstance(value, nn.Module):
            return _ModuleStub(value, self._head, self._output)
        if type(value) is MethodType and value.__self__ is self._stubbed:
            return MethodType(value.__func__, self)
        return copy.copy(value) if type(value) in (list, dict, set) else value

    def __call__(self, *args: Any, **options: Any) -> Any:
        module = self._stubbed
        if module is self._head:
            return DeferredLogits(self._output)
        if self._head in module.modules() or any(isinstance(x, DeferredLogits) for x in (*args, *options.values())):
            return inspect.unwrap(type(module).forward)(self, *args, **options)
        return torch.zeros(1, 2, self._head.in_features).as_subclass(_SkippedOutput)


def check_logits_reach_only_the_loss(model: nn.Module, head: nn.Linear) -> None:
    """Refuse a model whose logits serve anything but one cross-entropy, after scales and a soft cap."""
    with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad():
        output = _DryOutput(torch.zeros((), dtype=torch.float32).expand(1, 2, head.out_features))
        tokens = torch.zeros(1, 2, dtype=torch.int64)
        arguments = list(inspect.signature(type(model).forward).parameters.values())[1:]
        required = [
            argument.name
            for argument in arguments
            if argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD
        ]
        try:
            _ModuleStub(model, head, output)(**dict.fromkeys([arguments[0].name, *required, "labels"], tokens))
        except Exception as error:
            if not output.reached_loss:
                raise Unsupported(f"the model's way to its loss could not be followed ({error!r})") from None
    if not output.reached_loss:
        raise Unsupported("the model's logits do not go to a cross-entropy")
