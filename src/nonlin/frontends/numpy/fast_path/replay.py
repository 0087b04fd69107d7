"""Generated code that does a whole call on ndarrays: it finds the entry, allocates the results, and runs the plan."""

import numpy as np

from nonlin.frontends.numpy.fast_path import entry as fields
from nonlin.frontends.numpy.fast_path.signature import ENTRIES, LATEST, ArrayArguments
from nonlin.runtime.cpu import plan as plans
from nonlin.runtime.cpu import resizing
from nonlin.runtime.cpu.executor import ON_STACK
from nonlin.runtime.cpu.internals import (
    ARRAY_DATA,
    ARRAY_RANK,
    ARRAY_SHAPE,
    BYTES_LENGTH,
    FLOAT_VALUE,
    TUPLE_ITEMS,
    TYPE,
    NumPyFunctions,
    bytes_data,
)
from nonlin.runtime.cpu.launcher import run_steps_address
from nonlin.runtime.cpu.python_api import give_object, look_up, new_float, python_api
from nonlin.runtime.cpu.team import MIN_SHARE
from nonlin.targets.llvm.builder import Function, Word
from nonlin.targets.llvm.memory import WIDEST_VECTOR


class ReplayPrinter:
    """Finishes the built-in function `replay(args, options)`, which gives the result, or None to decline."""

    def __init__(self, arguments: ArrayArguments, numpy: NumPyFunctions) -> None:
        self.arguments, self.numpy, self.function = arguments, numpy, arguments.function
        self.held_entry = self._find_entry()  # a reference of our own, since another thread may empty the cache
        self.entry = bytes_data(self.held_entry[TUPLE_ITEMS + fields.WORDS])
        self.is_resizable = self.entry[fields.PLANNED_SIZE] != 0
        self.addresses = self.function.stack(fields.MAX_OPERANDS + 2)  # of the workspace, the inputs and the outputs

    def print(self) -> Function:
        function, entry = self.function, self.entry
        self._decline_if(self.is_resizable & (self.arguments.size > entry[fields.MAX_SIZE]))
        self._gather_inputs()
        with function.when(entry[fields.HAS_OUT]):
            self._decline_if_out_overlaps()
        with function.when(entry[fields.CHECKS]):
            self._decline_if(self._run(entry[fields.CHECKS]) != plans.DONE)  # the plain path says what is wrong
        result, outcome = self._make_result(), function.variable(plans.DONE)
        with function.when(result):
            function.either(self._is_small(), self._call_kernel, lambda: outcome.set(self._run(self._resized_plan())))
        is_new_array = (result != 0) & (entry[fields.HAS_OUT] == 0) & (entry[fields.RESULT_KIND] == fields.ONE_ARRAY)
        self._api("Py_DecRef", self.held_entry)
        with function.when(outcome.word == plans.NO_MEMORY):
            self._api("Py_DecRef", result)
            function.give(self._api("PyErr_NoMemory"))
        with function.when(is_new_array), function.when(result.int32(ARRAY_RANK) == 0):
            function.give(function.call(self.numpy.to_scalar, result))
        function.give(result)
        return function

    def _api(self, name: str, *arguments: Word | int) -> Word:
        return self.function.call(python_api(name), *arguments)

    def _find_entry(self) -> Word:
        """Look under the resizable signature, if the call has one, and then under the exact one."""
        function, arguments, found = self.function, self.arguments, self.function.variable(0)
        latest = arguments.table[TUPLE_ITEMS + LATEST]
        with function.loop(arguments.size_classes == 0, 2) as is_exact, function.when(found.word == 0):
            words = arguments.write_key(1 - is_exact)
            # A comparison with the entry last used saves a fifth of a small call, which hashing would take.
            found.set(self._api("PySequence_GetItem", latest, 0))
            with function.when(self._differs_from_key(found.word[TUPLE_ITEMS + fields.SIGNATURE], words)):
                self._api("Py_DecRef", found.word)
                signature = arguments.key_as_bytes(words)
                found.set(look_up(function, arguments.table[TUPLE_ITEMS + ENTRIES], signature))
                self._api("Py_DecRef", signature)
                with function.when(found.word):
                    self._api("PySequence_SetItem", latest, 0, found.word)
        arguments.decline_if(found.word == 0)
        return found.word

    def _differs_from_key(self, signature: Word, words: Word) -> Word:
        function = self.function
        differences = function.variable(signature[BYTES_LENGTH] ^ 8 * words)
        with function.loop(0, function.choose(differences.word, 0, words)) as index:
            differences.set(differences.word | (self.arguments.key[index] ^ bytes_data(signature)[index]))
        return differences.word

    def _decline_if(self, test: Word) -> None:
        with self.function.when(test):
            self._api("Py_DecRef", self.held_entry)
            give_object(self.function, self.function.constant(id(None)))

    def _input_record(self, index: Word) -> Word:
        return self.entry + 8 * (fields.HEADER_WORDS + index * fields.INPUT_WORDS)

    def _out_record(self) -> Word:
        return self._input_record(self.entry[fields.INPUTS])

    def _output_record(self, index: Word) -> Word:
        return self._out_record() + 8 * (fields.INPUT_WORDS + index * fields.OUTPUT_WORDS)

    def _gather_inputs(self) -> None:
        """Find the address of each array's elements, and of each number's value."""
        function = self.function
        with function.loop(0, self.entry[fields.INPUTS]) as index:
            record = self._input_record(index)
            constant = record[fields.CONSTANT]
            operand = function.choose(constant, constant, self.arguments.values[record[fields.POSITION]])
            self.addresses[1 + index] = operand + 8 * FLOAT_VALUE
            with function.when(operand[TYPE] == id(np.ndarray)):
                self.addresses[1 + index] = operand[ARRAY_DATA]

    def _end_of(self, record: Word) -> Word:
        return record[fields.HIGH] + record[fields.BYTES_PER_ELEMENT] * self.arguments.size

    def _decline_if_out_overlaps(self) -> None:
        """An input may share memory with `out` only element for element."""
        out = self._out_record()
        out_address = self.arguments.values[out[fields.POSITION]][ARRAY_DATA]
        with self.function.loop(0, self.entry[fields.INPUTS]) as index:
            record, distance = self._input_record(index), self.addresses[1 + index] - out_address
            starts_before_end = distance + record[fields.LOW] < self._end_of(out)
            ends_after_start = distance + self._end_of(record) > out[fields.LOW]
            is_in_place = (distance == 0) & record[fields.MAY_BE_OUT]
            self._decline_if(starts_before_end & ends_after_start & (is_in_place == 0))

    def _make_result(self) -> Word:
        """A new reference to what the call returns, yet to be filled, or zero if there is no memory."""
        function, entry = self.function, self.entry
        result, outputs = function.variable(0), self.addresses + 8 * (1 + entry[fields.INPUTS])

        def take_out() -> None:
            result.set(self.arguments.values[self._out_record()[fields.POSITION]])
            self._api("Py_IncRef", result.word)
            outputs[0] = result.word[ARRAY_DATA]

        def make_float() -> None:
            result.set(new_float(function))
            outputs[0] = result.word + 8 * FLOAT_VALUE

        def make_arrays() -> None:
            is_tuple, has_failed = entry[fields.RESULT_KIND] == fields.TUPLE_OF_ARRAYS, function.variable(0)
            with function.when(is_tuple):
                result.set(self._api("PyTuple_New", entry[fields.OUTPUTS]))
                has_failed.set(result.word == 0)
            with function.loop(0, entry[fields.OUTPUTS]) as index, function.when(has_failed.word == 0):
                y = self._new_array(self._output_record(index))
                has_failed.set(y == 0)
                with function.when(y):
                    outputs[index] = y[ARRAY_DATA]
                    function.either(
                        is_tuple, lambda: self._api("PyTuple_SetItem", result.word, index, y), lambda: result.set(y)
                    )
            with function.when(has_failed.word):
                self._api("Py_DecRef", result.word)
                result.set(0)

        is_float = entry[fields.RESULT_KIND] == fields.PYTHON_FLOAT
        function.either(entry[fields.HAS_OUT], take_out, lambda: function.either(is_float, make_float, make_arrays))
        return result.word

    def _new_array(self, record: Word) -> Word:
        """Under a resizable plan, a result is contiguous and has the shape of the first array."""
        function = self.function
        shape, strides = function.variable(record + 8 * fields.SHAPE), function.variable(record + 8 * fields.STRIDES)
        with function.when(self.is_resizable):
            shape.set(self.arguments.first_array[ARRAY_SHAPE])
            strides.set(0)
        dtype, rank = record[fields.DTYPE], record[fields.RANK]
        self._api("Py_IncRef", dtype)  # the array takes this reference
        return function.call(self.numpy.new_from_descr, id(np.ndarray), dtype, rank, shape.word, strides.word, 0, 0, 0)

    def _run(self, plan: Word) -> Word:
        return self.function.call(run_steps_address(), plan, self.addresses, 0)

    def _resized_plan(self) -> Word:
        """The entry's plan; or, if that is resizable, a copy of it with this call's rows and length."""
        function, plan = self.function, self.entry[fields.PLAN]
        copy = function.stack(resizing.words_of_one_step(fields.MAX_OPERANDS))
        with function.when(self.is_resizable):
            resizing.resize(function, plan, copy, self.arguments.rows, self.arguments.length)
        return function.choose(self.is_resizable, copy, plan)

    def _scratch_bytes(self, step: Word) -> Word:
        return step[plans.SCRATCH] * (self.arguments.length + WIDEST_VECTOR)

    def _is_small(self) -> Word:
        """Whether a resizable plan has too little work for two threads, so that it needs no tiles."""
        step = self.entry[fields.PLAN] + 8 * plans.FIRST_STEP
        is_short = step[plans.COST] * self.arguments.size < 2 * MIN_SHARE * self.entry[fields.PLANNED_SIZE]
        return self.is_resizable & is_short & (self._scratch_bytes(step) <= ON_STACK)

    def _call_kernel(self) -> None:
        """Run the one kernel of a small plan on the whole call."""
        function, arguments = self.function, self.arguments
        step = self.entry[fields.PLAN] + 8 * plans.FIRST_STEP
        operands, row_strides = self.addresses + 8, function.stack(fields.MAX_OPERANDS)
        operands[step[plans.OPERANDS]] = function.stack(self._scratch_bytes(step) >> 3)
        with function.loop(0, step[plans.OPERANDS]) as index:
            row_strides[index] = resizing.resized_row_stride(function, step, index, arguments.length)
        strides = plans.table(step, plans.STRIDES)
        function.call(step[plans.KERNEL], operands, row_strides, strides, arguments.rows, arguments.length)
