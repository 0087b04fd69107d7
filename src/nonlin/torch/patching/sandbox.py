"""Run Python code so that it reaches nothing but its arguments, traced operations and values that are guarded.

Each value that the code reads from outside (a global, an attribute of one, a default argument) is
reported with a way to read it again. The trace is valid only while all those values stay the same.
"""

import builtins
import dis
import inspect
import itertools
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from nonlin.torch.patching.operations import REASONS_TO_SKIP, TRACED
from nonlin.torch.patching.terms import Unsupported
from nonlin.torch.state import is_bare

# Exact types, since an instance of a subclass may have attributes that change.
_CONSTANTS = (bool, int, float, np.float64, str, type(None), torch.dtype)
_PURE_BUILT_INS = ("len", "range", "tuple", "float", "int", "abs", "min", "max")
_PURE_IN_TORCH = ("Tensor", "finfo", "promote_types", "is_tensor", "is_grad_enabled")


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) in (tuple, torch.Size) else type(value) in _CONSTANTS


def library_of(value: Any) -> str:
    """Return the top-level package that a class or function comes from."""
    if isinstance(value, FunctionType):
        home = value.__globals__.get("__name__", "")  # functools.wraps copies `__module__`, but not this
    else:
        home = getattr(value, "__module__", None) or ""
    return str(home).partition(".")[0]


class Proxy:
    """Stands for an object in the sandbox. Its attributes come from `read`, and whatever else is asked is unsupported.

    `exists` tells whether the object has an attribute, and `call` calls it.
    """

    def __init__(
        self,
        name: str,
        kind: type,
        *,
        read: Callable[[str], Any] | None = None,
        exists: Callable[[str], bool] | None = None,
        call: Callable[..., Any] | None = None,
    ) -> None:
        object.__setattr__(self, "state", {"name": name, "kind": kind, "read": read, "exists": exists, "call": call})

    def __getattribute__(self, name: str) -> Any:
        return _part(self, "read")(name)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return _part(self, "call")(*args, **options)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Unsupported(f"it sets its attribute {name}")

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unsupported(f"it depends on the contents of {_part(self, 'name')}")

    __bool__ = __eq__ = __hash__ = __iter__ = __len__ = __getitem__ = __contains__ = __repr__ = _refuse


def _part(proxy: Any, part: str) -> Any:
    if type(proxy) is not Proxy:
        raise Unsupported("it looks for an attribute of a tensor or a number")
    found = object.__getattribute__(proxy, "state")[part]
    return Proxy._refuse(proxy) if found is None else found


def _isinstance(value: Any, kinds: Any) -> bool:
    return issubclass(_part(value, "kind") if type(value) is Proxy else type(value), kinds)


def _hasattr(value: Any, name: str) -> bool:
    return bool(_part(value, "exists")(name))


def _getattr(value: Any, name: str, *default: Any) -> Any:
    return default[0] if default and not _hasattr(value, name) else _part(value, "read")(name)


_PROXY_AWARE_BUILT_INS = {"isinstance": _isinstance, "hasattr": _hasattr, "getattr": _getattr}


@lru_cache(maxsize=1024)
def _check_code(code: CodeType) -> None:
    """Refuse code whose course on proxies and sample tensors may differ from its course on the real ones."""
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname == "PUSH_EXC_INFO":
            raise Unsupported("it handles exceptions, or has a `with` block")
        if instruction.opname == "IS_OP" and before.opname not in ("LOAD_CONST", "LOAD_COMMON_CONSTANT"):
            raise Unsupported("it compares objects by identity")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _check_code(constant)


class _Globals(dict[str, Any]):
    """The globals of sandboxed code, which are looked up as it asks for them."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})
        self.find = find

    def __missing__(self, name: str) -> Any:
        return self.find(name)


class Sandbox:
    """`guard(key, read)` must return `read()`, and make the trace depend on that value."""

    def __init__(self, guard: Callable[[Hashable, Callable[[], Any]], Any]) -> None:
        self._guard = guard

    def admit(self, name: str, value: Any) -> Any:
        """Return what sandboxed code gets in place of a value that it knows by this name."""
        if is_constant(value):
            return value
        if isinstance(value, partial):
            return Proxy(name, type(value), call=self._admit_partial(name, value))
        library = library_of(value) if isinstance(value, FunctionType | BuiltinFunctionType | type) else None
        if library in ("torch", "math"):
            own_name = value.__name__.strip("_")
            if library == "math" or own_name in TRACED or own_name in _PURE_IN_TORCH:
                return value
            raise Unsupported(REASONS_TO_SKIP.get(own_name, f"it uses {name}"))
        if isinstance(value, FunctionType):
            return Proxy(name, FunctionType, call=partial(self.call, value))
        if isinstance(value, torch.Tensor):
            raise Unsupported(f"it uses {name}, a tensor from outside the module")
        call = partial(self._call_module, name, value) if isinstance(value, nn.Module) else None
        return Proxy(name, type(value), read=partial(self._read, name, value), call=call)

    def _watch(self, read: Callable[..., Any], owner: Any, *args: Any) -> Any:
        """Return `read(owner, *args)`, and make the trace depend on that value."""
        return self._guard((read, id(owner), *args), partial(read, owner, *args))

    def _admit_all(self, table: dict[str, Any]) -> dict[str, Any]:
        self._watch(len, table)
        return {name: self.admit(name, self._watch(dict.get, table, name)) for name in table}

    def _admit_partial(self, name: str, function: partial[Any]) -> Callable[..., Any]:
        args = [self.admit(name, value) for value in function.args]
        return partial(self.admit(name, function.func), *args, **self._admit_all(function.keywords))

    def _read(self, owner_name: str, owner: Any, name: str) -> Any:
        if isinstance(inspect.getattr_static(type(owner), name, None), property):
            raise Unsupported(f"it reads {owner_name}.{name}, which is computed")
        return self.admit(f"{owner_name}.{name}", self._watch(getattr, owner, name))

    def _call_module(self, name: str, module: nn.Module, /, *args: Any, **options: Any) -> Any:
        """Call a module that is no child of the traced one, as Transformers keeps its global `gelu`."""
        if not self._watch(is_bare, module) or type(module).__call__ is not nn.Module.__call__:
            raise Unsupported(f"it calls {name}, which does more than its forward")
        return self.call(self._watch(getattr, type(module), "forward"), self.admit(name, module), *args, **options)

    def _read_global(self, namespace: dict[str, Any], name: str) -> Any:
        value = self._watch(dict.get, namespace, name)
        if name in namespace:
            return self.admit(name, value)
        if name in _PURE_BUILT_INS:
            return getattr(builtins, name)
        if name in _PROXY_AWARE_BUILT_INS:
            return _PROXY_AWARE_BUILT_INS[name]
        raise Unsupported(f"it uses {name}, which is not an operation of PyTorch")

    def call(self, function: Any, /, *args: Any, **options: Any) -> Any:
        """Call a Python function in the sandbox."""
        if not isinstance(function, FunctionType) or set(function.__code__.co_freevars) - {"__class__"}:
            raise Unsupported("its code is wrapped, or uses variables of an enclosing function")
        code, defaults = self._watch(getattr, function, "__code__"), self._watch(getattr, function, "__defaults__")
        _check_code(code)
        names = _Globals(partial(self._read_global, function.__globals__))
        empty_cells = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(code, names, None, tuple(self.admit("a default", x) for x in defaults or ()), empty_cells)
        if code.co_kwonlyargcount:
            copy.__kwdefaults__ = self._admit_all(self._watch(getattr, function, "__kwdefaults__") or {})
        result = copy(*args, **options)
        if len(names) > 1:
            raise Unsupported("it sets a global variable")
        return result
