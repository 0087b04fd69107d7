"""Models go through torch.onnx.export, and run in ONNX Runtime."""

import io
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close
from torchscript import needs_torchscript

import nonlin as nl
import nonlin.torch
from nonlin import accuracy

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Converting a tensor"
)


class Model(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


def exported(call, example, *, dynamo=True):
    """The operators in the file, and a function that runs it on any number of rows."""
    if dynamo:
        model = torch.onnx.export(Model(call).eval(), (example,), dynamic_shapes=({0: "n"},), verbose=False).model_proto
    else:
        options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
        torch.onnx.export(Model(call), (example,), file := io.BytesIO(), **options)
        model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return [node.op_type for node in model.graph.node], lambda x: session.run(None, {"x": np.asarray(x)})


def assert_runs_alike(run, call, x, atol=2e-6, rtol=2e-5):
    assert_close(list(map(torch.tensor, run(x))), list(call(x)), rtol=rtol, atol=atol, equal_nan=True)


OPERATORS = {
    "Relu": nl.relu,
    "Gelu": nl.gelu,
    "Sigmoid": nl.sigmoid,
    "Tanh": nl.tanh,
    "Exp": nl.exponential,
    "Mish": nl.mish,
    "Softsign": nl.softsign,
    "Softplus": nl.softplus.bind(beta=2),
    "LeakyRelu": nl.leaky_relu.bind(slope=0.2),
    "PRelu": lambda x: nl.prelu(x, x[0]),
    "ThresholdedRelu": nl.threshold,
    "Elu": nl.elu.bind(alpha=0.5),
    "Celu": nl.celu.bind(alpha=0.5),
    "Selu": nl.selu,
    "HardSwish": nl.hard_swish,
    "HardSigmoid": nl.hard_sigmoid,
    "Clip": nl.hard_tanh.bind(low=-2),
    "Shrink": lambda x: nl.soft_shrink(x) + nl.hard_shrink(x, 1.0),
    "Mul": lambda x: torch.cat([nl.swiglu(x, x, 1.5), nl.geglu_tanh(x, x), nl.silu(x), nl.quick_gelu(x), nl.relu6(x)]),
    "Softmax": lambda x: nl.softmax(x, dim=0, scale=0.5, where=x > 0),
    "LogSoftmax": lambda x: nl.log_softmax(x, bias=x[0]),
    "ReduceLogSumExp": nl.logsumexp,
    "Hardmax": nl.hardmax,
    "LayerNormalization": lambda x: nl.layer_norm(x, x[0], x[1]) + nl.rms_norm(x, x[0]),
    "SoftmaxCrossEntropyLoss": lambda x: nl.cross_entropy(x, x.argmin(1)),
}


def test_a_built_in_that_onnx_has_becomes_that_operator():
    operators, run = exported(call := lambda x: [f(x) for f in OPERATORS.values()], torch.randn(3, 16))
    assert set(OPERATORS) <= set(operators)
    assert len(operators) < 7 * len(OPERATORS)
    assert_runs_alike(run, call, 3 * torch.randn(5, 16), atol=1e-5)  # with the accuracy of its operators


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_other_built_ins_keep_their_bounds(dtype):
    functions = (nl.log_sigmoid, nl.tanh_shrink, nl.softcap, nl.logit) if dtype == "float32" else (nl.gelu,)
    x = accuracy.samples(dtype, 4000)
    _, run = exported(lambda x: [f(x) for f in functions], torch.tensor(x[:3]))
    for f, got in zip(functions, run(x), strict=True):
        assert (worst := accuracy.measure(f, x, got=got)).passes, (f, worst)


@nl.activation
def softmax_with_sink(x, sink=0.0):
    top = np.maximum(x.max(axis=-1, keepdims=True), sink)
    e = np.exp(x - top)
    return e / (np.sum(e, axis=-1, keepdims=True) + np.exp(sink - top))


own_relu = nl.activation(lambda x: np.log1p(x * x) + np.sin(x) + np.exp2(x), name="relu")


both_exporters = pytest.mark.parametrize("dynamo", [True, pytest.param(False, marks=needs_torchscript)])


@pytest.mark.slow
@both_exporters
def test_formulas_and_row_functions(dynamo):
    mlp = nonlin.torch.GatedMLP(16, 8).requires_grad_(False)

    def call(x):
        loss = nl.cross_entropy(x, x.argmin(1), label_smoothing=0.1)
        return own_relu(x), softmax_with_sink(x, dim=0), nl.sparsemax(x), loss, mlp(x), nl.gelu(x)

    assert_runs_alike(exported(call, torch.randn(3, 16), dynamo=dynamo)[1], call, 3 * torch.randn(5, 16))


INF, NAN = math.inf, math.nan
SPECIAL_ROWS = torch.tensor(
    [[-INF, -INF, -INF], [1, -INF, 2], [INF, 0, INF], [1, NAN, 2], [NAN, -INF, -INF], [3e38, -3e38, 0], [0, 1, 2]]
)


@both_exporters
def test_special_rows_are_as_in_eager_mode(dynamo):
    def call(x):
        ones, labels = torch.ones_like(x), (x[:, 0] == 1).long()
        results = [nl.softmax(x, scale=0.0), nl.softmax(x, scale=ones[:, :1] * 0), nl.softmax(x.T, 0)]
        for f in (nl.softmax, nl.log_softmax, nl.logsumexp, nl.hardmax):
            results += [f(x), f(ones, bias=x), f(x, where=x < 2)]
        return [*results, nl.cross_entropy(x, labels, reduction="none"), nl.cross_entropy(x, labels * 0 - 100)]

    _, run = exported(call, torch.randn(4, 3), dynamo=dynamo)
    for rows in (SPECIAL_ROWS, SPECIAL_ROWS[[3, 6]], SPECIAL_ROWS[[4, 6]]):  # NaN alone takes no other branch
        assert_runs_alike(run, call, rows)


def test_a_label_out_of_range_gives_nan():
    _, run = exported(lambda x: nl.cross_entropy(x, x[:, 0].long(), reduction="none"), torch.zeros(4, 3))
    assert np.isnan(run(torch.tensor([[3.0, 0, 0], [-1, 0, 0], [2, 0, 0]]))[0]).tolist() == [True, True, False]


@pytest.mark.slow
@both_exporters
def test_float16_is_valid_and_takes_a_float32_mask(dynamo):
    mask = torch.tensor([-1e9] * 8 + [0.0] * 8)

    def call(x):
        masked = [f(x, bias=bias) for f in (nl.softmax, nl.logsumexp) for bias in (mask, mask * 0 - 1e4)]
        return [*masked, nl.softmax(x * 0, bias=-1e9), nl.rms_norm(x * 100, x[0]), *(f(x) for f in OPERATORS.values())]

    run = exported(call, torch.randn(3, 16).half(), dynamo=dynamo)[1]
    assert_runs_alike(run, call, torch.randn(5, 16).half(), atol=4e-3, rtol=4e-3)


@both_exporters
def test_norms_with_weights(dynamo):
    weight, bias = torch.randn(2, 16)

    def call(x):
        return nl.rms_norm(x, weight), nl.rms_norm(x), nl.layer_norm(x, weight, bias), nl.layer_norm(x, bias=bias)

    assert_runs_alike(exported(call, torch.randn(3, 16), dynamo=dynamo)[1], call, torch.randn(5, 16))


@nl.activation
def of_built_ins(x, bias, slope=0.3):
    y = nl.gelu(x + bias) + nl.swiglu(x, bias) + nl.elu(x, 0.5) * nl.leaky_relu(x, slope) + np.tanh(nl.softplus(x))
    return nl.softmax(y, scale=2.0) + nl.layer_norm(y) + nl.mish(bias) * nl.hard_swish(x)


def test_a_built_in_inside_a_formula_becomes_its_operator():
    operators, run = exported(call := lambda x: [of_built_ins(x, x.flip(1), 0.2)], torch.randn(3, 16))
    wanted = {"Gelu", "Sigmoid", "Elu", "LeakyRelu", "Tanh", "Softplus", "Softmax", "LayerNormalization", "Mish"}
    assert wanted <= set(operators) and "Exp" not in operators
    assert_runs_alike(run, call, 3 * torch.randn(5, 16), atol=2e-5)


@pytest.mark.slow
def test_a_built_in_inside_a_formula_may_broadcast():
    def call(x):
        return [of_built_ins(x, x[0], x[:, :1]), of_built_ins(x, 0.5)]

    assert_runs_alike(exported(call, torch.randn(3, 16))[1], call, torch.randn(5, 16), atol=2e-5)


@both_exporters
def test_several_results_and_an_index(dynamo):
    def formula(x, labels):
        stream = x + 1
        return stream, x.log_softmax(-1).gather(-1, labels), stream.square().mean(-1), x.argmax(-1)

    ours = nl.activation(formula)
    run = exported(lambda x: ours(x, x.argmin(1, keepdim=True)), torch.randn(3, 16), dynamo=dynamo)[1]
    assert_runs_alike(run, lambda x: formula(x, x.argmin(1, keepdim=True)), torch.randn(5, 16))
