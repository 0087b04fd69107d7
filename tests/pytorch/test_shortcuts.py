"""A call that compiled code recognises must give what the long way gives, for every size of its class."""

import gc
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import nonlin as nl
from nonlin.frontends.pytorch import backward, launch
from nonlin.runtime import call as calls


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


def same(got, want):
    assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def with_gradients(call, x, w):
    y = call(x, w)
    return y, *torch.autograd.grad(y, (x, w), y.detach(), allow_unused=True, materialize_grads=True)


def labels_of(x):
    return (x.detach()[..., 0] > 0).long() * (x.shape[-1] - 1)


CALLS = {
    "plain": lambda x, w: nl.silu(x),
    "keyword": lambda x, w: nl.leaky_relu(x, slope=0.25),
    "learned": lambda x, w: nl.prelu(x, w),
    "halves": lambda x, w: nl.reglu.packed(torch.cat([x, x * w], -1), layout="gate_last"),
    "rows": lambda x, w: nl.softmax(x, bias=w),
    "first axis": lambda x, w: nl.log_softmax(x, 0),
    "dropped axes": lambda x, w: nl.logsumexp(x, tuple(range(0, x.ndim, 2))),
    "in place": lambda x, w: nl.silu(y := x * w, out=y),
    "loss": lambda x, w: nl.cross_entropy(x, labels_of(x), scale=0.5),
}
LAYOUTS = [
    lambda x: x,
    lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    lambda x: x.repeat_interleave(2, 0)[::2],
    lambda x: x[:1].expand(x.shape),
]


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=8)
@given(data=st.data())
def test_every_size_of_a_class_gets_the_bits_of_the_operator(name, data, device):
    layout, call = data.draw(st.sampled_from(LAYOUTS)), CALLS[name]
    sizes = data.draw(st.lists(st.sampled_from([1, 3, 5, 17, 33]), min_size=1, max_size=3))
    for growth in data.draw(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=6, max_size=6)):
        shape = [size + min(more, size - 1) for size, more in zip(sizes, growth, strict=False)]
        x, w = layout(torch.randn(shape, device=device)).requires_grad_(), torch.randn(shape[-1], device=device)
        got = with_gradients(call, x, w.requires_grad_())
        with torch.no_grad():
            alone = call(x, w)
        with Watching():
            want = with_gradients(call, x, w)
        same((alone, *got), (want[0], *want))
        strides = [[s for s, size in zip(y.stride(), y.shape, strict=True) if size > 1] for y in (alone, want[0])]
        assert strides[0] == strides[1]


def test_stretched_plans_share_their_work_rightly():
    torch.set_num_threads(2)
    for rows, length in ((300, 600), (301, 601), (257, 513), (511, 1023), (400, 1000)):
        x, w = torch.randn(rows, length), torch.randn(length)
        same(nl.relu(x), F.relu(x))
        same(nl.prelu(x, w), F.prelu(x, w))
        same(nl.logsumexp(x).numpy(), nl.logsumexp(x.numpy()))
        same(nl.softmax(x, bias=w).numpy(), nl.softmax(x.numpy(), bias=w.numpy()))


@contextmanager
def nothing_is_prepared(monkeypatch):
    with monkeypatch.context() as patch:
        for kind in (calls.Call, launch.Launch, backward.BackwardPlan):
            patch.setattr(kind, "__init__", lambda *_, kind=kind, **__: pytest.fail(f"a new {kind.__name__}"))
        yield


@pytest.mark.parametrize("route", ["kernels", "by_operations"])
@pytest.mark.parametrize("name", CALLS)
def test_a_new_size_of_a_known_class_needs_no_preparing(name, route, device, monkeypatch, request):
    if route != "kernels":
        request.getfixturevalue(route)
    w = torch.randn(8, device=device, requires_grad=True)
    for rows in (17, 18, 19):
        with_gradients(CALLS[name], torch.randn(rows, 8, device=device, requires_grad=True), w)
    x = torch.randn(29, 8, device=device, requires_grad=True)
    with nothing_is_prepared(monkeypatch):
        got = with_gradients(CALLS[name], x, w)
    with Watching():
        same(got, with_gradients(CALLS[name], x, w))


def test_a_known_call_still_checks_what_it_is_given():
    x, low = torch.randn(5, 7), torch.zeros(7)
    for _ in range(3):
        nl.celu(x, alpha=0.5), nl.hard_tanh(x, low, 1.0), nl.swiglu(x, x.clone()), nl.softmax(x, (0, 1))
    for call, error in [
        (lambda: nl.celu(x, alpha=0.0), "alpha != 0"),
        (lambda: nl.hard_tanh(x, low + torch.arange(7) // 6 * 2, 1.0), "low <= high"),
        (lambda: nl.swiglu(x, torch.ones(6, 7)), "broadcast"),
        (lambda: nl.softmax(x, (0, 2)), "out of bounds"),
    ]:
        with pytest.raises(ValueError, match=error):
            call()
    for value in (np.float64(2), np.float32(3), 4, True):
        for _ in range(3):
            assert_close(nl.celu(x, alpha=value), F.celu(x, float(value)))


def test_a_known_call_with_out_notices_an_overlap_and_bumps_the_version():
    for _ in range(4):
        x, out = torch.randn(20), torch.empty(20)
        assert nl.relu(x, out=out) is out and out._version == 1
    line = torch.randn(21)
    want = F.relu(line[:-1])
    same(nl.relu(line[:-1], out=line[1:]), want)


def test_a_known_call_keeps_no_reference():
    x, w = torch.randn(5, 7, requires_grad=True), torch.randn(7, requires_grad=True)
    slope = float("0.3")

    def run(count):
        for _ in range(count):
            for call in (*CALLS.values(), lambda x, w: nl.leaky_relu(x, slope)):
                with_gradients(call, x, w)
        gc.collect(), sys._clear_type_cache()
        return sys.getrefcount(x), sys.getrefcount(w), sys.getrefcount(slope)

    assert run(4) == run(4)
    blocks = sys.getallocatedblocks()
    run(100)
    assert sys.getallocatedblocks() - blocks < 100


def test_a_loss_that_was_checked_once_still_follows_its_arguments():
    x, labels, weight = torch.randn(4, 4), torch.tensor([0, 3, 1, 1]), torch.rand(4)
    weighted = nl.cross_entropy.bind(weight=weight)
    for _ in range(4):
        x, labels, _ = torch.randn_like(x), labels.roll(1), weight.add_(torch.rand(4))
        for options in ({}, {"ignore_index": 1}, {"ignore_index": 3}, {"reduction": "sum"}, {"label_smoothing": 0.5}):
            assert_close(nl.cross_entropy(x, labels, **options), F.cross_entropy(x, labels, **options))
        assert_close(nl.cross_entropy(x, labels, 0), F.cross_entropy(x.T, labels))
        assert_close(weighted(x, labels), F.cross_entropy(x, labels, weight))
        with pytest.raises(ValueError, match="labels holds 4"):
            nl.cross_entropy(x, labels + 1)
        with pytest.raises(TypeError, match="expected integers"):
            nl.cross_entropy(x, labels, ignore_index=1.0)
