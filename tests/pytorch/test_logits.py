"""Calls on `Logits`, beside the same work in plain PyTorch on the whole product."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny_models import (
    assert_alike,
    graph_of,
    set_chunking,
    small_chunks,  # noqa: F401
)
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nonlin as nl
from nonlin.bench.memory import peak_bytes
from nonlin.torch import Logits, linear_cross_entropy
from nonlin.torch.logits import operands

CLASSES = 13


def layer(shape=(2, 5), width=8, classes=CLASSES, dtype=torch.float64, device="cpu", frozen=False):
    """An input, a weight and a bias."""
    x, weight, bias = (torch.randn(s, device=device).to(dtype) for s in [(*shape, width), (classes, width), classes])
    return x.requires_grad_(), weight.requires_grad_(not frozen), bias.requires_grad_(not frozen)


def formula_of_scores(z, labels):
    return -nl.cross_entropy(z, labels, reduction="none"), nl.entropy(z), z.argmax(-1)


scores = nl.activation(formula_of_scores)


def eager_scores(z, labels):
    log_p = z.log_softmax(-1, dtype=torch.promote_types(z.dtype, torch.float32))
    return log_p.gather(-1, labels[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1), z.argmax(-1)


def eager_kl(p, q):
    return (p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1)


def with_gradients(results, leaves, used=None, **options):
    """The results, and the gradients for a cotangent that differs from row to row."""
    results = results if isinstance(results, tuple) else (results,)
    floats = [y for y in results if y.is_floating_point()] if used is None else [results[index] for index in used]
    cotangents = [(torch.arange(y.numel()) + k).cos().view_as(y).to(y) for k, y in enumerate(floats)]
    leaves = [x for x in leaves if x.requires_grad]
    return *results, *torch.autograd.grad(floats, leaves, cotangents, **options)


def products(call, x, weight):
    """How many matrix products of the layer's size the call takes."""
    with FlopCounterMode(display=False) as counter:
        call()
    flops = counter.get_flop_counts()["Global"]
    assert flops.keys() <= {torch.ops.aten.mm, torch.ops.aten.addmm}  # it does not count addmm_, which adds up dW
    return sum(flops.values()) / (2 * x.numel() * len(weight))


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("shape", [(), (1,), (2, 5)])
def test_three_results_for_any_upstream_gradient(shape, frozen, used, device):
    leaves, labels = layer(shape, device=device, frozen=frozen), torch.randint(CLASSES, shape, device=device)
    want = with_gradients(eager_scores(F.linear(*leaves), labels), leaves, used)
    runs = [with_gradients(scores(Logits(*leaves), labels), leaves, used) for _ in range(2)]
    assert_close(runs[0], want)
    assert_close(runs[1], runs[0], rtol=0, atol=0)  # though the second has guessed which result is used
    with torch.no_grad():
        assert_close(scores(Logits(*leaves), labels), want[:3])


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("learners", ["student", "both", "frozen student"])
def test_a_student_and_a_teacher(learners, reduction, device):
    student, teacher = layer(device=device, frozen="frozen" in learners), layer(width=3, device=device)
    teacher = teacher if learners == "both" else [t.detach() for t in teacher]
    want = eager_kl(F.linear(*teacher), F.linear(*student))
    want = with_gradients({"none": want, "sum": want.sum(), "mean": want.mean()}[reduction], [*student, *teacher])
    for p in (Logits(*teacher), F.linear(*teacher)):
        got = nl.kl_divergence(p, Logits(*student), reduction=reduction)
        assert_close(with_gradients(got, [*student, *teacher]), want)


OTHERS = {
    "a mask for each sequence": lambda: {"where": torch.rand(2, 1, CLASSES) < 0.7},
    "a learned bias for each sequence": lambda: {"bias": torch.randn(2, 1, CLASSES).double().requires_grad_()},
    "a learned bias for each position": lambda: {"bias": torch.randn(5, CLASSES).double().requires_grad_()},
    "a learned bias for each entry": lambda: {
        "bias": torch.randn(5, 2, CLASSES).double().requires_grad_().transpose(0, 1)
    },
    "a learned bias for each class": lambda: {"bias": torch.randn(1, CLASSES).double().requires_grad_()},
    "a learned scale": lambda: {"scale": torch.tensor(0.7).double().requires_grad_()},
    "a learned scale for each sequence": lambda: {"scale": torch.rand(2, 1, 1).double().requires_grad_()},
    "more rows than the logits have": lambda: {"scale": torch.rand(3, 1, 1, 1).double().requires_grad_()},
    "a NumPy array": lambda: {"bias": np.arange(CLASSES) / 9, "keepdims": True},
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", OTHERS)
def test_other_operands_broadcast_and_learn(name, frozen):
    leaves, options = layer(frozen=frozen), OTHERS[name]()
    learned = [*leaves, *[x for x in options.values() if torch.is_tensor(x)]]
    z = F.linear(*leaves) * options.get("scale", 1) + torch.as_tensor(options.get("bias", 0))
    z = z.masked_fill(~options.get("where", torch.tensor(True)), -torch.inf)
    want = z.logsumexp(-1, options.get("keepdims", False))
    assert_close(with_gradients(nl.logsumexp(Logits(*leaves), **options), learned), with_gradients(want, learned))


def test_the_number_of_matrix_products():
    labels, (x, weight, _) = torch.randint(CLASSES, (2, 5)), layer()
    teacher, own = Logits(*layer()).detach(), nl.activation(formula_of_scores)

    def step(function, used):
        return products(lambda: with_gradients(function(), [x, weight], used), x, weight)

    assert step(lambda: nl.kl_divergence(teacher, Logits(x, weight), reduction="mean"), None) == 3  # and one for dW
    weight.requires_grad_(False)
    assert step(lambda: nl.entropy(Logits(x, weight)), None) == 2
    uses = [(0,), (0,), (0, 1), (0, 1), (1,), (1,)]
    assert [step(lambda: own(Logits(x, weight), labels), used) for used in uses] == [2, 2, 4, 3, 3, 2]


def test_rows_that_a_formula_does_not_read_cost_no_products_on_the_cpu():
    masked = nl.activation(
        lambda z, kept: (np.where(kept > 0, nl.entropy(z), kept - 1), np.where(kept > 0, z.argmax(-1), 0))
    )
    (x, weight, bias), kept = layer(frozen=True), torch.arange(10).view(2, 5) % 2
    _, entropy, top = eager_scores(F.linear(x, weight, bias), kept)
    got = []
    assert (
        products(lambda: got.extend(with_gradients(masked(Logits(x, weight, bias), kept), [x], (0,))), x, weight) == 1
    )
    want = with_gradients((entropy.where(kept > 0, -1), top * kept), [x], (0,))
    assert_close(got, list(want), check_dtype=False)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_precision(half, autocast, frozen, device):
    leaves = layer(dtype=torch.float32 if autocast else half, device=device, frozen=frozen)
    labels = torch.randint(CLASSES, (2, 5), device=device)
    with torch.autocast(device, half, autocast):
        logits, z = Logits(*leaves), F.linear(*leaves)
    assert logits.dtype == z.dtype
    for used in ((0,), (0, 1)):
        got, want = (
            with_gradients(y, leaves, used, retain_graph=True)
            for y in (scores(logits, labels), eager_scores(z, labels))
        )
        assert_alike(got, want, 3 * torch.finfo(half).eps)


def test_logits_keep_the_autocast_and_the_grad_mode_in_which_they_were_made():
    student, teacher = layer(dtype=torch.float32), layer(dtype=torch.float32)
    want = with_gradients(eager_kl(F.linear(*teacher).detach(), F.linear(*student)), student)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            p = Logits(teacher[0] * 1, *teacher[1:])
        q = Logits(*student)
        with torch.autocast("cpu", torch.bfloat16):
            kl = nl.kl_divergence(p, q)
            assert_close(q.to_tensor(), F.linear(*[t.double() for t in student]).float())
        assert torch.autograd.grad(kl.sum(), teacher[1], allow_unused=True, retain_graph=True) == (None,)
        assert_close(with_gradients(kl, student), want)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_second_backward_pass_higher_orders_and_a_tied_weight(frozen):
    (x, weight, bias), labels = layer((6,), width=2, frozen=frozen), torch.arange(6)

    def call(x, weight, bias):
        return scores(Logits(x + weight[:6], weight, bias), labels)[:2]

    assert gradcheck(call, (x, weight, bias), check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(call, (x, weight, bias), fast_mode=True)
    y, want = (
        call(x, weight, bias),
        with_gradients(eager_scores(F.linear(x + weight[:6], weight, bias), labels)[:2], [x, weight], (0,)),
    )
    for options in ({"retain_graph": True}, {"retain_graph": True}, {"create_graph": True}, {}):
        assert_close(with_gradients(y, [x, weight], (0,), **options), want)
    with pytest.raises(RuntimeError, match="second time"):
        y[0].sum().backward()
    assert_close(torch.vmap(lambda x: call(x, weight, bias)[0])(x.expand(2, 6, 2))[1], want[0])


def objective(make, x, weight, bias, teacher, labels):
    z, p = make(x, weight, bias)[:, :-1], make(x.detach().sin(), teacher)[:, 1:]
    if make is Logits:
        return *scores(z, labels[:, 1:]), nl.kl_divergence(p, z, reduction="mean")
    return *eager_scores(z, labels[:, 1:]), eager_kl(p, z).mean()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_as_one_graph_and_checkpointed(backend, frozen, device):
    torch.compiler.reset()
    compiled, teacher = (
        torch.compile(objective, backend=backend, fullgraph=True),
        torch.randn(CLASSES, 8, device=device),
    )
    for shape in ((2, 5), (3, 7), (4, 6)):
        leaves = layer(shape, dtype=torch.float32, device=device, frozen=frozen)
        args = *leaves, teacher, torch.randint(CLASSES, shape, device=device)
        want = with_gradients(objective(F.linear, *args), leaves)
        with torch.compiler.set_stance("fail_on_recompile" if shape == (4, 6) else "default"):
            assert_alike(with_gradients(compiled(Logits, *args), leaves), want)
        assert_alike(with_gradients(checkpoint(objective, Logits, *args, use_reentrant=False), leaves), want)


class Head(nn.Linear):
    def forward(self, x, labels):
        return linear_cross_entropy(x, self.weight, labels), scores(Logits(x, self.weight, self.bias), labels)[1]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_an_export_keeps_its_gradients_and_any_dynamic_number_of_rows(is_dynamic):
    head, rows = Head(8, CLASSES), {0: torch.export.Dim("rows")} if is_dynamic else {}
    exported = torch.export.export(head, (torch.randn(6, 8), torch.arange(6)), dynamic_shapes=(rows, rows))
    torch.export.save(exported, file := io.BytesIO())
    x, labels = torch.randn(9 if is_dynamic else 6, 8, requires_grad=True), torch.arange(9 if is_dynamic else 6)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(with_gradients(loaded(x, labels), [x]), with_gradients(head(x, labels), [x]))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_logits_are_never_held_whole(is_compiled):
    torch.compiler.reset()
    leaves, labels = layer((2, 65), width=1, classes=4000, dtype=torch.float32), torch.zeros(2, 65).long()
    function = torch.compile(objective, backend="aot_eager", fullgraph=True) if is_compiled else objective

    def step():
        with_gradients(function(Logits, *leaves, leaves[1].detach(), labels), leaves)

    step()
    assert peak_bytes(step) < 0.2 * (2 * 64 * 4000 * 4)


def test_a_draw_is_that_of_the_whole_product():
    leaves, uniform = layer(), torch.rand(2, 5, dtype=torch.float64)
    want = (F.linear(*leaves).div(2).softmax(-1).cumsum(-1) <= uniform[..., None]).sum(-1)
    assert nl.sample(Logits(*leaves), temperature=2, uniform=uniform).equal(want)
    assert nl.sample(Logits(*leaves), top_k=1).equal(F.linear(*leaves).argmax(-1))


@pytest.mark.parametrize("shape", [(0,), (3,), (2, 700)])
def test_real_chunk_sizes(shape, monkeypatch):
    set_chunking(monkeypatch, operands.chunk_size, operands.is_worth_chunking)
    leaves, labels = layer(shape, width=2, classes=2100), torch.randint(2100, shape)
    got = with_gradients(scores(Logits(*leaves), labels), leaves)
    assert_close(got, with_gradients(eager_scores(F.linear(*leaves), labels), leaves))
    assert any("Logits" in node.name() for node in graph_of(got[0])) == (shape == (2, 700))


def test_ignored_labels_inside_a_formula_and_in_the_first_row():
    (x, weight, _), labels = layer(), torch.tensor([[-100, 1, 2, -100, 4], [-100, -100, 7, 8, -100]])
    log_p = nl.activation(lambda z, labels: -nl.cross_entropy(z, labels, reduction="none"))
    assert products(lambda: log_p(Logits(x, weight), labels), x, weight) == 0.5
    for reduction in ("sum", "mean"):
        got = nl.cross_entropy(Logits(x, weight), labels, reduction=reduction)
        want = F.cross_entropy(F.linear(x, weight).flatten(0, 1), labels.flatten(), reduction=reduction)
        assert_close(with_gradients(got, [x, weight]), with_gradients(want, [x, weight]))


def test_distributed_data_parallel_gets_every_gradient(tmp_path):
    """It raises at the second step if a gradient did not reach its hook in the first."""
    head, x, labels = Head(8, CLASSES), torch.randn(6, 8), torch.arange(6)
    want = torch.autograd.grad(sum(y.sum() for y in head(x, labels)), [*head.parameters()])
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        wrapped = nn.parallel.DistributedDataParallel(head)
        for _ in range(2):
            sum(y.sum() for y in wrapped(x, labels)).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close([weight.grad / 2 for weight in head.parameters()], list(want))


def test_rows_can_be_picked_and_reshaped():
    leaves, mask = layer(), torch.arange(10).view(2, 5) % 3 > 0
    logits, z = Logits(*leaves), F.linear(*leaves)
    assert (logits.shape, logits.ndim, logits.size(-1), logits.device) == (z.shape, z.ndim, z.size(-1), z.device)
    for pick in (
        lambda z: z[0],
        lambda z: z[:, :-1],
        lambda z: z[..., 1:, :],
        lambda z: z[mask],
        lambda z: z[...],
        lambda z: z[:, 1:, ...],
        lambda z: z[:, :, :, ...],
        lambda z: z[None, [1, 0], -1],
        lambda z: z.view(-1, CLASSES),
    ):
        assert_close(nl.logsumexp(pick(logits)), pick(z).logsumexp(-1))
        assert_close(copy.copy(pick(logits)).to_tensor(), pick(z))


def test_bad_use_gets_an_error_that_says_what_to_do():
    x, weight, bias = layer()
    logits, mask = Logits(x, weight, bias), torch.ones(2, 5, dtype=torch.bool)
    for error, advice, call in [
        (TypeError, "each entry.*Reduce each row", lambda: nl.softmax(logits)),
        (TypeError, "each entry", lambda: nl.gelu(logits)),
        (TypeError, "each entry", lambda: nl.activation(lambda z: (z.max(-1), 2 * z))(logits)),
        (TypeError, "each entry", lambda: nl.logsumexp.vjp(mask.double(), logits)),
        (TypeError, "each entry", lambda: nl.logsumexp.jacobian(logits)),
        (TypeError, "each entry", lambda: nl.swiglu.packed(Logits(x, weight[:12]), layout="gate_first")),
        (ValueError, "last axis", lambda: nl.logsumexp(logits, 0)),
        (ValueError, "last axis", lambda: nl.logsumexp(logits, None)),
        (ValueError, r"slice its weight: weight\[:11\]", lambda: nl.kl_divergence(logits, Logits(x, weight[:11]))),
        (ValueError, "same tokens", lambda: nl.kl_divergence(logits, logits[:, 1:])),
        (ValueError, "labels", lambda: scores(logits, mask[:, 1:].long())),
        (TypeError, "no out=", lambda: nl.logsumexp(logits, out=mask.double())),
        (ValueError, r"\(classes, width\)", lambda: Logits(x, weight.t())),
        (ValueError, "bias", lambda: Logits(x, weight, bias[1:])),
        (TypeError, "one dtype", lambda: Logits(x.float(), weight)),
        (TypeError, "must be a tensor, not Linear", lambda: Logits(x, nn.Linear(8, 2))),
        (TypeError, "scale=1 / temperature", lambda: logits / 2),
        (TypeError, "such as nl.cross_entropy", lambda: F.log_softmax(logits, -1)),
        (TypeError, "never held whole", lambda: np.asarray(logits)),
        (AttributeError, "inside that formula", lambda: logits.argmax(-1)),
        (IndexError, "slice the weight", lambda: logits[..., :3]),
        (IndexError, "slice the weight", lambda: logits[mask, 0]),
        (IndexError, "slice the weight", lambda: logits[:, :, :3, ...]),
        (IndexError, "slice the weight", lambda: logits[mask, 0, ...]),
        (IndexError, "slice the weight", lambda: logits[:, :, :, None, ...]),
        (ValueError, "last size must be 13", lambda: logits.reshape(-1)),
    ]:
        with pytest.raises(error, match=advice):
            call()
