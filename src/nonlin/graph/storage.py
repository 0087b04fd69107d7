"""Store a program as plain data or as text, and read it back. Keras files and PyTorch's graphs hold these forms.

Both are stored formats: add to them, and keep reading what an earlier release wrote. Reading runs no code from the
file. Text in a graph is printed into generated source, so a file may supply only names and operators.
"""

import base64
import hashlib
import io
import json
import pickle
import re
import zlib
from collections.abc import Sequence
from dataclasses import astuple
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from nonlin.graph.node import Input
from nonlin.graph.primitive import Primitive
from nonlin.graph.program import Program, restore_program

_BIT_OPERATORS = ("<<", ">>", "&", "|", "+")
_LIVE_PROGRAMS: WeakValueDictionary[str, Program] = WeakValueDictionary()  # these have their kernels already


def to_data(program: Program) -> list[Any]:
    """The program, without its name, as numbers, text and lists. Those are the fields of `Program.flattened`."""
    return _plain_fields(*program.flattened())


def from_data(name: str, data: Sequence[Any]) -> Program:
    """The program that `to_data` described."""
    nodes, *fields = data
    return restore_program(name, [(_checked(op), _restored_attr(op, attr), args) for op, attr, args in nodes], *fields)


def encode_program(program: Program) -> str:
    """The program's name, for whoever reads the graph that holds the text, and then its data, compressed."""

    def build() -> str:
        label = re.sub(r"\W", "_", program.name, flags=re.ASCII)
        return f"{label}:{base64.b64encode(zlib.compress(_to_json(program))).decode()}"

    text = program.cached("text", build)
    _LIVE_PROGRAMS.setdefault(text, program)
    return text


@lru_cache(maxsize=256)
def decode_program(text: str) -> Program:
    """The program that `encode_program` described. It is the very same object, if that is still alive."""
    if (program := _LIVE_PROGRAMS.get(text)) is not None:
        return program
    payload = zlib.decompress(base64.b64decode(text.split(":")[1]))
    name, data = _PickleReader(io.BytesIO(payload)).load() if payload.startswith(pickle.PROTO) else json.loads(payload)
    return from_data(name, data)


def digest(program: Program) -> str:
    """A short text that is the same for equal programs in any process, and differs for others."""
    return program.cached("digest", lambda: hashlib.sha256(_to_json(program)).hexdigest()[:32])


def _to_json(program: Program) -> bytes:
    return json.dumps([program.name, to_data(program)], separators=(",", ":")).encode()


def _plain_fields(nodes: Sequence[tuple[str, Any, list[int]]], *fields: Any) -> list[Any]:
    # A constant is kept as text, since JSON has no infinity and no NaN.
    plain_nodes = [[op, repr(attr) if op == "const" else _plain(attr), args] for op, attr, args in nodes]
    return [plain_nodes, *map(_plain, fields)]


def _plain(value: Any) -> Any:
    if isinstance(value, Primitive):
        return value.name
    if isinstance(value, Input):
        return list(astuple(value))
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _restored_attr(op: str, attr: Any) -> Any:
    if op == "const":
        return float(attr)
    if op == "input":
        name, role, extent, *others = attr
        return Input(*_checked((name, role, extent)), *others)
    if op != "call":
        return _checked(attr)
    if attr not in Primitive.by_name:
        raise ValueError(f"the saved formula uses {attr!r}, which this version of nonlin lacks: upgrade nonlin")
    return Primitive.by_name[attr]


def _checked(value: Any) -> Any:
    """The value with tuples for its lists, if all the text in it is names and operators."""
    if isinstance(value, list | tuple):
        return tuple(map(_checked, value))
    is_word = isinstance(value, str) and (value.isidentifier() or value in _BIT_OPERATORS)
    if not (is_word or value is None or isinstance(value, int | float)):
        raise ValueError(f"the saved formula is damaged: {value!r} is not a name")
    return value


class _PickleReader(pickle.Unpickler):
    """Reads the text of releases up to 0.2.0, which is a pickle, as a name and data. It can build nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "nonlin.graph.program", "restore_program":
                return lambda name, *fields: (name, _plain_fields(*fields))
            case "nonlin.graph.primitive", "find_primitive":
                return str
            case "nonlin.graph.node", "Input":
                return Input
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a nonlin program")
