"""Call CPython's documented C functions from generated code, and make that code a built-in function."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

from nonlin.targets.llvm.builder import Function, Word

T = TypeVar("T")

_METH_FASTCALL = 0x80


def python_api(name: str) -> int:
    """The address of a function of CPython's C API."""
    return int(ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0)


capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    python_api("PyCapsule_GetPointer")
)


def keep_forever(value: T) -> T:
    """Leak a reference, since compiled code may use the value after the interpreter has cleared its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def call_back(function: Function, target: Callable[[int], None], argument: Word) -> None:
    """Print a call of Python, with the GIL. An exception, such as Ctrl-C's, is shown, and raised anew afterwards."""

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
    """Print a call of a Python object. It gives a new reference, or zero if the call raised."""
    vector = function.stack(len(arguments) + 1)
    for index, argument in enumerate(arguments):
        vector[index] = argument
    return function.call(python_api("PyObject_Vectorcall"), target, vector, len(arguments), 0)


def look_up(function: Function, table: Word, key: Word) -> Word:
    """Print `table.get(key)` for a dict. It gives a new reference, which no other thread can free, or zero.

    The key must be one whose hash and comparison cannot raise, such as bytes.
    """
    if hasattr(ctypes.pythonapi, "PyDict_GetItemRef"):
        found = function.stack(1)
        function.call(python_api("PyDict_GetItemRef"), table, key, found)
        return found[0]
    borrowed = function.call(python_api("PyDict_GetItem"), table, key)  # before Python 3.13 there is always a GIL
    function.call(python_api("Py_IncRef"), borrowed)
    return borrowed


def new_float(function: Function) -> Word:
    """Print the making of a Python float, whose value may be written until anything else sees it."""
    create = function.emit(f"inttoptr i64 {python_api('PyFloat_FromDouble')} to ptr")
    return function.word(f"call i64 {create}(double 0.0)")


def give_object(function: Function, value: Word) -> None:
    """Print the return of a new reference to an object."""
    function.call(python_api("Py_IncRef"), value)
    function.give(value)


class _PyMethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def builtin_maker(name: bytes, address: int) -> Callable[[Any], Callable[..., Any]]:
    """Wrap code with the signature (self, arguments, count). The result makes a built-in function for a `self`.

    A call of such a function costs about 50 ns. One through ctypes costs more than a kernel on a few hundred values.
    """
    definition = keep_forever(_PyMethodDef(name, address, _METH_FASTCALL, None))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    create = signature(python_api("PyCFunction_NewEx"))
    return lambda self: create(ctypes.addressof(definition), self, None)
