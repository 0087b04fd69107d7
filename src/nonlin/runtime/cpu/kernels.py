"""Compile each variant of a program once."""

from typing import NamedTuple

from nonlin.graph.program import Program
from nonlin.runtime.cpu.jit import Code
from nonlin.targets.llvm.kernel import KERNEL_NAME, Variant
from nonlin.targets.llvm.printer import print_kernel


class Compiled(NamedTuple):
    """A kernel's machine code."""

    code: Code
    address: int
    cost: float  # a rough time for each element, in ns, which decides when threads pay


def compiled(program: Program, variant: Variant) -> Compiled:
    def build() -> Compiled:
        text, operations = print_kernel(program, variant)
        code = Code(text, KERNEL_NAME)
        # The cost is modelled on 256-bit vectors. A contiguous operand counts as 3 operations, and a gather 2 a lane.
        lanes = min(variant.isa.lanes(variant.precision), 256 // variant.precision.width)
        move_cost: dict[int | None, int] = {0: 0, 1: 3}
        moves = sum(move_cost.get(access.step, 2 * lanes) for access in variant.operands)
        return Compiled(code, code.addresses[0], 0.11 * max(operations + moves, 1) / lanes)

    return program.cached(variant, build)
