"""Generated code that computes the signature of a call on ndarrays, by which the fast path looks it up.

The exact signature holds the keywords, the dtype, shape and strides of each array, and what `describe_value` says of
anything else. A call has a resizable signature too if its arrays are contiguous, and each has the shape of the first
or of one of its rows. That one holds sizes only to a factor of two, so a shape that was never seen can match it.
"""

import numpy as np

from nonlin.runtime.cpu.arguments import MAX_RANK, Arguments, describe_value, size_class
from nonlin.runtime.cpu.internals import (
    ARRAY_DTYPE,
    ARRAY_FLAGS,
    ARRAY_RANK,
    ARRAY_SHAPE,
    ARRAY_STRIDES,
    C_CONTIGUOUS,
    TUPLE_ITEMS,
    TYPE,
    WRITEABLE,
)
from nonlin.runtime.cpu.python_api import python_api
from nonlin.targets.llvm.builder import Function, Word

# The items of a table, which is the `self` of the built-in functions. LATEST is a list of the entry last used.
ENTRIES, BOUND_VALUES, SPANS_ROWS, LATEST = range(4)


def print_find_first_array() -> Function:
    """`find_first_array(values, count)` gives that array, or zero if the call has no resizable signature.

    The result's lowest bit is set if another array has the shape of one row.
    """
    function = Function("find_first_array", 2)
    values, count = function.arguments
    first, has_row_operand = function.variable(0), function.variable(0)
    with function.loop(0, count) as index, function.when((x := values[index])[TYPE] == id(np.ndarray)):
        first.set(function.choose(first.word, first.word, x))
        rank = x.int32(ARRAY_RANK)
        missing_axes = first.word.int32(ARRAY_RANK) - rank
        is_strided = (x.int32(ARRAY_FLAGS) & C_CONTIGUOUS) == 0
        with function.when(is_strided | (rank == 0) | ((missing_axes != 0) & (rank != 1))):
            function.give(0)
        with function.loop(0, rank) as axis:
            size = x[ARRAY_SHAPE][axis]
            with function.when((size == 0) | (size != first.word[ARRAY_SHAPE][missing_axes + axis])):
                function.give(0)
        has_row_operand.set(has_row_operand.word | (missing_axes != 0))
    function.give(first.word | has_row_operand.word)
    return function


def print_write_signature() -> Function:
    """`write_signature(values, count, key, size_classes)` completes the key, and gives its length in words.

    It writes the exact signature if `size_classes` is zero, and otherwise the resizable one.
    """
    function = Function("write_signature", 4)
    values, count, key, size_classes = function.arguments
    key[0] = size_classes
    end = function.variable(key[1] + 2)

    def append(word: Word | int) -> None:
        key[end.word] = word
        end.set(end.word + 1)

    with function.loop(0, count) as index:
        x = values[index]

        def describe_array() -> None:
            rank = x.int32(ARRAY_RANK)
            append(x[ARRAY_DTYPE])
            append(x.int32(ARRAY_FLAGS) & WRITEABLE | rank)
            with function.loop(0, function.choose(size_classes, 0, function.min(rank, MAX_RANK))) as axis:
                append(x[ARRAY_SHAPE][axis])
                append(x[ARRAY_STRIDES][axis])

        function.either(x[TYPE] == id(np.ndarray), describe_array, lambda: describe_value(function, x, key, end))
    function.give(end.word)
    return function


class ArrayArguments(Arguments):
    """The arguments of a call, with the sizes that a resizable plan needs. `size_classes` is zero if it has none."""

    def __init__(self, name: str, find_first_array: Function, write_signature: Function) -> None:
        super().__init__(function := Function(name, 3))
        self._write_signature = write_signature
        found = function.call(find_first_array, self.values, self.count)
        self.first_array, has_row_operand = found & -2, found & 1
        size, length, rows = (function.variable(1) for _ in range(3))
        with function.when(self.first_array):
            shape, rank = self.first_array[ARRAY_SHAPE], self.first_array.int32(ARRAY_RANK)
            with function.loop(0, rank) as axis:
                rows.set(size.word)
                size.set(size.word * shape[axis])
            has_rows = has_row_operand | (self.table[TUPLE_ITEMS + SPANS_ROWS] == id(True))
            length.set(function.choose(has_rows, shape[rank - 1], size.word))
            rows.set(function.choose(has_rows, rows.word, 1))
        self.size, self.length, self.rows = size.word, length.word, rows.word
        # The checks of a row of parameters are planned for one length.
        lengths = function.choose(has_row_operand, self.length, size_class(function, self.length))
        self.size_classes = function.choose(self.first_array, lengths << 8 | size_class(function, self.rows), 0)

    def write_key(self, is_resizable: Word) -> Word:
        """Put one of the call's signatures in `key`, and give its length in words."""
        size_classes = is_resizable * self.size_classes
        return self.function.call(self._write_signature, self.values, self.count, self.key, size_classes)

    def key_as_bytes(self, words: Word) -> Word:
        """A new reference to a copy of `key`."""
        signature = self.function.call(python_api("PyBytes_FromStringAndSize"), self.key, 8 * words)
        with self.function.when(signature == 0):
            self.function.give(0)
        return signature

    def print_signature(self) -> Function:
        """Finish `signature(args, options, is_resizable)`, which gives None if the call has no such signature."""
        is_resizable = self.function.arguments[1][2] == id(True)
        self.decline_if(is_resizable & (self.size_classes == 0))
        self.function.give(self.key_as_bytes(self.write_key(is_resizable)))
        return self.function
