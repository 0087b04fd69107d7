"""Split a row program into stages that each need only one block, and the merged results of earlier stages."""

from collections.abc import Sequence
from typing import NamedTuple

from nonlin.graph.lowering import lower
from nonlin.graph.node import REDUCTIONS, Node, make, placeholder, walk
from nonlin.graph.passes import map_of, reduction_passes
from nonlin.graph.primitive import Machine, Precision, Primitive, RowPrimitive
from nonlin.graph.program import Program


class Stage(NamedTuple):
    """Its program takes a scalar that sets the dtype, the operands (unless it has no use for them), then `reads`."""

    program: Program
    takes_operands: bool
    reads: tuple[int, ...]  # earlier reductions, numbered in the order in which the stages give them


def stages(program: Program, precision: Precision) -> list[Stage]:
    """Each stage but the last gives partial sums and maxima. The last gives the outputs."""
    # Only the row primitives are expanded. The rest are left to each worker, which knows its own processor.
    elementwise = frozenset(name for name, entry in Primitive.by_name.items() if not isinstance(entry, RowPrimitive))
    outputs = lower(program.outputs, Machine(precision, native=elementwise))
    merged: dict[Node, Node] = {}

    def stage(roots: Sequence[Node], takes_operands: bool) -> Stage:
        needed = set(map_of([y.args[0] if y.op in REDUCTIONS and y not in merged else y for y in roots]))
        reads = {number: stand_in for number, (node, stand_in) in enumerate(merged.items()) if node in needed}
        inputs = [placeholder("like"), *(program.inputs if takes_operands else ()), *reads.values()]
        return Stage(Program(program.name, inputs, _detached(roots, merged)), takes_operands, tuple(reads))

    found = []
    for pending in reduction_passes(outputs):
        found.append(stage(pending, takes_operands=True))
        merged.update({node: placeholder(node.op, "parameter") for node in pending})
    return [*found, stage(outputs, takes_operands=not program.reduces)]


def _detached(roots: Sequence[Node], merged: dict[Node, Node]) -> list[Node]:
    """The roots with inputs for the earlier reductions. Nothing is kept from one stage to the next."""
    new = dict(merged)
    for node in walk(roots, lambda node: () if node in merged else node.args):
        if node not in new:
            args = [new[arg] for arg in node.args]
            new[node] = args[0] if node.op == "kept" else make(node.op, *args, attr=node.attr)
    return [new[root] for root in roots]
