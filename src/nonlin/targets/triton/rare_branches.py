"""Print `rarely`. A whole block branches, if the test holds in any of its lanes."""

from collections.abc import Sequence

from nonlin.graph.node import REDUCTIONS, Node, rewrite, walk
from nonlin.graph.rare import is_rare, usual_work
from nonlin.targets.triton.arithmetic import Arithmetic, Variables


def without_rare_sides(roots: Sequence[Node]) -> list[Node]:
    return rewrite(roots, lambda node, args: args[2] if is_rare(node) else None)


def _branch_inputs(test: Node, slow: Sequence[Node], known: Variables) -> list[Node]:
    """Return what a branch reads from before it. It computes the test again, which spares a register an element."""
    shared = {node for node in walk(slow, lambda node: () if node in known else node.args) if node in known}

    def is_read(node: Node) -> bool:
        return node in shared or not node.args or node.op in ("leftover", "result", *REDUCTIONS)

    under = walk([test, *slow], lambda node: () if is_read(node) else node.args)
    return [node for node in under if is_read(node) and node.op not in ("const", "truth")]


def _print_branch(arithmetic: Arithmetic, nodes: Sequence[Node], known: Variables) -> list[str]:
    """Print `rarely` nodes that share a test. `known` holds that, their fast sides, and the leaves of the slow ones.

    The slow side loops over a thread's elements. All at once, it would need most of the registers, and so leave room
    for too few blocks to keep the memory busy.
    """
    iterations = max(arithmetic.vector_width, 4)
    writer, test, slow = arithmetic.writer, known[nodes[0].args[0]], [node.args[1] for node in nodes]
    given = _branch_inputs(nodes[0].args[0], slow, known)
    zeros = writer.let(f"tl.full([1, 1], 0, {arithmetic.float})")  # a variable must keep its shape through a branch
    for value in (test, *(known[node] for node in (*given, *(node.args[2] for node in nodes)))):
        zeros = writer.let(f"tl.broadcast({zeros}, {value})[0]")
    results = [writer.let(f"tl.broadcast({known[node.args[2]]}, {zeros})[0]") for node in nodes]
    count = f"({iterations} if {zeros}.shape[1] >= {iterations} else 1)"

    def folded(value: str) -> str:
        shape = f"[{zeros}.shape[0], {zeros}.shape[1] // {count}, {count}]"
        return f"tl.reshape(tl.broadcast({value}, {zeros})[0], {shape})"

    def current(node: Node) -> str:
        value = f"tl.where({known[node]}, {arithmetic.constant(1)}, {zeros})" if node.is_logical else known[node]
        pattern = f"tl.sum(tl.where({is_current}, {arithmetic.to_bits(folded(value))}, 0), 2, keep_dims=True)"
        return writer.let(f"{pattern} != 0" if node.is_logical else arithmetic.from_bits(pattern))

    with writer.block(f"if tl.max(tl.max(tl.where({test}, {arithmetic.constant(1)}, {zeros}), 1), 0) > 0"):
        if all(map(is_rare, slow)):  # a second test comes first
            for result, value in zip(results, evaluate_with_branches(arithmetic, slow, dict(known)), strict=True):
                writer.do(f"{result} = tl.where({test}, {value}, {result})")
            return results
        iteration = writer.let("tl.full([], 0, tl.int32)", "iteration")
        with writer.block(f"while {iteration} < {count}"):
            is_current = writer.let(f"tl.arange(0, {count})[None, None, :] == {iteration}")
            holds, *values = arithmetic.evaluate([nodes[0].args[0], *slow], {node: current(node) for node in given})
            for result, value in zip(results, values, strict=True):
                chosen = f"tl.where({is_current} & {holds}, {value}, {folded(result)})"
                writer.do(f"{result} = tl.reshape({chosen}, {zeros}.shape)")
            writer.do(f"{iteration} += 1")
    return results


def evaluate_with_branches(arithmetic: Arithmetic, roots: Sequence[Node], known: Variables) -> list[str]:
    """Like `Arithmetic.evaluate`, but the slow side of each `rarely` goes in a branch."""
    for group in usual_work(roots, known.__contains__):
        if is_rare(group[0]):
            known.update(zip(group, _print_branch(arithmetic, group, known), strict=True))
        else:
            arithmetic.evaluate(group, known)
    return [known[root] for root in roots]
