"""Print a program as the text of an LLVM module."""

from typing import NamedTuple

from nonlin.graph.float_mode import default_float_mode
from nonlin.graph.node import walk
from nonlin.graph.program import Program
from nonlin.graph.rare import usual_args
from nonlin.graph.schedule import Loop
from nonlin.targets.llvm.builder import Function, module
from nonlin.targets.llvm.elementwise import print_elementwise, unroll_for
from nonlin.targets.llvm.float_mode import in_default_mode
from nonlin.targets.llvm.kernel import KERNEL_NAME, Arguments, Kernel, Variant
from nonlin.targets.llvm.pieces import partitioned, piece_kernel, print_calls
from nonlin.targets.llvm.rows import print_across, print_along, print_grouped

_ROW_PRINTERS = {"along": print_along, "grouped": print_grouped, "across": print_across}
_USUAL_ITERATIONS = 6  # of a search along a row


class Printed(NamedTuple):
    text: str
    operations: int  # for each vector of elements


def _operations(kernel: Kernel) -> int:
    in_loops = [each for step in kernel.schedule.steps if isinstance(step, Loop) for each in step.passes]
    repeated = (_USUAL_ITERATIONS - 1) * sum(len(each.work) for each in in_loops)
    nodes = walk(kernel.outputs, lambda node: node.args if node.per_element else usual_args(node))  # no guarded pass
    return len([node for node in nodes if node.args]) + repeated


def _print_loops(kernel: Kernel, unroll: int) -> None:
    if kernel.variant.traversal == "flat":
        print_elementwise(kernel, unroll)
    else:
        _ROW_PRINTERS[kernel.variant.traversal](kernel)


@default_float_mode()
def print_kernel(program: Program, variant: Variant) -> Printed:
    """A module whose function KERNEL_NAME has the signature that `targets.llvm.kernel` describes."""
    function, callees = Function(KERNEL_NAME, 5), []
    parts = partitioned(program, variant.isa.machine(variant.precision))
    with in_default_mode(function, variant.isa.family):
        if parts is None:
            kernels = [Kernel(function, Arguments.of(function, variant), program, variant)]
        else:
            kernels = [piece_kernel(f"piece{i}", piece, parts, variant) for i, piece in enumerate(parts.pieces)]
            callees = [kernel.function for kernel in kernels]
            print_calls(function, callees, variant)
        unroll = unroll_for(sum(len(kernel.nodes) for kernel in kernels))
        for kernel in kernels:
            _print_loops(kernel, unroll)
        if variant.bypasses_cache:
            function.do("fence seq_cst")  # such stores are not ordered otherwise
    return Printed(module(*callees, function), sum(map(_operations, kernels)))
