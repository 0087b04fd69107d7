"""Logits that are not computed until they must be.

A model's own code runs on them. They note its scales, soft cap, upcast and reshaping, and hand all that to our loss
when PyTorch's is called. Anything else gets the real tensor, so no result rests on a guess.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin.catalogue.losses import cross_entropy
from nonlin.frontends.pytorch.internals import is_in_function_forward
from nonlin.torch.linear_loss import linear_cross_entropy
from nonlin.torch.state import autocast_dtype, is_plain, product_dtype
from nonlin.torch.sweep import options_of


class Origin:
    """Logits that are there already, or with a `weight` the input of the layer that would give them."""

    def __init__(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, on_compute: Any = None
    ) -> None:
        self.x, self.weight, self.bias = x, weight, bias
        self.classes = x.shape[-1] if weight is None else weight.shape[0]
        self.has_gradient = torch.is_grad_enabled()
        self.is_scored, self.on_compute = False, on_compute
        self.is_computed = False  # after which the real tensors count, since they may have been written to

    def compute(self, user: str) -> Tensor:
        self.is_computed = True
        if self.on_compute is not None:
            self.on_compute(user)
        return self.x if self.weight is None else functional.linear(self.x, self.weight, self.bias)

    def plus(self, bias: Tensor) -> "Origin | None":
        if self.weight is None:
            return Origin(self.x + bias)
        if product_dtype(bias) != product_dtype(self.x):
            return None
        return Origin(self.x, self.weight, bias if self.bias is None else self.bias + bias, self.on_compute)

    def loss(self, rows: Tensor, labels: Tensor, options: dict[str, Any]) -> Any:
        self.is_scored = True
        if self.weight is None:
            return cross_entropy(rows, labels, **options)
        return linear_cross_entropy(rows, self.weight, labels, linear_bias=self.bias, **options)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


class DeferredLogits:
    """outer * tanh(inner * z) for the logits z of these rows of the origin, or outer * z while `inner` is None.

    `user` names the operation that needs the real tensor, for the report.
    """

    def __init__(self, origin: Origin) -> None:
        self.origin, self.rows, self.outer = origin, origin.x, 1.0
        self.inner: float | None = None
        self.dtype = origin.x.dtype if origin.weight is None else product_dtype(origin.x)
        self.step: tuple[DeferredLogits, str, tuple[Any, ...], dict[str, Any]] | None = None  # how it came about
        self.tensor: Tensor | None = None

    def value(self, user: str) -> Any:
        """The tensor that the model would have had here."""
        if self.tensor is None:
            with torch.set_grad_enabled(self.origin.has_gradient):
                if self.step is None:
                    self.tensor = self.origin.compute(user)
                else:
                    parent, name, args, options = self.step
                    self.tensor = getattr(parent.value(user), name)(*args, **options)
        return self.tensor

    def _then(self, name: str, args: tuple[Any, ...], options: dict[str, Any], changes: dict[str, Any] | None) -> Any:
        """The result of a method. `changes` says what that does to these logits, if it can be noted."""
        if changes is None or self.origin.is_computed or torch.is_grad_enabled() != self.origin.has_gradient:
            return getattr(_real(self, name), name)(*_real(args, name), **_real(options, name))
        after = DeferredLogits(self.origin)
        after.rows, after.dtype = changes.get("rows", self.rows), changes.get("dtype", self.dtype)
        after.outer, after.inner = changes.get("outer", self.outer), changes.get("inner", self.inner)
        after.step = self, name, args, options
        return after

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.rows.shape[:-1], self.origin.classes))

    @property
    def device(self) -> torch.device:
        return self.rows.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __mul__(self, other: Any) -> Any:
        return self._then("__mul__", (other,), {}, {"outer": self.outer * other} if _is_number(other) else None)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._then("__truediv__", (other,), {}, {"outer": self.outer / other} if _is_number(other) else None)

    def __add__(self, other: Any) -> Any:
        is_bias = is_plain(other) and other.shape in [(1,) * rank + (self.origin.classes,) for rank in (0, 1)]
        is_fresh = self.step is None and not self.origin.is_computed and self.rows.ndim > 1
        if is_bias and is_fresh and (origin := self.origin.plus(other.view(-1))) is not None:
            return DeferredLogits(origin)
        return self._then("__add__", (other,), {}, None)

    def tanh(self) -> Any:
        return self._then("tanh", (), {}, {"inner": self.outer, "outer": 1.0} if self.inner is None else None)

    def contiguous(self) -> Any:
        return self._then("contiguous", (), {}, {})

    def to(self, *args: Any, **options: Any) -> Any:
        targets = [*args, *options.values()]
        is_cast = len(targets) == 1 and isinstance(targets[0], torch.dtype)
        is_exact = is_cast and targets[0] in (torch.float32, self.dtype)
        return self._then("to", args, options, {"dtype": targets[0]} if is_exact else None)

    def float(self) -> Any:
        return self.to(torch.float32)

    def _reshaped(self, name: str, sizes: tuple[Any, ...]) -> Any:
        shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
        keeps_rows = len(shape) > 0 and shape[-1] == self.origin.classes
        changes = {"rows": self.rows.reshape(*shape[:-1], self.rows.shape[-1])} if keeps_rows else None
        return self._then(name, sizes, {}, changes)

    def view(self, *sizes: Any) -> Any:
        return self._reshaped("view", sizes)

    def reshape(self, *sizes: Any) -> Any:
        return self._reshaped("reshape", sizes)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        reaches_last = len(parts) >= self.rows.ndim or any(part is ... for part in parts)
        are_slices = all(part is ... or isinstance(part, slice) for part in parts)
        keeps_rows = are_slices and (not reaches_last or parts[-1] == slice(None))
        return self._then("__getitem__", (index,), {}, {"rows": self.rows[index]} if keeps_rows else None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(_real(self, name), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is torch.tanh and len(args) == 1 and not options:
            return args[0].tanh()
        if func is functional.cross_entropy and isinstance(args[0], DeferredLogits):
            loss = args[0]._loss(*args[1:], **options)
            if loss is not None:
                return loss
        return func(*_real(args, func.__name__), **_real(options, func.__name__))

    def _loss(
        self,
        target: Any,
        weight: Any = None,
        size_average: Any = None,
        ignore_index: int = -100,
        reduce: Any = None,
        reduction: str = "mean",
        label_smoothing: Any = 0.0,
    ) -> Any:
        is_usual = size_average is None and reduce is None and type(target) is Tensor and self.rows.ndim == 2
        if not is_usual or self.origin.is_computed:
            return None
        scale, cap = (self.outer, None) if self.inner is None else (self.inner * self.outer, self.outer)
        options = options_of([scale, cap, label_smoothing, None], weight, ignore_index) | {"reduction": reduction}
        dtype = torch.promote_types(self.dtype, target.dtype)
        is_widened = autocast_dtype(self.rows) is not None and dtype != torch.float64
        return self.origin.loss(self.rows, target, options).to(torch.float32 if is_widened else dtype)


def _real(value: Any, user: str) -> Any:
    """Replace deferred logits by their tensors, in lists, tuples and dicts too."""
    if type(value) in (tuple, list):
        return type(value)(_real(entry, user) for entry in value)
    if type(value) is dict:
        return {name: _real(entry, user) for name, entry in value.items()}
    if not isinstance(value, DeferredLogits):
        return value
    if value.origin.has_gradient and not torch.is_grad_enabled() and is_in_function_forward() is not False:
        raise TypeError("an autograd.Function cannot take the logits of a patched model's loss: undo the patch")
    return value.value(user)


def _on_the_real_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *args: self._then(name, args, {}, None)


for _name in (
    *("setitem", "len", "iter", "bool", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "imul", "itruediv"),
    *("rtruediv", "radd", "iadd", "sub", "rsub", "isub", "pow", "rpow", "matmul", "rmatmul"),
):
    setattr(DeferredLogits, f"__{_name}__", _on_the_real_tensor(f"__{_name}__"))
