"""From a program to the text of an LLVM module."""

from typing import NamedTuple

from nonlin.graph.float_mode import default_float_mode
from nonlin.graph.program import Program
from nonlin.graph.schedule import Loop
from nonlin.targets.llvm.builder import module
from nonlin.targets.llvm.elementwise import print_elementwise
from nonlin.targets.llvm.float_mode import in_default_mode
from nonlin.targets.llvm.kernel import Kernel, Variant
from nonlin.targets.llvm.rows import print_abreast, print_across, print_along

_PRINTERS = {"flat": print_elementwise, "along": print_along, "abreast": print_abreast, "across": print_across}
_USUAL_TURNS = 6


class Printed(NamedTuple):
    text: str
    operations: int  # for each vector of elements


@default_float_mode()
def print_kernel(program: Program, variant: Variant) -> Printed:
    kernel = Kernel(program, variant)
    with in_default_mode(kernel.function, variant.isa.family):
        _PRINTERS[variant.traversal](kernel)
        if variant.bypasses_cache:
            kernel.function.do("fence seq_cst")  # such stores are not ordered otherwise
    searching = [each for step in kernel.schedule.steps if isinstance(step, Loop) for each in step.passes]
    repeated = (_USUAL_TURNS - 1) * sum(len(each.work) for each in searching)
    return Printed(module(kernel.function), sum(bool(node.args) for node in kernel.nodes) + repeated)
