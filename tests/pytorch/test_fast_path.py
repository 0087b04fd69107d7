"""A replayed call must give the bits of the plain path, for every call of its class. Each test proves a replay."""

import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import nonlin as nl

from .paths import NotReplayed, Watching, only_the_fast_path, only_the_plain_path, replayed, same

pytestmark = pytest.mark.fast_path


def strides_of(y):
    return [stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1]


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
@settings(max_examples=6)
@given(data=st.data())
def test_every_size_of_a_class_gets_the_bits_of_the_plain_path_and_of_the_operator(name, data, device):
    layout, call = data.draw(st.sampled_from(LAYOUTS)), CALLS[name]
    sizes = data.draw(st.lists(st.sampled_from([1, 3, 5, 17, 33]), min_size=1, max_size=3))
    for growth in data.draw(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=4, max_size=4)):
        shape = [size + min(more, size - 1) for size, more in zip(sizes, growth, strict=False)]
        x, w = layout(torch.randn(shape, device=device)).requires_grad_(), torch.randn(shape[-1], device=device)
        got = replayed(with_gradients, call, x, w.requires_grad_())
        with torch.no_grad():
            alone = replayed(call, x, w)
        for route in (only_the_plain_path, Watching):
            with route():
                want = with_gradients(call, x, w)
            same((alone, *got), (want[0], *want))
            assert strides_of(alone) == strides_of(want[0])


def test_resized_plans_share_their_work_rightly():
    torch.set_num_threads(2)
    for index, (rows, length) in enumerate(((300, 600), (301, 601), (257, 513), (400, 650), (260, 1000))):
        x, w = torch.randn(rows, length), torch.randn(length)
        for _ in range(2):
            with only_the_fast_path() if index else nullcontext():
                got = nl.relu(x), nl.prelu(x, w), nl.logsumexp(x), nl.softmax(x, bias=w)
        rows = nl.logsumexp(x.numpy()), nl.softmax(x.numpy(), bias=w.numpy())
        same(got, (F.relu(x), F.prelu(x, w), *map(torch.from_numpy, rows)))


@pytest.mark.parametrize("route", ["kernels", "by_operations"])
@pytest.mark.parametrize("name", CALLS)
def test_a_new_size_of_a_known_class_is_replayed(name, route, device, request):
    if route != "kernels":
        request.getfixturevalue(route)
    w = torch.randn(8, device=device, requires_grad=True)
    for rows in (17, 18):
        with_gradients(CALLS[name], torch.randn(rows, 8, device=device, requires_grad=True), w)
    x = torch.randn(29, 8, device=device, requires_grad=True)
    with only_the_fast_path():
        got = with_gradients(CALLS[name], x, w)
    with only_the_plain_path():
        same(got, with_gradients(CALLS[name], x, w))


def test_a_known_call_still_checks_what_it_is_given():
    x, low = torch.randn(5, 7), torch.zeros(7)
    for call, good, bad, error in [
        (lambda alpha: nl.celu(x, alpha=alpha), 0.5, 0.0, "alpha != 0"),
        (lambda low: nl.hard_tanh(x, low, 1.0), low, low + torch.arange(7) // 6 * 2, "low <= high"),
        (lambda up: nl.swiglu(x, up), x.clone(), torch.ones(6, 7), "broadcast"),
        (lambda axis: nl.softmax(x, axis), (0, 1), (0, 2), "out of bounds"),
    ]:
        replayed(call, good)
        with pytest.raises(ValueError, match=error):
            call(bad)


@pytest.mark.parametrize("kind", [float, np.float64, np.float32])
def test_a_number_is_read_anew_in_both_passes(kind):
    x = torch.randn(5, 7, requires_grad=True)
    replayed(with_gradients, lambda x, _: nl.celu(x, alpha=kind(2)), x, x)
    with only_the_fast_path():
        got = with_gradients(lambda x, _: nl.celu(x, alpha=kind(3)), x, x)
    assert_close(got, with_gradients(lambda x, _: F.celu(x, 3.0), x, x))


@pytest.mark.parametrize("hold", [torch.tensor, np.array, np.int64, lambda axis: [axis], lambda axis: (np.int8(axis),)])
def test_an_axis_is_never_stale(hold):
    x = torch.randn(4, 4, 4, 4)
    for axis in [0, 0, 0, 1, 2, 3]:
        same(nl.log_softmax(x, dim=hold(axis)), replayed(nl.log_softmax, x, dim=axis))


def test_a_setting_that_changes_in_place_is_never_stale():
    x, axis, keep = torch.randn(4, 4), torch.tensor(0), np.array(True)
    bound = nl.logsumexp.bind(axis=axis, keepdims=keep)
    for value in [0, 0, 0, 1]:
        axis.fill_(value), keep.fill(not value)
        want = replayed(nl.logsumexp, x, value, keepdims=not value)
        same([bound(x), nl.logsumexp(x, axis, keepdims=keep)], [want] * 2)
        for hold in (float, np.float32, torch.tensor):
            same(nl.logsumexp(x, value, keepdims=hold(1 - value)), want)


def test_a_known_call_with_out_notices_an_overlap_and_bumps_the_version():
    x, out = torch.randn(20), torch.empty(20)
    assert replayed(nl.relu, x, out=out) is out and out._version == 4
    line = torch.randn(21)
    want = F.relu(line[:-1])
    same(nl.relu(line[:-1], out=line[1:]), want)


def test_tables_may_be_emptied_while_other_threads_replay():
    x = torch.randn(70, 70, 3)
    layouts = [x[:a, :b, :c] for a in (1, 2, 3, 5, 9, 17, 33, 65) for b in (1, 2, 3, 5, 9, 17, 33, 65) for c in (1, 2)]

    def call_on_every_layout(first_slope):
        for slope in range(first_slope, first_slope + 3):  # each int gives other signatures
            for view in layouts:
                for _ in range(3):
                    assert torch.equal(nl.leaky_relu(view, slope), F.leaky_relu(view, slope))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call_on_every_layout, range(2, 6)))
    same(replayed(nl.leaky_relu, x, 2), F.leaky_relu(x, 2))


def test_a_known_call_keeps_no_reference():
    x, w = torch.randn(5, 7, requires_grad=True), torch.randn(7, requires_grad=True)
    clear_interpreter_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache
    slope = float("0.3")

    def run(count):
        for _ in range(count):
            for call in (*CALLS.values(), lambda x, w: nl.leaky_relu(x, slope)):
                with_gradients(call, x, w)
        gc.collect(), clear_interpreter_caches()
        return sys.getrefcount(x), sys.getrefcount(w), sys.getrefcount(slope)

    assert run(4) == run(4)
    blocks = sys.getallocatedblocks()
    with only_the_fast_path():
        run(100)
    assert sys.getallocatedblocks() - blocks < 100


def test_a_loss_that_was_checked_once_still_follows_its_arguments():
    x, labels, weight = torch.randn(4, 4), torch.tensor([0, 3, 1, 1]), torch.rand(4)
    weighted = nl.cross_entropy.bind(weight=weight)
    for _ in range(4):
        x, labels, _ = torch.randn_like(x), labels.roll(1), weight.add_(torch.rand(4))
        for options in ({}, {"ignore_index": 1}, {"ignore_index": 3}, {"reduction": "sum"}, {"label_smoothing": 0.5}):
            assert_close(replayed(nl.cross_entropy, x, labels, **options), F.cross_entropy(x, labels, **options))
        assert_close(replayed(nl.cross_entropy, x, labels, 0), F.cross_entropy(x.T, labels))
        assert_close(weighted(x, labels), F.cross_entropy(x, labels, weight))
        with pytest.raises(ValueError, match="labels holds 4"):
            nl.cross_entropy(x, labels + 1)
        with pytest.raises(TypeError, match="expected integers"):
            nl.cross_entropy(x, labels, ignore_index=1.0)


# Each step of a walk changes one of these.
CHOICES = {
    "function": ["leaky_relu", "swiglu", "softmax", "logsumexp", "swish.vjp"],
    "shape": [(6, 6), (5, 6), (6, 5), (7, 6), (1, 6), (6, 1), (2, 6, 6), (0, 6)],
    "dtype": [torch.float32, torch.bfloat16, torch.int32],
    "layout": [*LAYOUTS, torch._neg_view, lambda x: torch.cat([x, x])[len(x) :]],
    "leaf": [torch.Tensor.detach, torch.Tensor.requires_grad_, torch.nn.Parameter],
    "mode": [torch.enable_grad, torch.no_grad, torch.inference_mode],
    "other": [
        lambda x: 0.5,
        lambda x: -0.0,
        lambda x: 2,
        lambda x: 3,
        lambda x: np.float32(0.25),
        lambda x: float("nan"),
        lambda x: x,
        lambda x: x.detach().clone(),
        lambda x: torch.tensor(0.75, requires_grad=True),
        lambda x: torch.linspace(1, 2, x.shape[-1]),
        lambda x: np.linspace(1, 2, x.shape[-1], dtype=np.float32),
    ],
    "axis": [-1, 0, (0, 1), None, torch.tensor(0), torch.tensor(1)],
    "keepdims": [False, True, 0.0, 1.0],
    "result dtype": [None, torch.float32],
    "out": [lambda x: None, lambda x: None, lambda x: torch.zeros(x.shape), lambda x: x],
    "threads": [1, 2],
}


def outcome(state, seed):
    """All that a caller can see of one call: results, gradients and strides, or else the error."""
    torch.manual_seed(seed)
    torch.set_num_threads(state["threads"])
    x = state["layout"]((3 * torch.randn(state["shape"])).to(state["dtype"]))
    x = state["leaf"](x) if x.is_floating_point() else x
    other, out = state["other"](x), state["out"](x)
    options = {"dtype": state["result dtype"], "out": out}
    call = {
        "leaky_relu": lambda: nl.leaky_relu(x, other, **options),
        "swiglu": lambda: nl.swiglu(x, other, **options),
        "softmax": lambda: nl.softmax(x, state["axis"], bias=other, **options),
        "logsumexp": lambda: nl.logsumexp(x, state["axis"], scale=other, keepdims=state["keepdims"], **options),
        "swish.vjp": lambda: nl.swish.vjp(x, x, other, **options),
    }[state["function"]]
    try:
        with state["mode"]():
            y = call()
    except (TypeError, ValueError, RuntimeError) as error:
        return repr(error), []
    leaves = [each for each in (x, other) if getattr(each, "requires_grad", False)]
    gradients = torch.autograd.grad(y, leaves, y.detach(), materialize_grads=True) if y.requires_grad else ()
    facts = y is out, y.requires_grad, y.is_inference(), y.dtype, y.shape, strides_of(y)
    return facts, [each.detach().resolve_neg().flatten().contiguous().view(torch.uint8) for each in (y, x, *gradients)]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_calls_that_differ_in_one_thing_get_the_bits_of_the_plain_path(seed):
    draw, replays = random.Random(seed), 0
    usual = {name: choices[0] for name, choices in CHOICES.items()}
    state = dict(usual)
    for step in range(250):
        name = draw.choice(list(CHOICES))
        is_reset = name not in ("function", "leaf") and draw.random() < 0.6  # most odd choices rule a replay out
        state[name] = usual[name] if is_reset else draw.choice(CHOICES[name])
        with only_the_plain_path():
            facts, bits = outcome(state, step)
        got = [outcome(state, step) for _ in range(2)]  # the first meets the entries of the steps before
        try:
            with only_the_fast_path():
                got.append(outcome(state, step))
            replays += bool(bits)
        except NotReplayed:
            pass
        for got_facts, got_bits in got:
            assert got_facts == facts and all(map(torch.equal, got_bits, bits)), state
    assert replays > 80


def test_an_argument_of_none_may_be_repeated():
    x = torch.randn(3, 8)
    for _ in range(5):
        assert_close(nl.rms_norm(x, eps=None), F.rms_norm(x, (8,), eps=None))
        assert_close(nl.truncated_softmax(x, top_k=None, top_p=None), x.softmax(-1))
    assert_close(replayed(nl.softmax, x, bias=None), x.softmax(-1))
