"""Print a lowered graph as vector instructions, node by node."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nonlin.graph.lowering import lower
from nonlin.graph.node import REDUCTIONS, Node, placeholder
from nonlin.graph.rare import is_rare, usual_work
from nonlin.targets.emitter import pending
from nonlin.targets.llvm.branches import print_rarely
from nonlin.targets.llvm.subnormals import guarded_products, print_guarded_product
from nonlin.targets.llvm.vectors import Registers, Vectors, for_each_copy

_SUPPLIED = frozenset({"input", "leftover", "position", "length", "state", "result", *REDUCTIONS})


def is_supplied(node: Node) -> bool:
    """Whether a kernel's loops supply this node, so that it is not computed from its arguments."""
    return node.op in _SUPPLIED


def computed_from(node: Node) -> Sequence[Node]:
    return () if is_supplied(node) else node.args


def evaluate(vectors: Vectors, roots: Sequence[Node], known: Registers) -> None:
    """Add to `known` every node on the way to `roots` whose leaves it has.

    The vectors of an unrolled step take turns, operation by operation, so that their latencies overlap.
    """

    def has_leaves(node: Node) -> bool:
        return not any(map(is_supplied, pending(node.args, known, computed_from)))

    steps = usual_work(roots, lambda node: node in known or is_supplied(node))
    guarded = guarded_products(roots, [step[0] for step in steps]) if vectors.machine.stalls else {}
    for step in steps:
        if is_rare(node := step[0]):
            if ready := list(filter(has_leaves, step)):
                print_rarely(vectors, ready, known, partial(evaluate, vectors))
        elif not all(arg in known for arg in node.args):
            continue
        elif node in guarded:
            known[node] = print_guarded_product(vectors, node, guarded[node], known)
        elif node in vectors.fused_products:
            known[node] = for_each_copy(vectors.multiply_by_fma, *(known[arg] for arg in node.args))
        elif node.op == "lookup":
            known[node] = vectors.lookup(node.attr, known[node.args[0]])
        elif node.op == "call":
            known[node] = _expand_call(vectors, node, known)
        else:
            values = for_each_copy(partial(vectors.print_node, node), *(known[arg] for arg in node.args))
            known[node] = vectors.scheduling_barrier(values) if node.op == "fma" and len(values) > 1 else values


def _expand_call(vectors: Vectors, call: Node, known: Registers) -> list[str]:
    """Print a primitive that was left out of lowering."""
    inputs = [placeholder("x") for _ in call.args]
    (recipe,) = lower([call.attr(*inputs)], replace(vectors.machine, native=frozenset()))
    inner = {x: known[arg] for x, arg in zip(inputs, call.args, strict=True)}
    evaluate(vectors, [recipe], inner)
    return inner[recipe]
