"""An activation as a C function, for SciPy's integrators."""

import ctypes
import math
from typing import Any

from nonlin.api.base import Activation
from nonlin.catalogue.spellings import get
from nonlin.graph.float_mode import default_float_mode
from nonlin.graph.node import placeholder, substitute
from nonlin.graph.ops import where
from nonlin.graph.primitive import DOUBLE
from nonlin.graph.program import Program
from nonlin.scalars.programs import preset_numbers, scalar_program

_Integrand = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int, ctypes.POINTER(ctypes.c_double))


def _variadic_program(f: Activation, order: int) -> Program:
    """Build a program that takes a count and then each argument. Those beyond the count get their preset values."""
    program, requirements = scalar_program(f, f.definition.signature.parameters, order)
    presets, count = preset_numbers(f), placeholder("count")
    if arrays := [name for name in f.bound if name not in presets]:
        raise ValueError(f"an integrand needs one number for {arrays[0]} of {f.__name__}, not an array")
    (result,) = program.outputs
    for holds in requirements.values():
        result = where(holds, result, math.nan)
    inputs = sorted(program.inputs, key=lambda x: list(f.definition.signature.parameters).index(x.attr.name))
    chosen = {x: where(count > place, x, presets.get(x.attr.name, math.nan)) for place, x in enumerate(inputs)}
    needed = max(place for place, x in enumerate(inputs, 1) if x.attr.name not in presets)
    result = where((count >= needed) & (count <= len(inputs)), substitute([result], chosen)[0], math.nan)
    return Program(program.name, [count, *inputs], [result])


def _print_entry(argument_count: int) -> str:
    """Print the LLVM IR of `double integrand(int n, double *values)`, which reads no more than n values."""
    lines = ["%count = sitofp i32 %n to double", "%word = bitcast double %count to i64"]
    for k in range(argument_count):
        lines += [
            f"%is_given{k} = icmp sgt i32 %n, {k}",
            f"%place{k} = select i1 %is_given{k}, i64 {k}, i64 0",
            f"%at{k} = getelementptr double, ptr %values, i64 %place{k}",
            f"%word{k} = load i64, ptr %at{k}",
        ]
    words = "".join(f", i64 %word{k}" for k in range(argument_count))
    lines += [f"%bits = call i64 @formula(i64 %word{words})", "%y = bitcast i64 %bits to double", "ret double %y"]
    return "\n".join(["\ndefine double @integrand(i32 %n, ptr %values) #0 {", *lines, "}"])


@default_float_mode()
def low_level_callable(function: Activation | str, *, order: int = 0) -> Any:
    """A `scipy.LowLevelCallable`, which `quad`, `dblquad` and `nquad` call with no Python in between.

    It computes an elementwise or gated activation in float64, or with `order` 1 or 2 that derivative. The integrator's
    `args` are the further positional arguments. A C function cannot raise, so a missing, spare or meaningless one gives
    NaN.

    >>> import nonlin as nl, scipy.integrate
    >>> round(scipy.integrate.quad(nl.low_level_callable(nl.leaky_relu), -2, 2, args=(0.25,))[0], 12)
    1.5
    """
    from scipy import LowLevelCallable

    from nonlin.runtime.cpu.jit import Code, instruction_set
    from nonlin.targets.llvm.scalar import scalar_module

    program = _variadic_program(get(function), order)
    text = scalar_module("formula", program, DOUBLE, fused=instruction_set().fused)
    code = Code(text + _print_entry(len(program.inputs) - 1), "integrand")
    pointer = _Integrand(*code.addresses)
    vars(pointer)["code"] = code  # which is freed with the callable
    return LowLevelCallable(pointer)
