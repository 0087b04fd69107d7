"""The arguments of a call as text, so that an exported graph holds all that its operators need.

This is a stored format. `graph.storage` gives the text of the program itself.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from nonlin.frontends.pytorch.operands import TensorOrFloat
from nonlin.runtime.call import OutputSpec, widest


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
