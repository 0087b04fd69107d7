"""From a program to the text of an LLVM module."""

from typing import NamedTuple

from nonlin.graph.program import Program
from nonlin.targets.llvm.builder import module
from nonlin.targets.llvm.elementwise import print_elementwise
from nonlin.targets.llvm.kernel import Kernel, Variant
from nonlin.targets.llvm.rows import print_across, print_along


class Printed(NamedTuple):
    text: str
    operations: int  # for each vector of elements


def print_kernel(program: Program, variant: Variant) -> Printed:
    kernel = Kernel(program, variant)
    if not program.spans_rows:
        print_elementwise(kernel)
    elif variant.across:
        print_across(kernel, reduces=program.reduces)
    else:
        print_along(kernel, reduces=program.reduces)
    return Printed(module(kernel.function), sum(bool(node.args) for node in kernel.nodes))
