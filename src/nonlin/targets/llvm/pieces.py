"""The pieces of a large program as functions, and where each finds its operands. See `graph.partition`.

The kernel takes a few rows at a time, and calls each piece in turn on those. Its scratch memory holds, in this order,
the stash of the current piece, the entry buffers and the row buffers.
"""

from dataclasses import replace

from nonlin.graph.partition import Location, Partition, Piece, partition
from nonlin.graph.primitive import Machine
from nonlin.graph.program import Program
from nonlin.targets.emitter import lowered
from nonlin.targets.llvm.builder import Function, Word
from nonlin.targets.llvm.kernel import MOST_STASHED, Kernel, KernelArguments, OperandMemory, Variant, rows_at_once
from nonlin.targets.llvm.memory import WIDEST_VECTOR, Access


def partitioned(program: Program, machine: Machine) -> Partition | None:
    """The program's pieces, or None if it is printed whole."""
    machine = replace(machine, skips_passes=False)  # each piece would have to repeat the guarded passes that it needs
    return program.cached(("partitioned", machine), lambda: partition(program, lowered(program, machine)))


def scratch_values(parts: Partition) -> int:
    """The values that the scratch memory holds for each entry. It has room for WIDEST_VECTOR entries past a row."""
    return MOST_STASHED + parts.entry_buffers + -(-parts.row_buffers // WIDEST_VECTOR)


class _Layout:
    """The addresses and strides of a piece's operands, for the rows from `first_row` on."""

    def __init__(self, function: Function, variant: Variant, parts: Partition) -> None:
        self.function, self.variant, self.parts = function, variant, parts
        self.addresses, self.row_strides, self.strides, self.rows, self.length, self.first_row = function.arguments
        self.scratch = self.addresses[len(variant.operands)]
        self.item_size = variant.precision.width // 8
        self.entry_size = self.item_size * rows_at_once(variant)
        self.padded_length = (self.length + WIDEST_VECTOR) & -WIDEST_VECTOR

    def _entry_buffer(self, number: int) -> Word:
        return self.scratch + self.padded_length * ((MOST_STASHED + number) * self.entry_size)

    def memory(self, location: Location) -> OperandMemory:
        (kind, number), constant = location, self.function.constant
        if kind == "operand":
            row_stride = self.row_strides[number]
            return OperandMemory(self.addresses[number] + self.first_row * row_stride, row_stride, self.strides[number])
        if kind == "row buffer":
            address = self._entry_buffer(self.parts.entry_buffers) + number * self.entry_size
            return OperandMemory(address, constant(self.item_size), constant(0))
        if self.variant.traversal == "across":  # neighbouring lanes hold neighbouring rows
            return OperandMemory(self._entry_buffer(number), constant(self.item_size), constant(self.entry_size))
        return OperandMemory(self._entry_buffer(number), self.padded_length * self.item_size, constant(self.item_size))

    def access(self, location: Location, *, is_input: bool) -> Access:
        if location.kind == "operand":
            return self.variant.operands[location.number]
        is_broadcast = is_input and location.kind == "row buffer" and self.variant.traversal != "across"
        return Access(f"float{self.variant.precision.width}", 0 if is_broadcast else 1)


def piece_kernel(name: str, piece: Piece, parts: Partition, variant: Variant) -> Kernel:
    """A piece, ready to be printed. Its function takes the arguments of the whole kernel, and then its first row."""
    function = Function(name, 6)
    layout, inputs = _Layout(function, variant, parts), len(piece.program.inputs)
    accesses = [layout.access(location, is_input=index < inputs) for index, location in enumerate(piece.locations)]
    arguments = KernelArguments(list(map(layout.memory, piece.locations)), layout.rows, layout.length, layout.scratch)
    own_variant = variant._replace(operands=tuple(accesses), stash="scratch", bypasses_cache=False)
    return Kernel(function, arguments, piece.program, own_variant)


def print_calls(function: Function, pieces: list[Function], variant: Variant) -> None:
    """The body of the whole kernel."""
    *tables, rows, length = function.arguments
    at_once = rows_at_once(variant)
    with function.loop(0, rows, at_once) as first_row:
        count = function.min(rows - first_row, at_once)
        for piece in pieces:
            function.call(piece, *tables, count, length, first_row)
