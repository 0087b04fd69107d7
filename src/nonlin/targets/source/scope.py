"""Turn a graph into statements: decide which values get a variable, and what it is called."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from nonlin.graph.node import Node, walk
from nonlin.graph.rare import is_rare, usual_args
from nonlin.targets.emitter import pending
from nonlin.targets.source.dialect import Dialect, Expression
from nonlin.targets.source.naming import suggest_name
from nonlin.targets.source.simplify import count_uses
from nonlin.targets.source.text import NamePool, variable_name

_LONGEST_EXPRESSION = 4  # operations and constants; a longer one is given a name before it is used


class Scope:
    """The variables of one block. `known` holds the expression of each node that needs no more statements."""

    def __init__(
        self, dialect: Dialect, names: NamePool, hints: Mapping[Node, str], known: Mapping[Node, Expression]
    ) -> None:
        self.dialect, self.names, self.hints, self.known = dialect, names, hints, dict(known)

    def inner(self) -> Scope:
        return Scope(self.dialect, NamePool(self.names.__contains__), self.hints, self.known)

    def name(self, node: Node) -> str:
        """Claim a name for `node`, by which it is known from now on."""
        name = self.names.claim_variable(variable_name(suggest_name(node, self.hints)))
        self.known[node] = Expression(name)
        return name

    def pending(self, roots: Sequence[Node]) -> list[Node]:
        return pending(roots, self.known)

    def evaluate(self, roots: Sequence[Node], stored: Collection[Node] = ()) -> tuple[list[str], list[str]]:
        """Return the statements that `roots` need, and an expression for each. Nodes in `stored` get a variable."""
        nodes = self.pending(roots)
        uses, results = count_uses(roots, nodes), set(roots)
        usual = set(walk(roots, lambda node: () if node in self.known else usual_args(node)))
        # Horner's rule repeats its variable, and compilers warn of & and | between calls.
        stored = {*stored, *(node.args[0] for node in nodes if node.op == "polynomial")}
        stored |= {arg for node in nodes if node.op in ("and", "or") for arg in node.args if _has_computed_operand(arg)}
        spelled, sizes, lines = dict(self.known), dict[Node, int](), list[str]()
        stored |= {arg for node in nodes if is_rare(node) for arg in usual_args(node) if arg.args}
        for node in (node for node in nodes if node in usual):
            if is_rare(node):
                lines += self._rarely(node, spelled)
                spelled[node] = self.known[node]
                continue
            args = [spelled[arg] for arg in node.args]
            size = 1 + sum(sizes.get(arg, 0) for arg in node.args)
            wants_name = node not in results and (node in self.hints or size > _LONGEST_EXPRESSION)
            if node.op == "polynomial":
                lines += self.dialect.polynomial(self.name(node), args[0], node.attr)
            elif node.args and (wants_name or node in stored or uses[node] > 1):
                value = self.dialect.operation(node, args).text
                lines.append(self.dialect.declare(self.name(node), value, logical=node.is_logical))
            else:
                sizes[node] = size
            spelled[node] = self.known[node] if node in self.known else self.dialect.operation(node, args)
        return lines, [spelled[root].text for root in roots]

    def _rarely(self, node: Node, spelled: Mapping[Node, Expression]) -> list[str]:
        name, block = self.name(node), self.inner()
        block.known.update(spelled)
        lines, (slow,) = block.evaluate([node.args[1]])
        return self.dialect.rarely(name, spelled[node.args[0]].text, lines, slow, spelled[node.args[2]].text)


def _has_computed_operand(comparison: Node) -> bool:
    return any(arg.args for arg in comparison.args)
