"""What every kernel shares: its signature, its operands, and the loop over vectors.

A kernel is `kernel(addresses, row_strides, strides, rows, length)`. The first three point to one word for each
operand, inputs first. It covers `rows` rows of `length` elements. Strides are in bytes. One more address is
that of its scratch memory.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from nonlin.graph.node import Node, placeholder, walk
from nonlin.graph.ops import bits, where
from nonlin.graph.primitive import DOUBLE, HALF, SINGLE, Machine, Precision
from nonlin.graph.program import Program
from nonlin.graph.schedule import Schedule, schedule_of
from nonlin.targets.emitter import lowered, pending
from nonlin.targets.llvm import formats
from nonlin.targets.llvm.builder import Function, Word, WordLike
from nonlin.targets.llvm.evaluation import computed_from, evaluate
from nonlin.targets.llvm.isa import InstructionSet
from nonlin.targets.llvm.memory import Access, Stream, VectorSpan
from nonlin.targets.llvm.subnormals import underflowing_products
from nonlin.targets.llvm.vectors import Registers, Vectors, repeated

KERNEL_NAME = "kernel"
# How a kernel loops: elementwise, or over rows in one of the three ways of `rows.py`.
Traversal: TypeAlias = Literal["flat", "along", "grouped", "across"]
Stash: TypeAlias = Literal["scratch", "output", "nowhere"]
MOST_STASHED = 3
BLOCK = 4  # the vectors in an unrolled step, and the rows in a group


class Variant(NamedTuple):
    """All that is fixed when a program is compiled."""

    isa: InstructionSet
    precision: Precision
    operands: tuple[Access, ...]
    traversal: Traversal = "flat"
    stash: Stash = "nowhere"  # where a row keeps values between passes
    bypasses_cache: bool = False  # outputs are too large to be read back from the cache
    groups: int = 1  # of BLOCK rows each, in a batch. See `batches.py`


def rows_at_once(variant: Variant) -> int:
    """The most rows that a kernel works on together."""
    across = BLOCK * variant.isa.lanes(variant.precision)
    return variant.groups * {"grouped": BLOCK, "across": across}.get(variant.traversal, 1)


class OperandMemory(NamedTuple):
    address: Word
    row_stride: Word
    stride: Word


class KernelArguments(NamedTuple):
    """What a kernel learns at run time."""

    operands: list[OperandMemory]
    rows: Word
    length: Word
    scratch: Word | None

    @classmethod
    def of(cls, function: Function, variant: Variant) -> "KernelArguments":
        """Read them in a function that has a kernel's signature."""
        addresses, row_strides, strides, rows, length = function.arguments
        count = len(variant.operands)
        operands = [OperandMemory(addresses[index], row_strides[index], strides[index]) for index in range(count)]
        return cls(operands, rows, length, addresses[count] if variant.stash == "scratch" else None)


def scheduled(program: Program, machine: Machine) -> Schedule:
    """The schedule of a program, with all that is worth stashing."""
    outputs = lowered(program, machine)
    return program.cached(("scheduled", machine), lambda: schedule_of(outputs, program.per_row, MOST_STASHED))


def _rounded_to_odd(y: Node) -> Node:
    """Round float64 to float32's digits by round-to-odd, so that rounding it again to 16 bits rounds only once."""
    cut = bits(y, ("&", 2**64 - 2**29))
    return where(cut == y, y, bits(cut, ("|", 2**29)))


class Kernel:
    """The state of a kernel while it is printed: its graph, its schedule and its operands."""

    def __init__(self, function: Function, arguments: KernelArguments, program: Program, variant: Variant) -> None:
        self.variant, self.inputs, self.per_row = variant, program.inputs, program.per_row
        machine = variant.isa.machine(variant.precision)
        self.outputs = lowered(program, machine)
        self.schedule = (
            schedule_of(self.outputs, self.per_row) if variant.stash == "nowhere" else scheduled(program, machine)
        )
        self.nodes = walk(self.outputs)
        self.function = function
        self.vectors = Vectors(self.function, variant.isa, variant.precision)
        if variant.isa.family == "x86_64" and variant.isa.fused and variant.isa.register_class:
            self.vectors.fused_products = underflowing_products(self.outputs)
        self.rows, self.length, self.scratch = arguments.rows, arguments.length, arguments.scratch
        self.addresses = [operand.address for operand in arguments.operands]
        self.row_strides = [operand.row_stride for operand in arguments.operands]
        self.strides = [operand.stride for operand in arguments.operands]
        self.position = {node: index for index, node in enumerate(self.inputs)}
        self.roundings = [self._rounding(output) for output in self.outputs]
        # A vector of 32-bit words holds two vectors of bfloat16, which are split and joined with no shuffle.
        moving = {access for access in variant.operands if access.step != 0}
        self.uses_bfloat16_pairs = (
            moving == {Access("bfloat16", 1)} and variant.precision.width == 32 and variant.traversal == "flat"
        )

    def _rounding(self, output: Node) -> formats.Rounding:
        """The cheapest rounding to bfloat16 that suits an output. It must not depend on the layout."""
        is_narrow = {
            node: self.variant.operands[index].format in ("bfloat16", "bool") for node, index in self.position.items()
        }
        sources = walk([output], lambda node: node.args[1:] if node.op == "where" else ())
        if all(node.op == "where" or node.equals(0) or node.equals(1) or is_narrow.get(node) for node in sources):
            return formats.Rounding("exact", any_nan=False)
        # The last bits of a short polynomial are noise, so which way its ties go means nothing.
        is_approximate = self.variant.precision is HALF and any(node.op == "bits" for node in walk([output]))
        return formats.Rounding("away" if is_approximate else "even", any_nan=not all(is_narrow.values()))

    def streams(self, offsets: Sequence[WordLike], lane_strides: Sequence[Word]) -> list[Stream]:
        """A stream for each operand, from these byte offsets on."""
        operands = zip(self.variant.operands, self.addresses, offsets, lane_strides, self.row_strides, strict=True)
        streams = [Stream(self.vectors, access, base + offset, *strides) for access, base, offset, *strides in operands]
        if not self.variant.bypasses_cache:
            return streams
        # Bypassing the cache saves reading each line before it is written, so it gains nothing in place.
        for output in streams[len(self.inputs) :]:
            output.bypasses_cache = (output.base & 15) == 0
            for source in streams[: len(self.inputs)]:
                output.bypasses_cache &= source.base != output.base
        return streams

    def row_streams(self, row: Word) -> list[Stream]:
        return self.streams([row * stride for stride in self.row_strides], self.strides)

    def _operand(self, node: Node) -> int | None:
        """The index of the operand from which this node is loaded, if it is."""
        return self.position.get(node.args[0] if node.op == "leftover" else node)

    def _decode(self, node: Node, raw: str, format: str) -> str:
        vectors = self.vectors
        if node.is_logical and format == "bool":
            return formats.is_true(vectors, raw, format)
        value = formats.decode(vectors, raw, format)
        if node.is_logical:
            return vectors.apply("ne", value, vectors.constant(0))
        if node.op == "input":
            return value
        if formats.raw_type(format) != "double":
            return vectors.constant(0)
        lost = vectors.emit(f"fsub {vectors.of('double')} {raw}, {vectors.cast('fpext', value, 'float', 'double')}")
        return formats.decode(vectors, lost, format)

    def shared_inputs(self, streams: Sequence[Stream], is_shared: Callable[[Access], bool]) -> Registers:
        """Load the inputs that do not change in the loop to come."""
        known: Registers = {}
        for node in self.nodes:
            if (index := self._operand(node)) is not None and is_shared(access := self.variant.operands[index]):
                known[node] = [self._decode(node, streams[index].shared(), access.format)]
        return known

    def compute(
        self, roots: Sequence[Node], known: Registers, streams: Sequence[Stream], spans: Sequence[VectorSpan]
    ) -> Registers:
        """Load inputs at `spans` and compute `roots`. The result is a copy of `known` with those nodes added."""
        known = dict(known)
        for node in pending(roots, known, computed_from):
            if (index := self._operand(node)) is not None:
                known[node] = self._load(node, streams[index], self.variant.operands[index].format, spans)
        evaluate(self.vectors, roots, known)
        return known

    def _load(self, node: Node, stream: Stream, format: str, spans: Sequence[VectorSpan]) -> list[str]:
        vectors = self.vectors
        if not self.uses_bfloat16_pairs or len(spans) % 2 or node.op != "input":
            return [self._decode(node, stream.load(span), format) for span in spans]
        words = [vectors.emit(f"load {vectors.integers}, ptr {stream.at(span)}, align 1") for span in spans[::2]]
        return [half for pairs in words for half in formats.decode_pairs(vectors, pairs)]

    def _encode(self, value: str, format: str, rounding: formats.Rounding) -> str:
        vectors = self.vectors
        if vectors.precision is not DOUBLE or formats.item_size(format) > 2:
            return formats.encode(vectors, value, format, rounding)
        known = {(y := placeholder("y")): [value]}
        evaluate(vectors, [odd := _rounded_to_odd(y)], known)
        singles = Vectors(self.function, vectors.isa._replace(vector_bytes=vectors.isa.vector_bytes // 2), SINGLE)
        return formats.encode(singles, vectors.cast("fptrunc", known[odd][0], "double", "float"), format, rounding)

    def write(
        self, known: Registers, streams: Sequence[Stream], spans: Sequence[VectorSpan], *, per_row: bool = False
    ) -> None:
        """Store the outputs that have a value for each entry, or else those that have one for each row."""
        outputs = zip(self.outputs, self.roundings, self.per_row, strict=True)
        for index, (output, rounding, is_per_row) in enumerate(outputs, len(self.inputs)):
            if is_per_row != per_row:
                continue
            stream, values = streams[index], repeated(known[output], len(spans))
            if (access := self.variant.operands[index]).summed:
                stream.accumulate(spans, values)
            elif self.uses_bfloat16_pairs and len(spans) % 2 == 0:
                for span, even, odd in zip(spans[::2], values[::2], values[1::2], strict=True):
                    stream.write(self.vectors.integers, formats.encode_pairs(self.vectors, even, odd, rounding), span)
            else:
                for span, value in zip(spans, values, strict=True):
                    stream.store(span, self._encode(value, access.format, rounding))

    def loop_over_vectors(
        self, count: Word, unroll: int, step: Callable[[list[VectorSpan]], object], first: WordLike = 0
    ) -> None:
        """Cover the elements up to `count`: `unroll` whole vectors at a time, then one, perhaps partial, at a time.

        `first` is where to begin: a multiple of `unroll` vectors, up to `count`.
        """
        lanes = self.vectors.lanes
        whole = first
        if unroll > 1:
            whole = count - count % (unroll * lanes)
            with self.function.loop(first, whole, unroll * lanes) as start:
                step([VectorSpan(start + copy * lanes) for copy in range(unroll)])
        with self.function.loop(whole, count, lanes) as start:
            step([VectorSpan(start, count - start)])
