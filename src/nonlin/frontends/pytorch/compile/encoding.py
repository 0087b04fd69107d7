"""Programs and their arguments as text, so that an exported graph holds all that its operators need.

Both texts are stored formats.
"""

import base64
import io
import json
import pickle
import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from nonlin.frontends.pytorch.operands import TensorOrFloat
from nonlin.graph.node import Input
from nonlin.graph.primitive import find_primitive
from nonlin.graph.program import Program, restore_program
from nonlin.runtime.call import OutputSpec, widest

_GRAPH_PARTS = {(part.__module__, part.__name__): part for part in (restore_program, find_primitive, Input)}
_LIVE_PROGRAMS: WeakValueDictionary[str, Program] = WeakValueDictionary()  # these have their kernels already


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
    _LIVE_PROGRAMS.setdefault(text, program)
    return text


@lru_cache(maxsize=256)
def decode_program(text: str) -> Program:
    if (program := _LIVE_PROGRAMS.get(text)) is not None:
        return program
    return _GraphReader(io.BytesIO(zlib.decompress(base64.b64decode(text.split(":")[1])))).load()  # type: ignore[no-any-return]


class DecodedCall(NamedTuple):
    spec: OutputSpec
    operands: list[Any]
    # The outputs are followed by the values of each row that the gradients by the operands at these positions read.
    saves_for: tuple[int, ...]


def encode_call(spec: OutputSpec, operands: Sequence[TensorOrFloat], saves_for: tuple[int, ...] = ()) -> str:
    """Everything but the tensors, whose positions among the numbers are marked by null."""
    numbers = [None if isinstance(x, Tensor) else x for x in operands]
    return json.dumps({"numbers": numbers, **spec._asdict(), "saves_for": saves_for})


@lru_cache(maxsize=1024)
def parse_call(text: str) -> DecodedCall:
    """The call, with None for each tensor. Version 0.1 wrote no sums, widest dtype or saved values."""
    call = json.loads(text)
    dtypes, sums = tuple(call["dtypes"]), tuple(map(tuple, call.get("sums", ())))
    spec = OutputSpec(tuple(call["axes"]), dtypes, call.get("widest", widest(*dtypes)), sums)
    numbers = [None if x is None else float(x) for x in call["numbers"]]
    return DecodedCall(spec, numbers, tuple(call.get("saves_for", ())))


def decode_call(text: str, tensors: Sequence[Tensor]) -> DecodedCall:
    (spec, numbers, saves_for), remaining = parse_call(text), iter(tensors)
    return DecodedCall(spec, [next(remaining) if number is None else number for number in numbers], saves_for)
