"""Make results and their gradients NaN where a parameter is meaningless, for parameters that no call can check."""

import math
from collections.abc import Callable, Sequence

from nonlin.graph.derivatives import mixes_row
from nonlin.graph.node import Node, const, make, walk
from nonlin.graph.ops import row_max, where
from nonlin.graph.program import ANY_EXTENT, Program, entry_leaves

Condition = tuple[Sequence[int], Callable[..., Node]]  # the positions of some inputs, and a test of those


def nan_unless(test: Node, y: Node, sources: Sequence[Node]) -> Node:
    """`y` where the test holds. Elsewhere it is NaN, and so is its derivative by each of the sources."""
    nan, own_leaves = const(math.nan), entry_leaves([y])
    slopes = []
    for x in sources:
        # A source that `y` only reduces must not give it a value for each entry. This sum is never computed.
        is_reduced = not entry_leaves([x]) <= own_leaves
        slopes += [make("row_sum", x, attr=ANY_EXTENT) if is_reduced else x, nan]
    return where(test, y, make("stated", nan, *slopes))


def guarded(program: Program, conditions: Sequence[Condition]) -> Program:
    """The program with each output NaN, or −1 if it is an integer, wherever an input that feeds it fails its test."""
    outputs = []
    for index, y in enumerate(program.outputs):
        nodes = walk([y])
        read = set(nodes)
        reduced = set(walk([node for node in nodes if mixes_row(node)]))
        passes = make("truth", attr=True)
        for positions, holds in conditions:
            tested = [program.inputs[position] for position in positions]
            if not read.isdisjoint(tested):
                test = holds(*tested)
                # One bad entry that is reduced spoils the whole row.
                passes &= test if reduced.isdisjoint(tested) else ~(row_max(~test) > 0)
        sources = [x for x in program.inputs if x in read and x.attr.role in ("data", "parameter")]
        outputs.append(where(passes, y, -1) if index in program.returns.integer else nan_unless(passes, y, sources))
    return program.rewritten(program.inputs, outputs)


def split_guard(program: Program) -> tuple[Program, Node] | None:
    """For a guarded program of one float result: the program without its guard, and the test that the guard makes."""
    y = program.outputs[0]
    if len(program.outputs) > 1 or y.op != "where":
        return None
    test, value, otherwise = y.args
    if otherwise.op != "stated" or otherwise.args[0] is not const(math.nan):
        return None
    return program.rewritten(program.inputs, [value]), test
