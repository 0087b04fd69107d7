"""Activations inside `numba.njit`. Numba imports this through its entry point, so importing nonlin never does.

Each activation is a Numba type that can be called. A call becomes nonlin's own LLVM function, which is inlined. That
function lies in a separate module, so `fastmath=True` does not apply to it.
"""

import hashlib
import inspect
import pickle
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils, errors, typing
from numba.np.npyimpl import numpy_ufunc_kernel

from nonlin.api.base import Activation
from nonlin.api.binding import check_names
from nonlin.api.definition import Definition
from nonlin.graph.float_mode import default_float_mode
from nonlin.graph.primitive import DOUBLE, SINGLE, Precision
from nonlin.graph.program import Program
from nonlin.scalars.programs import preset_numbers, scalar_program
from nonlin.targets.llvm.scalar import scalar_module

_WORD = ir.IntType(64)


def init() -> None:
    """Numba's entry point. Importing this module has done the work."""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


@lru_cache(maxsize=256)
def _fingerprint(definition: Definition) -> bytes:
    return _digest(pickle.dumps((definition.program, definition.signature, definition.requires))).encode()


class ActivationType(types.Callable, types.Dummy):  # type: ignore[misc]
    """The Numba type of an activation, or of its method `derivative`. The type says everything, so values are empty."""

    def __init__(self, activation: Activation, is_derivative: bool = False) -> None:
        self.activation, self.is_derivative = activation, is_derivative
        # Numba tells types apart by name, in symbols and in its disk cache too.
        digest = _digest(_fingerprint(activation.definition) + pickle.dumps(activation.bound))
        name = f"{activation.__name__}.derivative" if is_derivative else activation.__name__
        super().__init__(f"activation({name}, {digest})")

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, sig: Any) -> type:
        return ActivationType

    def get_call_type(self, context: Any, args: Sequence[Any], kws: Mapping[str, Any]) -> Any:
        f, kind = self.activation, inspect.Parameter.POSITIONAL_OR_KEYWORD
        names, options = list(f.definition.signature.parameters), dict(kws)
        if self.is_derivative:
            names.append("order")
        try:
            check_names(f"In compiled code, {f.__name__}", options, names)
            order = {"order": options.pop("order")} if "order" in options else {}
            given = f.definition.signature.bind_partial(*args, **options).arguments | order
            call = _TypedCall(self, given)
        except (TypeError, ValueError) as error:
            raise errors.TypingError(str(error)) from None
        signature = typing.signature(call.result, *(given.get(name, types.Omitted(None)) for name in names), recvr=self)
        return signature.replace(pysig=inspect.Signature([inspect.Parameter(x, kind, default=None) for x in names]))


def _element(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, types.Array) else kind


class _TypedCall:
    """The program of a call, and the types of its operands and result. `given` holds the types of the arguments."""

    def __init__(self, callee: ActivationType, given: Mapping[str, Any]) -> None:
        f = self.activation = callee.activation
        order = getattr(given.get("order", types.literal(1)), "literal_value", None) if callee.is_derivative else 0
        if callee.is_derivative and order not in (1, 2):
            raise ValueError("in compiled code, order must be written out as 1 or 2")
        self.program, self.requirements = scalar_program(f, given, order or 0)
        presets = preset_numbers(f)
        self.arrays = {name: np.array(x, float) for name, x in f.bound.items() if name not in {*given, *presets}}
        known = {name: extending.typeof_impl(x, None).copy(readonly=True) for name, x in self.arrays.items()}
        known.update(given)
        self.operands = {}
        for name in (node.attr.name for node in self.program.inputs):
            if name not in known:
                raise TypeError(f"{f.__name__} is missing {name}")
            self.operands[name] = kind = types.unliteral(known[name])
            if not isinstance(_element(kind), types.Float | types.Integer | types.Boolean):
                raise TypeError(f"{f.__name__}, argument {name}: expected real numbers, not {kind}")
        # As in NumPy, a number never widens an array, an integer never widens a number, and a parameter does neither.
        data = [self.operands[name] for name in f.inputs]
        deciding_types = [x.dtype for x in data if isinstance(x, types.Array)] or [
            x for x in data if x in types.real_domain
        ]
        self.element = types.float32 if set(deciding_types) == {types.float32} else types.float64
        arrays = [x for x in self.operands.values() if isinstance(x, types.Array)]
        layout = "F" if {x.layout for x in arrays} == {"F"} else "C"
        self.result = types.Array(self.element, max(x.ndim for x in arrays), layout) if arrays else self.element

    def emit_scalar_call(self, context: Any, builder: Any, *values: Any) -> Any:
        kinds = map(_element, self.operands.values())
        wide = [context.cast(builder, x, kind, types.float64) for x, kind in zip(values, kinds, strict=True)]
        precision = SINGLE if self.element == types.float32 else DOUBLE
        for text, holds in self.requirements.items():
            verdict = _emit_inlined(context, builder, Program("holds", self.program.inputs, [holds]), precision, wide)
            with cgutils.if_unlikely(builder, builder.fcmp_ordered("==", verdict, verdict.type(0))):
                context.call_conv.return_user_exc(builder, ValueError, (f"{self.activation.__name__} needs {text}",))
        result = _emit_inlined(context, builder, self.program, precision, wide)
        return context.cast(builder, result, types.float64, self.element)


@cache
def _library(codegen: Any, text: str) -> tuple[str, Any]:
    """Compile a function, and name it after its code, so that two in Numba's disk cache cannot be confused."""
    name = f"nonlin_{_digest(text.encode())}"
    library = codegen.create_library(name)
    text = text.replace("@formula(", f"@{name}(") + "\nattributes #0 = { alwaysinline nounwind }"
    library.add_llvm_module(binding.parse_assembly(text))
    return name, library


@default_float_mode()
def _emit_inlined(context: Any, builder: Any, program: Program, precision: Precision, values: Sequence[Any]) -> Any:
    triple, _, features = context.codegen().magic_tuple()
    fused = "+fma" in features.split(",") or triple.startswith(("aarch64", "arm64"))
    name, library = _library(context.codegen(), scalar_module("formula", program, precision, fused=fused))
    context.add_linking_libs([library])
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_WORD, [_WORD] * len(values)), name)
    return builder.bitcast(builder.call(function, [builder.bitcast(x, _WORD) for x in values]), ir.DoubleType())


@extending.lower_builtin(ActivationType, ActivationType, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _lower_call(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
    callee, *kinds = signature.args
    names = [*callee.activation.definition.signature.parameters, "order"]
    call = _TypedCall(
        callee, {name: x for name, x in zip(names, kinds, strict=False) if not isinstance(x, types.Omitted)}
    )
    known = dict(zip(names, arguments[1:], strict=False))
    known |= {name: context.make_constant_array(builder, call.operands[name], x) for name, x in call.arrays.items()}
    values = [known[name] for name in call.operands]
    if not isinstance(call.result, types.Array):
        return call.emit_scalar_call(context, builder, *values)
    # Numba's own loop for ufuncs broadcasts the operands and allocates the result.
    ufunc = SimpleNamespace(__name__=callee.activation.__name__, nin=len(values), nout=1)
    kernel = SimpleNamespace(generate=lambda *numbers: call.emit_scalar_call(context, builder, *numbers))
    loop = typing.signature(call.result, *call.operands.values())
    return numpy_ufunc_kernel(context, builder, loop, values, ufunc, lambda *_: kernel)


@extending.infer_getattr
class _Attributes(typing.templates.AttributeTemplate):  # type: ignore[misc]
    key = ActivationType

    def resolve_derivative(self, owner: ActivationType) -> ActivationType | None:
        return None if owner.is_derivative else ActivationType(owner.activation, is_derivative=True)


extending.register_model(ActivationType)(extending.models.OpaqueModel)
extending.typeof_impl.register(Activation)(lambda activation, _: ActivationType(activation))
extending.unbox(ActivationType)(lambda kind, activation, c: extending.NativeValue(c.context.get_dummy_value()))
extending.lower_getattr(ActivationType, "derivative")(lambda context, *_: context.get_dummy_value())
