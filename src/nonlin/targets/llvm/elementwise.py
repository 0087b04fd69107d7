"""The kernel of a program without reductions."""

from nonlin.targets.llvm.kernel import Kernel
from nonlin.targets.llvm.memory import Span, Stream


def _unroll(kernel: Kernel) -> int:
    """Enough independent vectors to hide latency, without making a long formula slow to compile."""
    size = len(kernel.nodes)
    return 4 if size < 200 else 2 if size < 1000 else 1


def _bypass_cache(inputs: list[Stream], outputs: list[Stream]) -> None:
    """It saves reading each line before it is written, so it gains nothing in place."""
    for output in outputs:
        output.bypasses_cache = (output.base & 15) == 0
        for source in inputs:
            output.bypasses_cache &= source.base != output.base


def print_elementwise(kernel: Kernel) -> None:
    with kernel.function.loop(0, kernel.rows) as row:
        streams = kernel.row_streams(row)
        if kernel.variant.bypasses_cache:
            _bypass_cache(streams[: len(kernel.inputs)], streams[len(kernel.inputs) :])
        shared = kernel.shared_inputs(streams, lambda access: access.step == 0)
        kernel.vectors.evaluate(kernel.outputs, shared)

        def step(spans: list[Span]) -> None:
            kernel.write(kernel.compute(kernel.outputs, shared, streams, spans), streams, spans)

        kernel.sweep(kernel.length, _unroll(kernel), step)
    if kernel.variant.bypasses_cache:
        kernel.function.do("fence seq_cst")  # such stores are not ordered otherwise
