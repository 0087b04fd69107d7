"""The bounds of docs/accuracy.md, for the whole catalogue."""

import numpy as np
import pytest
from triton.runtime.interpreter import InterpreterBuilder

import nonlin as nl
from nonlin import accuracy
from nonlin.accuracy.inputs import numpy_dtype
from nonlin.targets.triton import printer

from .interpreting import to_numpy, to_torch

DTYPES = ["float64", "float32", "float16", "bfloat16"]
ROWS = [nl.softmax, nl.log_softmax, nl.logsumexp]
OTHERS = [nl.get(name) for name in nl.names() if not isinstance(nl.get(name), nl.RowActivation)]


@pytest.fixture
def rough_hardware(monkeypatch):
    """The interpreter's exp2 is exact. A GPU's is up to 2 ULP out, and flushes subnormals."""

    def exp2(x):
        y = np.exp2(x) * np.where(x == 0, 1, 1 + np.where(x.view(np.uint32) % 3, 2.0**-22, -(2.0**-22)))
        return np.where(y < 2.0**-126, 0, y).astype(np.float32)

    monkeypatch.setattr(InterpreterBuilder, "create_exp2", lambda self, x: self.unary_op(x, exp2))


@pytest.fixture
def one_block(limit_chip, monkeypatch, device):
    if device == "cpu":  # the interpreter's time goes by the block
        limit_chip(block_bytes=1 << 17)
        monkeypatch.setattr(printer, "_MOST_TURNS", 1)


@pytest.mark.usefixtures("rough_hardware", "one_block")
@pytest.mark.parametrize("dtype", DTYPES)
def test_catalogue(device, dtype):
    x = accuracy.samples(dtype, 16_000 if device == "cpu" else 1_000_000)
    up = np.random.default_rng(0).uniform(-4, 4, x.size).astype(x.dtype)
    failures = {}
    for f in OTHERS:
        f = f.bind(slope=0.25) if f is nl.prelu else f
        inputs = (x, up)[: len(f.inputs)]
        tensors = [to_torch(values, device) for values in inputs]
        for order, call in enumerate([f, f.derivative] if len(inputs) == 1 else [f]):
            if not (worst := accuracy.measure(f, *inputs, order=order, got=to_numpy(call(*tensors)))).passes:
                failures[f.__name__, order] = worst
    assert not failures


def hard_rows(length, dtype):
    random = np.random.default_rng(length)
    spread = random.normal(size=length) * 4
    one_ahead = np.full(length, -16.7)  # each weight is under half a unit of the first
    one_ahead[0] = 0
    rising = np.linspace(-9, 1, length)  # every chunk brings a new peak
    late_leader = random.normal(size=length)
    late_leader[-1] = 30
    return np.stack([spread, one_ahead, rising, late_leader]).astype(numpy_dtype(dtype))


@pytest.mark.usefixtures("rough_hardware")
@pytest.mark.parametrize("f", ROWS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_rows(device, f, dtype):
    for length in (3, 1000) if device == "cpu" else (3, 128, 1000, 32_000, 50_257, 262_144):
        x = hard_rows(length, dtype)
        assert accuracy.measure_rows(f, x, got=to_numpy(f(to_torch(x, device)))).passes


@pytest.mark.usefixtures("rough_hardware")
@pytest.mark.parametrize("f", ROWS)
@pytest.mark.parametrize("few_blocks", [1, 100], ids=["met", "split"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_long_rows(device, limit_chip, f, few_blocks, dtype):
    limit_chip(few_blocks=few_blocks)
    x = hard_rows(32_784, dtype)[1:]
    assert accuracy.measure_rows(f, x, got=to_numpy(f(to_torch(x, device)))).passes
