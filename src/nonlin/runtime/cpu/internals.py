"""The internals of CPython and NumPy that the fast paths read: the layouts of objects, and the `tp_call` slot.

The offsets count 64-bit words. Use none of them until `object_layouts` has checked them against real objects.
"""

import ctypes
from typing import NamedTuple

import numpy as np

from nonlin.probes import probe, require
from nonlin.runtime.cpu.python_api import capsule_pointer, python_api
from nonlin.targets.llvm.builder import Word

_HEADER = object.__basicsize__ // 8  # it is longer without the GIL
TYPE = _HEADER - 1
TUPLE_LENGTH, TUPLE_ITEMS = _HEADER, tuple.__basicsize__ // 8
BYTES_LENGTH, BYTES_DATA = _HEADER, (bytes.__basicsize__ - 1) // 8
FLOAT_VALUE = DICT_LENGTH = _HEADER
# The fields of NumPy's PyArrayObject_fields, and two of its flags.
ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, ARRAY_STRIDES, _ARRAY_BASE, ARRAY_DTYPE, ARRAY_FLAGS = range(_HEADER, _HEADER + 7)
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400

_TP_CALL, _PY_TP_CALL = _HEADER + 14, 50  # the slot's offset in a type, and its number for PyType_GetSlot
_NUMPY_ABI = 0x02000000
_ABI_VERSION_SLOT, _RETURN_SLOT, _NEW_FROM_DESCR_SLOT = 0, 76, 94


def bytes_data(bytes_object: Word) -> Word:
    """In generated code, the address of the contents of a bytes object."""
    return bytes_object + 8 * BYTES_DATA


def bytes_address(value: bytes) -> int:
    """The address of the contents of a bytes object."""
    return id(value) + 8 * BYTES_DATA


def _word(address: int, offset: int) -> int:
    return ctypes.c_int64.from_address(address + 8 * offset).value


def _int(address: int, offset: int) -> int:
    return ctypes.c_int32.from_address(address + 8 * offset).value


@probe
def object_layouts() -> bool:
    """Check each offset above against an object whose contents are known."""
    items, text, options = (None, ..., True), b"eight by", {"a": 1, "b": 2}
    require(_word(id(items), TYPE) == id(tuple) and _word(id(items), TUPLE_LENGTH) == len(items))
    require(_word(id(items), TUPLE_ITEMS + 1) == id(items[1]))
    require(_word(id(text), BYTES_LENGTH) == len(text) and ctypes.string_at(bytes_address(text), len(text)) == text)
    require(_word(id(options), DICT_LENGTH) == len(options))
    for number in (0.1, np.float64(0.1), np.float32(0.1)):
        expected = np.asarray(number).tobytes()
        require(ctypes.string_at(id(number) + 8 * FLOAT_VALUE, len(expected)) == expected)

    whole = np.empty((3, 5), np.float32)
    view = whole[1:, ::2]
    require(_word(id(view), ARRAY_DATA) == view.ctypes.data and _int(id(view), ARRAY_RANK) == view.ndim)
    require(_word(id(view), _ARRAY_BASE) == id(whole) and _word(id(view), ARRAY_DTYPE) == id(view.dtype))
    # The fields on both sides of these two pointers are right, so it is safe to follow them.
    require(_word(_word(id(view), ARRAY_SHAPE), 1) == view.shape[1])
    require(_word(_word(id(view), ARRAY_STRIDES), 1) == view.strides[1])
    whole.flags.writeable = False
    flags = [_int(id(x), ARRAY_FLAGS) & (C_CONTIGUOUS | WRITEABLE) for x in (whole, view)]
    require(flags == [C_CONTIGUOUS, WRITEABLE])
    return True


class NumPyFunctions(NamedTuple):
    """The addresses of two functions of NumPy's C API."""

    new_from_descr: int  # PyArray_NewFromDescr
    to_scalar: int  # PyArray_Return


@probe
def numpy_functions() -> NumPyFunctions:
    """Find them in the table that C extensions import, if its ABI is the one whose slots we know."""
    table = capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    require(ctypes.PYFUNCTYPE(ctypes.c_uint)(_word(table, _ABI_VERSION_SLOT))() == _NUMPY_ABI)
    return NumPyFunctions(_word(table, _NEW_FROM_DESCR_SLOT), _word(table, _RETURN_SLOT))


@probe
def generic_call_slot() -> int:
    """The C function with which CPython looks up and calls a class's `__call__`, if `tp_call` is where we expect."""

    class Callable:
        def __call__(self) -> None: ...

    get_slot = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int)(python_api("PyType_GetSlot"))
    address: int = get_slot(Callable, _PY_TP_CALL)
    require(address != 0 and _word(id(Callable), _TP_CALL) == address)
    return address


def set_call_slot(cls: type, address: int) -> None:
    """Send calls of the instances to this C function. CPython undoes that if anyone assigns a `__call__`."""
    ctypes.c_int64.from_address(id(cls) + 8 * _TP_CALL).value = address
