"""Find out what a method does: run it on tiny tensors, and write down each operation and each attribute that it reads.

The record stands for the method while those attributes keep their values. Whatever else could change the method's
course, or be changed by it, stops the trace: a tensor's shape or values, an unknown operation, global state.
"""

import functools
from collections.abc import Iterable
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from nonlin.api.base import Activation
from nonlin.torch.modules import COUNTERPARTS
from nonlin.torch.patching.confinement import admitted, confined, is_constant, library_of
from nonlin.torch.patching.operations import CASTS, ROWS, TRACED
from nonlin.torch.patching.standins import is_foreign
from nonlin.torch.patching.terms import Refusal, Term, walk
from nonlin.torch.state import FLOATS, product_dtype

_FACTS = ("dtype", "device", "is_cuda", "is_cpu", "ndim", "dim")  # each is fixed for one trace
_CALLABLES = (type, Activation, FunctionType, BuiltinFunctionType, functools.partial)
_STRIDED_HALVES = {(0, None, 2): "even", (None, None, 2): "even", (1, None, 2): "odd"}
_PYTORCHS = {ours: theirs for theirs, ours in COUNTERPARTS.items()}
_MOST_STEPS = 100


class _Spy:
    """Stands for the module, or for an object that was reached from it by `path`."""

    def __init__(self, trace: "Trace", target: Any, path: str) -> None:
        object.__setattr__(self, "state", (trace, target, path))

    def __getattribute__(self, name: str) -> Any:
        trace, target, path = object.__getattribute__(self, "state")
        return trace.read(target, path, name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        trace, target, path = object.__getattribute__(self, "state")
        return trace.call(target, path, args, options)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Refusal(f"it sets its attribute {name}")

    def _refuse(self, *_: Any) -> NoReturn:
        raise Refusal(f"it depends on the contents of {object.__getattribute__(self, 'state')[2] or 'itself'}")

    __bool__ = __eq__ = __hash__ = __iter__ = __len__ = __getitem__ = __contains__ = _refuse


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class Trace(TorchFunctionMode):
    """What a method does to a tensor of this dtype, device and rank, under the present autocast."""

    def __init__(self, dtype: torch.dtype, device: torch.device, rank: int) -> None:
        super().__init__()
        self.device, self.rank = device, rank
        self.input = Term("input", dtype)
        self.steps: list[Term] = []
        self.guards: dict[str, Any] = {}  # the value of each attribute that was read, by its path
        self.inlined: list[str] = []  # children whose operations are among the steps
        self.dtypes_read: list[Term] = []
        self.written: list[Term] = []  # in place
        self._terms: dict[int, tuple[Tensor, Term]] = {}

    @property
    def varying(self) -> list[Term]:
        """The steps that depend on the input."""
        return [term for term in self.steps if term.varies]

    def run(self, module: nn.Module, name: str) -> Term:
        # Modes, autograd and saved-tensor hooks of the caller must not notice.
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            x = self._note(torch.ones((2,) * self.rank, dtype=self.input.dtype, device=self.device), self.input)
        self._grad_mode = torch.is_grad_enabled()
        with _disable_current_modes(), self:
            return self._term(self._attempt(module, "", name, (x,), {}))

    def _attempt(self, module: Any, path: str, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        kind = parametrize.type_before_parametrizations(module)  # LoRA on experts derives a new class for each call
        self.guards[_join(path, "__class__" if kind is type(module) else "__class__.__base__")] = kind
        self.guards[_join(path, f"__class__.{name}")] = getattr(kind, name)
        try:
            return confined(getattr(_PYTORCHS.get(kind, kind), name))(_Spy(self, module, path), *args, **options)
        except Exception as error:
            raise Refusal(f"it could not be followed ({type(error).__name__}: {error})") from None

    def _note(self, x: Tensor, term: Term) -> Tensor:
        self._terms[id(x)] = x, term
        return x

    def _step(self, x: Tensor, op: str, function: Any, args: Iterable[Any], options: dict[str, Any]) -> Tensor:
        if len(self.steps) == _MOST_STEPS:
            raise Refusal(f"it has more than {_MOST_STEPS} operations")
        with torch._C.DisableTorchFunction():
            dtype = x.dtype
        named = {name: self._argument(value) for name, value in options.items()}
        self.steps.append(Term(op, dtype, tuple(map(self._argument, args)), named, function))
        if id(x) in self._terms:
            self.written.append(self._term(x))
        return self._note(x, self.steps[-1])

    def _term(self, x: Any) -> Term:
        if id(x) not in self._terms:
            raise Refusal("it uses or returns something that is not one tensor of its own")
        return self._terms[id(x)][1]

    def _argument(self, value: Any) -> Any:
        return value if is_constant(value) else self._term(value)

    def uses_a_subclass(self) -> bool:
        """Of Tensor. A sharded weight is one, but only between calls."""
        paths = [term.function for term in walk(self.steps) if term.op == "attribute"]
        return any(self.guards[f"{path}.__class__"] not in (Tensor, nn.Parameter) for path in paths)

    def read(self, target: Any, path: str, name: str) -> Any:
        here = _join(path, name)
        with torch._C.DisableTorchFunction():
            if isinstance(target, nn.Module) and parametrize.is_parametrized(target, name):
                raise Refusal(f"its {here} is parametrized")
            if not hasattr(target, name):
                raise Refusal(f"it looks for an attribute {here}, which it lacks")
            value = getattr(target, name)
            if isinstance(value, Tensor):
                self.guards |= {f"{here}.{fact}": getattr(value, fact) for fact in ("__class__", "dtype", "ndim")}
                sample = torch.ones((1,) * value.ndim, dtype=value.dtype, device=self.device)
                return self._note(sample, Term("attribute", value.dtype, function=here))
        if isinstance(value, MethodType) and value.__self__ is target:
            self.guards[f"{here}.__func__"] = value.__func__
            return lambda *args, **options: confined(value.__func__)(_Spy(self, target, path), *args, **options)
        if is_constant(value) or isinstance(value, _CALLABLES):
            self.guards[here] = value
            if isinstance(value, Activation):
                return functools.partial(self._call_activation, value)
            return value if is_constant(value) or name == "__class__" else admitted(name, value)
        self.guards[f"{here}.__class__"] = type(value)
        return _Spy(self, value, here)

    def _call_activation(self, activation: Activation, /, *args: Any, **options: Any) -> Tensor:
        if activation.definition.program.spans_rows or not is_constant(tuple(activation.bound.values())):
            raise Refusal(f"its {activation.__name__} is not elementwise, or is bound to an array")
        with torch._C.DisableTorchFunction():
            y = functools.reduce(torch.add, args, torch.zeros_like(args[0]))
        return self._step(y, "nonlin", activation, args, options)

    def _inline(self, child: nn.Module, path: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """The result of a child that is elementwise. Any other gives None, and leaves the trace as it was."""
        before = {name: value.copy() for name, value in vars(self).items() if isinstance(value, list | dict)}
        with suppress(Refusal):
            y = self._attempt(child, path, "forward", args, options)
            if self._term(y) and not any(t.op in ("call", "mean", *ROWS) for t in self.steps[len(before["steps"]) :]):
                self.inlined.append(path)
                return y
        vars(self).update(before)
        return None

    def call(self, child: Any, path: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """A child that is elementwise becomes part of the trace. Any other is called as the module that it is."""
        if not isinstance(child, nn.Module) or not path:
            raise Refusal(f"it calls {path or 'itself'}, which cannot be followed")
        is_usual = not is_foreign(child) and type(child).__call__ is nn.Module.__call__
        if is_usual and (y := self._inline(child, path, args, options)) is not None:
            return y
        if len(args) != 1 or options:
            raise Refusal(f"it passes more than one argument to {path}")
        self._term(args[0])
        with torch._C.DisableTorchFunction():  # the dtype is a forecast, which a plan checks where it matters
            y = torch.ones((2,) * self.rank, dtype=product_dtype(args[0]), device=self.device)
        return self._step(y, "call", path, args, {})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        options = kwargs or {}
        if name in _FACTS:
            term = self._term(args[0])
            if name == "dtype":
                self.dtypes_read.append(term)
            return func(*args, **options)
        if torch.is_grad_enabled() != self._grad_mode or "out" in options:
            raise Refusal("it works outside autograd")
        if name in ("chunk", "getitem", "glu", "rms_norm", "dropout"):
            return getattr(self, f"_{name}")(*args, **options)
        if name not in TRACED or library_of(getattr(func, "__objclass__", func)) != "torch":
            raise Refusal(f"it uses {name}")
        y = func(*args, **options)
        if name in CASTS:
            self.dtypes_read += [self._term(x) for x in args[1:] if isinstance(x, Tensor)]
            if name == "to" and not all(isinstance(x, torch.dtype) for x in (*args[1:], *options.values())):
                raise Refusal("it moves a tensor")
            if y is not args[0] and y.dtype not in FLOATS:
                raise Refusal(f"it converts to {y.dtype}")
            return y if y is args[0] else self._step(y, "to", Tensor.to, (args[0], y.dtype), {})
        return self._step(y, name, func, args, options)

    def _chunk(self, x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        if (chunks, dim) != (2, -1):
            raise Refusal("it splits a tensor, and not into halves of its last axis")
        return tuple(self._step(x[..., :1].clone(), "half", half, (x,), {}) for half in ("first", "last"))

    def _getitem(self, x: Tensor, index: Any) -> Tensor:
        is_slice = type(index) is tuple and len(index) == 2 and index[0] is ... and type(index[1]) is slice
        if not is_slice or not (half := _STRIDED_HALVES.get((index[1].start, index[1].stop, index[1].step))):
            raise Refusal("it indexes a tensor")
        return self._step(x[..., :1].clone(), "half", half, (x,), {})

    def _glu(self, input: Tensor, dim: int = -1) -> Tensor:
        up, gate = self._chunk(input, 2, dim)
        with self:
            return gate.sigmoid() * up

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not (training and p):
            return input
        y = input if inplace else input.clone()
        return self._step(y, "dropout", functional.dropout, (input, p, training, inplace), {})

    def _rms_norm(self, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
        axes, wide = tuple(range(-len(normalized_shape), 0)), torch.promote_types(input.dtype, torch.float32)
        dtype = functional.rms_norm(input, input.shape[axes[0] :]).dtype
        with self:
            x = input.to(wide)
            y = x * torch.rsqrt(x.square().mean(axes, keepdim=True) + (torch.finfo(wide).eps if eps is None else eps))
            return (y if weight is None else y * weight).to(dtype)
