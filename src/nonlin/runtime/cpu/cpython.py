"""What generated code needs to be a built-in function: object layouts, and C functions of Python and NumPy.

A call through ctypes costs more than a kernel on a few hundred values. These entries cost about 50 ns.
"""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from nonlin.targets.llvm.builder import Function, Word

T = TypeVar("T")

# Offsets in words. Those of arrays are part of NumPy's stable binary interface (PyArrayObject_fields).
_HEAD = object.__basicsize__ // 8
TYPE = _HEAD - 1
TUPLE_LENGTH, TUPLE_ITEMS = _HEAD, tuple.__basicsize__ // 8
TYPE_CALL = _HEAD + 14  # tp_call
LIST_ITEMS = _HEAD + 1
FLOAT_VALUE = DICT_LENGTH = _HEAD
ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, ARRAY_STRIDES = (_HEAD + field for field in range(4))
ARRAY_DTYPE, ARRAY_FLAGS = _HEAD + 5, _HEAD + 6
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400
_FAST_CALL = 0x80
_NUMPY_SLOTS = {"PyArray_Return": 76, "PyArray_NewFromDescr": 94}


def python_api(name: str) -> int:
    return int(ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0)


def keep_forever(value: T) -> T:
    """Compiled code may use it until the very end, after the interpreter has cleared its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def call_back(function: Function, target: Callable[[int], None], argument: Word) -> None:
    """Call Python, with the GIL. An exception, such as Ctrl-C's, is shown, and raised anew when the call ends."""

    def api(name: str, *arguments: Word | int) -> Word:
        return function.call(python_api(name), *arguments)

    result = function.variable(number := api("PyLong_FromSsize_t", argument))
    with function.when(number):
        result.set(api("PyObject_CallOneArg", id(keep_forever(target)), number))
        api("Py_DecRef", number)
    api("Py_DecRef", result.word)
    with function.when(result.word == 0):
        api("Py_IncRef", kind := api("PyErr_Occurred"))
        api("PyErr_WriteUnraisable", id(target))
        api("PyThreadState_SetAsyncExc", api("PyThread_get_thread_ident"), kind)
        api("Py_DecRef", kind)


def call_object(function: Function, target: Word | int, *arguments: Word) -> Word:
    """A new reference, or zero if the call raised."""
    vector = function.stack(len(arguments) + 1)
    for index, argument in enumerate(arguments):
        vector[index] = argument
    return function.call(python_api("PyObject_Vectorcall"), target, vector, len(arguments), 0)


unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(python_api("PyCapsule_GetPointer"))


def numpy_api(name: str) -> int:
    table = unwrap(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return int(ctypes.c_size_t.from_address(table + 8 * _NUMPY_SLOTS[name]).value)


def bytes_data(bytes_object: Word) -> Word:
    return bytes_object + (bytes.__basicsize__ - 1)


def new_float(function: Function) -> Word:
    """Its value may be written until someone else sees it."""
    create = function.emit(f"inttoptr i64 {python_api('PyFloat_FromDouble')} to ptr")
    return function.word(f"call i64 {create}(double 0.0)")


def give_object(function: Function, value: Word) -> None:
    function.call(python_api("Py_IncRef"), value)
    function.give(value)


class MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def builtin_maker(name: bytes, address: int) -> Callable[[Any], Callable[..., Any]]:
    """Wrap code with the signature (self, arguments, count). The result makes a built-in function for a `self`."""
    definition = keep_forever(MethodDefinition(name, address, _FAST_CALL, None))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    create = signature(python_api("PyCFunction_NewEx"))
    return lambda self: create(ctypes.addressof(definition), self, None)
