"""How to do with our kernels what a recognised method does. A plan is called as the method would be."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.catalogue import norms
from nonlin.torch import feedforward
from nonlin.torch.checkpointing import recomputed
from nonlin.torch.patching.formulas import Formula
from nonlin.torch.patching.terms import Term, evaluate
from nonlin.torch.state import autocast_dtype, is_plain, is_plain_linear


def _parameters(formula: Formula, module: nn.Module) -> dict[str, Any]:
    return {name: evaluate(term, module, {}) for name, term in formula.parameters.items()}


@dataclass(frozen=True)
class Plan:
    original: Callable[..., Any]
    dtype: torch.dtype  # of what our kernel gives

    def __call__(self, module: nn.Module, x: Tensor) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Activate(Plan):
    formula: Formula
    is_in_place: bool

    def __call__(self, module: nn.Module, x: Tensor) -> Any:
        options = _parameters(self.formula, module)
        if self.is_in_place:
            options["out"] = x
        elif self.dtype is not x.dtype:
            options["dtype"] = self.dtype
        return self.formula.activation(x, **options)

    def __str__(self) -> str:
        return self.formula.activation.__name__


@dataclass(frozen=True)
class Normalise(Plan):
    axes: tuple[int, ...]
    eps: float
    factors: tuple[Term | float, ...]  # of the weight

    def __call__(self, module: nn.Module, x: Tensor) -> Any:
        options: dict[str, Any] = {} if self.dtype is x.dtype else {"dtype": self.dtype}
        if self.axes != (-1,):
            options["axis"] = self.axes
        if not self.factors:
            return norms.rms_norm(x, eps=self.eps, **options)
        weight = reduce(operator.mul, [evaluate(factor, module, {}) for factor in self.factors])
        if isinstance(weight, Tensor) and weight.shape != x.shape[x.ndim - weight.ndim :] and weight.numel() != 1:
            return self.original(module, x)
        return norms.rms_norm(x, weight, eps=self.eps, **options)

    def __str__(self) -> str:
        return "rms_norm"


class _Answered:
    """A child that has run already. Calling it gives the same result again."""

    def __init__(self, child: nn.Module, result: Any) -> None:
        self._child, self._result = child, result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)

    def __call__(self, _: Tensor) -> Any:
        return self._result


def _answering(module: nn.Module, results: dict[str, Any]) -> nn.Module:
    """A twin of the module, on which its original method can go on from where a plan had to stop."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **{name: _Answered(getattr(module, name), y) for name, y in results.items()})
    return twin


@dataclass(frozen=True)
class Gate(Plan):
    formula: Formula
    projections: tuple[str, ...]  # the children that take the input, in the order of their calls: two, one or none
    projected: torch.dtype  # what the trace took them to give
    layout: str  # of gate and up, in one result or over the two
    down: str | None  # the child that takes the product, if nothing else does
    ends: tuple[Term, Term, Term]  # the input, the result of all the above, and the method's
    rest: tuple[Term, ...]  # the steps between the last two
    recompute: bool

    def __call__(self, module: nn.Module, x: Tensor) -> Any:
        if (y := self._by_weights(module, x)) is not None:
            return self._finish(module, x, y)
        return recomputed(module, self._by_modules, module, x) if self.recompute else self._by_modules(module, x)

    def _down(self, module: nn.Module) -> Any:
        return self.down and getattr(module, self.down)

    def _options(self, module: nn.Module, x: Tensor) -> dict[str, Any]:
        """Under autocast a linear layer rounds a wider product at once, so then that may have the dtype of the gate."""
        is_rounded = self.dtype is self.projected or (
            self.projected is autocast_dtype(x) and is_plain_linear(self._down(module))
        )
        if is_rounded and not self.formula.parameters:
            return {}
        return _parameters(self.formula, module) | {"dtype": self.dtype}

    def _gate_and_up(self, parts: Sequence[Tensor], axis: int) -> tuple[Tensor, Tensor]:
        first, last = parts if len(parts) == 2 else parts[0].chunk(2, axis)
        return (last, first) if self.layout == "gate_last" else (first, last)

    def _by_weights(self, module: nn.Module, x: Tensor) -> Any:
        """Without calling the projections, or None if they must be."""
        weights = feedforward.weights_of([module._modules.get(name) for name in self.projections])
        if not weights or self.layout == "interleaved" or sum(map(len, weights)) % 2 or self._options(module, x):
            return None
        pair, down = self._gate_and_up(weights, 0), self._down(module)
        return feedforward.from_weights(self.formula.activation, x, *pair, down, recompute=self.recompute)

    def _by_modules(self, module: nn.Module, x: Tensor) -> Any:
        parts = [getattr(module, name)(x) for name in self.projections] or [x]
        is_foreseen = all(is_plain(part) and part.dtype is self.projected and part.ndim for part in parts)
        if not is_foreseen or (len(parts) == 1 and parts[0].shape[-1] % 2):
            return self.original(_answering(module, dict(zip(self.projections, parts, strict=False))), x)
        activation: Any = self.formula.activation
        down, options = self._down(module), self._options(module, x)
        if not options and self.layout != "interleaved" and feedforward.keeps_its_input(down):
            return self._finish(module, x, feedforward.project(activation, *self._gate_and_up(parts, -1), down))
        if len(parts) == 2:
            y = activation(*self._gate_and_up(parts, -1), **options)
        else:
            y = activation.packed(parts[0], layout=self.layout, **options)
        return self._finish(module, x, y if down is None else down(y))

    def _finish(self, module: nn.Module, x: Tensor, y: Any) -> Any:
        if not self.rest:
            return y
        known = {self.ends[0]: x, self.ends[1]: y}
        for term in self.rest:
            evaluate(term, module, known)
        return known[self.ends[2]]

    def __str__(self) -> str:
        return self.formula.activation.__name__ + (", recomputed" if self.recompute else "")
