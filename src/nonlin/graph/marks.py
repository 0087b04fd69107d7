"""Infer the shapes and dtypes of a traced formula from the marks that tracing left in its graph, and remove those.

A mark has the value of its first argument, except for `length_of`.

| mark | what the formula did |
|---|---|
| dropped | It reduced without `keepdims`, or squeezed, so the value lacks the row's axis. |
| restored | It added the row's axis again, as `[..., None]` does. |
| filled | It made a value with the shape of the second argument, as `ones_like` does. |
| length_of | It read `shape[-1]` of the argument. |
| shared | It passed the value where only one for each row is allowed. |
| index | It used the value as an integer. |
| in_row | It used the value as a position in the row. A second argument is a value that stands for no position. |
| boolean | It used an input in a mask, or with & | or ~. |
| has_length | It stated the length of the value's row, which is `attr`. |
| integer | It computed an integer, as `argmax` does. |
| extreme | It called `.max(-1)` or `.min(-1)`. The other arguments are PyTorch's `values` and `indices`. |
| cast | It cast the value to "float32", or back to the dtype of the "inputs". `attr` says which. |
"""

from collections.abc import Collection, Sequence
from dataclasses import astuple, replace
from typing import NamedTuple

from nonlin.graph import advice
from nonlin.graph.derivatives import mixes_row
from nonlin.graph.node import Extent, FormulaError, Input, Node, make, rewrite, walk
from nonlin.graph.ops import depending_on, frozen, length, row_sum, twin
from nonlin.graph.program import ROW_LEAVES, entry_leaves, reduces_shared_value

_SHAPE_MARKS = ("dropped", "restored", "filled", "length_of", "has_length", "shared")
MARKS = frozenset({*_SHAPE_MARKS, "index", "in_row", "boolean", "integer", "extreme", "cast"})
_NEED_ONE_VALUE_PER_ROW = ("dropped", "shared", "in_row")
_KEEP_INTEGERS = ("add", "sub", "mul", "neg", "abs", "min", "max")
_AMBIGUOUS = (
    "{} combines a reduction that has dropped the row's axis with a value that has it, so NumPy would pair the wrong "
    "axes: write keepdims=True in the reduction"
)


class Inferred(NamedTuple):
    """A formula with no marks left."""

    inputs: list[Node]  # with their roles and extents, in the order given
    outputs: list[Node]
    lacks_axis: list[bool]  # for each output
    requires: list[str]  # in the notation of `api.requirements`


def infer(name: str, inputs: Sequence[Node], outputs: Sequence[Node]) -> Inferred:
    """Work out what each input must be, and which outputs lack the row's axis."""
    nodes = walk(outputs)
    if not any(node.op in MARKS for node in nodes):
        return Inferred(list(inputs), list(outputs), [False] * len(outputs), [])
    lacks = _lacks_axis(name, nodes)
    lacks_axis = _outputs_without_axis(outputs, lacks)
    uses = _uses(nodes, dict(zip(outputs, lacks_axis, strict=True)))
    shared = entry_leaves([node.args[0] for node in nodes if node.op in _NEED_ONE_VALUE_PER_ROW])
    indices = _integer_inputs([node.args[0] for node in nodes if node.op in ("index", "in_row")])
    booleans = {node.args[0] for node in nodes if node.op == "boolean"}
    lengths = _stated_lengths(name, nodes)

    replacements = {}
    for x in inputs:
        declared: Input = x.attr
        extent = _extent(name, declared, uses.get(x, ()), is_shared=x in shared)
        role = "index" if x in indices else declared.role
        accepts = "booleans" if x in booleans else declared.accepts
        inferred = replace(declared, role=role, extent=extent, accepts=accepts, length=lengths.get(x))
        if astuple(inferred) != astuple(declared):
            replacements[x] = make("input", attr=inferred)
    has_rows = any(mixes_row(node) or node.op in (*ROW_LEAVES, "length_of") for node in nodes)
    if not has_rows and any(node.op == "dropped" for node in nodes):
        raise FormulaError(advice.NO_SLICES)
    new_outputs = without_marks(outputs, replacements, has_rows=has_rows)
    return Inferred([replacements.get(x, x) for x in inputs], new_outputs, lacks_axis, _ranges_of_indices(nodes))


def without_marks(
    outputs: Sequence[Node], replacements: dict[Node, Node] | None = None, *, has_rows: bool = True
) -> list[Node]:
    """The outputs with no marks, and with some inputs replaced."""

    def unmarked(node: Node, args: list[Node]) -> Node | None:
        if reduces_shared_value(node, args) or (node.op == "length_of" and not args[0].per_element):
            raise FormulaError(f"a value is used both as a row and as one number for each row, but {advice.NO_SLICES}")
        if node.op == "filled" and has_rows:
            return depending_on(*args)
        if node.op == "length_of":  # the sum is never computed, but makes a call check that the value spans the row
            return twin(length(), frozen(row_sum(args[0])))
        return args[0] if node.op in MARKS else None

    return rewrite(outputs, unmarked, replacements)


def is_widened(value: Node) -> bool:
    """Whether a value has been cast to float32, or is computed from one that has, and has not been cast back."""
    nodes = walk([value], lambda node: () if node.op == "cast" or node.is_logical else node.args)
    return any(node.op == "cast" and node.attr == "float32" for node in nodes)


def _stated_lengths(name: str, nodes: Sequence[Node]) -> dict[Node, int]:
    """The length of the row, for each input whose row the formula gives one."""
    marks = [node for node in nodes if node.op == "has_length"]
    if len(stated := sorted({node.attr for node in marks})) > 1:
        raise FormulaError(f"{name} is written for rows of {stated[0]} and of {stated[1]} entries, but it has one row")
    return {x: node.attr for node in marks for x in entry_leaves([node])}


def _lacks_axis(name: str, nodes: Sequence[Node]) -> dict[Node, bool | None]:
    """Whether each node lacks the row's axis. None is for a node that is made of arguments and constants alone."""
    lacks: dict[Node, bool | None] = {}
    for node in nodes:
        found = {lacks[arg] for arg in node.args} - {None}
        if len(found) > 1:
            raise FormulaError(_AMBIGUOUS.format(name))
        if mixes_row(node) and True in found:
            raise FormulaError(f"{name} reduces what it has reduced already, so along another axis: do that outside")
        if node.op == "length_of" and not node.args[0].per_element:
            raise FormulaError(f"{name} reads the shape of a reduction, which is not the row's: write x.shape[-1]")
        if node.op == "restored" and False in found:
            raise FormulaError(f"{name} adds an axis to a value that has the row's axis already: leave that out")
        if node.op == "dropped" and True in found:
            raise FormulaError(f"{name} drops an axis from a value that lacks the row's axis already: leave that out")
        if node.op == "dropped":
            lacks[node] = True
        elif mixes_row(node) or node.op in ("restored", "position"):
            lacks[node] = False
        else:
            lacks[node] = None if node.op == "length_of" else next(iter(found), None)
    return lacks


def _outputs_without_axis(outputs: Sequence[Node], lacks: dict[Node, bool | None]) -> list[bool]:
    """An output that is made of arguments alone lacks the axis if the other outputs use all of those without it."""
    known = {y: bool(lacks[y]) for y in outputs if lacks[y] is not None}
    if len(known) in (0, len(outputs)):
        return [known.get(y, False) for y in outputs]
    uses = _uses(list(lacks), known)

    def lacks_axis(y: Node) -> bool:
        inputs = [node for node in walk([y]) if node.op == "input"]
        return bool(inputs) and all(uses.get(x) == {True} for x in inputs)

    return [known[y] if y in known else lacks_axis(y) for y in outputs]


def _uses(nodes: Sequence[Node], outputs: dict[Node, bool]) -> dict[Node, set[bool]]:
    """For each node, True if it is used without the row's axis, and False if it is used with it."""
    uses = {y: {lacks_axis} for y, lacks_axis in outputs.items()}
    for node in reversed(nodes):
        if node not in uses:
            continue
        changes_axis = node.op in ("dropped", "restored", "length_of")
        inside = {node.op == "restored"} if changes_axis else uses[node]
        for arg in node.args[:1] if node.op == "in_row" else node.args:
            uses.setdefault(arg, set()).update(inside)
    return uses


def _extent(name: str, declared: Input, uses: Collection[bool], *, is_shared: bool) -> Extent:
    if True in uses and False in uses:
        if declared.role == "data":
            raise FormulaError(_AMBIGUOUS.format(name))
        return "scalar"
    if True in uses:
        return "dropped"
    return "row" if is_shared and declared.extent == "element" else declared.extent


def _integer_inputs(indices: Sequence[Node]) -> set[Node]:
    """The inputs that must be integers for these values to be."""

    def operands(node: Node) -> Sequence[Node]:
        if node.op == "where":
            return node.args[1:]
        if node.op in ("twin", "stated", "frozen") or (node.op in MARKS and node.op != "length_of"):
            return node.args[:1]
        return node.args if node.op in _KEEP_INTEGERS else ()

    return {node for node in walk(indices, operands) if node.op == "input"}


def _ranges_of_indices(nodes: Sequence[Node]) -> list[str]:
    """A requirement for each input that is used as a position just as it is. A computed position cannot be checked."""

    def word(node: Node) -> str | None:
        while node.op in ("restored", "index", "shared"):
            node = node.args[0]
        return node.attr.name if node.op == "input" else repr(node.attr) if node.op == "const" else None

    requires = []
    for node in nodes:
        if node.op == "in_row":
            index, *ignored = map(word, node.args)
            if index and index.isidentifier() and None not in ignored:
                requires.append(f"{index} in row or {ignored[0]}" if ignored else f"{index} in row")
    return list(dict.fromkeys(requires))
