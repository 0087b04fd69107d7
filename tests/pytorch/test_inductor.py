"""What our pass makes of Inductor's graphs. Most tests run the graph that it leaves, and skip the slow C++ compiler."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nonlin as nl
from nonlin import accuracy
from nonlin.frontends.pytorch.compile.steps import Step

from .paths import interpreted

OPERATOR = torch.ops.nonlin.evaluate.default


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def with_gradients(call, *inputs):
    outputs = call(*inputs)
    cotangents = [torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape) for y in outputs]
    leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    return *outputs, *torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True, materialize_grads=True)


def leaves(*shapes, **options):
    return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


@pytest.mark.parametrize(
    "block",
    [
        lambda x, r, bias, labels: nl.gelu(x + bias) + r,
        lambda x, r, bias, labels: nl.log_softmax(x * 0.5, dim=-1).gather(-1, labels),
        lambda x, r, bias, labels: nl.softmax((x * 0.125).masked_fill(labels == 1, 0), dim=-1),
    ],
)
def test_a_kernel_takes_in_the_arithmetic_around_it(block):
    inputs = *leaves((6, 40), (6, 40), (40,)), torch.randint(40, (6, 1))
    compiled, graphs = interpreted(call := lambda *inputs: [block(*inputs)])
    assert_close(with_gradients(compiled, *inputs), with_gradients(call, *inputs))
    arithmetic = {getattr(torch.ops.aten, name) for name in ("add", "mul", "where", "gather", "scatter_add", "sum")}
    for graph in graphs:
        assert graph.count(OPERATOR) == 1
        assert arithmetic.isdisjoint(each.overloadpacket for each in graph)


def test_piecewise_functions_become_ordinary_operations():
    def call(x, slope):
        return nl.relu(x + 1), nl.prelu(x.mT, slope), nl.hard_swish(x)

    compiled, graphs = interpreted(call)
    inputs = leaves((3, 5), (3,))
    assert_close(with_gradients(compiled, *inputs), with_gradients(call, *inputs), check_stride=True)
    assert [OPERATOR in graph for graph in graphs] == [False, False]


STEPS = [
    lambda a, b, labels: nl.gelu(a),
    lambda a, b, labels: nl.swiglu(a, b),
    lambda a, b, labels: nl.relu(a),
    lambda a, b, labels: nl.softmax(a, 0),
    lambda a, b, labels: nl.log_softmax(a, bias=b),
    lambda a, b, labels: nl.logsumexp(a, keepdim=True),
    lambda a, b, labels: nl.rms_norm(a, b),
    lambda a, b, labels: a + b,
    lambda a, b, labels: a * b,
    lambda a, b, labels: 0.5 - a / 3,
    lambda a, b, labels: torch.where(b > 0, a, 0.25),
    lambda a, b, labels: a.sum(0, keepdim=True),
    lambda a, b, labels: a.gather(1, labels) if a.shape == (5, 5) else -a,
    lambda a, b, labels: a.mT,
    lambda a, b, labels: a.detach() + b,
]


@pytest.mark.parametrize("seed", [0, 1, 5, 11])
def test_random_graphs_keep_their_values_and_gradients(seed):
    draw = random.Random(seed)
    recipe = [(draw.choice(STEPS), -draw.randint(1, 3), -draw.randint(1, 4 + count)) for count in range(14)]
    shown = draw.sample(range(4, 17), 2)

    def call(labels, *values):
        for step, first, second in recipe:
            values = (*values, step(values[first], values[second], labels))
        return [values[index] for index in (*shown, -1)]

    inputs = torch.randint(5, (5, 1)), *leaves((1, 5), (5, 1), (5, 5), (5, 5), dtype=torch.float64)
    assert_close(with_gradients(interpreted(call)[0], *inputs), with_gradients(call, *inputs))


def test_a_backward_pass_does_not_read_an_input_that_has_changed():
    def call(x, bias):
        y = nl.gelu(x + bias)
        bias.add_(1)
        return [y]

    (x,), bias = leaves((4, 8)), torch.randn(8)
    assert_close(with_gradients(interpreted(call)[0], x, bias.clone()), with_gradients(call, x, bias.clone()))


def test_a_checkpoint_and_a_narrowing_cast_are_obeyed():
    def call(x, bias):
        y = torch.utils.checkpoint.checkpoint(lambda x: nl.silu(x + bias) * x, x * 2, use_reentrant=False)
        return [nl.tanh(y), nl.exponential(nl.sigmoid(x, dtype=torch.float32).double())]

    inputs = leaves((4, 8), (8,), dtype=torch.float64)
    got, want = with_gradients(interpreted(call)[0], *inputs), with_gradients(call, *inputs)
    assert_close(got, want, rtol=1e-13, atol=0)


def test_a_new_number_does_not_recompile():
    def call(x, scale):
        return nl.softmax(x, scale=scale), nl.leaky_relu(x, scale), nl.swish.bind(beta=scale)(x)

    (compiled, graphs), (x,) = interpreted(call), leaves((3, 8))
    for scale in np.linspace(0.1, 2, 12).tolist():
        assert_close(with_gradients(compiled, x, scale), with_gradients(call, x, scale))
    assert len(graphs) == 4  # forward and backward: for the first number, and then for any


@pytest.mark.slow
@pytest.mark.parametrize("keeps_kernels", [True, False])
def test_compiled_code_keeps_the_bounds(keeps_kernels, device, monkeypatch):
    """Without kernels, as on a GPU, Inductor's code does everything."""
    functions = nl.gelu, nl.sigmoid, nl.hard_swish

    def call(x, copies, rows):
        return *(f(each * 1.0) for f, each in zip(functions, copies, strict=True)), nl.log_softmax(rows - x)

    if not keeps_kernels:
        monkeypatch.setattr(Step, "keeps_kernel", False)
    x = np.concatenate([accuracy.samples("float32", 4000), np.float32([-6, -18, 20, 3e38, -math.inf, math.inf])])
    copies = [torch.tensor(x, device=device, requires_grad=True) for _ in functions]
    rows = torch.randn(8, 100, device=device) * torch.logspace(-1, 1.5, 8, device=device)[:, None]
    with torch._functorch.config.patch(enable_autograd_cache=False):
        *values, logs = torch.compile(call, fullgraph=True)(torch.zeros(100, device=device), copies, rows)
        slopes = torch.autograd.grad(values, copies, list(map(torch.ones_like, values)))
    for f, *results in zip(functions, values, slopes, strict=True):
        for order, got in enumerate(results):
            assert (worst := accuracy.measure(f, x, order=order, got=got.detach().cpu().numpy())).passes, (f, worst)
    assert accuracy.measure_rows(nl.log_softmax, rows.cpu().numpy(), got=logs.cpu().numpy()).passes


def test_sizes_and_strides_may_vary(device):
    def call(x, labels):
        return nl.log_softmax(nl.swiglu(x.permute(2, 0, 1), 2.0), 0), nl.cross_entropy(x.bfloat16() * 2, labels)

    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for shape in ((2, 3, 4), (5, 6, 7)):
        x, labels = torch.randn(shape, device=device).bfloat16().float(), torch.randint(4, shape[:2], device=device)
        with torch._dynamo.config.patch(error_on_recompile=shape[0] == 5):
            got = compiled(x, labels)
        assert_close(got, call(x, labels), check_stride=True)
        assert_close(got[1], F.cross_entropy(2 * x.mT, labels))
