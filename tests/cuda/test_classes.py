"""A plan made for one layout serves others, and only those that would get the same plan."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin as nl
from nonlin.runtime.cuda import kernels, launch
from nonlin.runtime.cuda.internals import Launcher

from .compiling import backward, forward
from .routing import on_gpu

SIZES = st.sampled_from([1, 2, 3, 5, 8, 16, 24, 64, 67, 72, 128, 136, 264, 520, 528])
SPARE = st.sampled_from([0, 0, 0, 1, 8])
WORK = {
    "gated": lambda x, other: forward(nl.swiglu, x, other),
    "rows": lambda x, other: forward(nl.softmax, x, bias=other),
    "first_axis": lambda x, other: forward(nl.logsumexp, x, axis=0),
    "sums": lambda x, other: backward(nl.prelu, x, other),
}
INTEGERS = ("length", "chunks", "groups", "size0", "stride0_0", "stride1_0")


@pytest.fixture
def launched(machine, monkeypatch, small_chip, limit_chip):
    """Kernels only note their variant and some integers."""
    noted = []

    def kernel_for(program, variant, device):
        def run(blocks, _y, _z, _stream, *integers):
            noted.append((variant, blocks, *integers))

        return kernels.Kernel(dict.fromkeys(INTEGERS, "i32"), Launcher(run, (), lambda device: 0))

    monkeypatch.setattr(launch, "_kernel_for", kernel_for)
    limit_chip(patience=object())  # a chip of this test's own
    return noted


def run(case):
    inputs = [torch.empty(x.shape) if x.is_meta else x for x in case.inputs]
    outputs = [torch.empty(y.shape) for y in case.outputs]
    launch.filler(case.program, case.spec, on_gpu(inputs), 0)(on_gpu(inputs), on_gpu(outputs))
    return case._replace(inputs=inputs, given=outputs)


@pytest.mark.parametrize("name", WORK)
@settings(max_examples=150)
@given(data=st.data())
def test_a_kept_plan_launches_what_a_fresh_one_would(launched, name, data):
    rows, columns, start, padding = data.draw(st.tuples(SIZES, SIZES, SPARE, SPARE))
    x = torch.empty(rows, start + columns + padding)[:, start : start + columns]
    x = x.T if data.draw(SPARE) else x
    other = torch.empty(data.draw(st.sampled_from([x.shape, (1, x.shape[1]), (x.shape[0], 1)])))
    launched.clear()
    steps = run(WORK[name](x, other)).plan(kernels.chip_of(0)).steps
    assert launched == [(step.variant, step.blocks, *map(step.integers.get, INTEGERS)) for step in steps]


@pytest.mark.parametrize("name", ["gated", "rows"])
def test_a_new_number_of_rows_is_not_planned_again(launched, monkeypatch, name):
    plans, plan = [], launch.plan
    monkeypatch.setattr(launch, "plan", lambda *args: plans.append(args) or plan(*args))
    for rows in range(2, 300, 7):
        run(WORK[name](torch.empty(4, rows, 64), torch.empty(4, rows, 64)))
    assert len(plans) == 1 and len({blocks for _, blocks, *_ in launched}) > 10
