"""The last layer and its loss together, on a chunk of tokens at a time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import Function
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nonlin.catalogue import registry
from nonlin.catalogue.losses import cross_entropy
from nonlin.torch.state import is_compiled, is_eager, is_plain, product_dtype
from nonlin.torch.sweep import chunk_size, is_worthwhile, options_of, sweep


@registry.activation
def scaled(x: Any, factor: Any) -> Any:
    return x * factor


def _by_autograd(x: Tensor, matrix: Tensor, bias: Tensor | None, labels: Tensor, options: dict[str, Any]) -> Tensor:
    """Each token's loss, from ordinary differentiable calls. Any option may be a tensor, with a row for each token."""

    def losses(chunk: slice) -> Any:
        own = {name: value[chunk] if getattr(value, "ndim", 0) == 2 else value for name, value in options.items()}
        return cross_entropy(functional.linear(x[chunk], matrix, bias), labels[chunk], reduction="none", **own)

    size = chunk_size(matrix)
    chunks = [slice(start, start + size) for start in range(0, max(len(x), 1), size)]
    may_checkpoint = len(chunks) > 1 and (is_eager() or is_compiled())
    return torch.cat([checkpoint(losses, c, use_reentrant=False) if may_checkpoint else losses(c) for c in chunks])


class NonlinLinearCrossEntropy(Function):
    """Each token's loss, or their sum.

    A sum's gradients are known but for one factor, so the forward pass takes them while it has the logits. Otherwise
    the backward pass computes the logits again.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Any, labels: Tensor, weight: Any, *facts: Any) -> Tensor:
        numbers, ignore_index, wanted, dtype, is_summed = facts
        is_early = is_summed and dtype != torch.float16  # which would underflow without the factor of a loss scaler
        now = wanted if is_early else [False] * 3
        losses, *gradients = sweep(x, matrix, bias, labels, weight, None, numbers, ignore_index, now, dtype)
        ctx.save_for_backward(x, matrix, bias, labels, weight)
        ctx.facts, ctx.gradients = facts[:4], gradients if is_early else None
        return losses.sum() if is_summed else losses

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        x, matrix, bias, labels, weight = ctx.saved_tensors
        (numbers, ignore_index, wanted, dtype), inputs = ctx.facts, (x, matrix, bias)
        gradients, factor, is_compiling = ctx.gradients, dy, torch.compiler.is_compiling()
        if not is_compiling:
            ctx.gradients = None  # they are handed over, and a second backward pass computes its own
            if torch.is_grad_enabled() or is_legacy_batchedtensor(dy) or not is_eager():
                return *_differentiable(inputs, labels, weight, dy, *ctx.facts), *[None] * 7
        if gradients is None:
            upstream = dy.expand(x.shape[0])
            _, *gradients = sweep(x, matrix, bias, labels, weight, upstream, numbers, ignore_index, wanted, dtype)
            factor = torch.ones_like(dy.sum())
        entries: list[Any] = [None] * 10
        for index, like in enumerate(inputs):
            if wanted[index]:
                gradient = gradients[index][: like.shape[0]]
                is_reused = gradient.dtype == like.dtype and not is_compiling
                entries[index] = scaled(gradient, factor, **{"out": gradient} if is_reused else {"dtype": like.dtype})
        return tuple(entries)


def _differentiable(inputs: Sequence[Any], labels: Tensor, weight: Any, dy: Tensor, *facts: Any) -> list[Tensor | None]:
    """The gradients, for a backward pass that is itself differentiated or batched."""
    (numbers, ignore_index, wanted, dtype), is_recorded = facts, torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that no gradient goes on from x to a matrix that x was computed from.
        own: list[Any] = [t if t is None else t.view_as(t) for t in inputs]
        x, matrix, bias = own[0].to(dtype), own[1].to(dtype), None if own[2] is None else own[2].to(dtype)
        losses = _by_autograd(x, matrix, bias, labels, options_of(numbers, weight, ignore_index))
        by = [t for t, is_wanted in zip(own, wanted, strict=True) if is_wanted]
        gradients = iter(torch.autograd.grad(losses if dy.ndim else losses.sum(), by, dy, create_graph=is_recorded))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]


def _check(
    x: Tensor, matrix: Tensor, bias: Tensor | None, labels: Tensor, weight: Tensor | None, reduction: str
) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    optional = {"linear_bias": bias, "weight": weight}
    for name, value in {"x": x, "linear_weight": matrix, "labels": labels, **optional}.items():
        if not isinstance(value, Tensor) and not (value is None and name in optional):
            raise TypeError(f"linear_cross_entropy, argument {name}: expected a tensor, not {type(value).__name__}")
    if matrix.ndim != 2 or x.shape[-1:] != matrix.shape[1:]:
        raise ValueError(
            "linear_cross_entropy needs x (..., width) and linear_weight (classes, width), "
            f"but their shapes are {tuple(x.shape)} and {tuple(matrix.shape)}"
        )
    if bias is not None and bias.shape != matrix.shape[:1]:
        raise ValueError(f"linear_bias must have the shape {tuple(matrix.shape[:1])}, not {tuple(bias.shape)}")
    if labels.shape != (*x.shape[:-1], *matrix.shape[: labels.is_floating_point()]):
        raise ValueError(
            f"labels must be integers of shape {tuple(x.shape[:-1])}, or probabilities with an axis of "
            f"{matrix.shape[0]} after those, not {labels.dtype} of shape {tuple(labels.shape)}"
        )
    dtypes = [product_dtype(t) for t in (x, matrix, bias) if t is not None]
    if not x.is_floating_point() or any(dtype != dtypes[0] for dtype in dtypes):
        raise TypeError(
            f"x, linear_weight and linear_bias must be floats of one dtype, not {', '.join(map(str, dtypes))}"
        )


def _by_token(option: Any, shape: torch.Size) -> Any:
    """An option that may differ between tokens gets a row for each."""
    has_rows = isinstance(option, Tensor) and option.ndim > 1
    return option.expand(*shape, -1).reshape(math.prod(shape), option.shape[-1]) if has_rows else option


def _mean(total: Tensor, labels: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    if labels.is_floating_point():
        return total / max(labels.shape[0], 1)
    counts = labels.long() != ignore_index
    count = (
        counts.sum()
        if weight is None
        else (weight[labels.long().clamp(0, len(weight) - 1)] * counts).sum(dtype=total.dtype)
    )
    return total / torch.where(count == 0, 1, count)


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
    """nl.cross_entropy(F.linear(x, linear_weight, linear_bias), labels, ...), holding only a chunk of the logits.

    In half precision the gradient by `linear_weight` is added up in float32.

    >>> import torch, nonlin.torch
    >>> nonlin.torch.linear_cross_entropy(torch.ones(3, 8), torch.ones(2, 8), torch.tensor([0, 1, -100]))
    tensor(0.6931)
    """
    _check(x, linear_weight, linear_bias, labels, weight, reduction)
    shape, tokens, inputs = x.shape[:-1], math.prod(x.shape[:-1]), (x, linear_weight, linear_bias)
    numbers = [scale, softcap, label_smoothing, z_loss]
    wanted = [t is not None and t.requires_grad and torch.is_grad_enabled() for t in inputs]
    if is_eager() and not is_worthwhile(tokens, linear_weight, wanted[1] and product_dtype(x).itemsize < 4):
        options = options_of(numbers, weight, ignore_index)
        return cross_entropy(functional.linear(*inputs), labels, reduction=reduction, **options)  # type: ignore[no-any-return]
    rows, labels = x.reshape(tokens, x.shape[-1]), labels.reshape(tokens, *labels.shape[len(shape) :])
    is_usual = (
        (is_eager() or is_compiled())
        and all(t is None or is_plain(t) for t in inputs)
        and all(n is None or isinstance(n, (int, float)) for n in numbers)
        and not (labels.requires_grad or (weight is not None and weight.requires_grad))
    )
    if is_usual and tokens:
        facts = [math.inf if n is None else float(n) for n in numbers], ignore_index, wanted, product_dtype(x)
        loss: Tensor = NonlinLinearCrossEntropy.apply(rows, *inputs[1:], labels, weight, *facts, reduction != "none")  # type: ignore[no-untyped-call]
    else:
        options = options_of([_by_token(n, shape) for n in numbers], weight, ignore_index)
        loss = _by_autograd(rows, linear_weight, linear_bias, labels, options)
    if reduction == "none":
        return loss.view(shape)
    return loss.sum() if reduction == "sum" else _mean(loss.sum(), labels, weight, ignore_index)
