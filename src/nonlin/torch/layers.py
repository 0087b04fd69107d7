"""Counterparts of torch.nn's norms and loss. Each inherits everything but `forward`."""

from typing import Any

import torch
from torch import Tensor, nn

from nonlin.catalogue import losses, norms


def _axes(module: nn.RMSNorm | nn.LayerNorm, x: Tensor) -> int | tuple[int, ...]:
    shape = module.normalized_shape
    if x.shape[-len(shape) :] != shape:
        raise RuntimeError(f"expected an input whose shape ends in {shape}, but it is {tuple(x.shape)}")
    return -1 if len(shape) == 1 else tuple(range(-len(shape), 0))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _dtype(x: Tensor) -> torch.dtype | None:
    """On CUDA, autocast gives PyTorch's norms in float32."""
    return torch.float32 if x.is_cuda and x.dtype != torch.float64 and torch.is_autocast_enabled("cuda") else None


class RMSNorm(nn.RMSNorm):
    """torch.nn.RMSNorm, by nl.rms_norm."""

    def forward(self, x: Tensor) -> Any:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        return norms.rms_norm(x, axis=_axes(self, x), eps=eps, **_given(weight=self.weight, dtype=_dtype(x)))


class LayerNorm(nn.LayerNorm):
    """torch.nn.LayerNorm, by nl.layer_norm."""

    def forward(self, input: Tensor) -> Any:
        options = _given(weight=self.weight, bias=self.bias, dtype=_dtype(input))
        return norms.layer_norm(input, axis=_axes(self, input), eps=self.eps, **options)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """torch.nn.CrossEntropyLoss, by nl.cross_entropy. Half types give a float32 loss, and a mean over nothing is 0."""

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return losses.cross_entropy(
            input,
            target,
            min(input.ndim - 1, 1),
            weight=self.weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
        )
