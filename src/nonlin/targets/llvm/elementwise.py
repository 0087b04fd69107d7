"""The kernel of an elementwise program. Its only reductions are the sums of gradients."""

from nonlin.targets.llvm.builder import Word
from nonlin.targets.llvm.evaluation import evaluate
from nonlin.targets.llvm.formats import item_size
from nonlin.targets.llvm.kernel import Kernel
from nonlin.targets.llvm.rows import Along

_WORTH_ALIGNING = 2048  # elements


def unroll_for(nodes: int) -> int:
    """Enough independent vectors to hide latency, without making a long formula slow to compile."""
    return 4 if nodes < 200 else 2 if nodes < 1000 else 1


def _head(kernel: Kernel, row: Word) -> Word:
    """The elements before the first output reaches a cache line. A store that straddles two lines is slower."""
    function, first = kernel.function, len(kernel.inputs)
    # The order of a sum must not depend on addresses.
    is_summing = any(kernel.per_row) or any(access.summed for access in kernel.variant.operands)
    if (access := kernel.variant.operands[first]).step != 1 or is_summing:
        return function.constant(0)
    gap = (0 - (kernel.addresses[first] + row * kernel.row_strides[first])) & 63
    return function.choose(kernel.length >= _WORTH_ALIGNING, gap // item_size(access.format), 0)


def print_elementwise(kernel: Kernel, unroll: int) -> None:
    function = kernel.function
    with function.loop(0, kernel.rows) as row:
        shared = kernel.shared_inputs(kernel.row_streams(row), lambda access: access.step == 0)
        evaluate(kernel.vectors, [root for each in kernel.schedule.passes for root in each.roots], shared)
        head = _head(kernel, row)
        with function.loop(head == 0, 2) as is_body:
            start = is_body * head
            strides = zip(kernel.row_strides, kernel.strides, strict=True)
            streams = kernel.streams([row * down + start * along for down, along in strides], kernel.strides)
            Along(kernel, streams, function.choose(is_body, kernel.length - head, head), unroll).run(shared)
