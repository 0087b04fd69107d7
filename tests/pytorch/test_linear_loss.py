"""linear_cross_entropy beside PyTorch's own linear layer and loss."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import (
    assert_alike,
    graph_of,
    set_chunking,
    small_chunks,  # noqa: F401
)
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from nonlin.bench.memory import peak_bytes
from nonlin.torch import linear_cross_entropy
from nonlin.torch.logits import chunks, operands

CLASSES = 13


def eager(x, matrix, labels, *, linear_bias=None, scale=1, softcap=None, z_loss=0, reduction="mean", **options):
    z = F.linear(x, matrix, linear_bias)
    z = z.to(torch.promote_types(z.dtype, torch.float32)) * scale
    z = (z if softcap is None else softcap * torch.tanh(z / softcap)).reshape(-1, len(matrix))
    labels = labels.reshape(len(z), *labels.shape[x.ndim - 1 :])
    counts = torch.ones_like(z[:, 0]) if labels.is_floating_point() else labels != options.get("ignore_index", -100)
    losses = F.cross_entropy(z, labels, reduction="none", **options) + z_loss * counts * z.logsumexp(-1) ** 2
    if options.get("weight") is not None and not labels.is_floating_point():
        counts = counts * options["weight"][labels.clamp(min=0)]
    return {"none": losses.view(x.shape[:-1]), "sum": losses.sum(), "mean": losses.sum() / counts.sum()}[reduction]


def inputs(shape=(2, 5), device="cpu", dtype=torch.float64, width=8, classes=CLASSES):
    x, matrix, bias = (torch.randn(s, device=device).to(dtype) for s in [(*shape, width), (classes, width), classes])
    labels = torch.randint(classes, shape, device=device)
    labels.view(-1)[1::3] = -100
    return x.requires_grad_(), matrix.requires_grad_(), bias.requires_grad_(), labels


def results(f, x, matrix, bias, labels, **options):
    loss = f(x, matrix, labels, linear_bias=bias, **options)
    leaves = [t for t in (x, matrix, bias, labels, *options.values()) if getattr(t, "requires_grad", False)]
    return loss, *torch.autograd.grad(loss, leaves, torch.arange(loss.numel()).cos().view_as(loss).to(loss) * 0.7)


@settings(max_examples=40)
@given(
    st.sampled_from([(), (3,), (8,), (2, 5)]),
    st.sampled_from(["mean", "sum", "none"]),
    st.sets(st.sampled_from(["bias", "frozen x", "frozen matrix", "probabilities", "weight", "numbers"])),
)
def test_every_option_and_reduction(shape, reduction, kinds):
    torch.manual_seed(0)
    x, matrix, bias, labels = inputs(shape)
    x.requires_grad_("frozen x" not in kinds)
    matrix.requires_grad_("frozen matrix" not in kinds or "frozen x" in kinds)
    options = {"scale": 0.5, "softcap": 2.0, "label_smoothing": 0.1, "z_loss": 0.01} if "numbers" in kinds else {}
    options |= {"reduction": reduction, "weight": torch.rand(CLASSES).double() if "weight" in kinds else None}
    labels = torch.randn(*shape, CLASSES).double().softmax(-1) if "probabilities" in kinds else labels
    arguments = x, matrix, bias if "bias" in kinds else None, labels
    assert_close(got := results(linear_cross_entropy, *arguments, **options), results(eager, *arguments, **options))
    with torch.no_grad():
        assert_close(linear_cross_entropy(x, matrix, labels, linear_bias=arguments[2], **options), got[0])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_precision(half, autocast, reduction, device):
    arguments = inputs(device=device, dtype=torch.float32 if autocast else half)
    got, want = (
        results(torch.autocast(device, half, autocast)(f), *arguments, reduction=reduction)
        for f in (linear_cross_entropy, eager)
    )
    assert_alike(got, want, 3 * torch.finfo(half).eps)


@pytest.mark.parametrize("options", [{}, {"scale": 0.5, "softcap": 2.0, "label_smoothing": 0.1, "z_loss": 0.01}])
def test_a_long_and_odd_vocabulary(options, device):
    arguments = inputs(device=device, dtype=torch.float32, classes=50_257)
    want = [y.float() for y in results(eager, *[t.double() for t in arguments[:3]], arguments[3], **options)]
    assert_alike(results(linear_cross_entropy, *arguments, **options), want)
    with FlopCounterMode(display=False) as counter:
        assert_alike(results(linear_cross_entropy, *arguments, **options), want)
    assert counter.get_total_flops() >= 2 * (2 * 7 * 8 * 50_257)


def test_ignored_tokens_cost_no_products_on_the_cpu():
    x, matrix, _, labels = inputs()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        linear_cross_entropy(x, matrix, labels)
    assert counter.get_total_flops() == 2 * (labels != -100).sum() * matrix.numel()


def test_a_byte_label_is_not_taken_for_the_ignored_one():
    x, matrix, bias, _ = inputs((2,), classes=200)
    labels = torch.tensor([3, 256 - 100])
    assert_close(results(linear_cross_entropy, x, matrix, bias, labels.byte()), results(eager, x, matrix, bias, labels))


def test_the_padded_vocabulary_and_whole_chunks_of_a_gpu(monkeypatch):
    monkeypatch.setattr(chunks, "padded_classes", lambda weight: 64)
    monkeypatch.setattr(chunks, "_may_skip_rows", lambda *_: False)
    arguments = inputs()
    assert_close(results(linear_cross_entropy, *arguments), results(eager, *arguments))


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 128), (torch.bfloat16, 768)])
def test_one_plain_call_serves_until_chunks_would_hold_less(dtype, most, monkeypatch):
    set_chunking(monkeypatch, operands.chunk_size, operands.is_worth_chunking)
    peaks, options = [], {"softcap": 20.0}
    for tokens in (most, most + 1):
        x, matrix, _, labels = inputs((tokens,), dtype=dtype, width=512, classes=8192)
        arguments = x, (matrix / 32).detach().requires_grad_(), None, labels
        got = results(linear_cross_entropy, *arguments, **options)
        assert any("Logits" in node.name() for node in graph_of(got[0])) == (tokens > most)
        assert_alike(got, results(eager, *arguments, **options), max(3 * torch.finfo(dtype).eps, 2e-5))
        peaks.append(peak_bytes(partial(results, linear_cross_entropy, *arguments, **options)))
    assert peaks[0] < 1.3 * peaks[1]


def test_the_weights_gradient_is_added_up_in_float32(device):
    """Each of 600 chunks adds as much, and a sum in bfloat16 would stop at 256 of them."""
    x = torch.ones(2400, 8, device=device, dtype=torch.bfloat16)
    matrix = x.new_zeros(2, 8).requires_grad_()
    linear_cross_entropy(x, matrix, x.new_zeros(2400).long()).backward()
    assert matrix.grad[:, 0].tolist() == [-0.5, 0.5]


def test_a_loss_scale_keeps_small_float16_gradients(device):
    x = torch.ones(1, 1, device=device, dtype=torch.float16)
    matrix = x.new_tensor([[0], [-20]]).requires_grad_()
    (linear_cross_entropy(x, matrix, x.new_zeros(1).long()) * 2**20).backward()
    assert matrix.grad[1].item() == pytest.approx(2**20 * 2.0612e-9, 2e-3)


def test_a_loss_that_has_diverged_gives_nan_and_no_error():
    x, matrix, _, labels = inputs()
    (linear_cross_entropy(x, matrix, labels) * torch.nan).backward()
    assert matrix.grad.isnan().all()


def test_learned_options_and_probabilities():
    x, matrix, bias, labels = inputs()
    options = {"scale": torch.rand(2, 1, 1).double().requires_grad_(), "softcap": x.new_tensor(2).requires_grad_()}
    for target in (labels, torch.rand(2, 5, CLASSES).double().requires_grad_()):
        assert_close(*[results(f, x, matrix, bias, target, **options) for f in (linear_cross_entropy, eager)])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_order_forward_mode_and_a_tied_weight(reduction):
    _, matrix, bias, labels = inputs((6,), width=2)

    def loss(matrix, bias):
        return linear_cross_entropy(matrix[:6] * 2, matrix, labels, linear_bias=bias, reduction=reduction)

    assert gradcheck(loss, (matrix, bias), check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(loss, (matrix, bias))
    total = loss(matrix, bias).sum()
    want = torch.func.grad(lambda matrix: loss(matrix, bias).sum())(matrix)
    for options in ({"retain_graph": True}, {"retain_graph": True}, {"create_graph": True}):
        assert_close(3 * want, *torch.autograd.grad(3 * total, matrix, **options))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_and_checkpointed(reduction, device):
    torch.compiler.reset()
    compiled = torch.compile(linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in ((2, 5), (3, 7)):
        arguments, options = inputs(shape, device, torch.float32), {"reduction": reduction, "softcap": 3.0}
        for f in (
            compiled,
            lambda *args, **named: checkpoint(linear_cross_entropy, *args, use_reentrant=False, **named),
        ):
            assert_alike(results(f, *arguments, **options), results(eager, *arguments, **options))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("is_learned", [False, True])
def test_it_never_holds_all_the_logits(reduction, is_learned):
    x, matrix = torch.randn(64, 1, requires_grad=True), torch.randn(4000, 1, requires_grad=True)
    scale = torch.ones((), requires_grad=True) if is_learned else 1
    peak = peak_bytes(
        lambda: linear_cross_entropy(x, matrix, torch.arange(64), reduction=reduction, scale=scale).sum().backward()
    )
    assert 4 * matrix.nbytes <= peak < 32 * matrix.nbytes


@pytest.mark.parametrize("tokens", [0, 5])
def test_a_mean_over_nothing_is_zero(tokens):
    x, matrix, bias, labels = inputs((tokens,))
    assert not any(y.any() for y in results(linear_cross_entropy, x, matrix, bias, labels.fill_(-100)))


def test_bad_input_is_named():
    x, matrix, bias, labels = inputs()
    for error, word, changes in [
        (ValueError, "labels", {"labels": labels + 200}),
        (ValueError, "labels", {"labels": labels[:, 1:]}),
        (TypeError, "labels", {"labels": labels.float()}),
        (TypeError, "must be a tensor", {"x": x.tolist()}),
        (ValueError, "weight of shape", {"linear_weight": matrix.t()}),
        (ValueError, "bias must have", {"linear_bias": bias[1:]}),
        (TypeError, "one dtype", {"x": x.float()}),
        (ValueError, "reduction", {"reduction": "batchmean"}),
        (ValueError, "softcap", {"softcap": 0}),
        (ValueError, "scale", {"scale": float("nan")}),
    ]:
        with pytest.raises(error, match=word):
            linear_cross_entropy(**{"x": x, "linear_weight": matrix, "labels": labels} | changes)
