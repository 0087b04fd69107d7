"""Programs and their arguments as text, so that an exported graph holds all that its operators need."""

import base64
import io
import json
import pickle
import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from nonlin.frontends.pytorch.operands import NAMES, Form, Operand
from nonlin.graph.node import Input
from nonlin.graph.primitive import find_primitive
from nonlin.graph.program import Program, restore_program

_GRAPH_PARTS = {(part.__module__, part.__name__): part for part in (restore_program, find_primitive, Input)}
_alive: WeakValueDictionary[str, Program] = WeakValueDictionary()  # these have their kernels already


class _GraphReader(pickle.Unpickler):
    """Builds graphs and nothing else, since the text may come from a file."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _GRAPH_PARTS:
            raise pickle.UnpicklingError(f"{module}.{name} is not part of a nonlin program")
        return _GRAPH_PARTS[module, name]


def encode_program(program: Program) -> str:
    """The name, for whoever reads the graph, and then the whole program."""

    def build() -> str:
        name = re.sub(r"\W", "_", program.name, flags=re.ASCII)
        return f"{name}:{base64.b64encode(zlib.compress(pickle.dumps(program, 4))).decode()}"

    text = program.cached("text", build)
    _alive.setdefault(text, program)
    return text


@lru_cache(maxsize=256)
def decode_program(text: str) -> Program:
    return _alive.get(text) or _GraphReader(io.BytesIO(zlib.decompress(base64.b64decode(text.split(":")[1])))).load()


def encode_call(form: Form, operands: Sequence[Operand]) -> str:
    """Everything but the tensors, whose places among the numbers are marked by null."""
    numbers = [None if isinstance(x, Tensor) else x for x in operands]
    return json.dumps({"numbers": numbers, "axes": form.axes, "dtypes": [NAMES[dtype] for dtype in form.dtypes]})


@lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[Form, list[float | None]]:
    call = json.loads(text)
    form = Form(tuple(call["axes"]), tuple(getattr(torch, name) for name in call["dtypes"]))
    return form, [None if number is None else float(number) for number in call["numbers"]]


def decode_call(text: str, tensors: Sequence[Tensor]) -> tuple[Form, list[Operand]]:
    (form, numbers), remaining = _parse(text), iter(tensors)
    return form, [next(remaining) if number is None else number for number in numbers]
