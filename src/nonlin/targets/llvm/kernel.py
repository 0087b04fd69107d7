"""What every kernel shares: its signature, its operands, and the loop over vectors.

A kernel is `kernel(addresses, row_strides, strides, rows, length)`. The first three point to one word for each
operand, inputs first. It covers `rows` rows of `length` elements. Strides are in bytes.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from nonlin.graph.lowering import lower
from nonlin.graph.node import Node, walk
from nonlin.graph.primitive import Precision
from nonlin.graph.program import Program
from nonlin.targets.llvm import formats
from nonlin.targets.llvm.builder import Function, Word, WordLike
from nonlin.targets.llvm.isa import InstructionSet
from nonlin.targets.llvm.memory import Access, Span, Stream
from nonlin.targets.llvm.vectors import Known, Vectors, pending

KERNEL_NAME = "kernel"


class Variant(NamedTuple):
    """All that is fixed when a program is compiled."""

    isa: InstructionSet
    precision: Precision
    operands: tuple[Access, ...]
    across: bool = False  # each lane holds another row
    stash: Literal["stack", "output", "nowhere"] = "nowhere"  # where a row keeps values between passes


class Kernel:
    """A kernel as it is printed."""

    def __init__(self, program: Program, variant: Variant) -> None:
        self.variant, self.inputs = variant, program.inputs
        self.outputs = lower(program.outputs, variant.isa.machine(variant.precision))
        self.nodes = walk(self.outputs)
        self.function = Function(KERNEL_NAME, 5)
        self.vectors = Vectors(self.function, variant.isa, variant.precision)
        *tables, self.rows, self.length = self.function.arguments
        count = len(variant.operands)
        self.addresses, self.row_strides, self.strides = ([table[index] for index in range(count)] for table in tables)
        self.position = {node: index for index, node in enumerate(self.inputs)}
        input_formats = {access.format for access in variant.operands[: len(self.inputs)]}
        self.any_nan = not input_formats <= {"bfloat16", "bool"}

    def streams(self, offsets: Sequence[WordLike], lane_strides: Sequence[Word]) -> list[Stream]:
        operands = zip(self.variant.operands, self.addresses, offsets, lane_strides, strict=True)
        return [Stream(self.vectors, access, base + offset, stride) for access, base, offset, stride in operands]

    def row_streams(self, row: Word) -> list[Stream]:
        return self.streams([row * stride for stride in self.row_strides], self.strides)

    def _operand(self, node: Node) -> int | None:
        return self.position.get(node.args[0] if node.op == "leftover" else node)

    def _decode(self, node: Node, raw: str, format: str) -> str:
        vectors = self.vectors
        if node.is_logical:
            return formats.is_true(vectors, raw, format)
        value = formats.decode(vectors, raw, format)
        if node.op == "input":
            return value
        if formats.raw_type(format) != "double":
            return vectors.constant(0)
        lost = vectors.emit(f"fsub {vectors.of('double')} {raw}, {vectors.cast('fpext', value, 'float', 'double')}")
        return formats.decode(vectors, lost, format)

    def shared_inputs(self, streams: Sequence[Stream], is_shared: Callable[[Access], bool]) -> Known:
        """The inputs that do not change in the loop to come."""
        known: Known = {}
        for node in self.nodes:
            if (index := self._operand(node)) is not None and is_shared(access := self.variant.operands[index]):
                known[node] = [self._decode(node, streams[index].shared(), access.format)]
        return known

    def compute(self, roots: Sequence[Node], known: Known, streams: Sequence[Stream], spans: Sequence[Span]) -> Known:
        """`known`, with `roots` and the nodes under them at `spans`."""
        known = dict(known)
        for node in pending(roots, known):
            if (index := self._operand(node)) is not None:
                format = self.variant.operands[index].format
                known[node] = [self._decode(node, streams[index].load(span), format) for span in spans]
        self.vectors.evaluate(roots, known)
        return known

    def write(self, known: Known, streams: Sequence[Stream], spans: Sequence[Span]) -> None:
        for index, output in enumerate(self.outputs, len(self.inputs)):
            for copy, span in enumerate(spans):
                value, format = known[output][copy % len(known[output])], self.variant.operands[index].format
                streams[index].store(span, formats.encode(self.vectors, value, format, any_nan=self.any_nan))

    def sweep(self, count: Word, unroll: int, step: Callable[[list[Span]], object]) -> None:
        """Cover `count` elements: `unroll` whole vectors at a time, then one vector, perhaps partial, at a time."""
        lanes = self.vectors.lanes
        whole: WordLike = 0
        if unroll > 1:
            whole = count - count % (unroll * lanes)
            with self.function.loop(0, whole, unroll * lanes) as start:
                step([Span(start + copy * lanes) for copy in range(unroll)])
        with self.function.loop(whole, count, lanes) as start:
            step([Span(start, count - start)])
