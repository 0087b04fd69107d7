"""Every shape of elementwise kernel, against the CPU."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin as nl

from .checking import assert_close, check, widened
from .pairs import all_pairs

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.float16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# From a maker of random tensors to the gate and the up value.
LAYOUTS = {
    "flat": lambda new: (new(2064), new(2064)),
    "tail": lambda new: (new(2053), new(2053)),
    "one": lambda new: (new(()), new(())),
    "unaligned": lambda new: (new(100)[1:], new(99)),
    "halves": lambda new: new(5, 512).chunk(2, -1),
    "ragged_rows": lambda new: (new(5, 301)[:, :203], new(5, 309)[:, :203]),
    "row": lambda new: (new(9, 24), new(24)),
    "channel": lambda new: (new(2, 3, 6, 4), new(3, 1, 1)),
    "outer": lambda new: (new(7, 1), new(1, 40)),
    "transposed": lambda new: (new(40, 48), new(48, 40).T),
    "strided": lambda new: (new(2, 3, 4, 5, 9)[:, :2, :3, :4, ::3], new(2, 1, 3, 1, 3)),
    "expanded": lambda new: (new(()).expand(6, 8), new(6, 1).expand(6, 8)),
}


@pytest.mark.parametrize(("layout", "dtype"), all_pairs(LAYOUTS, DTYPES), ids=str)
def test_layouts(device, dtype, layout):
    gate, up = LAYOUTS[layout](lambda *shape: torch.randn(*shape, device=device).to(dtype))
    check(nl.swiglu, gate, up)


@pytest.mark.parametrize(("layout", "dtype"), all_pairs(["gate_first", "interleaved", "gate_last"], DTYPES), ids=str)
@pytest.mark.parametrize("shape", [(3, 48), (3, 14)])
def test_packed(device, dtype, layout, shape):
    x = torch.randn(shape, device=device).to(dtype).requires_grad_()
    y = nl.geglu.packed(x, layout=layout)
    dy = torch.randn_like(y)
    assert_close(y, nl.geglu.packed(widened(x), layout=layout))
    assert_close(torch.autograd.grad(y, x, dy)[0], nl.geglu.packed.vjp(widened(dy), widened(x), layout=layout))


@pytest.mark.parametrize("layout", ["gate_first", "interleaved"])
def test_rows_of_a_wider_packed_tensor(device, layout):
    check(lambda x: nl.swiglu.packed(x, layout=layout), torch.randn(5, 80, device=device)[:, :64])


@pytest.mark.parametrize("other", [torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool])
def test_mixed_dtypes(device, other):
    x, slope = torch.randn(3, 32, device=device), (torch.rand(32, device=device) * 3).to(other)
    check(nl.prelu, x, slope)


@each_dtype
def test_in_place(device, dtype):
    x = torch.randn(2100, device=device).to(dtype)
    want = nl.gelu(widened(x).copy())
    assert nl.gelu(x, out=x) is x
    assert_close(x, want)


def test_parameters_keep_their_digits(device):
    x = torch.tensor([0.1, 0.3, -0.7], dtype=torch.float64, device=device)
    assert nl.leaky_relu(x, slope=0.1)[2].item() == -0.7 * 0.1
    near = x.float()  # float32's 0.1 is 1.5e-9 above float64's
    for lambd in (0.1, torch.tensor([0.1], dtype=torch.float64, device=device)):
        got = nl.soft_shrink(near.nextafter(near + 1), lambd=lambd)[0].item()
        assert got == pytest.approx(near.nextafter(near + 1)[0].item() - 0.1, rel=1e-6)


@nl.activation
def everything(x, y, k=2.0):
    """A formula of the user's, with every operation that a kernel prints."""
    smooth = np.sin(k * x) * np.arctan(y) + np.sqrt(abs(x)) / (1 + y * y) + np.log1p(np.exp(x)) + nl.erf(y)
    return np.where((x > y) & ~(y > 1) | (k < 0), smooth, np.maximum(x, y) - np.tanh(x) * np.sign(y))


@each_dtype
def test_a_formula_of_the_users(device, dtype):
    x, y, dz = (torch.randn(200, device=device).to(dtype) for _ in range(3))
    check(everything, x, y, k=1.5)
    check(everything.vjp, dz, x, y)


def test_a_name_stays_text(device):
    def formula(x):
        return 2 * x

    formula.__name__ = "a(): pass\nraise SystemExit #é"
    check(nl.activation(formula), torch.randn(4, device=device))


def test_constants_keep_their_sign_and_range(device):
    f = nl.activation(lambda x: np.where(x > 0, -0.0, np.where(x < 0, 1e-42, -x)))
    y = f(torch.tensor([1.0, -1.0, 0.0], device=device))
    assert y.signbit().tolist() == [True, False, True]
    assert y[1].item() == float(np.float32(1e-42))


def test_offsets_beyond_32_bits(emulator):
    """Only the pages that are touched take memory."""
    storage = torch.empty(2**31 + 2**21, dtype=torch.bfloat16)
    x = storage.as_strided((3, 64), (2**30 + 8, 1)).copy_(torch.randn(3, 64))
    check(nl.silu, x)
    check(nl.softmax, x)
    check(nl.softmax, x, axis=0)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.data())
def test_any_view_writes_only_its_own_elements(emulator, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8, 67, 72]), min_size=1, max_size=3).filter(is_small))
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16]))
    order, padding = data.draw(st.permutations(range(len(shape)))), data.draw(st.sampled_from([0, 1, 8]))

    def view():
        step, start = data.draw(st.sampled_from([1, 1, 1, 2])), data.draw(st.sampled_from([0, 0, 0, 1]))
        whole = torch.randn([shape[axis] * step + start + padding for axis in order]).to(dtype)
        cuts = tuple(slice(start, start + shape[axis] * step, step) for axis in order)
        return whole, whole[cuts].permute(*map(int, np.argsort(order)))

    (_, x), (whole, out) = view(), view()
    axis = data.draw(st.sampled_from([None, *range(len(shape))]))
    f = data.draw(st.sampled_from([nl.tanh, nl.softmax.bind(axis=axis)]))
    before, saved = whole.clone(), out.clone()
    assert_close(f(x, out=out), f(widened(x)))
    out.copy_(saved)
    assert torch.equal(whole, before)


def is_small(shape):
    return np.prod(shape) <= 1800
