"""The whole of a common call in compiled code: check the arguments, allocate the results, and run the kernel.

`program.shortcut(operands)` and `program.shortcut(operands, out)` take floats, and C-contiguous ndarrays of one shape
and dtype, with rows along the last axis. For anything else they give None, and the general path takes over.
"""

import ctypes
from array import array
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from nonlin.graph.program import Program
from nonlin.runtime.cpu import cpython, plan
from nonlin.runtime.cpu.cpython import ARRAY_DATA, ARRAY_DTYPE, ARRAY_FLAGS, ARRAY_RANK, ARRAY_SHAPE, TUPLE_ITEMS, TYPE
from nonlin.runtime.cpu.jit import Code, instruction_set
from nonlin.runtime.cpu.kernels import LONGEST_TILE, STASH_BYTES, compiled
from nonlin.runtime.cpu.planner import FEWEST_ABREAST, SHORT_ROW, longest_abreast
from nonlin.runtime.cpu.recycling import WORTH_RECYCLING
from nonlin.runtime.cpu.team import SHARE
from nonlin.runtime.cpu.threads import FEWEST_TILES, RUN_PLAN, settings
from nonlin.targets.llvm.builder import Function, Word, module
from nonlin.targets.llvm.formats import NUMBER
from nonlin.targets.llvm.kernel import Variant
from nonlin.targets.llvm.memory import Access
from nonlin.targets.llvm.rows import BLOCK

MAX_OPERANDS = 8
_MANY_ROWS = 64
# A program's table: this header, then a record for each variant. Bit i of _KIND says that operand i is a float,
# and the next bit that rows run abreast. _LONGEST_ABREAST is zero unless the program has rows.
_INPUTS, _OUTPUTS, _LONGEST_ABREAST, _VARIANTS, _HEADER = range(5)
_DTYPE, _KIND, _KERNEL, _COST, _LONGEST_ROW, _STRIDES = range(6)  # _COST is in ns for 1,024 elements
_RECORD = _STRIDES + MAX_OPERANDS


class _Entry:
    """Prints `shortcut(table, arguments, count)`."""

    def __init__(self) -> None:
        self.function = function = Function("shortcut", 3)
        table, arguments, count = function.arguments
        self.table, self.operands = cpython.bytes_data(table), arguments[0]
        self.declined = Function("declined", 0)
        cpython.give_object(self.declined, self.declined.constant(id(None)))
        self.inputs, self.addresses = self.table[_INPUTS], function.stack(MAX_OPERANDS)
        self.decline_if(self.operands[cpython.TUPLE_LENGTH] != self.inputs)
        self.model = self.operands[TUPLE_ITEMS]
        self.decline_if(self.model[TYPE] != id(np.ndarray))
        self.rank, self.shape = self.model.int32(ARRAY_RANK), self.model[ARRAY_SHAPE]
        self.decline_if(self.rank == 0)
        self.matches = self._print_matches()
        self.size = self._size()
        self.decline_if(self.size == 0)
        self.length = function.choose(self.table[_LONGEST_ABREAST], self.shape[self.rank - 1], self.size)
        is_abreast = (self.length <= self.table[_LONGEST_ABREAST]) & (self.size >= self.length * FEWEST_ABREAST)
        self.variant = self._find_variant(self._read_inputs() | is_abreast << MAX_OPERANDS)
        self.decline_if(self.size * self.variant[_STRIDES] >= WORTH_RECYCLING)
        self.decline_if(self.length > self.variant[_LONGEST_ROW])
        self.decline_if((self.length <= SHORT_ROW) & (self.size > self.length * _MANY_ROWS))
        self.cost = (self.size * self.variant[_COST]) >> 10
        self.run_plan = function.constant(ctypes.addressof(settings))[RUN_PLAN]
        self.decline_if((self.cost >= 2 * SHARE) & (self.run_plan == 0))
        self.result = function.variable(0)
        function.either(count > 1, lambda: self._accept(arguments[1]), self._allocate)
        function.either(self.cost < 2 * SHARE, self._run_at_once, self._run_in_tiles)
        function.give(self.result.word)

    def decline_if(self, test: Word) -> None:
        with self.function.when(test):
            self.function.give(self.function.call(self.declined))

    def _print_matches(self) -> Function:
        function = Function("matches", 2)
        model, other = function.arguments
        with function.when(other[TYPE] != id(np.ndarray)):
            function.give(0)
        rank = model.int32(ARRAY_RANK)
        is_scattered = (other.int32(ARRAY_FLAGS) & cpython.C_CONTIGUOUS) == 0
        with function.when(
            is_scattered | (other[ARRAY_DTYPE] != model[ARRAY_DTYPE]) | (other.int32(ARRAY_RANK) != rank)
        ):
            function.give(0)
        with function.loop(0, rank) as axis, function.when(other[ARRAY_SHAPE][axis] != model[ARRAY_SHAPE][axis]):
            function.give(0)
        function.give(1)
        return function

    def _read_inputs(self) -> Word:
        function, numbers = self.function, self.function.variable(0)
        with function.loop(0, self.inputs) as index:
            operand = self.operands[TUPLE_ITEMS + index]

            def read_number() -> None:
                self.addresses[index] = operand + 8 * cpython.FLOAT_VALUE
                numbers.set(numbers.word | (function.constant(1) << index))

            def read_array() -> None:
                self.decline_if(function.call(self.matches, self.model, operand) == 0)
                self.addresses[index] = operand[ARRAY_DATA]

            function.either(operand[TYPE] == id(float), read_number, read_array)
        return numbers.word

    def _find_variant(self, kind: Word) -> Word:
        found = self.function.variable(0)
        with self.function.loop(0, self.table[_VARIANTS]) as index:
            record = self.table + 8 * (_HEADER + index * _RECORD)
            with self.function.when((record[_DTYPE] == self.model[ARRAY_DTYPE]) & (record[_KIND] == kind)):
                found.set(record)
        self.decline_if(found.word == 0)
        return found.word

    def _size(self) -> Word:
        size = self.function.variable(1)
        with self.function.loop(0, self.rank) as axis:
            size.set(size.word * self.shape[axis])
        return size.word

    def _accept(self, out: Word) -> None:
        function = self.function
        self.decline_if((function.call(self.matches, self.model, out) == 0) | (self.table[_OUTPUTS] != 1))
        self.decline_if((out.int32(ARRAY_FLAGS) & cpython.WRITEABLE) == 0)
        start, extent = out[ARRAY_DATA], self.size * self.variant[_STRIDES]
        with function.loop(0, self.inputs) as index:
            distance = self.addresses[index] - start
            self.decline_if((distance != 0) & (distance < extent) & (distance + extent > 0))
        self.addresses[self.inputs] = start
        function.call(cpython.python_api("Py_IncRef"), out)
        self.result.set(out)

    def _allocate(self) -> None:
        function, outputs, result = self.function, self.table[_OUTPUTS], self.result
        with function.when(outputs > 1):
            result.set(function.call(cpython.python_api("PyTuple_New"), outputs))
            with function.when(result.word == 0):
                function.give(0)
        with function.loop(0, outputs) as index:
            fresh = function.call(cpython.new_like_array(), self.model, 0, 0, 0)
            with function.when(fresh == 0):
                function.call(cpython.python_api("Py_DecRef"), result.word)
                function.give(0)
            self.addresses[self.inputs + index] = fresh[ARRAY_DATA]
            function.either(
                outputs > 1,
                lambda: function.call(cpython.python_api("PyTuple_SetItem"), result.word, index, fresh),
                lambda: result.set(fresh),
            )

    def _row_strides(self, row_strides: Word) -> Word:
        with self.function.loop(0, MAX_OPERANDS) as index:
            row_strides[index] = self.variant[_STRIDES + index] * self.length
        return row_strides

    def _run_at_once(self) -> None:
        row_strides, strides = self._row_strides(self.function.stack(MAX_OPERANDS)), self.variant + 8 * _STRIDES
        rows = self.size // self.length
        self.function.call(self.variant[_KERNEL], self.addresses, row_strides, strides, rows, self.length)

    def _run_in_tiles(self) -> None:
        function, rows = self.function, self.size // self.length
        wanted = function.min(self.cost // 800, function.constant(ctypes.addressof(settings))[FEWEST_TILES])
        pieces = function.max(self.cost // LONGEST_TILE, function.max(wanted, 8))
        tile_rows = function.choose(self.length < 1024, (rows // pieces | BLOCK - 1) + 1, (rows + pieces - 1) // pieces)
        tile_length = function.choose(self.table[_LONGEST_ABREAST], self.length, (self.size // pieces | 63) + 1)
        record = plan.STRIDES + MAX_OPERANDS
        words = function.stack(plan.HEADER + 2 * record)
        outer, inner = words + 8 * plan.HEADER, words + 8 * (plan.HEADER + record)
        self._row_strides(outer + 8 * plan.STRIDES)
        with function.loop(0, MAX_OPERANDS) as index:
            inner[plan.STRIDES + index] = self.variant[_STRIDES + index]
        for dimension, size, tile in ((outer, rows, tile_rows), (inner, self.length, tile_length)):
            dimension[plan.SIZE], dimension[plan.TILE], dimension[plan.TILE_COUNT] = (
                size,
                tile,
                (size + tile - 1) // tile,
            )
        words[plan.KERNEL], words[plan.OPERANDS], words[plan.RANK] = self.variant[_KERNEL], MAX_OPERANDS, 2
        words[plan.TILES] = outer[plan.TILE_COUNT] * inner[plan.TILE_COUNT]
        words[plan.BATCH], words[plan.COST] = 1, self.cost
        function.call(self.run_plan, words, self.addresses, 0)


_resident: list[Code] = []


@cache
def _bind_table() -> Callable[[bytes], Callable[..., Any]]:
    entry = _Entry()
    _resident.append(code := Code(module(entry.declined, entry.matches, entry.function), entry.function.name))
    return cpython.builtin_maker(b"shortcut", code.addresses[0])


def install(program: Program, model: np.ndarray[Any, Any], is_number: tuple[bool, ...]) -> None:
    """Make `program.shortcut` serve arrays like `model`, with floats at the marked positions, if it can."""
    records: dict[Any, list[int]] = program.cached("shortcuts", dict)
    dtype, length, operands = model.dtype, model.shape[-1], (*is_number, *[False] * len(program.outputs))
    is_abreast = length <= longest_abreast(program) and model.size >= length * FEWEST_ABREAST
    if (dtype, is_number, is_abreast) in records or len(operands) > MAX_OPERANDS or program.reduces:
        return
    precision = program.precision(dtype.name)
    longest_row = STASH_BYTES * 8 // precision.width if program.spans_rows else 2**62
    if not model.size or length > longest_row or model.nbytes >= WORTH_RECYCLING:
        return
    accesses = tuple(Access(NUMBER, 0) if number else Access(dtype.name, 1) for number in operands)
    variant = Variant(instruction_set(), precision, accesses, "abreast" if is_abreast else "along")
    kernel = compiled(program, variant._replace(stash="stack") if program.spans_rows else variant)
    kind = sum(number << index for index, number in enumerate(is_number)) | is_abreast << MAX_OPERANDS
    strides = [0 if number else dtype.itemsize for number in operands] + [0] * (MAX_OPERANDS - len(operands))
    # The key keeps the dtype object alive, since the table holds its address.
    records.setdefault(
        (dtype, is_number, is_abreast),
        [id(dtype), kind, kernel.address, int(kernel.cost * 1024), longest_row, *strides],
    )
    known = list(records.values())
    header = [len(program.inputs), len(program.outputs), longest_abreast(program), len(known)]
    program.shortcut = _bind_table()(array("q", header + [word for record in known for word in record]).tobytes())
