"""Take a batch of short rows through each pass before the next begins.

Between passes the rows share a register, so a root or a division serves them all, and no row waits for it alone. They
hand their values to that register, and take them back, through the stack.
"""

from collections.abc import Sequence

from nonlin.graph.node import REDUCTIONS, Node, walk
from nonlin.graph.schedule import Pass
from nonlin.targets.emitter import NUMBER
from nonlin.targets.llvm.builder import Word, WordLike
from nonlin.targets.llvm.kernel import BLOCK, Kernel, rows_at_once
from nonlin.targets.llvm.passes import RowGroup
from nonlin.targets.llvm.rows import Interleaved, first_lane
from nonlin.targets.llvm.vectors import Registers, repeated
from nonlin.targets.llvm.versions import Versions


class _Batch(RowGroup):
    """Rows from `first` on, in groups. Each row has an equal run of lanes, and the last row fills any that are left."""

    def __init__(self, kernel: Kernel, first: Word) -> None:
        super().__init__(kernel, kernel.row_streams(first), [])
        self.first, self.size = first, rows_at_once(kernel.variant)
        self.count = self.function.min(kernel.rows - first, self.size)
        self.lanes_for_row = max(self.vectors.lanes // self.size, 1)
        self.differs_by_row = {node for node in kernel.nodes if node.op in (*REDUCTIONS, "state", "result")}
        self._buffers_in_use = 0

    @property
    def register_count(self) -> int:
        return max(self.size // self.vectors.lanes, 1)

    def _buffer(self, vectors: int) -> str:
        """Stack memory for this many vectors. It is used again in the next pass."""
        self._buffers_in_use += 1
        return self.function.reserve(f"[{vectors} x {self.vectors.floats}]", shared_as=self._buffers_in_use)

    def _at(self, buffer: str, lane: WordLike) -> str:
        return self.function.emit(f"getelementptr {self.vectors.element}, ptr {buffer}, i64 {lane}")

    def _store(self, buffer: str, lane: WordLike, value: str) -> None:
        self.function.do(f"store {self.vectors.floats} {value}, ptr {self._at(buffer, lane)}, align 1")

    def _load(self, buffer: str, lane: WordLike) -> str:
        return self.function.emit(f"load {self.vectors.floats}, ptr {self._at(buffer, lane)}, align 1")

    def _as_number(self, node: Node, value: str) -> str:
        vectors = self.vectors
        return vectors.select(value, vectors.constant(1), vectors.constant(0)) if node.is_logical else value

    def _from_number(self, node: Node, value: str) -> str:
        return self.vectors.apply("ne", value, self.vectors.constant(0)) if node.is_logical else value

    def _spill(self, roots: Sequence[Node], known: Registers) -> dict[Node, str]:
        """Put the values of each row that `roots` need on the stack, and give the buffer of each."""
        self._buffers_in_use, buffers = 0, {}
        for node in walk(roots, lambda node: () if node in known else node.args):
            if node in known and node in self.differs_by_row:
                buffers[node] = self._buffer(self.register_count)
                for index, register in enumerate(repeated(known[node], self.register_count)):
                    self._store(buffers[node], index * self.vectors.lanes, self._as_number(node, register))
        return buffers

    def _of_rows(self, buffers: dict[Node, str], first: Word, count: int) -> Registers:
        """The spilled values, with a register for each of `count` rows."""
        vectors, lanes = self.vectors, [(first + row) * self.lanes_for_row for row in range(count)]

        def broadcast(node: Node, lane: Word) -> str:
            scalar = vectors.emit(f"load {vectors.element}, ptr {self._at(buffers[node], lane)}")
            return self._from_number(node, vectors.splat(vectors.element, scalar))

        return {node: [broadcast(node, lane) for lane in lanes] for node in buffers}

    def _store_in_lanes(self, buffer: str, row: Word, value: str) -> None:
        """Give a row's lanes the value that fills this register."""
        scalar = self.function.emit(f"extractelement {self.vectors.floats} {value}, i32 0")
        for lane in range(self.lanes_for_row):
            pointer = self._at(buffer, row * self.lanes_for_row + lane)
            self.function.do(f"store {self.vectors.element} {scalar}, ptr {pointer}")

    def load_row_inputs(self, nodes: Sequence[Node], known: Registers) -> Registers:
        buffers = {node: self._buffer(self.register_count) for node in nodes if node not in known}
        for node in self.kernel.nodes:
            if node in buffers or not self.differs_by_row.isdisjoint(node.args):
                self.differs_by_row.add(node)
        if not buffers:
            return known
        with self.function.loop(0, self.size) as row:
            span = first_lane(self.kernel)._replace(row=self.function.min(row, self.count - 1))
            loaded = self.kernel.compute(nodes, known, self.streams, [span])
            for node, buffer in buffers.items():
                self._store_in_lanes(buffer, row, self._as_number(node, *loaded[node]))
        lanes = range(0, self.register_count * self.vectors.lanes, self.vectors.lanes)
        return known | {
            node: [self._from_number(node, self._load(buffer, lane)) for lane in lanes]
            for node, buffer in buffers.items()
        }

    def write_row_outputs(self, outputs: Sequence[Node], known: Registers) -> None:
        if outputs:
            buffers = self._spill(outputs, known)
            with self.function.loop(0, self.count) as row:
                span = first_lane(self.kernel)._replace(row=row)
                self.kernel.write(known | self._of_rows(buffers, row, 1), self.streams, [span], per_row=True)

    def _merged(self, op: str, values: list[str], width: int) -> list[str]:
        """Merge registers in pairs. Each row starts with `width` lanes, which `op` combines in halves."""
        vectors = self.vectors
        while len(values) > 1 and (width := width // 2):
            picks = [[lane for lane in range(2 * vectors.lanes) if lane & width == half] for half in (0, width)]
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [vectors.apply(op, *(vectors.shuffle(vectors.element, *x, half) for half in picks)) for x in pairs]
        return values

    def _group(self, first: Word) -> Interleaved:
        kernel, lanes = self.kernel, self.vectors.lanes
        streams, stashed_before = kernel.row_streams(self.first + first), first * ((kernel.length + lanes) & -lanes)
        last = self.count - first - 1  # a group with too few rows repeats it
        origins = [first_lane(kernel)]
        for index in range(1, BLOCK):
            row = self.function.min(last, index)
            origins.append(origins[0]._replace(row=row, entries_before=row * kernel.length, is_repeat=last < index))
        return Interleaved(kernel, streams, origins, stashed_before=stashed_before)

    def print_pass(self, row_pass: Pass, known: Registers) -> list[list[str]]:
        function, vectors, lanes, groups = self.function, self.vectors, self.vectors.lanes, self.kernel.variant.groups
        width = max(lanes // BLOCK, 1)  # the lanes of a row, once its group is merged
        stride = width * BLOCK
        spilled, ops = self._spill(row_pass.roots, known), [REDUCTIONS[x.op].combine for x in row_pass.reductions]
        buffers = [self._buffer(groups * stride // lanes) for _ in ops]
        with function.loop(0, self.count, BLOCK) as first:
            own = known | self._of_rows(spilled, first, BLOCK)
            for op, buffer, rows in zip(ops, buffers, self._group(first).print_partials(row_pass, own), strict=True):
                for index, register in enumerate(self._merged(op, rows, lanes)):
                    self._store(buffer, first * width + index * lanes, register)
        last = ((self.count - 1) & -BLOCK) * width
        starts = [function.min(last, group * stride) if group else 0 for group in range(groups)]
        results = []
        for op, buffer in zip(ops, buffers, strict=True):
            registers = [self._load(buffer, start + lane) for start in starts for lane in range(0, stride, lanes)]
            results.append([vectors.fold_lanes(op, x, self.lanes_for_row) for x in self._merged(op, registers, width)])
        return results


def print_grouped(versions: Versions) -> None:
    def print_batch(kernel: Kernel) -> None:
        batch = _Batch(kernel, first)
        batch.run(kernel.shared_inputs(batch.streams, lambda access: access.format == NUMBER))

    size = rows_at_once(versions.kernel.variant)
    with versions.kernel.function.loop(0, versions.kernel.rows, size) as first:
        versions.print_work(print_batch, size * versions.kernel.length)
