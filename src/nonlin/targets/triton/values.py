"""The values that a block holds in registers: how it reads them, computes with them and reduces them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from nonlin.graph.node import REDUCTIONS, Node, walk
from nonlin.graph.ops import leftover, length, position
from nonlin.graph.primitive import HALF, SINGLE
from nonlin.graph.rare import usual_args
from nonlin.graph.schedule import levels
from nonlin.targets.emitter import NUMBER, pending
from nonlin.targets.triton.arithmetic import Arithmetic, Variables
from nonlin.targets.triton.rare_branches import evaluate_with_branches
from nonlin.targets.triton.tiles import RowGroup, Tile, all_of
from nonlin.targets.triton.variant import WARP, Variant
from nonlin.targets.triton.writer import KernelWriter

_LONGEST_IN_SINGLE = 32


class _Spelling(NamedTuple):
    """How Triton writes a reduction."""

    combine: str  # of two values
    reduce: str  # the function of `tl` that takes an axis
    rounds: bool  # so its order matters


_SPELLINGS = {
    "add": _Spelling("{} + {}", "sum", rounds=True),
    "max": _Spelling("tl.maximum({}, {})", "max", rounds=False),
}


def _spelling_of(op: str) -> _Spelling:
    return _SPELLINGS[REDUCTIONS[op].combine]


class Terms(NamedTuple):
    """The variable that holds what is left of a piece's terms, part of the way through a reduction."""

    variable: str
    columns: int


class ColumnSpan(NamedTuple):
    """The columns of a piece, and those of them that count. None means all."""

    columns: int
    in_bounds: str | None = None
    in_double: bool = False  # a sum over them is taken in float64 from the start


def spans_of(tiles: Sequence[Tile]) -> list[ColumnSpan]:
    return [ColumnSpan(tile.columns, tile.in_bounds) for tile in tiles]


class BlockContext:
    """Prints what one block does with its values: load them, combine them and reduce them."""

    def __init__(self, inputs: Sequence[Node], variant: Variant) -> None:
        self.inputs, self.variant = inputs, variant
        self.writer = KernelWriter()
        self.arithmetic, self.let = Arithmetic(self.writer, variant), self.writer.let
        # Each level of a tree may round a dominant term, and a long row has too many levels for float32's bounds.
        self.sums_in_double = variant.precision is SINGLE and not variant.approximate

    def _number(self, operand: int) -> str:
        name = self.writer.argument(f"operand{operand}", f"fp{self.variant.precision.width}")
        return f"tl.full([], {name}, {self.arithmetic.float})"

    def _leftover(self, operand: int, raw: str, rounded: str) -> str:
        format = self.variant.operands[operand].format
        if format == NUMBER:
            return self.let(f"tl.full([], {self.writer.argument(f'leftover{operand}', 'fp32')}, tl.float32)")
        lost = f"({raw} - {rounded}.to(tl.float64)).to(tl.float32)"
        return self.let(lost if format == "float64" else self.arithmetic.constant(0))

    def read(self, needed: Collection[Node], load: Callable[[int], str]) -> Variables:
        """Read the inputs among `needed`. Python numbers need no `load`."""
        known: Variables = {}
        for operand, node in enumerate(self.inputs):
            if node in needed:
                format = self.variant.operands[operand].format
                raw = self._number(operand) if format == NUMBER else load(operand)
                known[node] = value = self.arithmetic.decode(raw)
                if node.is_logical:
                    known[node] = self.let(raw if format == "bool" else f"{value} != 0")
                if leftover(node) in needed:
                    known[leftover(node)] = self._leftover(operand, raw, value)
        return known

    def of_rows(self, rows: RowGroup, needed: Collection[Node]) -> Variables:
        """Read the inputs that do not vary along a row."""
        known = self.read({node for node in needed if not node.per_element}, rows.load)
        if length() in needed:
            known[length()] = self.let(f"tl.full([], {rows.integer('length')}, {self.arithmetic.float})")
        return known

    def of_tile(self, tile: Tile, needed: Collection[Node], eviction: str = "") -> Variables:
        """Read the inputs that vary along a row, in one tile."""
        halves: dict[int, str] = {}
        for operand, access in enumerate(self.variant.operands[: len(self.inputs)]):
            if access.pair == "even":
                halves[operand], halves[operand + 1] = tile.load_pair(operand)
        known = self.read(needed, lambda operand: halves.get(operand) or tile.load(operand, eviction))
        if position() in needed:
            known[position()] = self.let(f"{tile.column}.to({self.arithmetic.float})")
        return known

    def for_each_row(self, value: str) -> str:
        """Give a value of the rows one fixed shape, which a variable must keep through a loop or a branch.

        A single row has scalars: Triton 3.6 can fail to compile a tensor that two later loops share.
        """
        value = f"tl.broadcast_to({value}, [{self.variant.rows}, 1])"
        return self.let(value if self.variant.rows > 1 else f"tl.sum(tl.sum({value}, 1), 0)")

    def holds_anywhere(self, test: str, *conditions: str | None) -> str:
        flags = f"tl.where({all_of(test, *conditions)}, tl.full([1, 1], 1, tl.int32), 0)"
        return self.let(f"tl.max(tl.max({flags}, 1), 0) > 0")

    def combined(self, op: str, first: str, second: str) -> str:
        return self.let(_spelling_of(op).combine.format(first, second))

    def reduced_in_threads(self, op: str, terms: str, span: ColumnSpan, *, is_one_of_many: bool = False) -> Terms:
        """Mask the terms of a piece, and add up those that one thread holds, which moves no data.

        Threads add up in a tree, but each would add its own terms in a chain, which drops many small terms after a
        large one. So they are first added in pairs. That also frees their registers for the other pieces and sums.
        """
        variant, spelling, columns = self.variant, _spelling_of(op), span.columns
        if span.in_bounds:
            identity = self.arithmetic.constant(REDUCTIONS[op].identity)
            terms = self.let(f"tl.where({span.in_bounds}, {terms}, {identity})")
        terms = self.let(f"tl.broadcast_to({terms}, [{variant.rows}, {columns}])")
        in_one_access = variant.warps * WARP * variant.vector_width // (variant.rows if variant.across else 1)
        if spelling.rounds and not span.in_double and (variant.precision is not HALF or is_one_of_many):
            while columns > max(in_one_access, 1):
                columns //= 2
                terms = self.let(f"tl.{spelling.reduce}(tl.reshape({terms}, [{variant.rows}, 2, {columns}]), 1)")
        return Terms(terms, columns)

    def reduced_in_block(self, op: str, pieces: Sequence[Terms], *, in_double: bool = False) -> str:
        """Finish a reduction across the threads of the block."""
        by_width: dict[int, list[str]] = defaultdict(list)
        for terms, columns in pieces:
            by_width[columns].append(terms)
        variant, spelling = self.variant, _spelling_of(op)
        in_double = spelling.rounds and (in_double or (self.sums_in_double and max(by_width) > _LONGEST_IN_SINGLE))
        threads, groups = variant.warps * WARP, []
        # A ragged row's ends have one term for each thread. They join the rest there, which spares them their own tree.
        joins_ends = variant.rows == 1 and len(by_width) > 1 and max(by_width) >= threads * variant.vector_width
        for columns, alike in by_width.items():
            terms = self._in_pairs(op, alike) + (".to(tl.float64)" if in_double else "")
            if joins_ends and columns > threads:
                shape = [1, columns // (threads * variant.vector_width), threads, variant.vector_width]
                terms = self.let(f"tl.{spelling.reduce}(tl.{spelling.reduce}(tl.reshape({terms}, {shape}), 3), 1)")
            groups.append(terms)
        groups = [self._in_pairs(op, groups)] if joins_ends else groups
        totals = [self.let(f"tl.{spelling.reduce}({terms}, 1, keep_dims=True)") for terms in groups]
        return self.for_each_row(self._in_pairs(op, totals) + (f".to({self.arithmetic.float})" if in_double else ""))

    def _in_pairs(self, op: str, values: list[str]) -> str:
        while len(values) > 1:
            values = [*values[2:], self.combined(op, *values[:2])]
        return values[0]


@dataclass
class ChunkValues:
    """The variables that hold the nodes computed so far, in each piece of a chunk."""

    block: BlockContext
    pieces: list[Variables]
    spans: Sequence[ColumnSpan]

    @property
    def of_rows(self) -> Variables:
        return {node: value for node, value in self.pieces[0].items() if not node.per_element}

    def copy(self) -> "ChunkValues":
        """Return a copy for a branch or a loop, whose variables end with it."""
        return replace(self, pieces=[dict(known) for known in self.pieces])

    def define(self, found: Mapping[Node, str] | Iterable[tuple[Node, str]]) -> None:
        """Set the variables of these nodes, and forget whatever was computed from earlier values of them."""
        found = dict(found)
        for known in self.pieces:
            stale = set(found)
            for node in walk(known) if not stale.isdisjoint(known) else ():
                if node.op != "iterate" and not stale.isdisjoint(node.args):  # loops share their states
                    stale.add(node)
                    known.pop(node, None)
            known |= found

    def compute(self, roots: Sequence[Node]) -> list[list[str]]:
        """Print each root in each piece. A reduction that is not known is taken over these pieces alone."""
        first = self.pieces[0]
        for group in levels(roots, {node for node in pending(roots, first) if node.op in REDUCTIONS}):
            self._reduce(group)
        return [list(values) for values in zip(*self._each_piece(roots), strict=True)]

    def _each_piece(self, roots: Sequence[Node]) -> Iterator[list[str]]:
        """Compute roots that need no further reduction, in one piece after another."""
        first, evaluate = self.pieces[0], partial(evaluate_with_branches, self.block.arithmetic)
        # An exact division branches, so those of the row come first, and leave the work on entries in one piece.
        evaluate([node for node in pending(roots, first, usual_args) if not node.per_element], first)
        for known in self.pieces:
            known |= self.of_rows
            yield evaluate(roots, known)

    def _reduce(self, reductions: Sequence[Node]) -> None:
        """Threads finish their own share of all the reductions first, so that few values wait at the barriers."""
        block, shares = self.block, {node: list[Terms]() for node in reductions}
        is_one_of_many = len(reductions) > 1 or len(self.pieces) > 1
        for span, terms in zip(self.spans, self._each_piece([node.args[0] for node in reductions]), strict=True):
            for node, term in zip(reductions, terms, strict=True):
                shares[node].append(block.reduced_in_threads(node.op, term, span, is_one_of_many=is_one_of_many))
        for node, pieces in shares.items():
            self.pieces[0][node] = block.reduced_in_block(node.op, pieces, in_double=self.spans[0].in_double)

    def compute_rows(self, roots: Sequence[Node]) -> list[str]:
        return [pieces[0] for pieces in self.compute(roots)]
