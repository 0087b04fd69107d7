"""Generated code that the fast paths of all array libraries share: it reads the arguments of a Python call.

A fast path knows a call by its signature, an array of words that describes the keywords and each value. The library's
own code describes its arrays, and `describe_value` everything else.
"""

import numpy as np

from nonlin.runtime.cpu.internals import DICT_LENGTH, TUPLE_ITEMS, TUPLE_LENGTH, TYPE
from nonlin.runtime.cpu.python_api import give_object, python_api
from nonlin.targets.llvm.builder import Function, Slot, Word

FLOAT_TYPES = (float, np.float64, np.float32)
MAX_VALUES, MAX_RANK = 20, 8  # a call with more takes the plain path
_MAX_SIGNATURE_WORDS = MAX_VALUES * (4 + 2 * MAX_RANK) + 4
_BOUND_VALUES = 1  # their position in a table


def size_class(function: Function, size: Word) -> Word:
    """In generated code, a number that is the same for all sizes between two powers of two."""
    return Word(function, function.intrinsic("ctlz.i64", "i64", ("i64", size - 1), ("i1", "false")))


def size_class_of(size: int) -> int:
    """The same number as `size_class` gives."""
    return 64 - (size - 1).bit_length()


def is_described_fully(value: object) -> bool:
    """Whether `describe_value` says all that matters about an operand. A float's value is read anew in each call."""
    if type(value) is tuple:
        return len(value) <= MAX_RANK and all(type(entry) is int for entry in value)
    if type(value) is int:
        return abs(value) < 2**63
    return value is None or isinstance(value, (*FLOAT_TYPES, int, str, type, np.dtype))


def describe_value(function: Function, x: Word, key: Word, end: Slot) -> None:
    """Append to the key the type of a float, the value of an int, the items of a tuple, or else an identity."""
    kind, at = x[TYPE], end.word
    is_float = (kind == id(FLOAT_TYPES[0])) | (kind == id(FLOAT_TYPES[1])) | (kind == id(FLOAT_TYPES[2]))
    key[at], key[at + 1] = kind, function.choose(is_float, 0, x)
    end.set(at + 2)
    with function.when(kind == id(int)):  # one that overflows gives -1, and sets the low half of the next word
        key[at + 2] = 0
        key[at + 1] = function.call(python_api("PyLong_AsLongLongAndOverflow"), x, key + 8 * (at + 2))
        end.set(at + 3)
    with function.when(kind == id(tuple)):
        key[at + 1] = x[TUPLE_LENGTH]
        with function.loop(0, function.min(x[TUPLE_LENGTH], MAX_RANK)) as index:
            key[end.word] = x[TUPLE_ITEMS + index]
            end.set(end.word + 1)


class Arguments:
    """The opening of a built-in function `f(args, options)`, whose `self` is a tuple with the bound values second.

    `values` holds the `count` values of the call: positional, keyword and bound. `key` holds one spare word, the
    number of keywords, and their names.
    """

    def __init__(self, function: Function) -> None:
        self.function = function
        self.table, arguments, _ = function.arguments
        self.values, self.key = function.stack(MAX_VALUES), function.stack(_MAX_SIGNATURE_WORDS)
        args, options, bound = arguments[0], arguments[1], self.table[TUPLE_ITEMS + _BOUND_VALUES]
        self.keywords = options[DICT_LENGTH]
        self.count = args[TUPLE_LENGTH] + self.keywords + bound[TUPLE_LENGTH]
        self.decline_if(self.count > MAX_VALUES)
        for start, items in ((0, args), (self.count - bound[TUPLE_LENGTH], bound)):
            with function.loop(0, items[TUPLE_LENGTH]) as index:
                self.values[start + index] = items[TUPLE_ITEMS + index]
        self.key[1] = self.keywords
        cursor = function.stack(1)
        cursor[0] = 0
        with function.loop(0, self.keywords) as index:
            name, value = self.key + 8 * (2 + index), self.values + 8 * (args[TUPLE_LENGTH] + index)
            function.call(python_api("PyDict_Next"), options, cursor, name, value)

    def decline_if(self, test: Word) -> None:
        """Return None, which sends the call down the plain path."""
        with self.function.when(test):
            give_object(self.function, self.function.constant(id(None)))
