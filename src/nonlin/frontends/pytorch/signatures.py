"""Compiled code that reads the tensors of a call, through DLPack's C interface, and names the class of their layouts.

A signature holds no size. It says which sizes are equal and which are 1, how the strides are ordered, which of them
are packed or zero, which tensors are one object, and each one's count of elements to a factor of two.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad

from nonlin.frontends.pytorch import threads
from nonlin.runtime.cpu.arguments import MAX_RANK, MAX_VALUES, describe_value, size_class
from nonlin.runtime.cpu.internals import FLOAT_VALUE, TYPE
from nonlin.runtime.cpu.python_api import call_object, capsule_pointer, keep_forever, python_api
from nonlin.targets.llvm.builder import Function, Word

TENSOR_TYPES = (Tensor, torch.nn.Parameter)
# The words of a frame: two counts; for each value its address, and the end of its memory; the distinct tensors; the
# distinct sizes; and every size and stride.
TENSOR_COUNT, LAYOUT_COUNT, ADDRESSES = range(3)
ENDS, TENSORS, SIZES = (ADDRESSES + index * MAX_VALUES for index in (1, 2, 3))
LAYOUTS = SIZES + MAX_VALUES * MAX_RANK + 1
FRAME = LAYOUTS + 2 * MAX_VALUES * MAX_RANK
_DATA, _DEVICE, _RANK_AND_DTYPE, _SHAPE, _STRIDES, _OFFSET, DLTENSOR = range(7)


def distinct_sizes(values: Sequence[Any]) -> list[int]:
    """As a frame lists them."""
    return list(dict.fromkeys([1, *(size for x in values if isinstance(x, Tensor) for size in x.shape)]))


def describe(function: Function, x: Word, tensor: Word) -> Word:
    """Fill in a DLTensor, by dltensor_from_py_object_no_sync of DLPack 1. True if that raised."""
    interface = capsule_pointer(Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    return function.call(ctypes.c_size_t.from_address(interface + 8 * 5).value, x, tensor) & 0xFFFFFFFF


def address(tensor: Word) -> Word:
    return tensor[_DATA] + tensor[_OFFSET]


def _global(function: Function, module: Any, name: str) -> Word:
    return function.call(python_api("PyDict_GetItem"), id(vars(module)), id(keep_forever(name)))


def _fetch(function: Function, getter: Any) -> Word:
    """The identity of a bool or a small int, which outlives our reference."""
    function.call(python_api("Py_DecRef"), value := call_object(function, id(getter)))
    return value


class _Reader:
    def __init__(self) -> None:
        self.function = function = Function("read", 4)
        self.values, self.count, self.key, self.frame = function.arguments
        self.end, self.known_sizes = function.variable(self.key[1] + 2), function.variable(1)
        self.tensor = function.stack(DLTENSOR)

    def append(self, word: Word | int) -> None:
        self.key[self.end.word] = word
        self.end.set(self.end.word + 1)

    def decline_if(self, test: Word) -> None:
        with self.function.when(test):
            self.function.give(0)

    def place_in(self, items: Word, count: Word, item: Word) -> Word:
        """Where `item` is among the items. If it is new, it is put after them."""
        items[count], place = item, self.function.variable(0)
        with self.function.repeat() as leave_if:
            leave_if(items[place.word] == item)
            place.set(place.word + 1)
        return place.word

    def read_tensor(self, x: Word, index: Word) -> None:
        function, frame, tensor = self.function, self.frame, self.tensor
        with function.when(describe(function, x, tensor)):  # sparse, nested, or with no storage
            function.call(python_api("PyErr_Clear"))
            function.give(0)
        rank, shape, strides = tensor.int32(_RANK_AND_DTYPE), tensor[_SHAPE], tensor[_STRIDES]
        self.decline_if((rank > MAX_RANK) | (tensor[_DATA] == 0))
        which = self.place_in(frame + 8 * TENSORS, frame[TENSOR_COUNT], x)
        frame[TENSOR_COUNT] = function.max(frame[TENSOR_COUNT], which + 1)
        for word in (x[TYPE], tensor[_DEVICE], tensor[_RANK_AND_DTYPE]):
            self.append(word)
        elements, reach = function.variable(1), function.variable(1)
        with function.loop(0, rank) as axis:
            size, stride = shape[axis], strides[axis]
            elements.set(elements.word * size)
            reach.set(reach.word + (size - 1) * stride)
            frame[LAYOUTS + frame[LAYOUT_COUNT]], frame[LAYOUTS + frame[LAYOUT_COUNT] + 1] = size, stride
            frame[LAYOUT_COUNT] = frame[LAYOUT_COUNT] + 2
            symbol = self.place_in(frame + 8 * SIZES, self.known_sizes.word, size)
            self.known_sizes.set(function.max(self.known_sizes.word, symbol + 1))
            faster, packed = function.variable(0), function.variable(1)
            with function.loop(0, rank) as other, function.when((strides[other] < stride) & (strides[other] != 0)):
                faster.set(faster.word | function.constant(1) << other)
                packed.set(packed.word * shape[other])
            self.append(symbol << 16 | faster.word << 2 | (stride == packed.word) << 1 | (stride == 0))
        self.decline_if(elements.word == 0)
        self.append(which << 8 | size_class(function, elements.word))
        frame[ADDRESSES + index] = start = address(tensor)
        frame[ENDS + index] = start + reach.word * (tensor[_RANK_AND_DTYPE] >> 43 & 0x1F)  # the dtype's bits, over 8

    def printed(self) -> Function:
        function, frame = self.function, self.frame
        is_forward = _global(function, forward_ad, "_current_level") != id(-1)
        self.decline_if(is_forward | (_fetch(function, _len_torch_dispatch_stack) != id(0)))
        self.key[0] = _fetch(function, torch.is_grad_enabled)
        self.append(_global(function, threads, "team_size"))
        frame[TENSOR_COUNT], frame[LAYOUT_COUNT], frame[SIZES] = 0, 0, 1
        with function.loop(0, self.count) as index:
            x = self.values[index]

            def read_other() -> None:
                describe_value(function, x, self.key, self.end)
                frame[ADDRESSES + index], frame[ENDS + index] = x + 8 * FLOAT_VALUE, 0

            is_tensor = (x[TYPE] == id(TENSOR_TYPES[0])) | (x[TYPE] == id(TENSOR_TYPES[1]))
            function.either(is_tensor, lambda: self.read_tensor(x, index), read_other)
        function.give(self.end.word)
        return function


def print_read() -> Function:
    """`read(values, count, key, frame)` adds to the signature in `key`, and counts its words. Zero declines."""
    return _Reader().printed()
