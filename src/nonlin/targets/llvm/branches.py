"""Print `rarely`. Its slow side is behind a branch, yet selected lane by lane: no element feels its neighbours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

from nonlin.graph.node import Node, walk
from nonlin.graph.rare import usual_args
from nonlin.targets.llvm.builder import Slot, Word

if TYPE_CHECKING:
    from nonlin.targets.llvm.vectors import Known, Vectors

COLD = 'call void asm sideeffect "", ""() cold'  # LLVM then gives the registers to the usual path
_LONGEST_UNROLLED = 36  # operations


def each(operation: Callable[..., str], *args: list[str]) -> list[str]:
    """Apply an operation to each vector of an unrolled step."""
    return [operation(*(arg[copy % len(arg)] for arg in args)) for copy in range(max(map(len, args), default=1))]


def assign(slots: Sequence[Slot], values: Sequence[str]) -> None:
    for slot, value in zip(slots, values, strict=True):
        slot.set(value)


def in_any_lane(vectors: Vectors, tests: Sequence[str]) -> Word:
    lanes = vectors.emit(f"bitcast {vectors.truths} {reduce(partial(vectors.apply, 'or'), tests)} to i{vectors.lanes}")
    return vectors.function.word(f"zext i{vectors.lanes} {lanes} to i64")


def least(vectors: Vectors, patterns: Sequence[str]) -> str:
    """Of unsigned integers."""
    name, kind = f"umin.{vectors.suffix(vectors.integer)}", vectors.integers
    return reduce(lambda a, b: vectors.function.intrinsic(name, kind, (kind, a), (kind, b)), patterns)


def _merged(vectors: Vectors, test: Node, known: Known) -> list[str]:
    """Tests that hold in the same lanes. To find a small size among several vectors, only the least is compared."""
    if test.op != "lt" or test.args[0].op != "abs" or test.args[1].op != "const" or test.args[0] not in known:
        return known[test]
    size = least(vectors, list(map(vectors.to_bits, known[test.args[0]])))
    return [vectors.apply("lt", vectors.from_bits(size), vectors.constant(test.args[1].attr))]


def print_rarely(vectors: Vectors, nodes: Sequence[Node], known: Known) -> None:
    """Add nodes that share a test to `known`, which holds that, their fast sides, and the leaves of the slow ones."""
    test, slow = nodes[0].args[0], [node.args[1] for node in nodes]
    given = {found: known[found] for found in walk(nodes, lambda n: () if n in known else n.args) if found in known}
    copies = max(map(len, given.values()))

    def spread(values: list[str]) -> list[str]:
        return values * (copies // len(values))

    def selected(inner: Known) -> list[list[str]]:
        vectors.evaluate(slow, inner)
        return [each(vectors.select, *(inner[arg] for arg in node.args)) for node in nodes]

    results = [[Slot(vectors.function, vectors.floats, x) for x in spread(known[node.args[2]])] for node in nodes]
    work = [found for found in walk(slow, lambda n: () if n in known else usual_args(n)) if found not in known]
    is_long = any(found.op == "call" for found in work) or sum(bool(n.args) for n in work) > _LONGEST_UNROLLED
    with vectors.function.when(in_any_lane(vectors, _merged(vectors, test, known))):
        vectors.function.do(COLD)
        if is_long and copies > 1:
            _in_turn(vectors, given, results, selected)
        else:
            for slots, values in zip(results, selected(given), strict=True):
                assign(slots, spread(values))
    known.update({node: [slot.get() for slot in slots] for node, slots in zip(nodes, results, strict=True)})


def _in_turn(
    vectors: Vectors, given: Known, results: list[list[Slot]], compute: Callable[..., list[list[str]]]
) -> None:
    """Loop over the vectors of an unrolled step, which compiles sooner than printing each."""

    def advance(queue: list[Slot], last: str) -> None:
        assign(queue, [*(slot.get() for slot in queue[1:]), last])

    queues = {
        node: [Slot(vectors.function, vectors.truths if node.is_logical else vectors.floats, x) for x in values]
        for node, values in given.items()
        if len(values) > 1
    }
    with vectors.function.loop(0, len(results[0])):
        values = compute(given | {node: [queue[0].get()] for node, queue in queues.items()})
        for queue, value in zip(results, values, strict=True):
            advance(queue, *value)
        for queue in queues.values():
            advance(queue, "poison")
