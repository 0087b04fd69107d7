"""Generated code that does a whole call on tensors: it finds the entry, allocates the outputs and runs the kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from nonlin.frontends.pytorch.fast_path import entry as field
from nonlin.frontends.pytorch.fast_path import signature
from nonlin.frontends.pytorch.fast_path.signature import ENDS, STARTS, Probed, TensorDescription
from nonlin.runtime.cpu import plan, resizing
from nonlin.runtime.cpu.arguments import MAX_VALUES, Arguments, size_class
from nonlin.runtime.cpu.internals import BYTES_LENGTH, FLOAT_VALUE, TUPLE_ITEMS, TUPLE_LENGTH, bytes_data
from nonlin.runtime.cpu.jit import Code
from nonlin.runtime.cpu.launcher import run_steps_address
from nonlin.runtime.cpu.python_api import builtin_maker, call_object, keep_forever, look_up, python_api
from nonlin.targets.llvm.builder import Function, Word, module


class TableState(NamedTuple):
    """The `self` of a table's built-in functions."""

    entries: dict[bytes, tuple[field.Entry, ...]]  # by signature
    bound_values: tuple[Any, ...]
    is_single: bool  # whether a call gives its one output, and not a tuple


_ENTRIES, _IS_SINGLE = map(TableState._fields.index, ("entries", "is_single"))


def _print_product() -> Function:
    """`product(frame, indices)` multiplies the sizes whose indices are the bytes of a word."""
    function = Function("product", 2)
    frame, indices = function.arguments
    product, remaining = function.variable(1), function.variable(indices)
    with function.repeat() as leave_if:
        leave_if(remaining.word == 0)
        product.set(product.word * frame[signature.SIZES + (remaining.word & 0xFF)])
        remaining.set(remaining.word >> 8)
    function.give(product.word)
    return function


class _SignaturePrinter(Arguments):
    """Prints the opening of a built-in function `f(args, options)`, up to the call's signature as bytes."""

    def __init__(self, name: str, read_signature: Function) -> None:
        super().__init__(function := Function(name, 3))
        self.frame = function.stack(signature.FRAME_WORDS)
        self.owned: list[Word] = []  # the references to drop on the way out
        words = function.call(read_signature, self.values, self.count, self.key, self.frame)
        self.decline_if(words == 0)
        self.signature = self.checked(self.api("PyBytes_FromStringAndSize", self.key, 8 * words))

    def api(self, name: str, *arguments: Word | int) -> Word:
        return self.function.call(python_api(name), *arguments)

    def release(self) -> None:
        for reference in self.owned:
            self.api("Py_DecRef", reference)

    def return_if(self, test: Word, result: Word | int) -> None:
        """`result` is None to decline, or zero to pass on an exception."""
        with self.function.when(test):
            self.api("Py_IncRef", result)
            self.release()
            self.function.give(result)

    def checked(self, reference: Word) -> Word:
        """Pass on the exception if a call gave no object."""
        self.return_if(reference == 0, 0)
        return reference

    def own(self, reference: Word) -> Word:
        self.owned.append(self.checked(reference))
        return reference

    def print(self) -> Function:
        self.function.give(self.signature)
        return self.function


class _ReplayPrinter(_SignaturePrinter):
    def __init__(self, read_signature: Function, product: Function, probed: Probed) -> None:
        super().__init__("replay", read_signature)
        self._product, self._new_tensor = product, TensorDescription(self.function, probed.describer)
        self.entry = bytes_data(self.own(self._find_entry())[TUPLE_ITEMS])
        self.operands = self.own(self.api("PyTuple_New", self.entry[field.OPERAND_COUNT]))
        self.outputs = self.own(self.api("PyTuple_New", self.entry[field.OUTPUT_COUNT]))
        self.addresses = self.function.stack(1 + 2 * MAX_VALUES)  # of the workspace, the operands and the outputs

    def product(self, indices: Word) -> Word:
        return self.function.call(self._product, self.frame, indices)

    def _find_entry(self) -> Word:
        """Give a new reference, since another thread may drop the entry at any time."""
        function, frame = self.function, self.frame
        candidates = look_up(function, self.table[TUPLE_ITEMS + _ENTRIES], self.signature)
        self.api("Py_DecRef", self.signature)
        self.decline_if(candidates == 0)
        found = function.variable(0)
        with function.loop(0, candidates[TUPLE_LENGTH]) as index, function.when(found.word == 0):
            candidate = candidates[TUPLE_ITEMS + index]
            words = bytes_data(candidate[TUPLE_ITEMS])
            rows, length = self.product(words[field.ROW_COUNT]), self.product(words[field.LENGTH])
            is_of_class = words[field.SIZE_CLASSES] == size_class(function, rows) << 8 | size_class(function, length)
            has_length = (words[field.EXACT_LENGTH] == 0) | (words[field.EXACT_LENGTH] == length)
            with function.when(is_of_class & has_length):
                tensors = frame + 8 * signature.TENSORS
                verdict = self.api("PyObject_Vectorcall", words[field.GUARD], tensors, frame[signature.TENSOR_COUNT], 0)
                self.api("Py_DecRef", verdict)
                with function.when(verdict == 0):
                    self.api("PyErr_Clear")
                found.set(function.choose(verdict == id(True), candidate, 0))
        self.api("Py_IncRef", found.word)
        self.api("Py_DecRef", candidates)
        self.decline_if(found.word == 0)
        return found.word

    def _operand_record(self, index: Word) -> Word:
        return self.entry + 8 * (field.HEADER_WORDS + field.OPERAND_WORDS * index)

    def _gather_operands(self) -> None:
        function = self.function
        with function.loop(0, self.entry[field.OPERAND_COUNT]) as index:
            record = self._operand_record(index)
            position, default = record[field.POSITION], record[field.DEFAULT]
            value = function.choose(default, default, self.values[position])

            def take_number() -> None:
                self.operands[TUPLE_ITEMS + index] = number = self.checked(self.api("PyNumber_Float", value))
                self.addresses[1 + index] = number + 8 * FLOAT_VALUE

            def take_tensor() -> None:
                self.api("Py_IncRef", value)
                self.operands[TUPLE_ITEMS + index] = value
                self.addresses[1 + index] = self.frame[STARTS + position]

            function.either(record[field.IS_NUMBER], take_number, take_tensor)

    def _new_sizes(self, products: Word, count: Word) -> Word:
        """A new tuple of ints."""
        sizes = self.checked(self.api("PyTuple_New", count))
        with self.function.loop(0, count) as index:
            sizes[TUPLE_ITEMS + index] = self.checked(self.api("PyLong_FromSsize_t", self.product(products[index])))
        return sizes

    def _allocate_output(self, record: Word, index: Word, addresses: Word) -> None:
        shape = self._new_sizes(record + 8 * field.SHAPE, record[field.RANK])
        strides = self._new_sizes(record + 8 * field.STRIDES, record[field.RANK])
        y = call_object(self.function, self.entry[field.ALLOCATE], shape, strides, record[field.DTYPE])
        self.api("Py_DecRef", shape)
        self.api("Py_DecRef", strides)
        self.outputs[TUPLE_ITEMS + index] = self.checked(y)
        with self.function.when(self.entry[field.FILL] == 0):
            self.return_if(self._new_tensor.fill(y), 0)
            addresses[index] = self._new_tensor.address

    def _take_output(self, record: Word, index: Word, addresses: Word) -> None:
        """Use a given output, unless its memory meets that of an operand that is another tensor."""
        function, frame, position = self.function, self.frame, record[field.POSITION]
        out, start, end = self.values[position], frame[STARTS + position], frame[ENDS + position]
        with function.loop(0, self.entry[field.OPERAND_COUNT]) as operand:
            other = self._operand_record(operand)
            with function.when((other[field.IS_NUMBER] == 0) & (self.operands[TUPLE_ITEMS + operand] != out)):
                at = other[field.POSITION]
                self.return_if((frame[STARTS + at] < end) & (start < frame[ENDS + at]), id(None))
        self.api("Py_IncRef", out)
        self.outputs[TUPLE_ITEMS + index] = out
        addresses[index] = start

    def _gather_outputs(self) -> None:
        operand_count = self.entry[field.OPERAND_COUNT]
        records, addresses = self._operand_record(operand_count), self.addresses + 8 * (1 + operand_count)
        with self.function.loop(0, self.entry[field.OUTPUT_COUNT]) as index:
            record = records + 8 * field.OUTPUT_WORDS * index
            self.function.either(
                record[field.DTYPE],
                lambda: self._allocate_output(record, index, addresses),
                lambda: self._take_output(record, index, addresses),
            )

    def _find_plans(self) -> Word:
        """Give a new reference to the `Plans`, or zero if making them raised."""
        function, entry, frame = self.function, self.entry, self.frame
        plans = function.variable(entry[field.PLANS])

        def by_layout() -> None:
            layouts, size = frame + 8 * signature.LAYOUTS, 8 * frame[signature.LAYOUT_WORDS]
            key = self.checked(self.api("PyBytes_FromStringAndSize", layouts, size))
            plans.set(look_up(function, entry[field.PLANS], key))
            with function.when(plans.word == 0):
                plans.set(call_object(function, entry[field.MAKE_PLANS], key, self.operands, self.outputs))
            self.api("Py_DecRef", key)

        function.either(entry[field.MAKE_PLANS], by_layout, lambda: self.api("Py_IncRef", plans.word))
        return plans.word

    def _run_plan(self, steps: Word) -> None:
        """A failed check declines, so that the plain path can say what is wrong."""
        function = self.function
        team_size = self.checked(call_object(function, self.entry[field.TEAM_SIZE]))
        threads = self.api("PyLong_AsSsize_t", team_size)
        self.api("Py_DecRef", team_size)
        outcome = function.call(run_steps_address(), steps, self.addresses, threads)
        with function.when(outcome == plan.NO_MEMORY):
            self.api("PyErr_NoMemory")
        self.return_if(outcome != plan.DONE, function.choose(outcome == plan.FLAGGED, id(None), 0))

    def _run_checks_and_kernel(self) -> None:
        function, entry = self.function, self.entry
        plans = self.own(self._find_plans())
        checks, kernel = plans[TUPLE_ITEMS], plans[TUPLE_ITEMS + 1]
        with function.when(checks[BYTES_LENGTH]):
            self._run_plan(bytes_data(checks))
        resized = function.stack(resizing.words_of_one_step(2 * MAX_VALUES))
        with function.when(entry[field.RESIZES]):
            rows, length = self.product(entry[field.ROW_COUNT]), self.product(entry[field.LENGTH])
            resizing.resize(function, bytes_data(kernel), resized, rows, length)
        with function.when(kernel[BYTES_LENGTH]):
            self._run_plan(function.choose(entry[field.RESIZES], resized, bytes_data(kernel)))
        with function.when(entry[field.FILL]):
            self.api("Py_DecRef", self.checked(call_object(function, entry[field.FILL], self.operands, self.outputs)))

    def _finish(self) -> Word:
        """Give a new reference to the tuple of results."""
        function, entry = self.function, self.entry
        results, arguments = function.variable(self.outputs), function.stack(1 + MAX_VALUES)

        def call_finish() -> None:
            arguments[0] = self.outputs
            with function.loop(0, entry[field.OPERAND_COUNT]) as index:
                arguments[1 + index] = self.operands[TUPLE_ITEMS + index]
            count = 1 + entry[field.OPERAND_COUNT]
            results.set(self.api("PyObject_Vectorcall", entry[field.FINISH], arguments, count, 0))

        function.either(entry[field.FINISH], call_finish, lambda: self.api("Py_IncRef", self.outputs))
        return results.word

    def print(self) -> Function:
        self._gather_operands()
        self._gather_outputs()
        self._run_checks_and_kernel()
        results = self.own(self._finish())
        is_single = self.table[TUPLE_ITEMS + _IS_SINGLE] == id(True)
        self.return_if(self.function.constant(1), self.function.choose(is_single, results[TUPLE_ITEMS], results))
        return self.function


class TableFunctions(NamedTuple):
    """Each takes (args, options), and gives None to decline."""

    replay: Callable[[tuple[Any, ...], Any], Any]
    signature: Callable[[tuple[Any, ...], Any], bytes | None]


@cache
def _function_makers() -> list[Callable[[TableState], Callable[..., Any]]] | None:
    if (probed := signature.probe_internals()) is None:
        return None
    read_signature, product = signature.print_read_signature(probed), _print_product()
    replay = _ReplayPrinter(read_signature, product, probed).print()
    sign = _SignaturePrinter("signature", read_signature).print()
    code = keep_forever(Code(module(read_signature, product, replay, sign), replay.name, sign.name))
    return [builtin_maker(b"tensor_fast_path", address) for address in code.addresses]


def functions_for(state: TableState) -> TableFunctions | None:
    """The built-in functions of one table, or None if a probe failed."""
    makers = _function_makers()
    return None if makers is None else TableFunctions(*(make(state) for make in makers))
