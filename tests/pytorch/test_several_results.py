"""Formulas that give a tuple, or an integer, by every route of a tensor. PyTorch runs the same formulas as they are."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torchscript import needs_torchscript

import nonlin as nl

from .paths import Watching, interpreted, only_the_plain_path, replayed, same


def plain_scores(z, labels):
    logs = z.log_softmax(-1)
    return logs.gather(-1, labels[..., None])[..., 0], -(logs.exp() * logs).sum(-1), z.argmax(-1)


@nl.activation
def scores(z, labels):
    logs = nl.log_softmax(z)
    return -nl.cross_entropy(z, labels, reduction="none"), -(np.exp(logs) * logs).sum(-1), z.argmax(-1)


def plain_add_and_norm(x, residual):
    stream = x + residual
    mean_square = (stream * stream).mean(-1, keepdim=True)
    return stream, stream / (mean_square + 1).sqrt(), mean_square


add_and_norm = nl.activation(plain_add_and_norm)
top = nl.activation(lambda x: x.argmax(-1))
CASES = {
    "scores": (scores, plain_scores, lambda x: torch.randint(x.shape[-1], x.shape[:-1], device=x.device)),
    "add and norm": (add_and_norm, plain_add_and_norm, lambda x: torch.randn_like(x).requires_grad_()),
}
each_case = pytest.mark.parametrize("case", CASES)


def inputs_for(case, *shape, **options):
    x = torch.randn(shape, requires_grad=True, **options)
    return x, CASES[case][2](x)


def with_gradients(call, inputs, used=(0, 1)):
    results = call(*inputs)
    loss = sum(results[index].square().sum() for index in used)
    return *results, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])


@each_case
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("shape", [(3, 5), (20, 500)])  # the larger saves values of each row
def test_any_of_the_results_may_go_unused(case, used, shape, device):
    (ours, plain, _), inputs = CASES[case], inputs_for(case, *shape, device=device)
    want = with_gradients(plain, inputs, used)
    assert_close(got := with_gradients(ours, inputs, used), want, rtol=1e-4, atol=1e-4)
    assert [y.requires_grad for y in got] == [y.requires_grad for y in want]
    with Watching():
        assert_close(with_gradients(ours, inputs, used), got)


@pytest.mark.fast_path
@each_case
def test_a_replay_has_the_bits_of_the_plain_path(case, device):
    for shape in ((3, 5), (3, 6), (20, 500), (21, 490)):
        for used in ((0, 1), (1,)):
            inputs = inputs_for(case, *shape, device=device)
            got = replayed(with_gradients, CASES[case][0], inputs, used)
            with only_the_plain_path():
                same(got, with_gradients(CASES[case][0], inputs, used))


@pytest.mark.fast_path
def test_a_replay_holds_a_label_and_a_stated_shape_to_the_exact_length():
    pick = nl.activation(lambda x, labels: x.gather(-1, labels))
    norm = nl.activation(lambda x: F.layer_norm(x, (7,)))
    x, labels = torch.randn(1, 7), torch.tensor([[6]])
    same(replayed(pick, x, labels), x[:, 6:])
    assert_close(replayed(norm, x), F.layer_norm(x, (7,)))
    for call in (lambda x: pick(x, labels), norm):
        with pytest.raises(ValueError, match="6"):
            call(torch.randn(1, 6))


def test_an_unused_result_with_an_infinite_slope_leaves_no_nan(device):
    both = nl.activation(lambda x: (2 * x, np.sqrt(x)))
    x = torch.zeros(3, device=device, requires_grad=True)
    for _ in range(3):
        assert torch.autograd.grad(both(x)[0].sum(), x)[0].tolist() == [2, 2, 2]
    assert func.grad(lambda x: both(x)[0].sum())(x).tolist() == [2, 2, 2]


def test_an_integer_alone_has_no_gradient(device):
    x = torch.randn(4, 9, device=device, requires_grad=True)
    out = torch.empty(4, dtype=torch.int64, device=device)
    for call in (top, top, top, func.vmap(top), lambda x: top(x, out=out), interpreted(lambda x: top(x))[0]):
        same(y := call(x), x.argmax(-1))
        assert y.grad_fn is None
    assert_close(func.jvp(lambda x: x * top(x)[:, None], (x,), (x,))[1], x * x.argmax(-1)[:, None])


@each_case
def test_gradcheck_in_every_mode(case, device):
    x, other = inputs_for(case, 2, 3, dtype=torch.float64, device=device)
    modes = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(CASES[case][0], (x, other), check_forward_ad=True, **modes)
    assert gradgradcheck(CASES[case][0], (x, other), check_fwd_over_rev=True, **modes)


@each_case
def test_torch_func(case):
    x, other = (each.detach() for each in inputs_for(case, 2, 3, 4, dtype=torch.float64))
    for transform in (
        lambda f: func.vmap(f, in_dims=1)(x, other),
        lambda f: func.vmap(func.grad(lambda x, other: f(x, other)[1].square().sum()))(x, other),
        lambda f: func.jacfwd(lambda x: f(x, other)[:2])(x),
        lambda f: func.hessian(lambda x: f(x, other)[0].square().sum())(x),
        lambda f: func.functionalize(f)(x, other),
    ):
        assert_close(transform(CASES[case][0]), transform(CASES[case][1]))


@each_case
def test_compiled(case):
    torch.compiler.reset()
    ours, plain, _ = CASES[case]
    compiled, graphs = interpreted(lambda x, other: [2 * y for y in ours(x * 0.5, other)], dynamic=True)
    for shape in ((3, 5), (4, 7)):
        inputs = inputs_for(case, *shape)
        want = with_gradients(lambda x, other: [2 * y for y in plain(x * 0.5, other)], inputs)
        assert_close(with_gradients(compiled, inputs), want, rtol=1e-4, atol=1e-4)
    assert [graph.count(torch.ops.nonlin.evaluate.default) for graph in graphs] == [1, 1]


class Model(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x, other):
        return self.call(x, other)


@each_case
def test_exported_and_stored(case, tmp_path):
    (ours, plain, _), rows = CASES[case], {0: torch.export.Dim("rows", min=2)}
    program = torch.export.export(Model(ours), inputs_for(case, 3, 5), dynamic_shapes=(rows, rows))
    torch.export.save(program, tmp_path / "model.pt2")
    inputs = inputs_for(case, 6, 5)
    assert_close(
        with_gradients(torch.export.load(tmp_path / "model.pt2").module(), inputs), with_gradients(plain, inputs)
    )
    assert_close(program.run_decompositions().module()(*inputs), plain(*inputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, _: torch.fx.symbolic_trace(model),
        pytest.param(lambda model, inputs: torch.jit.trace(model, inputs), marks=needs_torchscript),
    ],
)
def test_traced(trace):
    traced, inputs = trace(Model(scores), inputs_for("scores", 3, 5)), inputs_for("scores", 6, 5)
    assert_close(with_gradients(traced, inputs), with_gradients(plain_scores, inputs))


def test_other_devices_compute_by_operations(by_operations):
    inputs = inputs_for("scores", 3, 5)
    assert_close(with_gradients(scores, inputs), with_gradients(plain_scores, inputs))


def test_jagged_rows_give_dense_and_jagged_results():
    parts = [torch.randn(rows, 3) for rows in (2, 4)]
    x = torch.nested.as_nested_tensor(parts, layout=torch.jagged)
    _, normalised, mean_square = add_and_norm(x, x, axis=1)
    for part, *got in zip(parts, normalised.unbind(), mean_square, strict=True):
        assert_close(got, [y.T for y in plain_add_and_norm(part.T, part.T)[1:]])


def test_out_takes_a_tuple(device):
    x, residual = torch.randn(2, 4, 6, device=device)
    want, sizes = plain_add_and_norm(x, residual), x.new_empty(4, 1)
    results = add_and_norm(x, stream := residual.clone(), out=(stream, None, sizes))
    assert results[0] is stream and results[2] is sizes and stream._version == 1
    assert_close(results, want)
    line = torch.cat([x.flatten(), x.new_zeros(1)])
    assert_close(add_and_norm(line[:-1].view(4, 6), residual, out=(None, line[1:].view(4, 6), None)), want)

    inputs = inputs_for("add and norm", 4, 6, device=device)
    in_place = with_gradients(lambda x, r: add_and_norm(x, y := r * 1, out=(y, None, None)), inputs)
    assert_close(in_place, with_gradients(plain_add_and_norm, inputs))


def test_a_bad_tuple_for_out_is_left_unwritten(device):
    x, first = torch.ones(4, 6, device=device), torch.zeros(4, 6, device=device)
    for second, error, message in [
        (first[:], ValueError, "overlap each other"),
        (x.double(), TypeError, "dtype"),
        (x.clone().requires_grad_(), RuntimeError, "leaf Variable"),
    ]:
        with pytest.raises(error, match=message):
            add_and_norm(x, x, out=(first, second, None))
    assert not first.any()
