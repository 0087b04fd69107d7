"""Searches, norms, the loss and random formulas, by each method, against the CPU and PyTorch."""

import math

import numpy as np
import pytest
import random_rows
import torch
import torch.nn.functional as F

import nonlin as nl
from nonlin import accuracy

from .checking import assert_close, check, to_numpy, widened
from .compiling import SMALL_DEVICE, backward, empty, forward
from .pairs import all_pairs

SEARCHES = {
    "sparsemax": (nl.sparsemax, {}),
    "entmax": (nl.entmax, {}),
    "hardmax": (nl.hardmax, {}),
    "top_k_and_p": (nl.truncated_softmax, {"top_k": 9, "top_p": 0.8, "scale": 2.0}),
}
# A shape, an axis and a dtype; then the method of a search.
LAYOUTS = {
    "short": ((5, 21), 1, torch.bfloat16, "whole"),
    "across": ((12, 6), 0, torch.float32, "whole"),
    "long": ((1, 260), 1, torch.float32, "single_pass"),
    "longer_than_its_slots": ((1, 16_500), 1, torch.float64, "looped"),
}
QUICK_SEARCHES = [("short", "top_k_and_p"), ("across", "entmax"), ("long", "sparsemax")]


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(("layout", "name"), all_pairs(LAYOUTS, SEARCHES, quick=QUICK_SEARCHES))
def test_searches(device, name, layout):
    (f, options), (shape, axis, dtype, method) = SEARCHES[name], LAYOUTS[layout]
    assert (
        f is nl.hardmax
        or forward(f, empty(*shape, dtype=dtype), axis=axis, **options).strategies(SMALL_DEVICE) == method
    )
    check(f, torch.randn(shape, device=device).to(dtype), axis=axis, **options)


@pytest.mark.parametrize(("name", "length"), all_pairs(SEARCHES, [40, 17_001], [("sparsemax", 40), ("hardmax", 40)]))
def test_searches_end_on_special_rows(device, name, length):
    (f, options), x = SEARCHES[name], torch.randn(6, length, device=device)
    x[0], x[1, 3], x[2, [1, -2]], x[3], x[4, :-2] = -math.inf, math.nan, math.inf, 1.5, -math.inf
    check(f, x, **options)
    check(f.vjp, torch.randn_like(x[2:]), x[2:], **options)


@pytest.mark.slow
def test_limits_for_each_row(device):
    x, top_k = torch.randn(3, 50, device=device), torch.tensor([[1], [7], [50]], device=device)
    top_p = torch.tensor([[1], [0.5], [0.9]], device=device)
    want = nl.truncated_softmax(widened(x), top_k=top_k.cpu().numpy(), top_p=widened(top_p))
    assert_close(nl.truncated_softmax(x, top_k=top_k, top_p=top_p), want)
    check(nl.entmax, x[:, :4], alpha=1 + top_p)


@pytest.mark.parametrize("f", [nl.softmax, nl.rms_norm], ids=lambda f: f.__name__)
def test_rows_with_one_dominant_entry(device, f):
    """Every addition to that entry rounds, and the result has half the unit of the sum."""
    for shape in [(16, 2048)] if device == "cpu" else [(4096, 1024), (256, 32_000)]:
        x = torch.rand(shape, device=device) * (1 if f is nl.softmax else 0.004) - 13 * (f is nl.softmax)
        x[:, 0] = 1
        assert accuracy.measure_rows(f, to_numpy(x), got=to_numpy(f(x))).passes


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("f", [nl.sparsemax, nl.entmax, nl.rms_norm, nl.layer_norm], ids=lambda f: f.__name__)
def test_bounds_at_full_size(device, f, dtype):
    for length in (128, 1000, 8192, 50_257) if device == "cuda" else (1000, 17_001):
        x = torch.randn(4, length, device=device) * torch.tensor([[0.01], [1], [1], [30]], device=device)
        x = x.to(getattr(torch, dtype))
        assert accuracy.measure_rows(f, to_numpy(x), got=to_numpy(f(x))).passes


@pytest.mark.parametrize(
    ("options", "dtype"), [({}, torch.bfloat16), ({"label_smoothing": 0.1}, torch.float32)], ids=["plain", "smoothed"]
)
def test_the_loss(device, set_limits, options, dtype):
    if device == "cpu":
        set_limits(register_values=512, chunk=512, min_ragged_length=64)
    for length in [21, 769] if device == "cpu" else [21, 1000, 50_257, 128_256]:
        logits = (torch.randn(5, length, device=device) * 3).to(dtype).requires_grad_()
        labels = torch.tensor([0, length - 1, -100, min(511, length - 2), min(8192, length // 2)], device=device)
        wide = torch.tensor(widened(logits), requires_grad=True)
        got, want = nl.cross_entropy(logits, labels, **options), F.cross_entropy(wide, labels.cpu(), **options)
        assert_close(got, widened(want))
        assert_close(torch.autograd.grad(got, logits), [widened(x) for x in torch.autograd.grad(want, wide)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_confident_loss_keeps_its_digits(device, dtype):
    """Every other logit is the same, so the errors of their exponentials all point one way."""
    leads = torch.linspace(0.25, 80, 4096).to(dtype)
    logits = F.pad(leads[:, None], (0, 31)).to(device)
    got = nl.cross_entropy(logits, torch.zeros(len(leads), dtype=torch.int64, device=device), reduction="none")
    want = np.log1p(31 * np.exp(-widened(leads)))
    assert (abs(widened(got) - want) <= (8 + widened(leads) / 10) * np.spacing(want.astype(np.float32))).all()


def test_the_loss_reads_its_logits_once_in_each_pass():
    arguments = nl.cross_entropy.forms.of_labels, empty(4096, 128_256), empty(4096, dtype=torch.int64), 128_256
    assert forward(*arguments, dtype="float32").strategies() == "reduce finish"
    assert backward(*arguments, dtype="float32", saved=True).strategies() == "whole"


@pytest.mark.slow
@pytest.mark.parametrize(("f", "reference"), list(random_rows.draw(6, seed=1)), ids=lambda f: f.__name__)
def test_random_formulas(device, set_limits, f, reference):
    """In float32 long rows take a single pass, and in float64 they are split."""
    set_limits(register_values=256, chunk=512, few_blocks=1)
    for shape, dtype in [((2, 150), torch.float32), ((30, 37), torch.float64), ((2, 1001), torch.float64)]:
        tensors = [torch.randn(shape), torch.rand(shape[-1]) + 0.5, torch.tensor(0.3)]
        leaves, wide = (
            [x.to(*kind).requires_grad_() for x in tensors] for kind in ((device, dtype), ("cpu", torch.float64))
        )
        got, want = f(*leaves), reference(*wide)
        dy = torch.randn_like(got)
        wanted = [want, *torch.autograd.grad(want, wide, dy.cpu().double())]
        assert_close((got, *torch.autograd.grad(got, leaves, dy)), list(map(widened, wanted)), 2000)
