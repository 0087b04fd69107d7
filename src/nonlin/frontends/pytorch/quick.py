"""The whole of a call on tensors in compiled code: recognise it, allocate its results, and run its kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any

from nonlin.frontends.pytorch import signatures
from nonlin.frontends.pytorch.signatures import ADDRESSES, ENDS, SIZES
from nonlin.runtime.cpu import plan
from nonlin.runtime.cpu.arguments import MAX_RANK, MAX_VALUES, Arguments, size_class
from nonlin.runtime.cpu.internals import FLOAT_VALUE, TUPLE_ITEMS, TUPLE_LENGTH, bytes_data
from nonlin.runtime.cpu.jit import Code
from nonlin.runtime.cpu.launcher import run_steps_address
from nonlin.runtime.cpu.python_api import builtin_maker, call_object, keep_forever, python_api
from nonlin.targets.llvm.builder import Function, Word, module

# A table starts with a dict, from a signature to a tuple of entries. An entry starts with its words: this header, a
# record for each operand, and one for each output. A "product" lists places among the distinct sizes, one in each byte.
(
    GUARD,  # Dynamo's check of what DLPack leaves out: dispatch keys, the thread's too, and requires_grad
    ROWS,  # a product
    LENGTH,  # a product
    BUCKETS,  # those two, each to a factor of two
    OPERANDS,
    OUTPUTS,
    ALLOCATE,  # (shape, strides, dtype)
    PLANS,  # a tuple of the checks and the steps, each a plan or empty; or a dict of those, by sizes and strides
    MAKE_PLANS,  # (key, operands, outputs), for what that dict lacks
    STRETCHES,  # whether the steps must be fitted to the rows and the length
    TEAM_SIZE,
    FILL,  # (operands, outputs), on a device
    FINISH,  # (context, outputs, *operands) gives the results
    CONTEXT,
    HEADER,
) = range(15)
PLACE, OBJECT, OPERAND = range(3)  # at a place among the values, unless it is always this object
DTYPE, RANK, SHAPE = range(1, 4)  # an output with no dtype is given, at PLACE. Its sizes and strides are products
OUTPUT = SHAPE + 2 * MAX_RANK
_ENTRIES, _IS_SINGLE = 0, 2


def _print_product() -> Function:
    function = Function("product", 2)
    frame, places = function.arguments
    product, rest = function.variable(1), function.variable(places)
    with function.repeat() as leave_if:
        leave_if(rest.word == 0)
        product.set(product.word * frame[SIZES + (rest.word & 0xFF)])
        rest.set(rest.word >> 8)
    function.give(product.word)
    return function


class _Call(Arguments):
    def __init__(self, name: str, read: Function, product: Function) -> None:
        super().__init__(function := Function(name, 3))
        self._product, self.frame = product, function.stack(signatures.FRAME)
        self.decline_if((words := function.call(read, self.values, self.count, self.key, self.frame)) == 0)
        self.signature = self.new("PyBytes_FromStringAndSize", self.key, 8 * words)

    def api(self, name: str, *arguments: Word | int) -> Word:
        return self.function.call(python_api(name), *arguments)

    def new(self, name: str, *arguments: Word | int) -> Word:
        with self.function.when((made := self.api(name, *arguments)) == 0):
            self.function.give(0)
        return made

    def product(self, places: Word) -> Word:
        return self.function.call(self._product, self.frame, places)

    def print_signature(self) -> Function:
        self.function.give(self.signature)
        return self.function

    def _find(self) -> Word:
        """Gives a new reference, since another thread may drop the entry while this one has no GIL."""
        function, frame, found = self.function, self.frame, self.function.variable(0)
        entries = self.api("PyDict_GetItem", self.table[TUPLE_ITEMS + _ENTRIES], self.signature)
        self.api("Py_DecRef", self.signature)
        self.decline_if(entries == 0)
        self.api("Py_IncRef", entries)
        with function.loop(0, entries[TUPLE_LENGTH]) as index, function.when(found.word == 0):
            entry = bytes_data((held := entries[TUPLE_ITEMS + index])[TUPLE_ITEMS])
            rows, length = (size_class(function, self.product(entry[word])) for word in (ROWS, LENGTH))
            with function.when(entry[BUCKETS] == rows << 8 | length):
                tensors = frame + 8 * signatures.TENSORS, frame[signatures.TENSOR_COUNT]
                self.api("Py_DecRef", verdict := self.api("PyObject_Vectorcall", entry[GUARD], *tensors, 0))
                with function.when(verdict == 0):
                    self.api("PyErr_Clear")
                found.set(function.choose(verdict == id(True), held, 0))
        self.api("Py_IncRef", found.word)
        self.api("Py_DecRef", entries)
        self.decline_if(found.word == 0)
        return found.word

    def _leave_if(self, test: Word, result: Word | int = 0) -> None:
        """With an exception, by default."""
        with self.function.when(test):
            self.api("Py_IncRef", result)
            self._release()
            self.function.give(result)

    def _release(self) -> None:
        for held in self.held:
            self.api("Py_DecRef", held)

    def _call(self, target: Word, *arguments: Word) -> None:
        self.api("Py_DecRef", result := call_object(self.function, target, *arguments))
        self._leave_if(result == 0)

    def _gather_operands(self) -> None:
        function, entry = self.function, self.entry
        with function.loop(0, entry[OPERANDS]) as index:
            record = entry + 8 * (HEADER + OPERAND * index)
            place, constant = record[PLACE], record[OBJECT]
            self.api("Py_IncRef", operand := function.choose(constant, constant, self.values[place]))
            self.operands[TUPLE_ITEMS + index] = operand
            number = constant + 8 * FLOAT_VALUE
            self.sources[1 + index] = function.choose(constant, number, self.frame[ADDRESSES + place])

    def _integers(self, products: Word, count: Word) -> Word:
        integers = self.new("PyTuple_New", count)
        with self.function.loop(0, count) as index:
            integers[TUPLE_ITEMS + index] = self.new("PyLong_FromSsize_t", self.product(products[index]))
        return integers

    def _gather_outputs(self) -> None:
        function, entry, frame = self.function, self.entry, self.frame
        targets, tensor = self.sources + 8 * (1 + entry[OPERANDS]), function.stack(signatures.DLTENSOR)
        with function.loop(0, entry[OUTPUTS]) as index:
            record = entry + 8 * (HEADER + OPERAND * entry[OPERANDS] + OUTPUT * index)

            def allocate() -> None:
                layout = [self._integers(record + 8 * start, record[RANK]) for start in (SHAPE, SHAPE + MAX_RANK)]
                self.outputs[TUPLE_ITEMS + index] = y = call_object(function, entry[ALLOCATE], *layout, record[DTYPE])
                for integers in layout:
                    self.api("Py_DecRef", integers)
                self._leave_if(y == 0)
                with function.when(entry[FILL] == 0):
                    self._leave_if(signatures.describe(function, y, tensor))
                    targets[index] = signatures.address(tensor)

            def take() -> None:
                out, start, end = self.values[place := record[PLACE]], frame[ADDRESSES + place], frame[ENDS + place]
                with function.loop(0, entry[OPERANDS]) as at, function.when(self.operands[TUPLE_ITEMS + at] != out):
                    other = entry[HEADER + OPERAND * at + PLACE]
                    meets = (frame[ADDRESSES + other] < end) & (start < frame[ENDS + other])
                    self._leave_if(meets & (entry[HEADER + OPERAND * at + OBJECT] == 0), id(None))
                self.api("Py_IncRef", out)
                self.outputs[TUPLE_ITEMS + index], targets[index] = out, start

            function.either(record[DTYPE], allocate, take)

    def _plans(self) -> Word:
        """A new reference."""
        function, entry, frame = self.function, self.entry, self.frame
        plans = function.variable(entry[PLANS])

        def look_up() -> None:
            key = self.new(
                "PyBytes_FromStringAndSize", frame + 8 * signatures.LAYOUTS, 8 * frame[signatures.LAYOUT_COUNT]
            )
            plans.set(self.api("PyDict_GetItem", entry[PLANS], key))
            self.api("Py_IncRef", plans.word)
            with function.when(plans.word == 0):
                plans.set(call_object(function, entry[MAKE_PLANS], key, self.operands, self.outputs))
            self.api("Py_DecRef", key)
            self._leave_if(plans.word == 0)

        function.either(entry[MAKE_PLANS], look_up, lambda: self.api("Py_IncRef", plans.word))
        return plans.word

    def _run_plans(self) -> None:
        function, entry, plans = self.function, self.entry, self._plans()
        self.held.append(plans)
        copy, threads = function.stack(plan.words_of_one_step(2 * MAX_VALUES)), function.variable(0)
        with function.loop(0, 2) as is_main, function.when(plans[TUPLE_ITEMS + is_main][TUPLE_LENGTH]):
            steps = function.variable(bytes_data(plans[TUPLE_ITEMS + is_main]))
            with function.when(is_main & entry[STRETCHES]):
                plan.resize(function, steps.word, copy, self.product(entry[ROWS]), self.product(entry[LENGTH]))
                steps.set(copy)
            self._leave_if((size := call_object(function, entry[TEAM_SIZE])) == 0)
            threads.set(self.api("PyLong_AsSsize_t", size))
            self.api("Py_DecRef", size)
            outcome = function.call(run_steps_address(), steps.word, self.sources, threads.word)
            with function.when(outcome == plan.NO_MEMORY):
                self.api("PyErr_NoMemory")
            self._leave_if(outcome != plan.DONE, function.choose(outcome == plan.FLAGGED, id(None), 0))

    def print_call(self) -> Function:
        function, held = self.function, self._find()
        self.entry = entry = bytes_data(held[TUPLE_ITEMS])
        self.operands, self.outputs = (self.new("PyTuple_New", entry[count]) for count in (OPERANDS, OUTPUTS))
        self.held, self.sources = [held, self.operands, self.outputs], function.stack(2 + 2 * MAX_VALUES)
        self._gather_operands()
        self._gather_outputs()
        self._run_plans()
        with function.when(entry[FILL]):
            self._call(entry[FILL], self.operands, self.outputs)
        results = function.variable(self.outputs)

        def finish() -> None:
            arguments = self.sources
            arguments[0], arguments[1] = entry[CONTEXT], self.outputs
            with function.loop(0, entry[OPERANDS]) as index:
                arguments[2 + index] = self.operands[TUPLE_ITEMS + index]
            results.set(self.api("PyObject_Vectorcall", entry[FINISH], arguments, 2 + entry[OPERANDS], 0))

        function.either(entry[FINISH], finish, lambda: self.api("Py_IncRef", self.outputs))
        self._release()
        with function.when((results.word != 0) & (self.table[TUPLE_ITEMS + _IS_SINGLE] == id(True))):
            self.api("Py_IncRef", first := results.word[TUPLE_ITEMS])
            self.api("Py_DecRef", results.word)
            function.give(first)
        function.give(results.word)
        return function


@cache
def _makers() -> list[Callable[[Any], Callable[..., Any]]]:
    shared = signatures.print_read(), _print_product()
    functions = _Call("call", *shared).print_call(), _Call("signature", *shared).print_signature()
    code = keep_forever(Code(module(*shared, *functions), "call", "signature"))
    return [builtin_maker(b"shortcut", address) for address in code.addresses]


def functions_for(
    entries: dict[bytes, Any], bound_values: tuple[Any, ...], is_single: bool
) -> list[Callable[..., Any]]:
    """The call and its signature. Each takes (args, options), and gives None to decline."""
    return [make((entries, bound_values, is_single)) for make in _makers()]
