"""The bounds of docs/accuracy.md, for the whole catalogue."""

import numpy as np
import pytest
import torch

import nonlin as nl
from nonlin import accuracy
from nonlin.accuracy.inputs import numpy_dtype
from nonlin.api.reduction import Loss

from .checking import check, to_numpy, to_torch
from .pairs import all_pairs, name_of

DTYPES = ["float64", "float32", "float16", "bfloat16"]
ROWS = [nl.softmax, nl.log_softmax, nl.logsumexp]
OTHERS = [nl.get(name) for name in nl.names() if not isinstance(nl.get(name), nl.RowActivation | Loss)]


QUICK = {"float64": [nl.gelu], "float32": [nl.gelu, nl.swiglu, nl.softplus], "bfloat16": [nl.silu, nl.geglu, nl.tanh]}


@pytest.mark.parametrize(
    ("f", "dtype"), all_pairs(OTHERS, DTYPES, quick=[(f, dtype) for dtype in QUICK for f in QUICK[dtype]]), ids=name_of
)
def test_catalogue(device, f, dtype):
    x = accuracy.samples(dtype, 1_000_000 if device == "cuda" else 4000 if dtype == "float64" else 16_000)
    x = np.resize(x, x.size + -x.size % 8)  # a ragged end would double the time to compile
    up = np.random.default_rng(0).uniform(-4, 4, x.size).astype(x.dtype)
    f = f.bind(slope=0.25) if f is nl.prelu else f
    inputs = (x, up)[: len(f.inputs)]
    tensors = [to_torch(values, device) for values in inputs]
    for order, call in enumerate([f, f.derivative] if len(inputs) == 1 else [f]):
        worst = accuracy.measure(f, *inputs, order=order, got=to_numpy(call(*tensors)))
        assert worst.passes, (order, worst)


def hard_rows(length, dtype):
    random = np.random.default_rng(length)
    spread = random.normal(size=length) * 4
    one_ahead = np.full(length, -16.7)  # each weight is under half a unit of the first
    one_ahead[0] = 0
    rising = np.linspace(-9, 1, length)  # every chunk brings a new peak
    late_leader = random.normal(size=length)
    late_leader[-1] = 30
    return np.stack([spread, one_ahead, rising, late_leader]).astype(numpy_dtype(dtype))


@pytest.mark.parametrize(("f", "dtype"), all_pairs(ROWS, DTYPES, quick=[(nl.softmax, "float32")]), ids=name_of)
def test_rows(device, f, dtype):
    for length in (3, 1000) if device == "cpu" else (3, 128, 1000, 32_000, 50_257, 262_144):
        x = hard_rows(length, dtype)
        assert accuracy.measure_rows(f, x, got=to_numpy(f(to_torch(x, device)))).passes


@pytest.mark.parametrize("few_blocks", [1, 100], ids=["single_pass", "split"])
@pytest.mark.parametrize(
    ("f", "dtype"), all_pairs(ROWS, ["float32", "bfloat16"], quick=[(nl.log_softmax, "float32")]), ids=name_of
)
def test_long_rows(device, set_limits, f, few_blocks, dtype):
    set_limits(few_blocks=few_blocks)
    x = hard_rows(32_784, dtype)[1:]
    assert accuracy.measure_rows(f, x, got=to_numpy(f(to_torch(x, device)))).passes


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4096, 1001), (512, 32_000), (512, 50_257), (8, 128_256), (1, 3_000_000)])
@pytest.mark.parametrize("f", [nl.softmax, nl.log_softmax], ids=name_of)
def test_rows_at_full_size_repeat_their_bits(device, f, shape):
    rows, length = shape if device == "cuda" else (max(shape[0] // 256, 1), min(shape[1], 200_000))
    x, dy = torch.randn(2, rows, length, device=device) * 3
    check(f, x)
    check(f.vjp, dy, x)
    check(f, x[:, : length if device == "cuda" else 5000], axis=0)
    assert torch.equal(f(x), f(x))


@pytest.mark.slow
def test_compiled_calls_keep_float32_parameters(device):
    x, backend = torch.randn(1000, device=device), "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda x, beta: nl.swish(x, beta=beta), fullgraph=True, backend=backend)
    for beta in (1.1, 1.2, 1.3):
        assert torch.equal(compiled(x, beta), nl.swish(x, beta=beta))
