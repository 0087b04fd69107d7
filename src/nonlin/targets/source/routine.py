"""The description of an exported function: its graph, and the arrays and numbers that it takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from nonlin.graph.node import Node

# How many values an argument holds: one, or one for each column, row or element.
Span: TypeAlias = Literal["scalar", "column", "row", "element"]
Kind: TypeAlias = Literal["real", "index", "mask"]


class Argument(NamedTuple):
    """An input or an output of a routine. An output with fewer values than the rows give is summed over the rows."""

    name: str
    nodes: tuple[Node, ...]  # one node, or the gate and the up value of a packed array
    span: Span = "element"
    kind: Kind = "real"
    layout: str | None = None  # of a packed array: "gate_first", "gate_last" or "interleaved"

    @property
    def varies_along_row(self) -> bool:
        return self.span in ("column", "element")

    @property
    def varies_across_rows(self) -> bool:
        return self.span in ("row", "element")

    def values_in_row(self, cols: str) -> str:
        """Return an expression for how many of its values belong to one row."""
        if not self.varies_along_row:
            return "1"
        return f"2 * {cols}" if self.layout else cols

    def length(self, rows: str | None, cols: str) -> str:
        """Return an expression for how many values it holds. `rows` is None if there is a single row."""
        if rows is None or not self.varies_across_rows:
            return self.values_in_row(cols)
        return f"{rows} * {self.values_in_row(cols)}" if self.varies_along_row else rows


class ArgumentSlot(NamedTuple):
    """The place of one node's values within an argument."""

    argument: Argument
    part: int = 0  # 1 for the up values of a packed array

    @property
    def node(self) -> Node:
        return self.argument.nodes[self.part]

    @property
    def is_interleaved(self) -> bool:
        return self.argument.layout == "interleaved"

    def offset(self, i: str, cols: str) -> str:
        """Return an expression for where entry `i` lies within the argument's row."""
        if self.is_interleaved:
            return f"2 * {i} + 1" if self.part else f"2 * {i}"
        is_second_half = (self.argument.layout, self.part) in (("gate_first", 1), ("gate_last", 0))
        return f"{cols} + {i}" if is_second_half else i


def slots_of(arguments: Sequence[Argument]) -> list[ArgumentSlot]:
    return [ArgumentSlot(argument, part) for argument in arguments for part in range(len(argument.nodes))]


def kind_of(node: Node) -> Kind:
    """Return the kind of value that an input node takes."""
    kinds: Mapping[str, Kind] = {"index": "index", "mask": "mask"}
    return kinds.get(node.attr.role, "real")


@dataclass(frozen=True, eq=False)
class Routine:
    """A graph to be published under a name, as a function of arrays."""

    name: str  # in snake case, with no prefix
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    comment: Sequence[str] = ()  # paragraphs
    has_rows: bool = False  # whether its size is given as rows and columns, and not as one count
    is_elementwise: bool = True  # whether each element of each output can be computed by itself
    has_function: bool = False  # whether it is also published as a function of numbers

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def input_nodes(self) -> list[Node]:
        return [slot.node for slot in slots_of(self.inputs)]

    @property
    def output_nodes(self) -> list[Node]:
        return [slot.node for slot in slots_of(self.outputs)]

    @property
    def sums_rows(self) -> bool:
        """Whether its outputs are sums over the rows. Either all are, or none."""
        return not self.outputs[0].varies_across_rows

    def calling(self, function: str) -> Routine:
        """Return this routine with its graph replaced by a call to a function that is already printed."""
        (output,) = self.outputs
        call = Node("function", tuple(self.input_nodes), function)
        return replace(self, outputs=(output._replace(nodes=(call,)),), comment=())

    def describe_lengths(self, names: Sequence[str]) -> str:
        """Return the sentence that gives the length of each argument, which `names` spells."""
        sizes = ("rows", "cols") if self.has_rows else (None, "n")
        lengths = [f"{name}[{x.length(*sizes)}]" for name, x in zip(names, self.arguments, strict=True)]
        return f"Lengths: {', '.join(lengths).replace(' * ', '*')}."  # with no spaces, a length stays on one line
