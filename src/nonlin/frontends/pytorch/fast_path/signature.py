"""Generated code that reads the tensors of a call through DLPack's C interface, and writes the call's signature.

A signature names a class of calls, and holds no size. It says which sizes are equal and which are 1, how the strides
are ordered, which of them are contiguous or zero, which tensors are one object, and each one's count of elements to a
factor of two.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.frontends.pytorch import internals, threads
from nonlin.frontends.pytorch.internals import DLTensor, ModuleVariable, StorageOffsets
from nonlin.frontends.pytorch.state import PLAIN_TENSOR_TYPES
from nonlin.runtime.cpu.arguments import MAX_RANK, MAX_VALUES, describe_value, size_class
from nonlin.runtime.cpu.internals import TYPE, object_layouts
from nonlin.runtime.cpu.python_api import call_object, keep_forever, look_up, python_api
from nonlin.targets.llvm.builder import Function, Word

# Beside the signature, the reader fills in a frame with what varies within the class. These are its words.
TENSOR_COUNT = 0
LAYOUT_WORDS = 1  # how many words of LAYOUTS are filled
STARTS = 2  # for each value that is a tensor, its address
ENDS = STARTS + MAX_VALUES  # and the end of its memory
TENSORS = ENDS + MAX_VALUES  # the distinct tensors
SIZES = TENSORS + MAX_VALUES  # the distinct sizes, of which the first is 1
LAYOUTS = SIZES + MAX_VALUES * MAX_RANK + 1  # every size and stride
FRAME_WORDS = LAYOUTS + 2 * MAX_VALUES * MAX_RANK


class Probed(NamedTuple):
    """The internals of PyTorch that the generated code needs."""

    describer: int
    storage: StorageOffsets
    forward_mode_level: ModuleVariable
    dispatch_mode_counter: Any
    profiler_flag: ModuleVariable


def probe_internals() -> Probed | None:
    """Run the probes that the fast path depends on. None if any fails."""
    if object_layouts() is None or internals.guard_maker() is None:
        return None
    found: list[Any] = [
        internals.dlpack_describer(),
        internals.storage_offsets(),
        internals.forward_mode_level(),
        internals.dispatch_mode_counter(),
        internals.profiler_flag(),
    ]
    return None if None in found else Probed(*found)


def distinct_sizes(values: Sequence[Any]) -> list[int]:
    """The sizes in the order in which a frame lists them."""
    return list(dict.fromkeys([1, *(size for x in values if isinstance(x, Tensor) for size in x.shape)]))


class TensorDescription:
    """A `DLTensor` on the stack of generated code."""

    def __init__(self, function: Function, describer: int) -> None:
        self._function, self._describer = function, describer
        self._words = function.stack(ctypes.sizeof(DLTensor) // 8)

    def fill(self, x: Word) -> Word:
        """Describe a tensor. The result is true if that raised."""
        return self._function.call(self._describer, x, self._words) & 0xFFFFFFFF  # it returns a C int

    def word(self, field: Any) -> Word:
        """The word that begins with a field of `DLTensor`."""
        return self._words[field.offset // 8]

    @property
    def address(self) -> Word:
        return self.word(DLTensor.data) + self.word(DLTensor.byte_offset)

    @property
    def rank(self) -> Word:
        return self._words.int32(DLTensor.rank.offset // 8)

    @property
    def item_size(self) -> Word:
        bits = self.word(DLTensor.bits) >> 8 * (DLTensor.bits.offset % 8) & 0xFF
        return bits >> 3


class _SignatureReader:
    def __init__(self, probed: Probed) -> None:
        self.function = function = Function("read_signature", 4)
        self.values, self.count, self.key, self.frame = function.arguments
        self.probed, self.tensor = probed, TensorDescription(function, probed.describer)
        self.key_words = function.variable(self.key[1] + 2)  # the keywords are there already
        self.size_count = function.variable(1)

    def append(self, word: Word | int) -> None:
        self.key[self.key_words.word] = word
        self.key_words.set(self.key_words.word + 1)

    def decline_if(self, test: Word) -> None:
        with self.function.when(test):
            self.function.give(0)

    def identity(self, reference: Word) -> Word:
        """Drop a new reference. Its address still tells a bool, a small int or a function that a module holds."""
        self.function.call(python_api("Py_DecRef"), reference)
        return reference

    def identity_of(self, variable: ModuleVariable) -> Word:
        namespace, name = (self.function.constant(id(keep_forever(part))) for part in variable)
        return self.identity(look_up(self.function, namespace, name))

    def index_in(self, items: Word, count: Word, item: Word) -> Word:
        """Where `item` is among the items. If it is new, it is put after them."""
        items[count] = item
        index = self.function.variable(0)
        with self.function.repeat() as leave_if:
            leave_if(items[index.word] == item)
            index.set(index.word + 1)
        return index.word

    def read_axis(self, axis: Word, rank: Word, shape: Word, strides: Word) -> None:
        function, frame = self.function, self.frame
        size, stride = shape[axis], strides[axis]
        frame[LAYOUTS + frame[LAYOUT_WORDS]] = size
        frame[LAYOUTS + frame[LAYOUT_WORDS] + 1] = stride
        frame[LAYOUT_WORDS] = frame[LAYOUT_WORDS] + 2
        which_size = self.index_in(frame + 8 * SIZES, self.size_count.word, size)
        self.size_count.set(function.max(self.size_count.word, which_size + 1))

        faster_axes, contiguous_stride = function.variable(0), function.variable(1)
        with function.loop(0, rank) as other, function.when((strides[other] < stride) & (strides[other] != 0)):
            faster_axes.set(faster_axes.word | function.constant(1) << other)
            contiguous_stride.set(contiguous_stride.word * shape[other])
        self.append(which_size << 16 | faster_axes.word << 2 | (stride == contiguous_stride.word) << 1 | (stride == 0))

    def require_memory(self, x: Word, end: Word) -> None:
        """Decline a view that reaches beyond its storage. The plain path then raises."""
        offsets = self.probed.storage
        storage = x[offsets.tensor_impl][offsets.storage_impl]
        self.decline_if(storage == 0)
        start = storage[offsets.data]
        self.decline_if((start == 0) | (end > start + storage[offsets.size]))

    def read_tensor(self, x: Word, position: Word) -> None:
        function, frame, tensor = self.function, self.frame, self.tensor
        with function.when(tensor.fill(x)):  # it is sparse or nested, or has no storage
            function.call(python_api("PyErr_Clear"))
            function.give(0)
        rank, shape, strides = tensor.rank, tensor.word(DLTensor.shape), tensor.word(DLTensor.strides)
        self.decline_if(rank > MAX_RANK)
        which_tensor = self.index_in(frame + 8 * TENSORS, frame[TENSOR_COUNT], x)
        frame[TENSOR_COUNT] = function.max(frame[TENSOR_COUNT], which_tensor + 1)
        self.append(x[TYPE])
        self.append(tensor.word(DLTensor.device))
        self.append(tensor.word(DLTensor.rank))  # with the dtype

        elements, span = function.variable(1), function.variable(1)
        with function.loop(0, rank) as axis:
            elements.set(elements.word * shape[axis])
            span.set(span.word + (shape[axis] - 1) * strides[axis])
            self.read_axis(axis, rank, shape, strides)
        self.decline_if(elements.word == 0)
        self.append(which_tensor << 8 | size_class(function, elements.word))
        frame[STARTS + position] = start = tensor.address
        frame[ENDS + position] = end = start + span.word * tensor.item_size
        self.require_memory(x, end)

    def read_thread_state(self) -> None:
        function, probed = self.function, self.probed
        self.decline_if(self.identity_of(probed.forward_mode_level) != id(-1))
        self.decline_if(self.identity(call_object(function, id(probed.dispatch_mode_counter))) != id(0))
        is_grad_enabled = self.identity(call_object(function, id(torch.is_grad_enabled))) == id(True)
        is_profiling = self.identity_of(probed.profiler_flag) == id(True)
        self.key[0] = is_profiling << 1 | is_grad_enabled
        self.append(self.identity_of(ModuleVariable(vars(threads), "team_size")))

    def print(self) -> Function:
        function, frame = self.function, self.frame
        self.read_thread_state()
        frame[TENSOR_COUNT], frame[LAYOUT_WORDS], frame[SIZES] = 0, 0, 1
        with function.loop(0, self.count) as position:
            x = self.values[position]
            function.either(
                (x[TYPE] == id(PLAIN_TENSOR_TYPES[0])) | (x[TYPE] == id(PLAIN_TENSOR_TYPES[1])),
                lambda: self.read_tensor(x, position),
                lambda: describe_value(function, x, self.key, self.key_words),
            )
        function.give(self.key_words.word)
        return function


def print_read_signature(probed: Probed) -> Function:
    """`read_signature(values, count, key, frame)` completes `key` and counts its words, or gives 0 to decline."""
    return _SignatureReader(probed).print()
