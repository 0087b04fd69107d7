"""Find the rows whose results do not depend on their logits, such as those of ignored labels.

A formula shows this by a `where` on values of the row as a whole, as in `where(labels == -100, 0, loss)`.
"""

import operator
from functools import reduce

from nonlin.graph.node import Node, const, make, number, substitute, walk
from nonlin.graph.program import Program

_YES, _NO = make("truth", attr=True), make("truth", attr=False)


def _reads_entries(node: Node) -> bool:
    """Whether this value of a whole row comes straight from its entries."""
    return node.op in ("length", "result") or any(arg.per_element for arg in node.args)


def _build(program: Program) -> Program | None:
    nodes = walk(program.outputs, lambda node: () if _reads_entries(node) else node.args)
    needs: dict[Node, Node] = {}  # for each node, the condition under which it needs the row's entries
    for node in nodes:
        if _reads_entries(node):
            needs[node] = _YES
        elif node.op == "where":
            test, then, otherwise = node.args
            if needs[then] is needs[otherwise]:
                needs[node] = needs[test] | needs[then]
            else:
                needs[node] = needs[test] | (test & needs[then]) | (~test & needs[otherwise])
        else:
            needs[node] = reduce(operator.or_, [needs[arg] for arg in node.args], _NO)
    is_needed = reduce(operator.or_, [needs[y] for y in program.outputs])
    if is_needed.op == "truth":
        return None
    unread = {node: const(0) for node in nodes if _reads_entries(node)}
    inputs = [x for x in program.inputs if not x.per_element]
    return Program(program.name, inputs, substitute([number(is_needed), *program.outputs], unread))


def without_entries(program: Program) -> Program | None:
    """Return an elementwise program of the inputs that have one value for each row, or None if every row needs more.

    Its first output is 1 for a row that needs its entries, and otherwise 0. The others are the results where it is 0.
    """
    return program.cached("without entries", lambda: _build(program))
