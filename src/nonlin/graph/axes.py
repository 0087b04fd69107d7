"""Settle the shapes in a traced formula: where it has dropped the row's axis, as NumPy does without `keepdims`."""

from collections.abc import Sequence

from nonlin.graph.derivatives import mixes_row
from nonlin.graph.node import Extent, FormulaError, Node, const, make, placeholder, rewrite, walk
from nonlin.graph.program import ROW_LEAVES

MARKS = ("dropped", "restored", "filled")
_AMBIGUOUS = (
    "{} combines a reduction that has dropped the row's axis with a value that has it, so NumPy would pair the wrong "
    "axes: write keepdims=True in the reduction"
)


def _lacks_axis(name: str, outputs: Sequence[Node]) -> dict[Node, bool | None]:
    """None for a node that is made of arguments and constants alone."""
    lacks: dict[Node, bool | None] = {}
    for node in walk(outputs):
        found = {lacks[arg] for arg in node.args} - {None}
        if len(found) > 1:
            raise FormulaError(_AMBIGUOUS.format(name))
        if mixes_row(node) and True in found:
            raise FormulaError(f"{name} reduces what it has reduced already, so along another axis: do that outside")
        if node.op == "restored" and False in found:
            raise FormulaError(f"{name} adds an axis to a value that has the row's axis already: leave that out")
        has_axis = mixes_row(node) or node.op in ("restored", "position")
        lacks[node] = True if node.op == "dropped" else False if has_axis else next(iter(found), None)
    return lacks


def settle(name: str, inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[list[Node], list[Node], bool]:
    """The inputs with their extents, the outputs with no marks left, and whether those lack the row's axis."""
    lacks = _lacks_axis(name, outputs)
    drops = any(lacks[y] for y in outputs)
    uses: dict[Node, set[bool]] = {y: {drops} for y in outputs}  # whether each is used without the axis, and with it
    for node in reversed(lacks):
        inside = {node.op == "restored"} if node.op in ("dropped", "restored") else uses[node]
        for arg in node.args:
            uses.setdefault(arg, set()).update(inside)
    settled = {}
    for x in inputs:
        if True in uses.get(x, ()):
            extent: Extent = "scalar" if False in uses[x] else "dropped"
            if extent == "scalar" and x.attr.role == "data":
                raise FormulaError(_AMBIGUOUS.format(name))
            settled[x] = placeholder(x.attr.name, x.attr.role, extent)
    has_rows = any(mixes_row(node) or node.op in ROW_LEAVES for node in lacks)

    def unmarked(node: Node, args: list[Node]) -> Node | None:
        if node.op == "filled" and has_rows:  # it must still have a value for each entry
            return make("stated", *args, const(0))
        return args[0] if node.op in MARKS else None

    return [settled.get(x, x) for x in inputs], rewrite(outputs, unmarked, settled), drops
