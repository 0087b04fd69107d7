"""What the compiled shortcuts of all array libraries share: the values of a call, and their part in its signature."""

import numpy as np

from nonlin.runtime.cpu import cpython
from nonlin.runtime.cpu.cpython import TUPLE_ITEMS, TUPLE_LENGTH, TYPE, python_api
from nonlin.targets.llvm.builder import Function, Slot, Word

FLOAT_TYPES = (float, np.float64, np.float32)
MOST_VALUES, HIGHEST_RANK = 20, 8


def bucket(function: Function, size: Word) -> Word:
    """A size, to a factor of two."""
    return Word(function, function.intrinsic("ctlz.i64", "i64", ("i64", size - 1), ("i1", "false")))


def bucket_of(size: int) -> int:
    return 64 - (size - 1).bit_length()


def is_signed_whole(value: object) -> bool:
    """Whether `sign_other` says all that matters about it."""
    if type(value) is tuple:
        return len(value) <= HIGHEST_RANK and all(type(entry) is int for entry in value)
    is_unchanging = isinstance(value, (*FLOAT_TYPES, int, str, type, np.dtype, type(None)))
    return is_unchanging and not (type(value) is int and abs(value) >= 2**63)


def sign_other(function: Function, x: Word, key: Word, end: Slot) -> None:
    """Add to the key the type of a float, the value of an int, the items of a tuple, or else the object's identity."""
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
        with function.loop(0, function.min(x[TUPLE_LENGTH], HIGHEST_RANK)) as index:
            key[end.word] = x[TUPLE_ITEMS + index]
            end.set(end.word + 1)


class Arguments:
    """The values of a call, for a function of (table, arguments, count). The table's second item is the bound values.

    After one spare word, `key` holds the count of keywords, and then those.
    """

    def __init__(self, function: Function) -> None:
        self.function, (self.table, arguments, _) = function, function.arguments
        self.values, self.key = function.stack(MOST_VALUES), function.stack(MOST_VALUES * (4 + 2 * HIGHEST_RANK) + 4)
        args, options, bound = arguments[0], arguments[1], self.table[TUPLE_ITEMS + 1]
        self.keywords = options[cpython.DICT_LENGTH]
        self.count = args[TUPLE_LENGTH] + self.keywords + bound[TUPLE_LENGTH]
        self.decline_if(self.count > MOST_VALUES)
        for start, items in ((0, args), (self.count - bound[TUPLE_LENGTH], bound)):
            with function.loop(0, items[TUPLE_LENGTH]) as index:
                self.values[start + index] = items[TUPLE_ITEMS + index]
        self.key[1], cursor = self.keywords, function.stack(1)
        cursor[0] = 0
        with function.loop(0, self.keywords) as index:
            places = self.key + 8 * (2 + index), self.values + 8 * (args[TUPLE_LENGTH] + index)
            function.call(python_api("PyDict_Next"), options, cursor, *places)

    def decline_if(self, test: Word) -> None:
        with self.function.when(test):
            cpython.give_object(self.function, self.function.constant(id(None)))
