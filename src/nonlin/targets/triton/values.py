"""The values that a block holds in registers: how it reads them, computes with them and reduces them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

from nonlin.graph.node import REDUCTIONS, Node, walk
from nonlin.graph.ops import leftover, length, position
from nonlin.graph.primitive import HALF, SINGLE
from nonlin.graph.rare import usual_args
from nonlin.graph.schedule import levels
from nonlin.targets.emitter import NUMBER, pending
from nonlin.targets.triton.arithmetic import Arithmetic, Known
from nonlin.targets.triton.source import Source
from nonlin.targets.triton.tiles import Rows, Tile, all_of
from nonlin.targets.triton.variant import WARP, Variant

_LONGEST_IN_SINGLE = 32


class Span(NamedTuple):
    """The columns of a piece, and those of them that count. None means all."""

    columns: int
    live: str | None = None
    has_fixed_order: bool = False  # a sum over them has the same bits, however Triton deals them to threads


def spans_of(tiles: Sequence[Tile]) -> list[Span]:
    return [Span(tile.columns, tile.live) for tile in tiles]


class Block:
    """What all the parts of one kernel share."""

    def __init__(self, inputs: Sequence[Node], variant: Variant) -> None:
        self.inputs, self.variant = inputs, variant
        self.source = Source()
        self.arithmetic, self.let = Arithmetic(self.source, variant), self.source.let
        # Each level of a tree may round a dominant term, and a long row has too many levels for float32's bounds.
        self.sums_in_double = variant.precision is SINGLE and not variant.rough

    def _number(self, operand: int) -> str:
        name = self.source.argument(f"operand{operand}", f"fp{self.variant.precision.width}")
        return f"tl.full([], {name}, {self.arithmetic.float})"

    def _leftover(self, operand: int, raw: str, rounded: str) -> str:
        format = self.variant.operands[operand].format
        if format == NUMBER:
            return self.let(f"tl.full([], {self.source.argument(f'leftover{operand}', 'fp32')}, tl.float32)")
        lost = f"({raw} - {rounded}.to(tl.float64)).to(tl.float32)"
        return self.let(lost if format == "float64" else self.arithmetic.constant(0))

    def read(self, needed: Collection[Node], load: Callable[[int], str]) -> Known:
        """The inputs among `needed`. Python numbers need no `load`."""
        known: Known = {}
        for operand, (node, (format, *_)) in enumerate(zip(self.inputs, self.variant.operands, strict=False)):
            if node in needed:
                raw = self._number(operand) if format == NUMBER else load(operand)
                known[node] = value = self.arithmetic.decode(raw)
                if node.is_logical:
                    known[node] = self.let(raw if format == "bool" else f"{value} != 0")
                if leftover(node) in needed:
                    known[leftover(node)] = self._leftover(operand, raw, value)
        return known

    def of_rows(self, rows: Rows, needed: Collection[Node]) -> Known:
        """The inputs that do not vary along a row."""
        known = self.read({node for node in needed if not node.per_element}, rows.load)
        if length() in needed:
            known[length()] = self.let(f"tl.full([], {rows.integer('length')}, {self.arithmetic.float})")
        return known

    def of_tile(self, tile: Tile, needed: Collection[Node], eviction: str = "") -> Known:
        """The other inputs."""
        halves: dict[int, str] = {}
        for operand, access in enumerate(self.variant.operands[: len(self.inputs)]):
            if access.pair == "even":
                halves[operand], halves[operand + 1] = tile.load_pair(operand)
        known = self.read(needed, lambda operand: halves.get(operand) or tile.load(operand, eviction))
        if position() in needed:
            known[position()] = self.let(f"{tile.column}.to({self.arithmetic.float})")
        return known

    def for_each_row(self, value: str) -> str:
        """With one shape, as a variable must keep round a loop.

        A single row has scalars: Triton 3.6 can fail to compile a tensor that two later loops share.
        """
        value = f"tl.broadcast_to({value}, [{self.variant.rows}, 1])"
        return self.let(value if self.variant.rows > 1 else f"tl.sum(tl.sum({value}, 1), 0)")

    def anywhere(self, test: str, *conditions: str | None) -> str:
        flags = f"tl.where({all_of(test, *conditions)}, tl.full([1, 1], 1, tl.int32), 0)"
        return self.let(f"tl.max(tl.max({flags}, 1), 0) > 0")

    def combined(self, op: str, first: str, second: str) -> str:
        return self.let(f"{first} + {second}" if op == "row_sum" else f"tl.maximum({first}, {second})")

    def reduced(self, op: str, pieces: Sequence[str], spans: Sequence[Span]) -> str:
        neutral, alike = self.arithmetic.constant(REDUCTIONS[op].identity), defaultdict(list)
        for piece, (columns, live, _) in zip(pieces, spans, strict=True):
            alike[columns].append(self.let(f"tl.where({live}, {piece}, {neutral})") if live else piece)
        totals = [self._along_row(op, columns, group, spans[0].has_fixed_order) for columns, group in alike.items()]
        return reduce(partial(self.combined, op), totals)

    def _along_row(self, op: str, columns: int, pieces: list[str], has_fixed_order: bool) -> str:
        variant = self.variant
        while len(pieces) > 1:
            pieces = [*pieces[2:], self.combined(op, *pieces[:2])]
        terms = self.let(f"tl.broadcast_to({pieces[0]}, [{variant.rows}, {columns}])")
        # Threads add up in a tree, but each adds its own terms in a chain, which would drop many small terms after
        # a large one. So those are first added in pairs, which moves no data.
        rows_a_layer = variant.rows if variant.across else 1
        while columns > 1 and (has_fixed_order or columns * rows_a_layer > variant.warps * WARP * variant.lanes):
            columns //= 2
            if op == "row_sum" and (has_fixed_order or variant.precision is not HALF):
                terms = self.let(f"tl.sum(tl.reshape({terms}, [{variant.rows}, 2, {columns}]), 1)")
        if op == "row_sum" and self.sums_in_double and columns > _LONGEST_IN_SINGLE:
            return self.for_each_row(f"tl.sum({terms}.to(tl.float64), 1, keep_dims=True).to(tl.float32)")
        return self.for_each_row(f"tl.{op.removeprefix('row_')}({terms}, 1, keep_dims=True)")


@dataclass
class Values:
    """What is known in each piece of a chunk."""

    block: Block
    pieces: list[Known]
    spans: Sequence[Span]

    @property
    def of_rows(self) -> Known:
        return {node: value for node, value in self.pieces[0].items() if not node.per_element}

    def copy(self) -> "Values":
        """For a branch or a loop, whose variables end with it."""
        return replace(self, pieces=[dict(known) for known in self.pieces])

    def learn(self, found: Mapping[Node, str] | Iterable[tuple[Node, str]]) -> None:
        """Whatever was computed from other values of these nodes is forgotten."""
        found = dict(found)
        for known in self.pieces:
            stale = set(found)
            for node in walk(known) if not stale.isdisjoint(known) else ():
                if node.op != "iterate" and not stale.isdisjoint(node.args):  # loops share their states
                    stale.add(node)
                    known.pop(node, None)
            known |= found

    def compute(self, roots: Sequence[Node]) -> list[list[str]]:
        """Each root, in each piece. A reduction that is not known is taken over these pieces alone."""
        first, evaluate = self.pieces[0], self.block.arithmetic.evaluate
        for group in levels(roots, {node for node in pending(roots, first) if node.op in REDUCTIONS}):
            for node, terms in zip(group, self.compute([node.args[0] for node in group]), strict=True):
                first[node] = self.block.reduced(node.op, terms, self.spans)
        # An exact division branches, so those of the row come first, and leave the work on entries in one piece.
        evaluate([node for node in pending(roots, first, usual_args) if not node.per_element], first)
        evaluate(roots, first)
        for known in self.pieces[1:]:
            known |= self.of_rows
            evaluate(roots, known)
        return [[known[root] for known in self.pieces] for root in roots]

    def compute_rows(self, roots: Sequence[Node]) -> list[str]:
        return [pieces[0] for pieces in self.compute(roots)]
