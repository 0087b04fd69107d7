"""Let a model's own code run on logits, and put off what it does to them.

Scales, a soft cap, an upcast and reshaping are only recorded, and go to our loss when PyTorch's is called. Anything
else gets the tensor that the model would have had, so no result rests on a guess.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nonlin.catalogue.losses import cross_entropy
from nonlin.frontends.pytorch.internals import is_in_function_forward
from nonlin.torch.linear_loss import without_defaults
from nonlin.torch.logits import Logits
from nonlin.torch.state import autocast_dtype, is_plain, product_dtype


class HeadOutput:
    """What a last layer gave, and what has become of it. All deferred logits that derive from it share this object.

    `on_compute` is told the name of the operation for which `Logits` had to be computed whole.
    """

    def __init__(self, logits: Logits | Tensor, on_compute: Callable[[str], None] | None = None) -> None:
        self.logits, self.on_compute = logits, on_compute
        self.has_gradient = torch.is_grad_enabled()
        self.reached_loss = False
        self.is_computed = False  # from then on only the real tensors count, since they may have been written to

    def compute(self, operation: str) -> Tensor:
        self.is_computed = True
        if self.on_compute is not None:
            self.on_compute(operation)
        return self.logits.to_tensor() if isinstance(self.logits, Logits) else self.logits

    def plus(self, bias: Tensor) -> "HeadOutput | None":
        """Return the output with a bias added, or None if that would change its dtype."""
        logits = self.logits
        if not isinstance(logits, Logits):
            return HeadOutput(logits + bias)
        if product_dtype(bias) != logits.dtype:
            return None
        return HeadOutput(logits.replaced(bias=bias if logits.bias is None else logits.bias + bias), self.on_compute)

    def loss(self, rows: Logits | Tensor, labels: Tensor, options: dict[str, Any]) -> Any:
        self.reached_loss = True
        return cross_entropy(rows.whole_if_small() if isinstance(rows, Logits) else rows, labels, **options)


class _MethodCall(NamedTuple):
    name: str
    args: tuple[Any, ...] = ()
    options: dict[str, Any] | None = None


def _is_scale(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


class DeferredLogits:
    """Stands for outer * tanh(inner * rows), or for outer * rows while `inner` is None.

    `rows` is the last layer's output, after any slicing and reshaping of its leading axes.
    """

    def __init__(self, output: HeadOutput) -> None:
        self.output, self.rows, self.dtype, self.outer = output, output.logits, output.logits.dtype, 1.0
        self.inner: float | None = None
        self.made_by: tuple[DeferredLogits, _MethodCall] | None = None
        self.tensor: Tensor | None = None

    def computed(self, operation: str) -> Any:
        """Return the tensor that the model would have had here. `operation` is what needs it, for the report."""
        if self.tensor is None:
            with torch.set_grad_enabled(self.output.has_gradient):
                if self.made_by is None:
                    self.tensor = self.output.compute(operation)
                else:
                    parent, call = self.made_by
                    self.tensor = getattr(parent.computed(operation), call.name)(*call.args, **(call.options or {}))
        return self.tensor

    def _run(self, call: _MethodCall) -> Any:
        """Call a method of the real tensor."""
        tensor, args, options = _computed((self, call.args, call.options or {}), call.name)
        return getattr(tensor, call.name)(*args, **options)

    def _defer(self, call: _MethodCall, **changes: Any) -> Any:
        """Record a call of a method, whose effect is to change these attributes."""
        if self.output.is_computed or torch.is_grad_enabled() != self.output.has_gradient:
            return self._run(call)
        after = DeferredLogits(self.output)
        after.rows, after.dtype = changes.get("rows", self.rows), changes.get("dtype", self.dtype)
        after.outer, after.inner = changes.get("outer", self.outer), changes.get("inner", self.inner)
        after.made_by = self, call
        return after

    @property
    def shape(self) -> torch.Size:
        return self.rows.shape

    @property
    def device(self) -> torch.device:
        return self.rows.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __mul__(self, other: Any) -> Any:
        call = _MethodCall("__mul__", (other,))
        return self._defer(call, outer=self.outer * other) if _is_scale(other) else self._run(call)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        call = _MethodCall("__truediv__", (other,))
        return self._defer(call, outer=self.outer / other) if _is_scale(other) else self._run(call)

    def __add__(self, other: Any) -> Any:
        is_bias = is_plain(other) and other.shape in [self.shape[-1:], (1, self.shape[-1])]
        is_untouched = self.made_by is None and not self.output.is_computed and self.rows.ndim > 1
        if is_bias and is_untouched and (output := self.output.plus(other.view(-1))) is not None:
            return DeferredLogits(output)
        return self._run(_MethodCall("__add__", (other,)))

    def tanh(self) -> Any:
        call = _MethodCall("tanh")
        return self._defer(call, inner=self.outer, outer=1.0) if self.inner is None else self._run(call)

    def contiguous(self) -> Any:
        return self._defer(_MethodCall("contiguous"))

    def to(self, *args: Any, **options: Any) -> Any:
        call, targets = _MethodCall("to", args, options), [*args, *options.values()]
        is_cast = len(targets) == 1 and isinstance(targets[0], torch.dtype)
        is_exact = is_cast and targets[0] in (torch.float32, self.dtype)
        return self._defer(call, dtype=targets[0]) if is_exact else self._run(call)

    def float(self) -> Any:
        return self.to(torch.float32)

    def _reshaped(self, call: _MethodCall) -> Any:
        sizes = call.args
        shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
        keeps_classes = len(shape) > 0 and shape[-1] == self.shape[-1]
        return self._defer(call, rows=self.rows.reshape(shape)) if keeps_classes else self._run(call)

    def view(self, *sizes: Any) -> Any:
        return self._reshaped(_MethodCall("view", sizes))

    def reshape(self, *sizes: Any) -> Any:
        return self._reshaped(_MethodCall("reshape", sizes))

    def __getitem__(self, index: Any) -> Any:
        call, parts = _MethodCall("__getitem__", (index,)), index if isinstance(index, tuple) else (index,)
        reaches_classes = len(parts) >= self.rows.ndim or any(part is ... for part in parts)
        are_slices = all(part is ... or isinstance(part, slice) for part in parts)
        keeps_classes = are_slices and (not reaches_classes or parts[-1] == slice(None))
        return self._defer(call, rows=self.rows[index]) if keeps_classes else self._run(call)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(_computed(self, name), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is torch.tanh and len(args) == 1 and not options:
            return args[0].tanh()
        if func is functional.cross_entropy and isinstance(args[0], DeferredLogits):
            loss = args[0]._cross_entropy(*args[1:], **options)
            if loss is not None:
                return loss
        return func(*_computed(args, func.__name__), **_computed(options, func.__name__))

    def _cross_entropy(
        self,
        target: Any,
        weight: Any = None,
        size_average: Any = None,
        ignore_index: int = -100,
        reduce: Any = None,
        reduction: str = "mean",
        label_smoothing: Any = 0.0,
    ) -> Any:
        """Return what PyTorch's function would for these arguments, or None if ours cannot take them."""
        is_usual = size_average is None and reduce is None and type(target) is Tensor and self.rows.ndim == 2
        if not is_usual or self.output.is_computed:
            return None
        scale, softcap = (self.outer, None) if self.inner is None else (self.inner * self.outer, self.outer)
        options = without_defaults(scale=scale, softcap=softcap, weight=weight, label_smoothing=label_smoothing)
        loss = self.output.loss(self.rows, target, options | {"ignore_index": ignore_index, "reduction": reduction})
        dtype = torch.promote_types(self.dtype, target.dtype)
        is_widened = autocast_dtype(target) is not None and dtype != torch.float64
        return loss.to(torch.float32 if is_widened else dtype)


def _computed(value: Any, operation: str) -> Any:
    """Replace deferred logits by their tensors, in lists, tuples and dicts too."""
    if type(value) in (tuple, list):
        return type(value)([_computed(entry, operation) for entry in value])
    if type(value) is dict:
        return {name: _computed(entry, operation) for name, entry in value.items()}
    if not isinstance(value, DeferredLogits):
        return value
    if value.output.has_gradient and not torch.is_grad_enabled() and is_in_function_forward():
        raise TypeError("an autograd.Function cannot take the logits of a patched model's loss: undo the patch")
    return value.computed(operation)


def _on_the_real_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *args: self._run(_MethodCall(name, args))


for _name in (
    *("setitem", "len", "iter", "bool", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "imul", "itruediv"),
    *("rtruediv", "radd", "iadd", "sub", "rsub", "isub", "pow", "rpow", "matmul", "rmatmul"),
):
    setattr(DeferredLogits, f"__{_name}__", _on_the_real_tensor(f"__{_name}__"))
