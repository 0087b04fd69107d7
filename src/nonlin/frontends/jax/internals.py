"""What nonlin assumes of JAX and XLA beyond their documented interfaces.

Each assumption is probed. If one fails, calls become plain JAX operations, which are slower for row functions.
`jax.extend` and the rule tables of `jax.interpreters` are the documented way to add a primitive, so they are not here.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from nonlin.probes import probe
from nonlin.targets.llvm.builder import Function, Word

# The fields of the structs in XLA's FFI header, as far as the handler reads them. A field takes one word unless it is
# itself a struct. A struct that lies inside another is listed whole, since its size decides the offsets after it.
_HEADER = "xla/ffi/api/c_api.h"
_PREFIX = ("struct_size", "extension_start")
_LEADING_FIELDS = {
    "CallFrame": (*_PREFIX, "api", "ctx", "stage", "args", "rets", "attrs"),
    "Attrs": (*_PREFIX, "size", "types", "names", "attrs"),
    "Buffer": (*_PREFIX, "dtype", "data"),
    "Scalar": ("dtype", "value"),
    "Api": (*_PREFIX, "api_version", "internal_api", "XLA_FFI_Error_Create"),
    "Metadata": ("struct_size", "api_version"),
    "Metadata_Extension": ("extension_base", "metadata"),
    "Error_Create_Args": (*_PREFIX, "message", "errc"),
}
_ALL_FIELDS = {
    "Args": (*_PREFIX, "size", "types", "args"),
    "Rets": (*_PREFIX, "size", "types", "rets"),
    "Api_Version": (*_PREFIX, "major_version", "minor_version"),  # two ints, in one word
    "(?:Extension_Base|InternalExtension)": ("struct_size", "type", "next"),
}
_ASKS_FOR_METADATA, NOT_FOUND, RESOURCE_EXHAUSTED = 1, 5, 8
_CONSTANTS = {
    "API_MAJOR": 0,
    "Extension_Metadata": _ASKS_FOR_METADATA,
    "Error_Code_NOT_FOUND": NOT_FOUND,
    "Error_Code_RESOURCE_EXHAUSTED": RESOURCE_EXHAUSTED,
}

# Offsets in words, which follow from those fields.
_FRAME_EXTENSION, _FRAME_API, _FRAME_ARGUMENTS, _FRAME_RESULTS, _FRAME_ATTRIBUTE_VALUES = 1, 2, 5, 10, 20
_LIST_SIZE, _LIST_BUFFERS = 2, 4
_BUFFER_DATA, _SCALAR_VALUE, _API_CREATE_ERROR = 3, 1, 6
_EXTENSION_TYPE, _EXTENSION_METADATA, _METADATA_VERSION = 1, 3, 3
_ERROR_ARGUMENTS_BYTES = 28
_HANDLER_VERSION = 1 << 32  # major 0 and minor 1


def _field_names(header: str, struct: str) -> tuple[str, ...]:
    (body,) = re.findall(rf"struct XLA_FFI_{struct} {{(.*?)}}", header, re.DOTALL)
    return tuple(re.findall(r"(\w+)\)?;", body))


def _read_header() -> str:
    return re.sub(r"//.*", "", Path(jax.ffi.include_dir(), _HEADER).read_text(encoding="utf-8"))


@probe
def ffi_layout_is_known() -> bool:
    """Check the structs against the header that jaxlib ships. Trying a handler with wrong offsets would crash."""
    header = _read_header()
    changed = [name for name, fields in _ALL_FIELDS.items() if _field_names(header, name) != fields]
    changed += [name for name, fields in _LEADING_FIELDS.items() if _field_names(header, name)[: len(fields)] != fields]
    changed += [name for name, value in _CONSTANTS.items() if not re.search(rf"XLA_FFI_{name} =? ?{value}\b", header)]
    if changed:
        raise RuntimeError(f"XLA's FFI has changed in {', '.join(changed)}")
    return True


class BufferList:
    """The arguments or the results of a custom call, in generated code."""

    def __init__(self, address: Word) -> None:
        self.count, self._buffers = address[_LIST_SIZE], address[_LIST_BUFFERS]

    def data(self, index: Word) -> Word:
        return self._buffers[index][_BUFFER_DATA]


class CallFrame:
    """Prints the code by which a handler reads the frame that XLA passes it."""

    def __init__(self, function: Function) -> None:
        self._function = function
        (self._frame,) = function.arguments

    def answer_version_query(self) -> None:
        """XLA first calls a handler to ask for its version. Such a frame holds no buffers, so the handler returns."""
        function, extension = self._function, self._frame[_FRAME_EXTENSION]
        with function.when(extension), function.when(extension.int32(_EXTENSION_TYPE) == _ASKS_FOR_METADATA):
            extension[_EXTENSION_METADATA][_METADATA_VERSION] = _HANDLER_VERSION
            function.give()

    def integer_attribute(self) -> Word:
        """Return the value of the call's one attribute."""
        return self._frame[_FRAME_ATTRIBUTE_VALUES][0][_SCALAR_VALUE][0]

    def arguments(self) -> BufferList:
        return BufferList(self._frame + 8 * _FRAME_ARGUMENTS)

    def results(self) -> BufferList:
        return BufferList(self._frame + 8 * _FRAME_RESULTS)

    def return_error(self, code: int, message_address: int) -> None:
        arguments = self._function.stack(4)
        for index, value in enumerate((_ERROR_ARGUMENTS_BYTES, 0, message_address, code)):
            arguments[index] = value
        self._function.give(self._function.call(self._frame[_FRAME_API][_API_CREATE_ERROR], arguments))


def lowers_for_one_local_device(context: Any) -> bool:
    """Whether a lowering is known to be for a single device of this process: neither sharded nor being exported."""
    try:
        module = context.module_context
        return not module.lowering_parameters.for_export and module.axis_context.num_devices == 1
    except AttributeError:  # under shard_map, the axis context has no count of devices
        return False


@probe
def eager_evaluator() -> Callable[..., Any]:
    """Find JAX's own way to run a primitive outside `jit`, which lets `debug_nans` name the operation."""
    from jax.interpreters.xla import apply_primitive

    return apply_primitive
