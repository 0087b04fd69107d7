"""What runs in place of a recognised method. Each replacement is called as the method would be."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nonlin.catalogue import norms
from nonlin.frontends.base import PackedLayout
from nonlin.torch.feedforward import GatedLayer
from nonlin.torch.patching.formulas import Formula
from nonlin.torch.patching.terms import Term, evaluate
from nonlin.torch.state import autocast_dtype, is_plain, is_plain_linear


class Replacement(Protocol):
    """Its `str` is what the report shows."""

    def __call__(self, module: nn.Module, x: Tensor) -> Any: ...


def _parameters(formula: Formula, module: nn.Module) -> dict[str, Any]:
    known: dict[Term, Any] = {}
    return {name: evaluate(term, module, known) for name, term in formula.parameters.items()}


@dataclass(frozen=True)
class FusedActivation:
    formula: Formula
    dtype: torch.dtype  # of the result
    is_in_place: bool

    def __call__(self, module: nn.Module, x: Tensor) -> Any:
        options = _parameters(self.formula, module) if self.formula.parameters else {}
        if self.is_in_place:
            options["out"] = x
        elif self.dtype is not x.dtype:
            options["dtype"] = self.dtype
        return self.formula.activation(x, **options)

    def __str__(self) -> str:
        return self.formula.activation.__name__


@dataclass(frozen=True)
class FusedRMSNorm:
    original: Callable[..., Any]
    dtype: torch.dtype  # of the result
    axes: tuple[int, ...]
    eps: float
    factors: tuple[Term | float, ...]  # of the weight

    def __call__(self, module: nn.Module, x: Tensor) -> Any:
        options: dict[str, Any] = {} if self.dtype is x.dtype else {"dtype": self.dtype}
        if self.axes != (-1,):
            options["axis"] = self.axes
        if not self.factors:
            return norms.rms_norm(x, eps=self.eps, **options)
        known: dict[Term, Any] = {}
        weight = reduce(operator.mul, [evaluate(factor, module, known) for factor in self.factors])
        if isinstance(weight, Tensor) and weight.shape != x.shape[x.ndim - weight.ndim :] and weight.numel() != 1:
            return self.original(module, x)
        return norms.rms_norm(x, weight, eps=self.eps, **options)

    def __str__(self) -> str:
        return "rms_norm"


class _CachedChild:
    """A child that has run already. Calling it gives the same result again."""

    def __init__(self, child: nn.Module, result: Any) -> None:
        self._child, self._result = child, result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)

    def __call__(self, _: Tensor) -> Any:
        return self._result


def _with_cached_children(module: nn.Module, results: dict[str, Any]) -> nn.Module:
    """Copy a module, so that its original method can go on without calling these children a second time."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **{name: _CachedChild(getattr(module, name), y) for name, y in results.items()})
    return copy


@dataclass(frozen=True)
class Epilogue:
    """The steps of a method that follow its gated layer, such as dropout or a residual add."""

    input: Term  # the method's
    start: Term  # the gated layer's result
    steps: tuple[Term, ...]
    result: Term


class FusedGatedLayer(GatedLayer):
    """A traced gated layer. It may have tensors for parameters, a dtype of its own for the product, and an epilogue."""

    def __init__(
        self,
        original: Callable[..., Any],
        formula: Formula,
        *,
        projections: tuple[str, ...],
        layout: PackedLayout,
        down: str | None,
        gate_dtype: torch.dtype,
        product_dtype: torch.dtype,
        epilogue: Epilogue,
        recompute: bool,
    ) -> None:
        super().__init__(formula.activation, projections, layout, down)
        self.original, self.formula, self.epilogue, self.recompute = original, formula, epilogue, recompute
        self.gate_dtype, self.product_dtype = gate_dtype, product_dtype

    def __call__(self, module: nn.Module, x: Tensor) -> Any:
        return self.run(module, x, recompute=self.recompute)

    def options(self, module: nn.Module, x: Tensor) -> dict[str, Any]:
        # Under autocast a linear layer rounds a wider product at once, so that product may have the gate's dtype.
        has_gate_dtype = self.product_dtype is self.gate_dtype or (
            self.gate_dtype is autocast_dtype(x) and is_plain_linear(self.down_of(module))
        )
        if has_gate_dtype and not self.formula.parameters:
            return {}
        return _parameters(self.formula, module) | {"dtype": self.product_dtype}

    def after_projections(self, module: nn.Module, x: Tensor, parts: Sequence[Tensor]) -> Any:
        are_as_traced = all(is_plain(part) and part.dtype is self.gate_dtype and part.ndim for part in parts)
        if not are_as_traced or (len(parts) == 1 and parts[0].shape[-1] % 2):
            return self.original(_with_cached_children(module, dict(zip(self.projections, parts, strict=False))), x)
        return super().after_projections(module, x, parts)

    def finish(self, module: nn.Module, x: Tensor, y: Any) -> Any:
        epilogue = self.epilogue
        if not epilogue.steps:
            return y
        known = {epilogue.input: x, epilogue.start: y}
        for term in epilogue.steps:
            evaluate(term, module, known)
        return known[epilogue.result]

    def __str__(self) -> str:
        return self.formula.activation.__name__ + (", recomputed" if self.recompute else "")
