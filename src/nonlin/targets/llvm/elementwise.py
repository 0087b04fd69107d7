"""The kernel of an elementwise program. Its only reductions are the sums of gradients."""

from functools import partial

from nonlin.targets.llvm.builder import Word
from nonlin.targets.llvm.evaluation import evaluate
from nonlin.targets.llvm.formats import item_size
from nonlin.targets.llvm.kernel import Kernel
from nonlin.targets.llvm.memory import CACHE_LINE
from nonlin.targets.llvm.rows import Along
from nonlin.targets.llvm.versions import Versions

_WORTH_ALIGNING = 2048  # elements


def unroll_for(nodes: int) -> int:
    """Enough independent vectors to hide latency, without making a long formula slow to compile."""
    return 4 if nodes < 256 else 2 if nodes < 1000 else 1


def _head(kernel: Kernel, row: Word) -> Word:
    """The elements before the first output reaches a cache line. A store that straddles two lines is slower."""
    function, first = kernel.function, len(kernel.inputs)
    # The order of a sum must not depend on addresses.
    is_summing = any(kernel.per_row) or any(access.summed for access in kernel.variant.operands)
    if (access := kernel.variant.operands[first]).step != 1 or is_summing:
        return function.constant(0)
    gap = (0 - (kernel.addresses[first] + row * kernel.row_strides[first])) & (CACHE_LINE - 1)
    return function.choose(kernel.length >= _WORTH_ALIGNING, gap // item_size(access.format), 0)


def _print_stretch(row: Word, start: Word, count: Word, unroll: int, kernel: Kernel) -> None:
    strides = zip(kernel.row_strides, kernel.strides, strict=True)
    streams = kernel.streams([row * down + start * along for down, along in strides], kernel.strides)
    shared = kernel.shared_inputs(streams, lambda access: access.step == 0)
    evaluate(kernel.vectors, [root for each in kernel.schedule.passes for root in each.roots], shared)
    Along(kernel, streams, count, unroll).run(shared)


def print_elementwise(versions: Versions, unroll: int) -> None:
    """Cover each row in stretches: first its head, if it has one, and then the rest."""
    kernel, function = versions.kernel, versions.kernel.function
    with function.loop(0, kernel.rows) as row:
        head = _head(kernel, row)
        start = function.variable(0)
        count = function.variable(function.choose(head, head, versions.next_count(kernel.length)))
        with function.repeat() as leave_if:
            versions.print_work(partial(_print_stretch, row, start.word, count.word, unroll), count.word)
            start.set(start.word + count.word)
            leave_if(start.word >= kernel.length)
            count.set(versions.next_count(kernel.length - start.word))
