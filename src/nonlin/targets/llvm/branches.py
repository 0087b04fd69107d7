"""Print `rarely`. Its slow side is behind a branch, but is selected lane by lane, so no element affects another."""

from collections.abc import Callable, Sequence

from nonlin.graph.node import Node, walk
from nonlin.graph.rare import is_rare, usual_args
from nonlin.targets.emitter import pending
from nonlin.targets.llvm.builder import Slot, assign
from nonlin.targets.llvm.vectors import Registers, Vectors, for_each_copy, repeated

_LONGEST_UNROLLED = 36  # operations in a slow side
_COPIES_BITS = ("where", "min", "max", "neg", "abs", "copysign")


def _may_be_signalling(value: Node) -> bool:
    """Whether a signalling NaN in an input can reach this value. Any arithmetic makes it quiet."""
    sources = walk([value], lambda node: node.args if node.op in _COPIES_BITS else ())
    return any(node.op == "input" for node in sources)


def _merged_tests(vectors: Vectors, test: Node, known: Registers) -> list[str]:
    """Vectors that are true in some lane if any copy of `test` is. For |x| < c, only the least |x| is compared."""
    if test.op != "lt" or test.args[0].op != "abs" or test.args[1].op != "const":
        return known[test]
    (value,), limit = test.args[0].args, test.args[1].attr
    if value not in known or _may_be_signalling(value):
        return known[test]
    return [vectors.apply("lt", vectors.least_magnitude(known[value]), vectors.constant(limit))]


def print_rarely(
    vectors: Vectors, nodes: Sequence[Node], known: Registers, evaluate: Callable[[Sequence[Node], Registers], None]
) -> None:
    """Add nodes that share a test to `known`, which holds that test, their fast sides and their slow sides' leaves."""
    function, test, slow_sides = vectors.function, nodes[0].args[0], [node.args[1] for node in nodes]
    under = walk(nodes, lambda node: () if node in known else node.args)
    given = {node: known[node] for node in under if node in known}
    copies = max(map(len, given.values()))

    def select_sides(inner: Registers) -> list[list[str]]:
        evaluate(slow_sides, inner)
        return [for_each_copy(vectors.select, *(inner[arg] for arg in node.args)) for node in nodes]

    results = [[Slot(function, vectors.floats, x) for x in repeated(known[node.args[2]], copies)] for node in nodes]
    work = [node for node in pending(slow_sides, known, usual_args) if node.args]
    is_long = len(work) > _LONGEST_UNROLLED or any(node.op == "call" for node in work)
    with function.when(vectors.in_any_lane(_merged_tests(vectors, test, known))):
        # A short side, such as gelu's tail, runs often on wide inputs, so it keeps its share of the registers.
        if is_long or any(map(is_rare, slow_sides)):
            function.mark_cold()
        if is_long and copies > 1:
            _loop_over_copies(vectors, given, results, select_sides)
        else:
            for slots, values in zip(results, select_sides(given), strict=True):
                assign(slots, repeated(values, copies))
    for node, slots in zip(nodes, results, strict=True):
        known[node] = [slot.get() for slot in slots]


def _loop_over_copies(
    vectors: Vectors, given: Registers, results: list[list[Slot]], compute: Callable[[Registers], list[list[str]]]
) -> None:
    """Loop over the vectors of an unrolled step, rotating their registers. That compiles sooner than printing each."""

    def rotate(queue: list[Slot], last: str) -> None:
        assign(queue, [*(slot.get() for slot in queue[1:]), last])

    queues = {
        node: [Slot(vectors.function, vectors.truths if node.is_logical else vectors.floats, x) for x in values]
        for node, values in given.items()
        if len(values) > 1
    }
    with vectors.function.loop(0, len(results[0])):
        values = compute(given | {node: [queue[0].get()] for node, queue in queues.items()})
        for queue, (value,) in zip(results, values, strict=True):
            rotate(queue, value)
        for queue in queues.values():
            rotate(queue, "poison")
