"""The kernel of a program without reductions."""

from nonlin.targets.llvm.kernel import Kernel
from nonlin.targets.llvm.memory import Span


def _unroll(kernel: Kernel) -> int:
    """Enough independent vectors to hide latency, without making a long formula slow to compile."""
    size = len(kernel.nodes)
    return 4 if size < 200 else 2 if size < 1000 else 1


def print_elementwise(kernel: Kernel) -> None:
    with kernel.function.loop(0, kernel.rows) as row:
        streams = kernel.row_streams(row)
        shared = kernel.shared_inputs(streams, lambda access: access.step == 0)
        kernel.vectors.evaluate(kernel.outputs, shared)

        def step(spans: list[Span]) -> None:
            kernel.write(kernel.compute(kernel.outputs, shared, streams, spans), streams, spans)

        kernel.sweep(kernel.length, _unroll(kernel), step)
