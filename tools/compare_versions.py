"""Check that a kernel's plain and guarded versions give the same bits on all 2³² float32 inputs.

A processor that stalls on subnormals switches between the two as it runs (see targets/llvm/versions.py), and
tools/sweep.py checks the errors of whichever it runs. Run this after changing a recipe that reads `Machine.stalls`, for
NONLIN_ISA=avx512 and avx2. The default formulas cover every such recipe.
"""

import argparse
import ctypes
import sys
from collections.abc import Callable

import numpy as np

import nonlin as nl
from nonlin.graph.primitive import SINGLE
from nonlin.graph.program import Program
from nonlin.runtime.cpu import jit
from nonlin.targets.llvm.kernel import KERNEL_NAME, Variant
from nonlin.targets.llvm.memory import Access
from nonlin.targets.llvm.printer import print_kernel
from nonlin.targets.llvm.versions import GUARDED_CALLS

FORMULAS = {"expm1": np.expm1, "log1p": np.log1p, "log": np.log, "normal_cdf": nl.normal_cdf}
NAMES = ["sigmoid", "tanh", "silu", "gelu", "elu", "mish", "exponential", "squareplus", *FORMULAS]
BLOCK = 1 << 15  # values, which stay in the cache


def value_and_slope(name: str) -> Program:
    f = nl.activation(lambda x: FORMULAS[name](x)) if name in FORMULAS else nl.get(name)
    value = f.definition.specialised(())
    return Program(name, value.inputs, [*value.outputs, *value.derivative().outputs])


def runner(program: Program, x: np.ndarray, *, guarded: bool) -> Callable[[], np.ndarray]:
    """A function that runs one version on what `x` then holds."""
    variant = Variant(jit.instruction_set()._replace(stalls=guarded), SINGLE, (Access("float32", 1),) * 3)
    code, y = (
        jit.Code(print_kernel(program, variant).text, KERNEL_NAME, GUARDED_CALLS),
        np.empty((2, BLOCK), np.float32),
    )
    tables = np.array([[array.ctypes.data, 0, 4] for array in (x, *y)], np.int64).T.copy()
    kernel, addresses = (
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(code.addresses[0]),
        [t.ctypes.data for t in tables],
    )

    def run(_alive: object = tables) -> np.ndarray:
        if guarded:
            ctypes.c_int64.from_address(code.addresses[1]).value = 1
        kernel(*addresses, 1, BLOCK)
        return y

    return run


def count_differences(program: Program) -> int:
    patterns, count = np.arange(BLOCK, dtype=np.uint32), 0
    plain, guarded = (runner(program, patterns, guarded=flag) for flag in (False, True))
    for _ in range(2**32 // BLOCK):
        a, b = plain(), guarded()
        if (differs := a.view(np.uint32) != b.view(np.uint32)).any():
            count += np.count_nonzero(differs & ~(np.isnan(a) & np.isnan(b)))
        patterns += np.uint32(BLOCK)
    return count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    total = 0
    for name in parser.parse_args().names:
        total += (count := count_differences(value_and_slope(name)))
        print(f"{jit.instruction_set().name} {name}: {count} values and slopes differ", flush=True)
    return int(total > 0)


if __name__ == "__main__":
    sys.exit(main())
