"""Print `rarely`. A whole block branches, if the test holds in any of its lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nonlin.graph.node import REDUCTIONS, Node, rewrite, walk
from nonlin.graph.rare import is_rare

if TYPE_CHECKING:
    from nonlin.targets.triton.arithmetic import Arithmetic, Known


def without_rare_sides(roots: Sequence[Node]) -> list[Node]:
    return rewrite(roots, lambda node, args: args[2] if is_rare(node) else None)


def _given(test: Node, slow: Sequence[Node], known: Known) -> list[Node]:
    """What the branch reads from before it. It works the test out again, which spares a register for each element."""
    shared = {node for node in walk(slow, lambda node: () if node in known else node.args) if node in known}

    def is_read(node: Node) -> bool:
        return node in shared or not node.args or node.op in ("leftover", "result", *REDUCTIONS)

    under = walk([test, *slow], lambda node: () if is_read(node) else node.args)
    return [node for node in under if is_read(node) and node.op not in ("const", "truth")]


def print_rarely(arithmetic: Arithmetic, nodes: Sequence[Node], known: Known, turns: int) -> list[str]:
    """The variables of nodes that share a test. `known` holds that, their fast sides, and the leaves of the slow ones.

    The slow side takes a thread's elements in turns. All at once, it would need most of the registers, and so leave
    room for too few blocks to keep the memory busy.
    """
    source, test, slow = arithmetic.source, known[nodes[0].args[0]], [node.args[1] for node in nodes]
    given = _given(nodes[0].args[0], slow, known)
    zeros = source.let(f"tl.full([1, 1], 0, {arithmetic.float})")  # a variable must keep its shape through a branch
    for value in (test, *(known[node] for node in (*given, *(node.args[2] for node in nodes)))):
        zeros = source.let(f"tl.broadcast({zeros}, {value})[0]")
    results = [source.let(f"tl.broadcast({known[node.args[2]]}, {zeros})[0]") for node in nodes]
    count = f"({turns} if {zeros}.shape[1] >= {turns} else 1)"

    def folded(value: str) -> str:
        shape = f"[{zeros}.shape[0], {zeros}.shape[1] // {count}, {count}]"
        return f"tl.reshape(tl.broadcast({value}, {zeros})[0], {shape})"

    def due(node: Node) -> str:
        value = f"tl.where({known[node]}, {arithmetic.constant(1)}, {zeros})" if node.is_logical else known[node]
        pattern = f"tl.sum(tl.where({is_due}, {arithmetic.to_bits(folded(value))}, 0), 2, keep_dims=True)"
        return source.let(f"{pattern} != 0" if node.is_logical else arithmetic.from_bits(pattern))

    with source.block(f"if tl.max(tl.max(tl.where({test}, {arithmetic.constant(1)}, {zeros}), 1), 0) > 0"):
        if all(map(is_rare, slow)):  # a second test comes first
            for result, value in zip(results, arithmetic.evaluate(slow, dict(known)), strict=True):
                source.do(f"{result} = tl.where({test}, {value}, {result})")
            return results
        turn = source.let("tl.full([], 0, tl.int32)", "turn")
        with source.block(f"while {turn} < {count}"):
            is_due = source.let(f"tl.arange(0, {count})[None, None, :] == {turn}")
            holds, *values = arithmetic.evaluate_all([nodes[0].args[0], *slow], {node: due(node) for node in given})
            for result, value in zip(results, values, strict=True):
                chosen = f"tl.where({is_due} & {holds}, {value}, {folded(result)})"
                source.do(f"{result} = tl.reshape({chosen}, {zeros}.shape)")
            source.do(f"{turn} += 1")
    return results
