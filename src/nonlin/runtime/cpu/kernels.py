"""Compile each variant of a program once."""

from typing import NamedTuple

from nonlin.graph.program import Program
from nonlin.runtime.cpu.jit import Code
from nonlin.targets.llvm.kernel import KERNEL_NAME, Variant
from nonlin.targets.llvm.printer import print_kernel


class Compiled(NamedTuple):
    code: Code
    address: int
    cost: float  # a rough time for each element, in ns, which decides when threads pay


def compiled(program: Program, variant: Variant) -> Compiled:
    def build() -> Compiled:
        text, operations = print_kernel(program, variant)
        code = Code(text, KERNEL_NAME)
        lanes = min(variant.isa.lanes(variant.precision), 256 // variant.precision.width)
        moves = sum(3 if access.step == 1 else 0 if access.step == 0 else 2 * lanes for access in variant.operands)
        return Compiled(code, code.addresses[0], 0.11 * max(operations + moves, 1) / lanes)

    return program.cached(variant, build)
