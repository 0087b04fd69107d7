"""A program survives as plain data and as text. `tests/stored` holds what earlier releases wrote."""

import base64
import json
import pickle
import zlib

import numpy as np
import pytest

import nonlin as nl
from nonlin.graph import storage


def formula(x, labels, a=0.5):
    return np.where(x > a, np.inf, np.nan), x.argmax(-1), np.take_along_axis(x.float(), labels[..., None], -1)


def test_every_program_comes_back_the_same():
    for activation in (*map(nl.get, nl.names()), nl.activation(formula)):
        program = activation.definition.program
        for each in (program, program.vjp((0,))):
            data = json.loads(json.dumps(storage.to_data(each), allow_nan=False))
            restored = storage.from_data(each.name, data)
            assert storage.to_data(restored) == storage.to_data(each)
            assert (restored.per_row, restored.returns) == (each.per_row, each.returns)


def test_the_text_depends_only_on_the_formula():
    first, second, other = (nl.activation(f, name="é:").definition.program for f in (formula, formula, lambda x: x))
    assert storage.digest(first) == storage.digest(second) != storage.digest(other)
    text = storage.encode_program(first)
    assert storage.decode_program(text) is first
    assert storage.digest(storage.decode_program(f"another_label{text}")) == storage.digest(first)


def test_a_pickled_text_may_hold_only_names():
    program = nl.activation(lambda x: (x * x).named("not a name")).definition.program
    with pytest.raises(ValueError, match="damaged"):
        storage.decode_program(f"f:{base64.b64encode(zlib.compress(pickle.dumps(program, 4))).decode()}")


def test_a_primitive_of_a_later_release_is_named():
    data = storage.to_data(nl.tanh.definition.program)
    next(node for node in data[0] if node[0] == "call")[1] = "unheard_of"
    with pytest.raises(ValueError, match=r"unheard_of.*upgrade"):
        storage.from_data("f", data)
