"""A rare side must not cost the usual one its speed: blocks enough must fit to keep the memory busy."""

import numpy as np
import pytest

import nonlin as nl

from .compiling import empty, forward
from .test_compiled import BIG

SNAKE = nl.activation(lambda x: x + np.sin(x) ** 2)


@pytest.mark.parametrize("f", [nl.swiglu, nl.geglu, SNAKE], ids=lambda f: f.__name__)
def test_a_branch_spills_nothing_and_leaves_room_for_four_blocks(f):
    (binary,) = forward(f, *(empty(*BIG) for _ in f.inputs)).binaries()
    assert binary.local_bytes == 0
    assert binary.registers <= 128
    assert binary.count(r"LDG.*\.128") == binary.count("LDG") and binary.count(r"STG.*\.128") == binary.count("STG")
