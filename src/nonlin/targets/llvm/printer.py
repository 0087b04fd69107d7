"""Print a program as the text of an LLVM module."""

import operator
from typing import NamedTuple

from nonlin.graph.float_mode import default_float_mode
from nonlin.graph.node import walk
from nonlin.graph.partition import Partition
from nonlin.graph.program import Program
from nonlin.graph.rare import usual_args
from nonlin.graph.schedule import Loop
from nonlin.targets.emitter import lowered
from nonlin.targets.llvm.batches import print_grouped
from nonlin.targets.llvm.builder import Function, module
from nonlin.targets.llvm.elementwise import print_elementwise, unroll_for
from nonlin.targets.llvm.float_mode import in_default_mode
from nonlin.targets.llvm.kernel import KERNEL_NAME, Kernel, KernelArguments, Variant
from nonlin.targets.llvm.pieces import partitioned, piece_kernel, print_calls
from nonlin.targets.llvm.rows import print_across, print_along
from nonlin.targets.llvm.subnormals import guarded_products
from nonlin.targets.llvm.versions import SwitchingVersions, Versions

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


def _print_loops(versions: Versions, unroll: int) -> None:
    traversal = versions.kernel.variant.traversal
    with versions.around_loops():
        if traversal == "flat":
            print_elementwise(versions, unroll)
        else:
            _ROW_PRINTERS[traversal](versions)


def _needs_guards(program: Program, variant: Variant) -> bool:
    """Whether the kernel has a version for subnormals that differs from the plain one."""
    machines = variant.isa.machines(variant.precision)
    if len(machines) == 1:
        return False
    plain, guarded = (lowered(program, machine) for machine in machines)
    products = [node for node in walk(guarded) if node.per_element]
    return any(map(operator.is_not, plain, guarded)) or bool(guarded_products(guarded, products))


def _print_whole(function: Function, program: Program, variant: Variant) -> list[Kernel]:
    needs_guards = _needs_guards(program, variant)
    with in_default_mode(function, variant.isa.family, watches_subnormals=needs_guards):
        arguments = KernelArguments.of(function, variant)
        plain = Kernel(function, arguments, program, variant._replace(isa=variant.isa._replace(stalls=False)))
        if needs_guards:
            versions: Versions = SwitchingVersions(plain, Kernel(function, arguments, program, variant))
        else:
            versions = Versions(plain)
        _print_loops(versions, unroll_for(len(plain.nodes)))
    return [plain]


def _print_in_pieces(function: Function, parts: Partition, variant: Variant) -> list[Kernel]:
    """Pieces have one version each, since compiling them takes long already."""
    kernels = [piece_kernel(f"piece{index}", piece, parts, variant) for index, piece in enumerate(parts.pieces)]
    unroll = unroll_for(sum(len(kernel.nodes) for kernel in kernels))
    for kernel in kernels:
        _print_loops(Versions(kernel), unroll)
    with in_default_mode(function, variant.isa.family):
        print_calls(function, [kernel.function for kernel in kernels], variant)
    return kernels


@default_float_mode()
def print_kernel(program: Program, variant: Variant) -> Printed:
    """A module whose function KERNEL_NAME has the signature that `targets.llvm.kernel` describes."""
    function = Function(KERNEL_NAME, 5)
    parts = partitioned(program, variant.isa.machine(variant.precision))
    kernels = _print_whole(function, program, variant) if parts is None else _print_in_pieces(function, parts, variant)
    if variant.bypasses_cache:
        function.do("fence seq_cst")  # such stores are not ordered otherwise
    functions = dict.fromkeys([*(kernel.function for kernel in kernels), function])
    return Printed(module(*functions), sum(map(_operations, kernels)))
