"""How to do with our kernels what a recognised method does. A plan is called as the method would be."""

import operator
from collections.abc import Callable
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
        if self.projections and self.layout != "interleaved" and self._is_simple(module, x):
            weights = feedforward.weights_of([module._modules.get(name) for name in self.projections])
            if weights and (len(weights) == 2 or len(weights[0]) % 2 == 0):
                pair = self._in_order(weights if len(weights) == 2 else weights[0].chunk(2))
                down = getattr(module, self.down) if self.down else None
                y = feedforward.from_weights(self.formula.activation, x, *pair, down, recompute=self.recompute)
                if y is not None:
                    return self._finish(module, x, y)
        return recomputed(module, self._by_modules, module, x) if self.recompute else self._by_modules(module, x)

    def _is_simple(self, module: nn.Module, x: Tensor) -> bool:
        """Whether the product may have the dtype of gate and up, and depends on nothing else."""
        if self.formula.parameters or self.dtype is self.projected:
            return not self.formula.parameters
        return (
            bool(self.down)
            and self.projected is autocast_dtype(x)
            and is_plain_linear(getattr(module, self.down or ""))
        )

    def _in_order(self, pair: Any) -> tuple[Tensor, Tensor]:
        return (pair[1], pair[0]) if self.layout == "gate_last" else (pair[0], pair[1])

    def _by_modules(self, module: nn.Module, x: Tensor) -> Any:
        parts = [getattr(module, name)(x) for name in self.projections] or [x]
        is_foreseen = all(is_plain(part) and part.dtype is self.projected and part.ndim for part in parts)
        if not is_foreseen or (len(parts) == 1 and parts[0].shape[-1] % 2):
            twin = object.__new__(type(module))
            answers = {
                name: _Answered(getattr(module, name), y) for name, y in zip(self.projections, parts, strict=False)
            }
            vars(twin).update(vars(module), **answers)
            return self.original(twin, x)
        activation: Any = self.formula.activation
        down, is_simple = getattr(module, self.down) if self.down else None, self._is_simple(module, x)
        if is_simple and self.layout != "interleaved" and feedforward.keeps_its_input(down):
            pair = self._in_order(parts if len(parts) == 2 else parts[0].chunk(2, -1))
            return self._finish(module, x, feedforward.project(activation, *pair, down))
        options = _parameters(self.formula, module)
        if not is_simple:
            options["dtype"] = self.dtype
        if len(parts) == 2:
            y = activation(*self._in_order(parts), **options)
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
