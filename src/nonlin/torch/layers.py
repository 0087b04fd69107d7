"""Counterparts of torch.nn's norms and losses. Each inherits everything but `forward`."""

from typing import Any

import torch
from torch import Tensor, nn

from nonlin.catalogue import losses, norms
from nonlin.torch.state import is_widened_by_autocast


@torch.fx.wrap
def _axes(shape: tuple[int, ...], x: Tensor) -> int | tuple[int, ...]:
    if x.shape[-len(shape) :] != shape:
        raise RuntimeError(f"expected an input whose shape ends in {shape}, but it is {tuple(x.shape)}")
    return -1 if len(shape) == 1 else tuple(range(-len(shape), 0))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@torch.fx.wrap
def _dtype(x: Tensor) -> torch.dtype | None:
    return torch.float32 if is_widened_by_autocast(x) else None


@torch.fx.wrap
def _eps(given: float | None, x: Tensor) -> float:
    return torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if given is None else given


@torch.fx.wrap
def _class_axis(logits: Tensor) -> int:
    return min(logits.ndim - 1, 1)


@torch.fx.wrap
def _like(logits: Tensor, target: Tensor) -> Tensor:
    """Return the target. As in PyTorch it must not broadcast, since that hides a missing or extra axis."""
    if target.shape != logits.shape:
        raise ValueError(f"the target's shape {tuple(target.shape)} must be the input's, {tuple(logits.shape)}")
    return target


class RMSNorm(nn.RMSNorm):
    """torch.nn.RMSNorm, computed by nl.rms_norm."""

    def forward(self, x: Tensor) -> Any:
        options = _given(weight=self.weight, dtype=_dtype(x))
        return norms.rms_norm(x, axis=_axes(self.normalized_shape, x), eps=_eps(self.eps, x), **options)


class LayerNorm(nn.LayerNorm):
    """torch.nn.LayerNorm, computed by nl.layer_norm."""

    def forward(self, input: Tensor) -> Any:
        options = _given(weight=self.weight, bias=self.bias, dtype=_dtype(input))
        return norms.layer_norm(input, axis=_axes(self.normalized_shape, input), eps=self.eps, **options)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """torch.nn.CrossEntropyLoss, computed by nl.cross_entropy. Half types give a float32 loss.

    A mean over no rows is 0.
    """

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return losses.cross_entropy(
            input,
            target,
            _class_axis(input),
            weight=self.weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
        )


class BCEWithLogitsLoss(nn.BCEWithLogitsLoss):
    """torch.nn.BCEWithLogitsLoss, computed by nl.binary_cross_entropy. Half types give a float32 loss."""

    def forward(self, input: Tensor, target: Tensor) -> Any:
        options = _given(weight=self.weight, pos_weight=self.pos_weight)
        return losses.binary_cross_entropy(input, _like(input, target), reduction=self.reduction, **options)
