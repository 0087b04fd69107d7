"""A plan made for one layout is used again for others. Whatever came before, every call must be right."""

import random

import pytest
import torch
from torch.testing import assert_close

import nonlin as nl
from nonlin.runtime.cuda import launch

SIZES = [1, 2, 3, 5, 8, 16, 24, 64, 67, 72, 128, 136, 264, 520, 528]
SPARE = [0, 0, 0, 1, 8]


def product(x, other):
    return x * other


def centred(x, other):
    return x * other - (x * other).sum(-1, keepdims=True)


def total(x):
    return x.sum(-1)


PRODUCT, CENTRED, TOTAL = map(nl.activation, (product, centred, total))
# Ours and PyTorch's. On small integers both are exact.
WORK = {
    "elementwise": (PRODUCT, product),
    "rows": (CENTRED, centred),
    "first_axis": (lambda x, other: TOTAL(x, axis=0), lambda x, other: x.sum(0)),
    "sums": (
        lambda x, other: PRODUCT.vjp(x, x, other, wrt="other"),
        lambda x, other: (x * x).sum_to_size(other.shape),
    ),
}


def random_operands(chance):
    rows, columns = chance.sample([chance.choice(SIZES), chance.choice(SIZES[:7])], 2)
    start, padding = chance.choice(SPARE), chance.choice(SPARE)
    x = torch.randint(-9, 10, (rows, start + columns + padding)).float()[:, start : start + columns]
    x = x.T if chance.choice(SPARE) else x
    return x, torch.randint(-9, 10, chance.choice([x.shape, (1, x.shape[1]), (x.shape[0], 1)])).float()


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("count", [8, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", WORK)
def test_a_sequence_of_layouts(emulator, name, count):
    (ours, pytorchs), chance = WORK[name], random.Random(0)
    for _ in range(count):
        operands = random_operands(chance)
        assert_close(ours(*operands), pytorchs(*operands), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["elementwise", "rows"])
def test_a_new_number_of_rows_is_not_planned_again(emulator, monkeypatch, name):
    (ours, pytorchs), plans, plan = WORK[name], [], launch.plan
    monkeypatch.setattr(launch, "plan", lambda *args: plans.append(args) or plan(*args))
    for rows in range(2, 100, 13):
        operands = torch.randint(-9, 10, (2, 4, rows, 64)).float()
        assert_close(ours(*operands), pytorchs(*operands), rtol=0, atol=0)
    assert len(plans) == 1
