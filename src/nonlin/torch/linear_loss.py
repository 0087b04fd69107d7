"""The last layer and its loss together."""

from typing import Any

from torch import Tensor

from nonlin.catalogue.losses import cross_entropy
from nonlin.torch.logits import Logits

_DEFAULTS = {"scale": 1, "softcap": None, "weight": None, "label_smoothing": 0, "z_loss": 0}


def without_defaults(**options: Any) -> dict[str, Any]:
    """Drop the loss's options that have their default values, so that its kernels leave those terms out."""
    return {
        name: value
        for name, value in options.items()
        if value is not None and not (isinstance(value, int | float) and value == _DEFAULTS[name])
    }


def linear_cross_entropy(
    x: Tensor,
    linear_weight: Tensor,
    labels: Tensor,
    *,
    linear_bias: Tensor | None = None,
    scale: float | Tensor = 1,
    softcap: float | Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float | Tensor = 0,
    z_loss: float | Tensor = 0,
    reduction: str = "mean",
) -> Tensor:
    """Apply a last linear layer and the cross-entropy loss, holding only a chunk of the logits at a time.

    It is `nl.cross_entropy(Logits(x, linear_weight, linear_bias), labels, ...)`, with the same options.
    In half precision the gradient by `linear_weight` is added up in float32.

    >>> import torch, nonlin.torch
    >>> nonlin.torch.linear_cross_entropy(torch.ones(3, 8), torch.ones(2, 8), torch.tensor([0, 1, -100]))
    tensor(0.6931)
    """
    logits = Logits(x, linear_weight, linear_bias).whole_if_small()
    options = without_defaults(
        scale=scale, softcap=softcap, weight=weight, label_smoothing=label_smoothing, z_loss=z_loss
    )
    return cross_entropy(logits, labels, ignore_index=ignore_index, reduction=reduction, **options)  # type: ignore[no-any-return]
