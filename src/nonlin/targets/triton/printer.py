"""Print a program as the source of a Triton kernel, by the strategy that the planner has chosen."""

from collections.abc import Callable

from nonlin.graph.program import Program
from nonlin.targets.triton import long_rows, whole_tiles
from nonlin.targets.triton.body import KernelBody
from nonlin.targets.triton.variant import Strategy, Variant, alignment
from nonlin.targets.triton.writer import KernelSource

_PRINTERS: dict[Strategy, Callable[[KernelBody], None]] = {
    "whole": whole_tiles.print_whole,
    "single_pass": long_rows.print_single_pass,
    "looped": long_rows.print_looped,
    "reduce": long_rows.print_reduce,
    "fold": long_rows.print_fold,
    "finish": long_rows.print_finish,
}


def print_kernel(program: Program, variant: Variant) -> KernelSource:
    body = KernelBody(program, variant)
    _PRINTERS[variant.strategy](body)
    alignments = {
        f"operand{operand}": alignment(access.format, variant.vector_width)
        for operand, access in enumerate(variant.operands)
        if variant.is_vectorized(access) and access.pair != "odd"
    }
    options = {"num_warps": variant.warps, "maxnreg": variant.registers}
    return body.writer.kernel_source(program.name, variant.strategy, alignments, **options)
