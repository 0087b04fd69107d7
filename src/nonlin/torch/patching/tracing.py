"""Find out what a method does: run it on tiny tensors, and record each operation and each value that it reads.

The record stands for the method while those values, its guards, stay the same. Whatever else could change the method's
course, or be changed by it, stops the trace: a tensor's shape or values, an unknown operation, a side effect.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from nonlin.api.base import Activation
from nonlin.frontends.pytorch.internals import can_disable_modes, dispatch_modes_disabled, torch_function_disabled
from nonlin.frontends.pytorch.operands import FLOATS
from nonlin.torch.feedforward import is_fusable
from nonlin.torch.modules import COUNTERPARTS
from nonlin.torch.overrides import has_foreign_method
from nonlin.torch.patching.guards import Guards
from nonlin.torch.patching.operations import CASTS, COMPARISONS, REWRITTEN, ROWS, TRACED
from nonlin.torch.patching.sandbox import Proxy, Sandbox, is_constant, library_of
from nonlin.torch.patching.terms import Term, Unsupported, walk
from nonlin.torch.state import product_dtype

_TENSOR_PROPERTIES = ("dtype", "device", "is_cuda", "is_cpu", "ndim", "dim")  # each is fixed for one trace
_STRIDED_HALVES = {(0, None, 2): "even", (None, None, 2): "even", (1, None, 2): "odd"}
_TORCH_CLASSES = {ours: theirs for theirs, ours in COUNTERPARTS.items()}
_MAX_STEPS = 100


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class Trace(TorchFunctionMode):
    """What a method does to a tensor of this dtype, device and rank, under the present autocast."""

    def __init__(self, dtype: torch.dtype, device: torch.device, rank: int) -> None:
        super().__init__()
        self.device, self.rank = device, rank
        self.input = Term("input", dtype)
        self.steps: list[Term] = []
        self.guards = Guards()
        self.inlined: list[str] = []  # the paths of children whose operations are among the steps
        self.dtypes_read: list[Term] = []
        self.written: list[Term] = []  # by operations in place
        self._terms: dict[int, tuple[Tensor, Term]] = {}  # by the id of the sample tensor
        self._sandbox = Sandbox(self._guard_outside)
        self._grad_mode = torch.is_grad_enabled()

    @property
    def varying(self) -> list[Term]:
        """The steps that depend on the input."""
        return [term for term in self.steps if term.varies]

    def run(self, module: nn.Module, name: str) -> Term:
        """Trace the module's method of this name, and return its result."""
        if not can_disable_modes():  # the caller's modes, such as a FLOP counter, must not see the trace
            raise Unsupported("it cannot be traced in this version of PyTorch")
        with dispatch_modes_disabled(), torch_function_disabled():
            x = self._note(torch.ones((2,) * self.rank, dtype=self.input.dtype, device=self.device), self.input)
        with dispatch_modes_disabled(), self:
            return self._term(self._run_method(module, "", name, (x,), {}))

    def uses_a_tensor_subclass(self) -> bool:
        """A sharded weight is a subclass, but only between calls."""
        paths = [term.function for term in walk(self.steps) if term.op == "attribute"]
        return any(kind not in (Tensor, nn.Parameter) for kind, _, _ in map(self.guards.tensors.__getitem__, paths))

    def _run_method(self, module: Any, path: str, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        kind = parametrize.type_before_parametrizations(module)  # LoRA on experts derives a new class for each call
        self.guards.attributes[_join(path, "__class__" if kind is type(module) else "__class__.__base__")] = kind
        self.guards.attributes[_join(path, f"__class__.{name}")] = getattr(kind, name)
        method = getattr(_TORCH_CLASSES.get(kind, kind), name)
        try:
            return self._sandbox.call(method, self._proxy(module, path), *args, **options)
        except Exception as error:
            raise Unsupported(f"it could not be followed ({type(error).__name__}: {error})") from None

    # Sample tensors, and the terms that they stand for.

    def _note(self, x: Tensor, term: Term) -> Tensor:
        self._terms[id(x)] = x, term
        return x

    def _term(self, x: Any) -> Term:
        if id(x) not in self._terms:
            raise Unsupported("it uses or returns something that is not one tensor of its own")
        return self._terms[id(x)][1]

    def _argument(self, value: Any) -> Any:
        return value if is_constant(value) else self._term(value)

    def _step(self, result: Tensor, op: str, function: Any, args: Iterable[Any], options: dict[str, Any]) -> Tensor:
        if len(self.steps) == _MAX_STEPS:
            raise Unsupported(f"it has more than {_MAX_STEPS} operations")
        with torch_function_disabled():
            dtype = result.dtype
        if not dtype.is_floating_point:  # with a Python float, it will give the default dtype
            self.guards.add_outside("default dtype", torch.get_default_dtype)
        named = {name: self._argument(value) for name, value in options.items()}
        self.steps.append(Term(op, dtype, tuple(map(self._argument, args)), named, function))
        if id(result) in self._terms:
            self.written.append(self._term(result))
        return self._note(result, self.steps[-1])

    # The module, and the objects that are reached from it.

    def _guard_outside(self, key: Hashable, read: Callable[[], Any]) -> Any:
        return self.guards.add_outside(key, read)

    def _proxy(self, target: Any, path: str) -> Proxy:
        return Proxy(
            path or "itself",
            type(target),
            read=partial(self._read, target, path),
            exists=partial(self._exists, target, path),
            call=partial(self._call_child, target, path),
        )

    def _exists(self, target: Any, path: str, name: str) -> bool:
        if isinstance(inspect.getattr_static(type(target), name, None), property):
            self._read(target, path, name)  # which shows that the property has no side effect
        with torch_function_disabled():
            found = self.guards.presence[path, name] = hasattr(target, name)
        return found

    def _read(self, target: Any, path: str, name: str) -> Any:
        here, attributes = _join(path, name), self.guards.attributes
        if isinstance(target, nn.Module) and parametrize.is_parametrized(target, name):
            raise Unsupported(f"its {here} is parametrized")
        descriptor = inspect.getattr_static(type(target), name, None)
        if isinstance(descriptor, property):  # it may count its calls or draw a number, so it is traced like a method
            attributes[_join(path, f"__class__.{name}")] = descriptor
            return self._sandbox.call(descriptor.fget, self._proxy(target, path))
        with torch_function_disabled():
            if not hasattr(target, name):
                self.guards.presence[path, name] = False
                raise Unsupported(f"it looks for an attribute {here}, which it lacks")
            value = getattr(target, name)
            if isinstance(value, Tensor):
                self.guards.add_tensor(here, value)
                sample = torch.ones((1,) * value.ndim, dtype=value.dtype, device=self.device)
                return self._note(sample, Term("attribute", value.dtype, function=here))
        if isinstance(value, MethodType) and value.__self__ is target:
            attributes[f"{here}.__func__"] = value.__func__
            return Proxy(here, MethodType, call=partial(self._sandbox.call, value.__func__, self._proxy(target, path)))
        if isinstance(value, Activation):
            attributes[here] = value
            return Proxy(here, type(value), call=partial(self._call_activation, value))
        if is_constant(value) or isinstance(value, FunctionType | BuiltinFunctionType | partial):
            attributes[here] = value
            return self._sandbox.admit(name, value)
        attributes[f"{here}.__class__"] = type(value)
        return self._proxy(value, here)

    def _call_activation(self, activation: Activation, /, *args: Any, **options: Any) -> Tensor:
        if not is_fusable(activation) or len(activation.definition.program.outputs) > 1:
            raise Unsupported(f"its {activation.__name__} is not elementwise, or is bound to an array")
        if options.keys() & {"out", "dtype"}:
            raise Unsupported(f"it gives {activation.__name__} an out or a dtype")
        with torch_function_disabled():
            y = functools.reduce(torch.add, args, torch.zeros_like(args[0]))
        return self._step(y, "nonlin", activation, args, options)

    def _inline(self, child: nn.Module, path: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Trace into a child that is elementwise. For any other, leave the trace as it was and return None."""
        before = {name: value.copy() for name, value in vars(self).items() if isinstance(value, list | dict | Guards)}
        first_step = len(self.steps)
        with suppress(Unsupported):
            y = self._run_method(child, path, "forward", args, options)
            if self._term(y) and not any(step.op in ("call", "mean", *ROWS) for step in self.steps[first_step:]):
                self.inlined.append(path)
                return y
        vars(self).update(before)
        return None

    def _call_child(self, child: Any, path: str, /, *args: Any, **options: Any) -> Any:
        """A child that is elementwise becomes part of the trace. Any other is recorded as one call."""
        if not isinstance(child, nn.Module) or not path:
            raise Unsupported(f"it calls {path or 'itself'}, which cannot be followed")
        runs_its_forward = not has_foreign_method(child) and type(child).__call__ is nn.Module.__call__
        if runs_its_forward and (y := self._inline(child, path, args, options)) is not None:
            return y
        if len(args) != 1 or options:
            raise Unsupported(f"it passes more than one argument to {path}")
        self._term(args[0])
        with torch_function_disabled():  # the dtype is a prediction, which the replacement checks where it matters
            y = torch.ones((2,) * self.rank, dtype=product_dtype(args[0]), device=self.device)
        return self._step(y, "call", path, args, {})

    # PyTorch's operations.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        if name in _TENSOR_PROPERTIES:
            term = self._term(args[0])
            if name == "dtype":
                self.dtypes_read.append(term)
            elif name not in ("ndim", "dim") and not term.varies:
                raise Unsupported("it depends on the device of its state")
            return func(*args, **options)
        if torch.is_grad_enabled() != self._grad_mode or "out" in options:
            raise Unsupported("it works outside autograd")
        if name not in TRACED or library_of(getattr(func, "__objclass__", func)) != "torch":
            raise Unsupported(f"it uses {name}")
        if name in REWRITTEN:
            return getattr(self, f"_{name}")(*args, **options)
        y = func(*args, **options)
        if name in CASTS:
            return self._cast(name, y, args, options)
        if func is Tensor.where and len(args) == 3:  # the method takes its condition second
            func, args = torch.where, (args[1], args[0], args[2])
        elif name == "where" and len(args) != 3:
            raise Unsupported("it calls where with keywords")
        elif name in COMPARISONS and len(args) == 2 and is_constant(args[1]) and args[0].is_floating_point():
            args = args[0], torch.tensor(args[1], dtype=args[0].dtype, device="cpu").item()  # as PyTorch rounds it
        return self._step(y, name, func, args, options)

    def _cast(self, name: str, y: Tensor, args: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
        x: Tensor = args[0]
        targets = [*args[1:], *options.values()]
        self.dtypes_read += [self._term(target) for target in targets if isinstance(target, Tensor)]
        if name == "to" and not all(isinstance(target, torch.dtype) for target in targets):
            raise Unsupported("it moves a tensor")
        if y is x:
            return y
        if y.dtype not in FLOATS:
            raise Unsupported(f"it converts to {y.dtype}")
        return self._step(y, "to", Tensor.to, (x, y.dtype), {})

    def _rdiv(self, x: Tensor, other: Any) -> Tensor:
        return self._step(other / x, "div", operator.truediv, (other, x), {})

    def _min(self, x: Tensor, other: Tensor) -> Tensor:
        return self._step(torch.minimum(x, other), "minimum", torch.minimum, (x, other), {})

    def _max(self, x: Tensor, other: Tensor) -> Tensor:
        return self._step(torch.maximum(x, other), "maximum", torch.maximum, (x, other), {})

    def _chunk(self, x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        if (chunks, dim) != (2, -1):
            raise Unsupported("it splits a tensor, and not into halves of its last axis")
        return tuple(self._step(x[..., :1].clone(), "half", half, (x,), {}) for half in ("first", "last"))

    def _getitem(self, x: Tensor, index: Any) -> Tensor:
        is_slice = type(index) is tuple and len(index) == 2 and index[0] is ... and type(index[1]) is slice
        if not is_slice or not (half := _STRIDED_HALVES.get((index[1].start, index[1].stop, index[1].step))):
            raise Unsupported("it indexes a tensor")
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
