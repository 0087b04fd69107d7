"""A rare side must not cost the usual one its speed: blocks enough must fit to keep the memory busy."""

import numpy as np
import pytest
import torch

import nonlin as nl

from .checking import assert_close, check, widened
from .compiling import backward, empty, forward
from .test_compiled import BIG

SNAKE = nl.activation(lambda x: x + np.sin(x) ** 2)


@pytest.mark.parametrize(
    "case",
    [
        forward(nl.geglu, empty(*BIG), empty(*BIG)),
        backward(nl.swiglu, empty(*BIG), empty(*BIG)),
        forward(SNAKE, empty(*BIG)),
    ],
    ids=["geglu", "swiglu_backward", "snake"],
)
def test_a_branch_spills_nothing_and_leaves_room_for_eight_blocks(case):
    (binary,) = case.binaries()
    assert binary.local_bytes == 0 and binary.registers <= 64 and binary.per_value < 40


@pytest.mark.parametrize("shape", [(1029,), (3, 301), (70, 3)], ids=["ragged", "rows", "narrow"])
def test_a_tile_that_starts_again_is_written_once(device, shape):
    """In place, a second writing would read what the first had left."""
    x = torch.randn(*shape[:-1], shape[-1] + 4, device=device)[..., :-4]
    x[..., 0] = 1e8
    want = np.sin(widened(x))
    assert_close(nl.activation(lambda x: np.sin(x))(x, out=x), want)


def test_interleaved_halves_start_again_together(device):
    x = torch.randn(3, 64, device=device)
    x[1, 2:4] = torch.tensor([-105, 1e30])
    assert nl.swiglu.packed(x, layout="interleaved")[1, 1].item() == pytest.approx(-2.632e-14, rel=1e-3)
    check(lambda dy, x: nl.swiglu.packed.vjp(dy, x, layout="interleaved"), torch.randn(3, 32, device=device), x)
