"""The whole of a call on ndarrays in compiled code: recognise its arguments, allocate the results, and run its plan.

A call is known by its signature: its keywords, the dtype, shape and strides of each array, and what `sign_other` says
of anything else. If its arrays are contiguous, and each has the shape of the first or of one of its rows, it also has a
loose signature, with sizes only to a factor of two. The plan under that is fitted to each call.
"""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nonlin.runtime.cpu import cpython, plan
from nonlin.runtime.cpu.arguments import HIGHEST_RANK, MOST_VALUES, Arguments, bucket, sign_other
from nonlin.runtime.cpu.cpython import (
    ARRAY_DATA,
    ARRAY_DTYPE,
    ARRAY_FLAGS,
    ARRAY_RANK,
    ARRAY_SHAPE,
    ARRAY_STRIDES,
    TUPLE_ITEMS,
    TUPLE_LENGTH,
    TYPE,
    python_api,
)
from nonlin.runtime.cpu.jit import Code
from nonlin.runtime.cpu.launcher import data_of, launcher
from nonlin.runtime.cpu.team import SHARE
from nonlin.runtime.cpu.threads import RUN_PLAN, settings
from nonlin.targets.llvm.builder import Function, Word, module

# A table is a tuple of these. It maps each signature to an entry: its words, that signature, and all they point to.
# The last is a list of one entry. `Arguments` reads the bound values.
_ENTRIES, _BOUND_VALUES, _HAS_ROWS, _LATEST = range(4)
# The words of an entry: this header, a record for each input, and one for each output.
_PLAN, _CHECKS, _INPUTS, _OUTPUTS, _OUT, _RESULT, _SIZE, _LARGEST, _HEADER = range(9)
_PLACE, _OBJECT, _LOW, _HIGH, _GROWTH, _MAY_BE_OUT, _INPUT = range(7)
_DTYPE, _RANK, _SHAPE = range(3)
_OUTPUT = _SHAPE + 2 * HIGHEST_RANK
ONE_RESULT, TUPLE_OF_RESULTS, PYTHON_FLOAT = range(3)


class Source(NamedTuple):
    """An input: at a place among the values of a call, or else always this object."""

    place: int
    constant: Any
    reach: tuple[int, int, int]  # the bytes that it covers below and above its address, and more for each element
    may_be_out: bool  # if it has the address of `out`, each of its elements is where that result goes


def entry(
    signature: bytes,
    steps: bytes,
    checks: bytes,
    sources: Sequence[Source],
    outputs: Sequence[np.ndarray[Any, Any]],
    out: Source | None,
    result: int,
    loose: tuple[int, int],
    keep: Any,
) -> tuple[Any, ...]:
    """`loose` is the size that the plan was made for and the largest that it may serve, or zeros."""
    plans = [id(each) + bytes.__basicsize__ - 1 if each else 0 for each in (steps, checks)]
    words = [*plans, len(sources), len(outputs), out is not None, result, *loose]
    for place, constant, reach, may_be_out in (*sources, out or Source(0, None, (0, 0, 0), False)):
        words += [place, 0 if constant is None else id(constant), *reach, may_be_out]
    for y in outputs:
        spare = [0] * (HIGHEST_RANK - y.ndim)
        words += [id(y.dtype), y.ndim, *y.shape, *spare, *y.strides, *spare]
    return array("q", words).tobytes(), signature, steps, checks, sources, [y.dtype for y in outputs], keep


def _print_model() -> Function:
    """`model(values, count)` gives the first array, or zero if the call has no loose signature.

    Its lowest bit is set if another array is one row.
    """
    function = Function("model", 2)
    values, count = function.arguments
    model, has_row = function.variable(0), function.variable(0)
    with function.loop(0, count) as index, function.when((x := values[index])[TYPE] == id(np.ndarray)):
        model.set(function.choose(model.word, model.word, x))
        rank = x.int32(ARRAY_RANK)
        missing = model.word.int32(ARRAY_RANK) - rank
        is_scattered = (x.int32(ARRAY_FLAGS) & cpython.C_CONTIGUOUS) == 0
        with function.when(is_scattered | (rank == 0) | ((missing != 0) & (rank != 1))):
            function.give(0)
        with function.loop(0, rank) as axis:
            size = x[ARRAY_SHAPE][axis]
            with function.when((size == 0) | (size != model.word[ARRAY_SHAPE][missing + axis])):
                function.give(0)
        has_row.set(has_row.word | (missing != 0))
    function.give(model.word | has_row.word)
    return function


def _print_sign() -> Function:
    """`sign(values, count, key, buckets)` writes the signature, loose unless `buckets` is 0, and counts its words."""
    function = Function("sign", 4)
    values, count, key, buckets = function.arguments
    key[0], end = buckets, function.variable(key[1] + 2)

    def append(word: Word | int) -> None:
        key[end.word] = word
        end.set(end.word + 1)

    with function.loop(0, count) as index:
        x = values[index]

        def of_array() -> None:
            rank = x.int32(ARRAY_RANK)
            append(x[ARRAY_DTYPE])
            append(x.int32(ARRAY_FLAGS) & cpython.WRITEABLE | rank)
            with function.loop(0, function.choose(buckets, 0, function.min(rank, HIGHEST_RANK))) as axis:
                append(x[ARRAY_SHAPE][axis])
                append(x[ARRAY_STRIDES][axis])

        function.either(x[TYPE] == id(np.ndarray), of_array, lambda: sign_other(function, x, key, end))
    function.give(end.word)
    return function


class _Shortcut(Arguments):
    def __init__(self, name: str, model: Function, sign: Function) -> None:
        super().__init__(function := Function(name, 3))
        found = function.call(model, self.values, self.count)
        self._sign, self.model, has_row = sign, found & -2, found & 1
        size, length, rows = (function.variable(1) for _ in range(3))
        with function.when(self.model):
            with function.loop(0, rank := self.model.int32(ARRAY_RANK)) as axis:
                rows.set(size.word)
                size.set(size.word * self.model[ARRAY_SHAPE][axis])
            has_rows = has_row | (self.table[TUPLE_ITEMS + _HAS_ROWS] == id(True))
            length.set(function.choose(has_rows, self.model[ARRAY_SHAPE][rank - 1], size.word))
            rows.set(function.choose(has_rows, rows.word, 1))
        self.size, self.length, self.rows = size.word, length.word, rows.word
        lengths = function.choose(has_row, self.length, bucket(function, self.length))  # a row of parameters fixes it
        self.buckets = function.choose(self.model, lengths << 8 | bucket(function, self.rows), 0)

    def _as_bytes(self, words: Word) -> Word:
        signature = self.function.call(python_api("PyBytes_FromStringAndSize"), self.key, 8 * words)
        with self.function.when(signature == 0):
            self.function.give(0)
        return signature

    def print_signature(self) -> Function:
        """The third argument says whether the loose one is wanted. That is None for a call that has none."""
        is_loose = self.function.arguments[1][2] == id(True)
        self.decline_if(is_loose & (self.buckets == 0))
        self.function.give(
            self._as_bytes(self.function.call(self._sign, self.values, self.count, self.key, is_loose * self.buckets))
        )
        return self.function

    def _find(self) -> Word:
        function, found = self.function, self.function.variable(0)
        with function.loop(self.buckets == 0, 2) as is_exact, function.when(found.word == 0):
            words = function.call(self._sign, self.values, self.count, self.key, (1 - is_exact) * self.buckets)
            found.set(self._if_latest(words))
            with function.when(found.word == 0):
                signature = self._as_bytes(words)
                found.set(function.call(python_api("PyDict_GetItem"), self.table[TUPLE_ITEMS + _ENTRIES], signature))
                function.call(python_api("Py_DecRef"), signature)
                with function.when(found.word):
                    function.call(python_api("Py_IncRef"), found.word)
                    function.call(python_api("PyList_SetItem"), self.table[TUPLE_ITEMS + _LATEST], 0, found.word)
        self.decline_if(found.word == 0)
        return found.word

    def _if_latest(self, words: Word) -> Word:
        """The last entry that was found, if it has the signature in `key`. That is quicker than a hash."""
        function, latest = self.function, self.table[TUPLE_ITEMS + _LATEST][cpython.LIST_ITEMS][0]
        signature = latest[TUPLE_ITEMS + 1]
        differences = function.variable(signature[TUPLE_LENGTH] ^ 8 * words)
        with function.loop(0, function.choose(differences.word, 0, words)) as index:
            differences.set(differences.word | self.key[index] ^ cpython.bytes_data(signature)[index])
        return function.choose(differences.word, 0, latest)

    def _run(self, steps: Word, sources: Word) -> Word:
        return self.function.call(self.function.constant(ctypes.addressof(settings))[RUN_PLAN], steps, sources, 0)

    def print_call(self) -> Function:
        function, held = self.function, self._find()
        self.entry = entry = cpython.bytes_data(held[TUPLE_ITEMS])
        self.decline_if((entry[_SIZE] != 0) & (self.size > entry[_LARGEST]))
        self.sources = sources = function.stack(2 * MOST_VALUES + 2)
        with function.loop(0, entry[_INPUTS]) as index:
            record = self._input(index)
            sources[index + 1] = data_of(
                function, function.choose(record[_OBJECT], record[_OBJECT], self.values[record[_PLACE]])
            )
        with function.when(entry[_OUT]):
            self._refuse_overlap()
        function.call(python_api("Py_IncRef"), held)  # another thread may replace it while this one has no GIL
        outcome, result = function.variable(plan.DONE), function.variable(0)
        with function.when(entry[_CHECKS]):
            outcome.set(self._run(entry[_CHECKS], sources))
        with function.when(outcome.word == plan.DONE):
            result.set(self._results())
            with function.when(result.word):
                function.either(
                    self._is_small(), self._run_kernel, lambda: outcome.set(self._run(self._fitted_plan(), sources))
                )
        function.call(python_api("Py_DecRef"), held)
        self.decline_if(outcome.word == plan.FLAGGED)
        with function.when(outcome.word == plan.NO_MEMORY):
            function.call(python_api("Py_DecRef"), result.word)
            function.give(function.call(python_api("PyErr_NoMemory")))
        is_fresh = (result.word != 0) & (entry[_OUT] == 0) & (entry[_RESULT] == ONE_RESULT)
        with function.when(is_fresh), function.when(result.word.int32(ARRAY_RANK) == 0):
            result.set(function.call(cpython.numpy_api("PyArray_Return"), result.word))
        function.give(result.word)
        return function

    def _input(self, index: Word) -> Word:
        return self.entry + 8 * (_HEADER + index * _INPUT)

    def _refuse_overlap(self) -> None:
        function, entry = self.function, self.entry
        out = self._input(entry[_INPUTS])
        start, end = self.values[out[_PLACE]][ARRAY_DATA], out[_HIGH] + out[_GROWTH] * self.size
        with function.loop(0, entry[_INPUTS]) as index:
            record, distance = self._input(index), self.sources[index + 1] - start
            meets = (distance + record[_LOW] < end) & (
                distance + record[_HIGH] + record[_GROWTH] * self.size > out[_LOW]
            )
            self.decline_if(meets & ((distance != 0) | (record[_MAY_BE_OUT] == 0)))

    def _results(self) -> Word:
        """Zero if there is no memory."""
        function, entry = self.function, self.entry
        result, targets = function.variable(0), self.sources + 8 * (1 + entry[_INPUTS])

        def take_out() -> None:
            result.set(self.values[self._input(entry[_INPUTS])[_PLACE]])
            function.call(python_api("Py_IncRef"), result.word)
            targets[0] = result.word[ARRAY_DATA]

        def new_float() -> None:
            result.set(cpython.new_float(function))
            targets[0] = result.word + 8 * cpython.FLOAT_VALUE

        def new_arrays() -> None:
            is_tuple, failed = entry[_RESULT] == TUPLE_OF_RESULTS, function.variable(0)
            with function.when(is_tuple):
                result.set(function.call(python_api("PyTuple_New"), entry[_OUTPUTS]))
                failed.set(result.word == 0)
            with function.loop(0, entry[_OUTPUTS]) as index, function.when(failed.word == 0):
                fresh = self._new_array(self._input(entry[_INPUTS] + 1) + 8 * _OUTPUT * index)
                failed.set(fresh == 0)
                with function.when(fresh):
                    targets[index] = fresh[ARRAY_DATA]
                    keep = python_api("PyTuple_SetItem")
                    function.either(
                        is_tuple, lambda: function.call(keep, result.word, index, fresh), lambda: result.set(fresh)
                    )
            with function.when(failed.word):
                function.call(python_api("Py_DecRef"), result.word)
                result.set(0)

        function.either(
            entry[_OUT], take_out, lambda: function.either(entry[_RESULT] == PYTHON_FLOAT, new_float, new_arrays)
        )
        return result.word

    def _new_array(self, record: Word) -> Word:
        function, shape, strides = self.function, self.function.variable(record + 8 * _SHAPE), self.function.variable(0)
        function.either(
            self.entry[_SIZE],
            lambda: shape.set(self.model[ARRAY_SHAPE]),
            lambda: strides.set(record + 8 * (_SHAPE + HIGHEST_RANK)),
        )
        function.call(python_api("Py_IncRef"), record[_DTYPE])  # the array takes this reference
        create = cpython.numpy_api("PyArray_NewFromDescr")
        return function.call(create, id(np.ndarray), record[_DTYPE], record[_RANK], shape.word, strides.word, 0, 0, 0)

    def _is_small(self) -> Word:
        """Whether a loose plan is too short to share, so that it needs no fitting."""
        step = self.entry[_PLAN] + 8 * plan.FIRST_STEP
        fits_stack = step[plan.SCRATCH] * (self.length + plan.WIDEST_VECTOR) <= plan.ON_STACK
        return (self.entry[_SIZE] != 0) & (step[plan.COST] * self.size < 2 * SHARE * self.entry[_SIZE]) & fits_stack

    def _run_kernel(self) -> None:
        function, step = self.function, self.entry[_PLAN] + 8 * plan.FIRST_STEP
        addresses, strides, row_strides = (
            self.sources + 8,
            plan.table(step, plan.STRIDES),
            function.stack(2 * MOST_VALUES),
        )
        addresses[step[plan.OPERANDS]] = function.stack(step[plan.SCRATCH] * (self.length + plan.WIDEST_VECTOR) >> 3)
        with function.loop(0, step[plan.OPERANDS]) as index:
            row_strides[index] = plan.stretched_stride(function, step, index, self.length)
        function.call(step[plan.KERNEL], addresses, row_strides, strides, self.rows, self.length)

    def _fitted_plan(self) -> Word:
        """Under a loose signature, a copy of the plan's one step, with this call's rows and length."""
        function, copy = self.function, self.function.stack(plan.words_of_one_step(2 * MOST_VALUES))
        with function.when(self.entry[_SIZE]):
            plan.stretch(function, self.entry[_PLAN], copy, self.rows, self.length)
        return function.choose(self.entry[_SIZE], copy, self.entry[_PLAN])


def table(entries: dict[bytes, tuple[Any, ...]], bound_values: tuple[Any, ...], has_rows: bool) -> tuple[Any, ...]:
    return entries, bound_values, has_rows, [(b"", b"")]


@cache
def entries() -> list[Callable[[Any], Callable[..., Any]]]:
    """For a table, these make `shortcut(args, options)` and `signature(args, options, is_loose)`."""
    launcher()
    shared = _print_model(), _print_sign()
    functions = _Shortcut("shortcut", *shared).print_call(), _Shortcut("signature", *shared).print_signature()
    code = cpython.keep_forever(Code(module(*shared, *functions), "shortcut", "signature"))
    return [cpython.builtin_maker(b"shortcut", address) for address in code.addresses]
