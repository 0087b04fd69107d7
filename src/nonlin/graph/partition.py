"""Cut a large program into a sequence of small ones, which pass their values on through buffers.

In one piece, a large program would need a stack frame for all its live values, and each pass over a row would repeat
the work of the passes before it. Pieces of a bounded size keep the frame small, and the time to compile and to run
linear. The buffers hold the working precision, so the cuts change no result.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from nonlin.graph.loops import changing
from nonlin.graph.node import REDUCTIONS, Node, number, placeholder, substitute, walk
from nonlin.graph.ops import kept
from nonlin.graph.program import Program
from nonlin.graph.rare import usual_args


class _Limits(NamedTuple):
    operations: int
    reductions: int
    live_values: int  # that are needed at one time; a constant counts as a quarter, since unrolled vectors share it


_WHOLE = _Limits(operations=1000, reductions=24, live_values=96)  # a program within these is not cut
_PIECE = _Limits(operations=256, reductions=4, live_values=64)
_OPERATIONS_IN_CALL = 100  # for a primitive that the target expands as it prints
_MOST_COPIED = 32  # outputs that one piece writes


class Location(NamedTuple):
    """An operand of the whole program, inputs first; or a buffer with a value for each entry, or for each row."""

    kind: Literal["operand", "entry buffer", "row buffer"]
    number: int


class Piece(NamedTuple):
    program: Program
    locations: list[Location]  # of its inputs, and then of its outputs


class Partition(NamedTuple):
    """Only the last pieces write the outputs, and they read no input. So an output may be an input."""

    pieces: list[Piece]
    entry_buffers: int
    row_buffers: int


class _Statement(NamedTuple):
    """A value that may be stored between pieces, with the work that goes wherever it goes."""

    value: Node
    work: list[Node]  # itself, its constants, and any loop body or rare branch under it
    reads: list[Node]  # inputs, and the values of earlier statements


def _is_leaf(node: Node) -> bool:
    return not node.args or node.op == "leftover"


def _statement(value: Node, storable: set[Node]) -> _Statement:
    def is_read(node: Node) -> bool:
        return node.op == "input" or (node in storable and node is not value)

    nodes = walk([value], lambda node: () if is_read(node) else node.args)
    return _Statement(value, [node for node in nodes if not is_read(node)], list(filter(is_read, nodes)))


def _statements(results: Sequence[Node]) -> list[_Statement]:
    """One for each value that ordinary inputs need. A rare branch too large for a piece is cut up, and always runs."""
    in_loops = changing(results)

    def can_be_stored(node: Node) -> bool:
        return not _is_leaf(node) and node not in in_loops and node.op != "iterate"

    usual = list(filter(can_be_stored, walk(results, usual_args)))
    storable = set(usual)
    for value in usual:
        if len(work := _statement(value, storable).work) > _WHOLE.operations:
            storable.update(filter(can_be_stored, work))
    return [_statement(node, storable) for node in walk(results) if node in storable]


def _breadth_first(statements: Sequence[_Statement]) -> list[_Statement]:
    """Each statement as early as its arguments allow."""
    depth: dict[Node, int] = {}
    for statement in statements:
        depth[statement.value] = 1 + max((depth.get(node, 0) for node in statement.reads), default=0)
    return sorted(statements, key=lambda statement: depth[statement.value])


class _Group:
    """Consecutive statements, and their cost. `uses_left` counts the readers that each value has yet to meet."""

    def __init__(self, uses_left: Counter[Node]) -> None:
        self.statements: list[_Statement] = []
        self.reads: dict[Node, None] = {}  # from outside the group, in order
        self.live: dict[Node, None] = {}  # values of the group that a later statement reads, in order
        self._uses_left = uses_left
        self._work: set[Node] = set()
        self._operations = self._reductions = self._constants = 0

    def add(self, statement: _Statement) -> None:
        self.statements.append(statement)
        for node in statement.reads:
            self._uses_left[node] -= 1
            if node not in self._work:
                self.reads[node] = None
            elif not self._uses_left[node]:
                del self.live[node]
        self.live[statement.value] = None
        for node in set(statement.work) - self._work:
            self._work.add(node)
            if node.op == "const":
                self._constants += 1
            else:
                self._operations += _OPERATIONS_IN_CALL if node.op == "call" else 1
            if node.op in REDUCTIONS:
                self._reductions += 1

    def reaches(self, limits: _Limits) -> bool:
        live_values = len(self.reads) + len(self.live) + self._constants / 4
        return (
            self._operations >= limits.operations
            or self._reductions >= limits.reductions
            or live_values >= limits.live_values
        )


def _groups(statements: Sequence[_Statement], results: Sequence[Node], limits: _Limits) -> list[_Group]:
    uses_left = Counter([*results, *(node for statement in statements for node in statement.reads)])
    groups = [_Group(uses_left)]
    for statement in statements:
        if groups[-1].reaches(limits):
            groups.append(_Group(uses_left))
        groups[-1].add(statement)
    return groups


class _Buffers:
    """Gives each stored value a buffer, and reuses the buffer after that value's last reader."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._free: dict[str, list[Location]] = {"entry buffer": [], "row buffer": []}

    def allocate(self, value: Node) -> Location:
        kind: Literal["entry buffer", "row buffer"] = "entry buffer" if value.per_element else "row buffer"
        if self._free[kind]:
            return self._free[kind].pop()
        self.counts[kind] += 1
        return Location(kind, self.counts[kind] - 1)

    def release(self, location: Location) -> None:
        if location.kind != "operand":
            self._free[location.kind].append(location)


def _subprogram(whole: Program, reads: Sequence[Node], writes: Sequence[Node], per_row: Sequence[bool]) -> Program:
    """A program from the stored values in `reads` to those in `writes`. A condition is stored as 0 or 1."""
    loads = {
        node: placeholder("stored", "mask" if node.is_logical else "data", "element" if node.per_element else "row")
        for node in reads
        if node.op != "input"
    }
    outputs = list(map(number, substitute(writes, loads)))
    return Program(whole.name, [loads.get(node, node) for node in reads], outputs, short=whole.short, per_row=per_row)


def partition(program: Program, outputs: Sequence[Node]) -> Partition | None:
    """The pieces of a program whose lowered outputs are given, or None if it is small enough to stay whole."""
    results = [kept(y) if _is_leaf(y) else y for y in outputs]  # even a plain copy goes through a buffer
    statements = _statements(results)
    if len(_groups(statements, results, _WHOLE)) == 1:
        return None
    # A wide formula stores fewer values depth first, and a long chain with its derivative breadth first.
    candidates = [_groups(order, results, _PIECE) for order in (statements, _breadth_first(statements))]
    groups = min(candidates, key=lambda groups: sum(len(group.live) for group in groups))
    last_reader = {node: group for group in groups for node in group.reads} | dict.fromkeys(results)
    locations = {x: Location("operand", index) for index, x in enumerate(program.inputs)}
    buffers, pieces = _Buffers(), []
    for group in groups:
        reads, writes = list(group.reads), list(group.live)
        locations.update({node: buffers.allocate(node) for node in writes})
        piece = _subprogram(program, reads, writes, [not node.per_element for node in writes])
        pieces.append(Piece(piece, [locations[node] for node in (*reads, *writes)]))
        for node in reads:
            if last_reader[node] is group:
                buffers.release(locations[node])
    for first in range(0, len(results), _MOST_COPIED):
        copied = results[first : first + _MOST_COPIED]
        reads = list(dict.fromkeys(copied))
        piece = _subprogram(program, reads, copied, program.per_row[first : first + _MOST_COPIED])
        targets = [Location("operand", len(program.inputs) + first + index) for index in range(len(copied))]
        pieces.append(Piece(piece, [*(locations[node] for node in reads), *targets]))
    return Partition(pieces, buffers.counts["entry buffer"], buffers.counts["row buffer"])
