"""The array that users make: a linear layer's input and weights, which stand for its output."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from nonlin.frontends.lazy import LazyArray
from nonlin.torch.logits.frontend import FRONTEND
from nonlin.torch.logits.operands import is_worth_chunking, linear
from nonlin.torch.state import is_eager, product_dtype

_NEVER_WHOLE = (
    "Logits are never held whole, so {} cannot take them. Pass them to an activation with one result for each row, "
    "such as nl.cross_entropy, nl.entropy or a formula of yours, and do any arithmetic inside that formula"
)
_ROWS_ONLY = "Logits can be indexed or reshaped only on their leading axes. For fewer classes, slice the weight"


def _check(x: Any, weight: Any, bias: Any) -> None:
    for name, value in (("input", x), ("weight", weight), ("bias", x if bias is None else bias)):
        if not isinstance(value, Tensor):
            raise TypeError(f"the linear layer's {name} must be a tensor, not {type(value).__name__}")
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(f"the linear layer's {name} must be a dense tensor that is not nested")
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            "the linear layer needs an input of shape (..., width) and a weight of shape (classes, width), "
            f"but they are {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"the linear layer's bias must have shape {tuple(weight.shape[:1])}, not {tuple(bias.shape)}")


def _is_mask(index: Any) -> bool:
    return str(getattr(index, "dtype", "")).endswith("bool")


class Logits(LazyArray):
    """The output of a last layer, `F.linear(x, weight, bias)`, computed in chunks and never held whole.

    Any activation along the last axis whose results are one value for each row takes it in place of a tensor, with
    autograd. Like that product, it obeys the autocast and the grad mode in which it is made.

    >>> import torch, nonlin as nl, nonlin.torch
    >>> logits = nonlin.torch.Logits(torch.ones(3, 8), torch.ones(2, 8))
    >>> logits.shape, nl.entropy(logits[:-1])
    (torch.Size([3, 2]), tensor([0.6931, 0.6931]))
    """

    FIELDS = (*LazyArray.FIELDS, "x", "weight", "bias")
    frontend = FRONTEND

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        _check(x, weight, bias)
        dtype = product_dtype(x)
        if (
            not x.is_floating_point()
            or product_dtype(weight) != dtype
            or (bias is not None and product_dtype(bias) != dtype)
        ):
            given = ", ".join([str(t.dtype) for t in (x, weight, bias) if t is not None])
            raise TypeError(f"the linear layer's input, weight and bias must be floats of one dtype, not {given}")
        if not torch.is_grad_enabled():
            x, weight, bias = x.detach(), weight.detach(), None if bias is None else bias.detach()
        # The product has the dtype of x. The weight is converted for each pass, so its gradient is rounded only once.
        self.x, self.weight, self.bias = x if x.dtype is dtype else x.to(dtype), weight, bias

    @property
    def shape(self) -> torch.Size:
        """The shape of the product."""
        return torch.Size((*self.x.shape[:-1], self.weight.shape[0]))

    @property
    def ndim(self) -> int:
        """The number of axes of the product."""
        return self.x.ndim

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the product."""
        return self.x.dtype

    @property
    def device(self) -> torch.device:
        """The device on which the product is computed."""
        return self.x.device

    def size(self, dim: int | None = None) -> Any:
        """Return the shape, or the length of one axis."""
        return self.shape if dim is None else self.shape[dim]

    def detach(self) -> Logits:
        """Return the same logits, with no gradient."""
        bias = None if self.bias is None else self.bias.detach()
        return self.replaced(x=self.x.detach(), weight=self.weight.detach(), bias=bias)

    def reshape(self, *sizes: Any) -> Logits:
        """Reshape the leading axes. The last size must be the number of classes."""
        shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
        if not shape or shape[-1] != self.weight.shape[0]:
            raise ValueError(f"{_ROWS_ONLY}. The last size must be {self.weight.shape[0]}")
        return self.replaced(x=self.x.reshape(*shape[:-1], self.x.shape[-1]))

    view = reshape

    def __getitem__(self, index: Any) -> Logits:
        """Pick rows, as in `logits[:, :-1]` or `logits[mask]`."""
        parts = index if isinstance(index, tuple) else (index,)
        if parts and parts[-1] is ...:  # it may stand for no axis, so the parts before it decide
            parts = parts[:-1]
        ends_whole = bool(parts) and isinstance(parts[-1], slice) and parts[-1] == slice(None)
        if not ends_whole:
            axes = [x.ndim if _is_mask(x) else 1 for x in parts if x is not None]
            if any(part is ... for part in parts) or sum(axes) >= self.ndim:
                raise IndexError(_ROWS_ONLY)
        return self.replaced(x=self.x[index])

    def to_tensor(self) -> Tensor:
        """Compute the whole product."""
        return linear(self.x, self.weight, self.bias)

    def whole_if_small(self) -> Logits | Tensor:
        """Return the product if chunks would save nothing. A call on a tensor has less overhead."""
        return self.to_tensor() if is_eager() and not is_worth_chunking(self.x, self.weight) else self

    def __repr__(self) -> str:
        return f"Logits(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __getattr__(self, name: str) -> NoReturn:
        is_for_tensors = not name.startswith("_") and hasattr(Tensor, name)
        raise AttributeError(_NEVER_WHOLE.format(f"Tensor.{name}") if is_for_tensors else name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise TypeError(_NEVER_WHOLE.format(f"PyTorch's {func.__name__}"))

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(_NEVER_WHOLE.format("NumPy"))

    def _refuse_arithmetic(self, *_: Any) -> NoReturn:
        raise TypeError(_NEVER_WHOLE.format("an operator") + ". For a temperature, pass scale=1 / temperature")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = _refuse_arithmetic
